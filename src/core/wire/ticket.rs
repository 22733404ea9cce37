//! Keys, pool addresses and tickets, and their printed forms.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{PoolId, RequestId, codec};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::geometry::Shard;
use crate::limits;

/// Names one offer of a pool. Whoever knows it can pull the offer, so it must be unguessable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key([u8; 16]);

impl Key {
    /// The key for `secret`. A scheduler gives one secret to the offers of all its ranks, and can
    /// then name them with [`ticket`] before they exist.
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self(digest(secret.as_ref()))
    }

    /// A key from the operating system's random source.
    pub fn random() -> Self {
        Self(random())
    }

    pub(crate) fn request(self) -> RequestId {
        RequestId(u64::from_le_bytes(digest(&self.0)))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key(request {})", self.request())
    }
}

/// The first bytes of SHA-256.
pub(crate) fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let hash = Sha256::digest(bytes);
    std::array::from_fn(|index| hash[index])
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux has a random source");
    bytes
}

/// Where a pool can be reached, and which part of the model it holds. It holds no secret, and
/// prints and parses as a short string.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PoolAddress {
    pub(crate) agent: SocketAddr,
    pub(crate) pool: PoolId,
    pub(crate) shard: Shard,
}

/// The ticket of the offer that the pool at `address` makes, or will make, under `key`.
pub fn ticket(address: &PoolAddress, key: &Key) -> String {
    TICKET.print(&Ticket { address: address.clone(), key: *key })
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub address: PoolAddress,
    pub key: Key,
}

impl Ticket {
    /// Parses a caller's tickets into a canonical order, dropping repeats.
    pub fn parse_all<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> Result<Vec<Self>> {
        let texts = texts.into_iter().take(limits::TICKETS + 1);
        let mut tickets = texts.map(|text| text.as_ref().parse()).collect::<Result<Vec<Self>>>()?;
        ensure!(
            (1..=limits::TICKETS).contains(&tickets.len()),
            InvalidTicket,
            "pass between 1 and {} tickets",
            limits::TICKETS
        );
        tickets.sort_by_key(|ticket| (ticket.address.pool, ticket.key));
        tickets.dedup();
        Ok(tickets)
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        TICKET.parse(text, |ticket: &Self| &ticket.address)
    }
}

/// Only the library makes an address, so this is no method of the exported type.
pub fn pool_address(agent: SocketAddr, pool: PoolId, shard: Shard) -> PoolAddress {
    PoolAddress { agent, pool, shard }
}

impl fmt::Display for PoolAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&ADDRESS.print(self))
    }
}

impl FromStr for PoolAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ADDRESS.parse(text, |address| address)
    }
}

/// A prefix, the format's version and `_`, then the value and its CRC-32 in URL-safe base64. The CRC
/// stops a mangled ticket from being dialled.
struct Form {
    prefix: &'static str,
    noun: &'static str,
}

const TICKET: Form = Form { prefix: "kvf", noun: "ticket" };
const ADDRESS: Form = Form { prefix: "kvp", noun: "pool address" };
const VERSION: u16 = 1;

impl Form {
    fn print(&self, value: &impl Serialize) -> String {
        let mut bytes = codec::encode(value);
        bytes.extend(crc(&bytes));
        format!("{}{VERSION}_{}", self.prefix, URL_SAFE_NO_PAD.encode(bytes))
    }

    /// Errors never quote the text, which may hold a key.
    fn parse<T: DeserializeOwned>(&self, text: &str, address: fn(&T) -> &PoolAddress) -> Result<T> {
        let Self { prefix, noun } = self;
        ensure!(
            text.len() <= limits::TICKET_BYTES,
            InvalidTicket,
            "the {noun} is {} bytes long, past the limit of {}",
            text.len(),
            limits::TICKET_BYTES
        );
        let malformed = |why: &str| {
            let remedy = "pass it on exactly as the prefill worker made it";
            ErrorKind::InvalidTicket.because(format!("the {noun} is malformed: {why}; {remedy}"))
        };
        let (version, body) = text
            .trim()
            .strip_prefix(prefix)
            .and_then(|rest| rest.split_once('_'))
            .and_then(|(version, body)| Some((version.parse::<u16>().ok()?, body)))
            .ok_or_else(|| malformed(&format!("it does not start with {prefix}{VERSION}_")))?;
        ensure!(
            version == VERSION,
            Incompatible,
            "the {noun} has format {version}, and kvferry {} reads format {VERSION}; upgrade this worker",
            env!("CARGO_PKG_VERSION")
        );
        URL_SAFE_NO_PAD
            .decode(body)
            .ok()
            .and_then(|bytes| {
                let (value, check) = bytes.split_last_chunk()?;
                (crc(value) == *check).then(|| codec::decode(value).ok())?
            })
            .filter(|value| address(value).shard.check().is_ok())
            .ok_or_else(|| malformed("it was cut short or altered"))
    }
}

fn crc(bytes: &[u8]) -> [u8; 4] {
    (crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, bytes) as u32).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Ticket {
        let shard = Shard { tp_rank: 1, tp_size: 2, layers: 0..32, total_layers: 32 };
        let agent = "[::1]:7470".parse().unwrap();
        Ticket { address: PoolAddress { agent, pool: PoolId(u64::MAX), shard }, key: Key::new("k") }
    }

    #[test]
    fn tickets_and_addresses_parse_back_even_with_a_line_ending() {
        let sample = sample();
        assert_eq!(
            format!(" {}\r\n", ticket(&sample.address, &sample.key)).parse(),
            Ok(sample.clone())
        );
        assert_eq!(sample.address.to_string().parse(), Ok(sample.address));
    }

    #[test]
    fn any_altered_or_shortened_ticket_is_refused() {
        let text = ticket(&sample().address, &sample().key);
        for at in 0..text.len() {
            assert!(text[..at].parse::<Ticket>().is_err());
            let other = if &text[at..=at] == "A" { "B" } else { "A" };
            assert!([&text[..at], other, &text[at + 1..]].concat().parse::<Ticket>().is_err());
        }
    }

    #[test]
    fn a_newer_format_and_an_oversized_ticket_are_named() {
        assert_eq!("kvf2_AAAA".parse::<Ticket>().unwrap_err().kind(), ErrorKind::Incompatible);
        assert!("A".repeat(1 << 20).parse::<Ticket>().unwrap_err().to_string().contains("limit"));
    }
}
