//! Each version of all that the library sends, byte for byte.
//!
//! Released workers and agents speak what the files in `v1`, `v2` and `v3` say, so a line's bytes never change. A new
//! variant gets a new line, and anything else a new version.

mod file;
mod slots;

use kvferry::{CpDivides, DType, ErrorKind, Key, OfferEnd, PoolAddress, Transport};
use kvferry_core::geometry::Spec;
use kvferry_core::wire::channel::{Cipher, Role};
use kvferry_core::wire::leg::{
    Contents, News, Notice, Payload, Question, ReaderId, Reply, Request, Seal,
};
use kvferry_core::wire::local::{Memory, PathPolicy, ToAgent, ToWorker};
use kvferry_core::wire::rider::Rider;
use kvferry_core::wire::ticket::Ticket;
use kvferry_core::wire::transfer::{Outcome, Side};
use kvferry_core::wire::{Hello, codec};

#[test]
fn tickets_and_pool_addresses_keep_their_form() {
    let golden = include_str!("v1/tickets.txt");
    for (text, json) in file::lines(file::section(golden, "Ticket")) {
        let (address, secret): (PoolAddress, String) = serde_json::from_str(json).unwrap();
        let key = Key::new(secret);
        assert_eq!(kvferry::ticket(&address, &key), text);
        assert_eq!(text.parse(), Ok(Ticket { address, key, first_token: 0 }));
    }
    for (text, json) in file::lines(file::section(golden, "PoolAddress")) {
        let address: PoolAddress = serde_json::from_str(json).unwrap();
        assert_eq!(address.to_string(), text);
        assert_eq!(text.parse(), Ok(address));
    }
}

#[test]
fn messages_between_a_worker_and_its_agent_keep_their_form() {
    let (golden, added) = (include_str!("v1/local.txt"), include_str!("v2/local.txt"));
    let newest = include_str!("v3/local.txt");
    let both = |name| file::joined(&[golden, added], name);
    let all = |name| file::joined(&[golden, added, newest], name);
    for hello in file::values::<Hello>(golden, "Hello") {
        assert_eq!(Hello::default().negotiate(&hello), Ok(hello.newest));
    }
    file::variants::<ToAgent>(&all("ToAgent"), "ToAgent");
    file::variants::<ToWorker>(&all("ToWorker"), "ToWorker");
    file::variants::<OfferEnd>(golden, "OfferEnd");
    file::variants::<Transport>(&both("Transport"), "Transport");
    file::variants::<PathPolicy>(golden, "PathPolicy");
    file::variants::<Memory>(golden, "Memory");
    file::variants::<Role>(added, "Role");
    file::variants::<Cipher>(added, "Cipher");
    file::variants::<Side>(newest, "Side");
    file::variants::<Outcome>(newest, "Outcome");
}

#[test]
fn messages_between_two_workers_keep_their_form() {
    let (golden, added, newest) =
        (include_str!("v1/leg.txt"), include_str!("v2/leg.txt"), include_str!("v3/leg.txt"));
    file::values::<Request>(golden, "Request");
    file::variants::<Reply>(&file::joined(&[golden, newest], "Reply"), "Reply");
    file::variants::<Question>(golden, "Question");
    file::values::<Contents>(golden, "Contents");
    file::values::<Notice>(golden, "Notice");
    file::variants::<News>(&file::joined(&[golden, added, newest], "News"), "News");
    file::variants::<DType>(golden, "DType");
    file::variants::<CpDivides>(newest, "CpDivides");
    file::values::<Spec>(newest, "Spec");
    file::values::<Rider>(newest, "Rider");
}

#[test]
fn what_version_3_derives_keeps_its_value() {
    let address: PoolAddress = "kvp1_AMAAAgf7Lh39782riWdFIwEBBBAg-ywBSEWJbg".parse().unwrap();
    let key = Key::derive("0123456789abcdef", "request").unwrap();
    assert_eq!(
        kvferry::ticket_from(&address, &key, 300),
        "kvf2_AMAAAgf7Lh39782riWdFIwEBBBAg-ywBtLUI0bZZKwn5-USjn7EahAEA-ywBAcKxLlE"
    );
    assert_eq!(
        file::hex(&codec::encode(&ReaderId::new(Some("decode")))),
        "01713a1417c769dc7584c090ac7ff48548"
    );
    assert_eq!(Seal::of(b"123456789").checksum, 0xae8b_1486_0a79_9888);
}

#[test]
fn a_frame_starts_with_its_length_and_a_payload_with_its_version() {
    let mut stream = Vec::new();
    codec::push_frame(&ToAgent::Status, &mut stream);
    assert_eq!(stream, [1, 0, 0, 0, 1]);
    assert_eq!(Payload::new(&Question::Confirm).0, [1, 0]);
    assert_eq!(Payload::of_version_3(&Question::Confirm).0, [3, 0]);
    assert_eq!(Payload(vec![2, 0]).read::<Question>().unwrap_err().kind(), ErrorKind::Incompatible);
}

#[test]
fn kinds_of_error_keep_their_numbers_and_names() {
    let kinds = (0..=u16::MAX).map(|code| (code, ErrorKind::from(code)));
    let known = kinds.filter(|&(code, kind)| u16::from(kind) == code);
    let listed: String = known.map(|(code, kind)| format!("{code} {}\n", kind.name())).collect();
    assert_eq!(listed, include_str!("v1/errors.txt"));
}
