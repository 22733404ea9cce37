//! Keys, pool addresses and tickets, and their printed forms.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{PoolId, RequestId, codec};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::geometry::{Context, Layout, Shard};
use crate::limits;

/// Names one offer of a pool. Whoever knows it can pull the offer, so it must be unguessable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Key {
    bytes: [u8; 16],
    /// Only a ticket's printed form has it.
    #[serde(skip)]
    derived: bool,
}

impl Key {
    /// The key for `secret`. A scheduler gives one secret to the offers of all its ranks, and can
    /// then name them with [`ticket`] before they exist. A pool takes each such key once.
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self { bytes: digest(secret.as_ref()), derived: false }
    }

    /// A key from the operating system's random source.
    pub fn random() -> Self {
        Self { bytes: random(), derived: false }
    }

    /// The key of a request that prefill and decode both know by `request_id`, which an API client may
    /// have chosen. Nobody can work it out without the cluster's `secret`, of at least 16 random bytes.
    ///
    /// The key can be used again once its offer has ended, as when a router retries under the same id.
    /// Two prompts can therefore meet under one key, so its offers must have a fingerprint.
    ///
    /// Derive it in each process that needs it. A serialised key comes back as one for a single use.
    pub fn derive(secret: impl AsRef<[u8]>, request_id: impl AsRef<[u8]>) -> Result<Self> {
        let (secret, id) = (secret.as_ref(), request_id.as_ref());
        ensure!(
            secret.len() >= limits::SECRET_BYTES,
            InvalidArgument,
            "a secret of {} bytes could be guessed; give at least {} random bytes",
            secret.len(),
            limits::SECRET_BYTES
        );
        ensure!(
            (1..=limits::NAME_BYTES).contains(&id.len()),
            InvalidArgument,
            "a request_id of {} bytes is out of range: give 1 to {}",
            id.len(),
            limits::NAME_BYTES
        );
        let mut mac = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, secret));
        mac.update(b"kvferry offer key\0");
        mac.update(id);
        let tag = mac.sign();
        Ok(Self { bytes: std::array::from_fn(|index| tag.as_ref()[index]), derived: true })
    }

    /// The key as it crosses the wire, and whether it may be used again.
    pub(crate) fn split(self) -> (Self, bool) {
        (Self { derived: false, ..self }, self.derived)
    }

    pub(crate) fn request(self) -> RequestId {
        RequestId(u64::from_le_bytes(digest(&self.bytes)))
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
    /// Only the printed form has it. A pull that lacks it is refused by the pool.
    #[serde(skip)]
    pub(crate) context: Context,
}

/// The ticket of the offer that the pool at `address` makes, or will make, under `key`.
pub fn ticket(address: &PoolAddress, key: &Key) -> String {
    ticket_from(address, key, 0)
}

/// As [`ticket`], for an offer that starts at `first_token`. A pull needs to be told that only when it
/// puts a sequence together from several offers.
pub fn ticket_from(address: &PoolAddress, key: &Key, first_token: usize) -> String {
    let ticket = Ticket { address: address.clone(), key: *key, first_token };
    TICKET
        .print(&ticket, Supplement { context: address.context, first_token, derived: key.derived })
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub address: PoolAddress,
    pub key: Key,
    #[serde(skip)]
    pub first_token: usize,
}

/// What format 2 adds. Format 1 is printed wherever it will do, since every release reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Supplement {
    context: Context,
    first_token: usize,
    derived: bool,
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
        tickets.sort_by_key(|ticket| (ticket.address.pool, ticket.key, ticket.first_token));
        tickets.dedup();
        Ok(tickets)
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (ticket, Supplement { first_token, derived, .. }) =
            TICKET.parse(text, |ticket: &mut Self| &mut ticket.address)?;
        Ok(Self { first_token, key: Key { derived, ..ticket.key }, ..ticket })
    }
}

/// Only the library makes an address, so this is no method of the exported type.
pub fn pool_address(agent: SocketAddr, pool: PoolId, place: &Place) -> PoolAddress {
    PoolAddress { agent, pool, shard: place.shard.clone(), context: place.context }
}

/// What an address says of a pool's place in its model.
#[derive(Clone, Debug)]
pub struct Place {
    pub shard: Shard,
    context: Context,
}

impl Place {
    pub fn of(layout: &Layout) -> Self {
        Self { shard: layout.shard.clone(), context: layout.context }
    }
}

impl fmt::Display for PoolAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &ADDRESS.print(self, Supplement { context: self.context, ..Supplement::default() }),
        )
    }
}

impl FromStr for PoolAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(ADDRESS.parse(text, |address| address)?.0)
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
const NEWEST: u16 = 2;

impl Form {
    fn print(&self, value: &impl Serialize, supplement: Supplement) -> String {
        let (version, mut bytes) = match supplement == Supplement::default() {
            true => (1, codec::encode(value)),
            false => (2, codec::encode(&(value, supplement))),
        };
        bytes.extend(crc(&bytes));
        format!("{}{version}_{}", self.prefix, URL_SAFE_NO_PAD.encode(bytes))
    }

    /// Errors never quote the text, which may hold a key.
    fn parse<T: DeserializeOwned>(
        &self,
        text: &str,
        address: fn(&mut T) -> &mut PoolAddress,
    ) -> Result<(T, Supplement)> {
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
            .ok_or_else(|| {
                malformed(&format!("it does not start with {prefix}1_ or {prefix}2_"))
            })?;
        ensure!(
            (1..=NEWEST).contains(&version),
            Incompatible,
            "the {noun} has format {version}, and kvferry {} reads formats 1 to {NEWEST}; upgrade \
             this worker",
            env!("CARGO_PKG_VERSION")
        );
        URL_SAFE_NO_PAD
            .decode(body)
            .ok()
            .and_then(|bytes| {
                let (value, check) = bytes.split_last_chunk()?;
                let (mut value, supplement) = match version {
                    _ if crc(value) != *check => return None,
                    1 => (codec::decode(value).ok()?, Supplement::default()),
                    _ => codec::decode(value).ok()?,
                };
                let (address, Supplement { context, first_token, .. }) =
                    (address(&mut value), supplement);
                address.context = context;
                let sound = address.shard.check().is_ok() && context.fits(address.shard.tp_size);
                (sound && first_token <= limits::TOKENS).then_some((value, supplement))
            })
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
        let (pool, context) = (PoolId(u64::MAX), Context::default());
        Ticket {
            address: PoolAddress { agent, pool, shard, context },
            key: Key::new("k"),
            first_token: 0,
        }
    }

    #[test]
    fn a_later_start_or_context_parallelism_takes_format_2() {
        let (mut sample, context) = (sample(), Context { size: 2, interleave: Some(16) });
        assert!(ticket(&sample.address, &sample.key).starts_with("kvf1_"));
        for change in [(Context::default(), 48), (context, 0), (context, 48)] {
            (sample.address.context, sample.first_token) = change;
            let text = ticket_from(&sample.address, &sample.key, sample.first_token);
            assert!(text.starts_with("kvf2_"));
            assert_eq!(text.parse(), Ok(sample.clone()));
            assert_eq!(sample.address.to_string().parse(), Ok(sample.address.clone()));
        }
        sample.address.context.size = 3;
        assert!(ticket(&sample.address, &sample.key).parse::<Ticket>().is_err());
    }

    #[test]
    fn a_derived_key_depends_on_both_the_secret_and_the_id() {
        let key = |secret: &str, id: &str| Key::derive(secret.repeat(16), id);
        assert_eq!(key("a", "1"), key("a", "1"));
        let sample = Ticket { key: key("a", "1").unwrap(), ..sample() };
        assert_eq!(ticket(&sample.address, &sample.key).parse(), Ok(sample));
        assert!(key("a", "1") != key("a", "2") && key("a", "1") != key("b", "1"));
        for refused in [key("", "1"), key("a", ""), key("a", &"x".repeat(257))] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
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
        assert_eq!("kvf3_AAAA".parse::<Ticket>().unwrap_err().kind(), ErrorKind::Incompatible);
        assert!("A".repeat(1 << 20).parse::<Ticket>().unwrap_err().to_string().contains("limit"));
    }
}
