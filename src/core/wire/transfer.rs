//! What a worker tells its agent of single transfers, so that an operator can follow a request.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{OfferEnd, RequestId};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::limits::NAME_BYTES;

/// How two agents move bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// NIXL over RDMA verbs, and CUDA IPC within a node.
    Rdma,
    /// NIXL over TCP, and CUDA IPC within a node.
    Tcp,
    /// The agents' own encrypted connection.
    Quic,
    /// TLS 1.3 over TCP, from worker to worker.
    Tls,
    /// TCP from worker to worker, authenticated like `Tls` but not encrypted.
    Plain,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
            Self::Quic => "quic",
            Self::Tls => "tls",
            Self::Plain => "plain",
        })
    }
}

/// What a caller knows its request by. Both parts may be an API client's words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub request_id: Option<String>,
    /// A W3C `traceparent` header.
    pub traceparent: Option<String>,
}

impl Label {
    pub fn check(&self) -> Result<()> {
        check_name("request_id", self.request_id.as_deref())?;
        check_name("traceparent", self.traceparent.as_deref())
    }

    /// This label, with what it lacks taken from the other side's. The other's id is returned too if
    /// it is a different one.
    pub fn beside(&self, other: &Self) -> (Self, Option<String>) {
        let request_id = self.request_id.clone().or_else(|| other.request_id.clone());
        let traceparent = self.traceparent.clone().or_else(|| other.traceparent.clone());
        let theirs = other.request_id.clone().filter(|_| other.request_id != request_id);
        (Self { request_id, traceparent }, theirs)
    }
}

pub fn check_name(what: &str, name: Option<&str>) -> Result<()> {
    let len = name.map_or(0, str::len);
    ensure!(
        len <= NAME_BYTES,
        InvalidArgument,
        "a {what} of {len} bytes is past the limit of {NAME_BYTES}; shorten it, or pass a hash"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Pull,
    /// One leg of a peer's pull, at its source.
    Send,
    /// An offer as a whole.
    Offer,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pull => "pull",
            Self::Send => "send",
            Self::Offer => "offer",
        }
    }
}

/// A transfer as it stands now, or stood at its end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub side: Side,
    /// Stands for the offer's key, and so is the same on both sides.
    pub key: RequestId,
    pub label: Label,
    /// The other side's id for the request, if it differs.
    pub peer_request_id: Option<String>,
    pub reader: Option<String>,
    /// The other side's agent. Of a pull's several, one that has failed it or has yet to answer, if any.
    pub peer: Option<SocketAddr>,
    /// `None` where only the agent knows.
    pub transport: Option<Transport>,
    pub bytes: u64,
    /// `None` until the offers have been found.
    pub total_bytes: Option<u64>,
    pub times: Times,
}

impl Transfer {
    pub fn check(&self) -> Result<()> {
        check_name("request_id", self.peer_request_id.as_deref())?;
        check_name("reader", self.reader.as_deref())?;
        self.label.check()
    }
}

/// Where a transfer's time went. The three add up to its age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    /// Until the pull and its offers had met.
    pub meeting: Duration,
    /// From then until the first bytes: prefill's computing, and the queue at the source.
    pub waiting: Duration,
    /// From the first bytes on.
    pub moving: Duration,
}

impl Times {
    /// It saturates, as a worker may report anything.
    pub fn total(self) -> Duration {
        self.meeting.saturating_add(self.waiting).saturating_add(self.moving)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Failed(Error),
    Offer(OfferEnd),
}

impl Outcome {
    /// `done`, an error's kind, or how an offer ended.
    pub fn name(&self) -> String {
        match self {
            Self::Done => "done".into(),
            Self::Failed(error) => error.kind().name().into(),
            Self::Offer(end) => end.to_string(),
        }
    }

    /// A caller that gives a request up has not met a failure.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Done => false,
            Self::Failed(error) => error.kind() != ErrorKind::Cancelled,
            Self::Offer(end) => matches!(end, OfferEnd::Expired | OfferEnd::DeviceFailed),
        }
    }
}

/// A worker's open transfers, the oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub transfers: Vec<Transfer>,
    /// How many more there are.
    pub omitted: u64,
}
