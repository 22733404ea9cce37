//! How an offer ends.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};

/// Why an offer ended. Whatever the reason, its blocks may be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum OfferEnd {
    /// Every decode rank has pulled it, or cancelled its pull.
    Released,
    /// Decode said that it will not pull.
    Declined,
    /// It was revoked or dropped, or its pool or client was closed.
    Revoked,
    /// Its lease ran out.
    Expired,
    /// The local agent died.
    AgentLost,
    /// The GPU work that was to fill it failed.
    DeviceFailed,
}

impl OfferEnd {
    /// What a pull is told.
    pub(crate) fn refusal(self) -> Error {
        let (kind, why) = match self {
            Self::Released => (ErrorKind::UsedUp, "is used up: every decode rank has released it"),
            Self::Declined => (ErrorKind::UsedUp, "was declined"),
            Self::Revoked => (ErrorKind::Revoked, "was revoked"),
            Self::Expired => (ErrorKind::Expired, "has expired: pull sooner, or renew its lease"),
            Self::AgentLost => (ErrorKind::SourceLost, "ended when its worker lost its agent"),
            Self::DeviceFailed => (ErrorKind::SourceLost, "ended when its worker's GPU failed"),
        };
        kind.because(format!("the offer {why}"))
    }
}

impl fmt::Display for OfferEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Released => "released",
            Self::Declined => "declined",
            Self::Revoked => "revoked",
            Self::Expired => "expired",
            Self::AgentLost => "agent_lost",
            Self::DeviceFailed => "device_failed",
        })
    }
}
