//! Tickets and pool addresses: as text, and as any values behind a correct CRC.

use kvferry::{Key, PoolAddress};
use kvferry_core::engine::NewPull;
use kvferry_core::wire::codec;
use kvferry_core::wire::ticket::Ticket;

use super::conversation::{blocks, layout, memory};
use super::pair::Pair;

/// Whatever parses prints as it was meant, and can be passed to a pull.
pub fn ticket(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(address) = text.parse::<PoolAddress>() {
        assert_eq!(address.to_string().parse(), Ok(address));
    }
    let mut tickets: Vec<Ticket> = text.parse().into_iter().collect();

    // A fuzzer cannot guess a CRC, so each line is also taken as the values inside a ticket.
    for line in input.split(|&byte| byte == b'\n') {
        let Ok(address) = codec::decode::<PoolAddress>(line) else { continue };
        let key = Key::new(line);
        if let Ok(ticket) = kvferry::ticket(&address, &key).parse::<Ticket>() {
            assert_eq!(ticket, Ticket { address, key, first_token: 0 });
            tickets.push(ticket);
        }
    }
    if !tickets.is_empty() {
        let mut pair = Pair::new([0, 0].map(|byte| layout(&memory(byte))), false, 48);
        let _ = pair.pull(NewPull { tickets, ..pair.new_pull(blocks()) });
        pair.assert_all_ends();
    }
}
