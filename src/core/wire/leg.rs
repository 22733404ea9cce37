//! What two workers' libraries say to each other. Agents carry it unread, as a [`Payload`].

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::codec;
use crate::error::{ErrorKind, Result};
use crate::geometry::{Shard, Span, Spec, Want, Whereabouts};
use crate::wire::ticket::Key;

/// Each payload starts with the oldest version in which its message exists. A library may send a newer
/// one only on a channel, whose [version](super::channel::Connection::version) both workers speak.
/// A notice needs no such care, since one that cannot be read is dropped.
const VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Payload {
    pub fn new(message: &impl Serialize) -> Self {
        Self(codec::encode(&(VERSION, message)))
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        match self.0.split_first() {
            Some((&VERSION, message)) => codec::decode(message),
            Some((version, _)) => Err(ErrorKind::Incompatible.because(format!(
                "one worker's library speaks protocol {version} and the other's, kvferry {}, speaks \
                 {VERSION}; upgrade the older one",
                env!("CARGO_PKG_VERSION")
            ))),
            None => Err(ErrorKind::Protocol.because("an empty message")),
        }
    }
}

/// Opens a leg.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub key: Key,
    #[serde(with = "serde_bytes")]
    pub fingerprint: Vec<u8>,
    pub skip_tokens: usize,
    /// `None` asks for all that the offer has.
    pub tokens: Option<usize>,
    /// One for each group of the pulling pool.
    pub specs: Vec<Spec>,
    pub wants: Vec<Want>,
    /// Whether the pulling pool is on a GPU, which decides the checksum.
    pub on_device: bool,
    /// Whether the pulling pool can take the direct path.
    pub direct: bool,
    /// Seeds the checksums, so that no other leg's slot can pass for one of this leg's.
    pub seed: u64,
}

/// From the offering library to the pulling one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Accept {
        offered_tokens: usize,
        on_device: bool,
        direct: Option<Whereabouts>,
    },
    /// Answers [`Question::Confirm`]: the lease has held until now.
    Confirmed,
}

/// From the pulling library to the offering one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// Sent after the direct path's last read.
    Confirm,
}

/// What a slot holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    pub spans: Vec<Span>,
    pub checksum: u64,
}

/// Word about an offer that needs no answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub key: Key,
    pub news: News,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum News {
    /// This decode rank is done with the offer. It may repeat.
    Release(Shard),
    Decline,
    /// Clocks differ between machines, so only durations cross the wire.
    Renew(Duration),
    /// Goes before a `Release` whose pull has not had its fingerprint checked against this offer, and
    /// voids it if the two differ. The first release drops a notice that it cannot read.
    Expect {
        rank: Shard,
        /// The first bytes of the SHA-256 of the pull's fingerprint.
        fingerprint: [u8; 16],
    },
}
