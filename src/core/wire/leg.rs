//! What two workers' libraries say to each other. Agents carry it unread, as a [`Payload`].

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::codec;
use crate::error::{ErrorKind, Result};
use crate::geometry::{Shard, Span, Spec, Want, Whereabouts};
use crate::wire::ticket::{Key, digest};

/// Each payload starts with the oldest version that a library must speak to act on it. Any other
/// refuses it as incompatible, or drops it if it is a notice. Version 2 has none of its own.
const VERSIONS: [u8; 2] = [1, 3];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Payload {
    pub fn new(message: &impl Serialize) -> Self {
        Self(codec::encode(&(VERSIONS[0], message)))
    }

    /// A message that an older library must refuse, since it would misread it.
    pub fn of_version_3(message: &impl Serialize) -> Self {
        Self(codec::encode(&(VERSIONS[1], message)))
    }

    pub fn is_of_version_3(&self) -> bool {
        self.0.first() == Some(&VERSIONS[1])
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        match self.0.split_first() {
            Some((version, message)) if VERSIONS.contains(version) => codec::decode(message),
            Some((version, _)) => Err(ErrorKind::Incompatible.because(format!(
                "one worker's library speaks protocol {version} and the other's, kvferry {}, speaks \
                 {}; upgrade the older one",
                env!("CARGO_PKG_VERSION"),
                VERSIONS[1]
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
    /// One for each group of the pulling pool, and then the [`Rider`](super::rider::Rider) if any.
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

    // Version 3, in answer to a request that has a rider.
    Accepted(Acceptance),
    /// Answers a [`Fetch`](super::rider::Fetch).
    Piece {
        attachment: Seal,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acceptance {
    pub offered_tokens: usize,
    pub on_device: bool,
    pub direct: Option<Whereabouts>,
    /// Tells the offer from a later one under its key.
    pub offer: u64,
    /// `None` if the offer's last step may yet bring one.
    pub attachment: Option<Seal>,
    pub request_id: Option<String>,
}

/// An attachment's length, which is 0 if there is none, and its checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub len: usize,
    pub checksum: u64,
}

impl Seal {
    pub fn of(bytes: &[u8]) -> Self {
        let checksum = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes);
        Self { len: bytes.len(), checksum }
    }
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

    // Version 3.
    /// `Expect` and `Release` in one, for a pull that only a library of version 3 can serve.
    Done {
        reader: ReaderId,
        rank: Shard,
        /// A bit for each of the model's layers that the reader will never want.
        #[serde(with = "serde_bytes")]
        unwanted: Vec<u8>,
        fingerprint: [u8; 16],
        /// Whether the pull has succeeded without this offer, which may then be yet to come.
        unneeded: bool,
    },
    /// `Decline`, for one reader.
    DeclineAs(ReaderId),
}

/// The first bytes of the SHA-256 of a reader's name. All pulls that name none are one reader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReaderId(Option<[u8; 16]>);

impl ReaderId {
    pub fn new(name: Option<&str>) -> Self {
        Self(name.map(|name| digest(name.as_bytes())))
    }
}
