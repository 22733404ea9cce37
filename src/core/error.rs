//! The error type of offers and pulls. Its kinds are chosen so that the caller can tell what to do
//! next: retry, recompute the cache, or fix the request.

use serde::{Deserialize, Serialize};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call, an offer or a pull failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What to do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Remedy {
    /// The same call may succeed. A failed pull releases nothing, so its tickets are still good.
    Retry,
    /// The KV cache cannot be had from these tickets: compute it again.
    Recompute,
    /// The call or the deployment is wrong, and will fail again until it is changed.
    FixRequest,
}

macro_rules! error_kinds {
    ($($(#[$doc:meta])* $kind:ident = $code:literal, $name:literal, $remedy:ident;)*) => {
        /// The cause of an [`Error`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(from = "u16", into = "u16")]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind,)*
        }

        impl ErrorKind {
            /// A stable name in snake case, for logs and metric labels.
            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }

            /// What to do about an error of this kind.
            pub fn remedy(self) -> Remedy {
                match self { $(Self::$kind => Remedy::$remedy,)* }
            }
        }

        #[doc(hidden)]
        impl From<ErrorKind> for u16 {
            fn from(kind: ErrorKind) -> u16 {
                match kind { $(ErrorKind::$kind => $code,)* }
            }
        }

        #[doc(hidden)]
        impl From<u16> for ErrorKind {
            fn from(code: u16) -> Self {
                match code { $($code => Self::$kind,)* _ => Self::Other }
            }
        }
    };
}

// The numbers cross the wire. Add new ones; never change one.
error_kinds! {
    /// A cause that a newer peer knows and this version does not.
    Other = 0, "other", Recompute;
    /// An argument is out of range, or contradicts another.
    InvalidArgument = 1, "invalid_argument", FixRequest;
    /// A ticket or pool address is malformed or too long.
    InvalidTicket = 2, "invalid_ticket", FixRequest;
    /// A block table is too short, is out of range, has a hole or repeats a destination block.
    InvalidBlocks = 3, "invalid_blocks", FixRequest;
    /// A pool's planes, groups or sharding do not describe a KV cache.
    InvalidLayout = 4, "invalid_layout", FixRequest;
    /// The two pools hold different models, element types or opaque layouts.
    PoolMismatch = 5, "pool_mismatch", FixRequest;
    /// The tickets leave a head, layer or group of the pulling pool without a source.
    Uncovered = 6, "uncovered", FixRequest;
    /// The offer was made under another fingerprint.
    FingerprintMismatch = 7, "fingerprint_mismatch", Recompute;
    /// The offer does not hold the requested tokens, or the tickets' offers differ in length.
    TokenMismatch = 8, "token_mismatch", Recompute;
    /// No offer has the ticket's key.
    UnknownOffer = 9, "unknown_offer", Recompute;
    /// The offer's lease ran out.
    Expired = 10, "expired", Recompute;
    /// The offering worker revoked the offer.
    Revoked = 11, "revoked", Recompute;
    /// Every decode rank has released the offer, or one has declined it.
    UsedUp = 12, "used_up", Recompute;
    /// The offering worker died, froze or dropped its pool.
    SourceLost = 13, "source_lost", Recompute;
    /// The pull was cancelled.
    Cancelled = 14, "cancelled", Recompute;
    /// The pull did not finish within its timeout, and has ended.
    TimedOut = 15, "timed_out", Retry;
    /// A wait ran out of time. The offer or pull goes on, and still holds its blocks.
    WaitTimedOut = 16, "wait_timed_out", Retry;
    /// The local agent is absent, dead, frozen or shutting down.
    AgentUnavailable = 17, "agent_unavailable", Retry;
    /// The offering worker's agent cannot be reached, or stopped answering.
    PeerUnavailable = 18, "peer_unavailable", Retry;
    /// The two agents do not accept each other, or the ticket's address may not be dialled.
    PeerRefused = 19, "peer_refused", FixRequest;
    /// The two sides have no protocol version or transport in common.
    Incompatible = 20, "incompatible", FixRequest;
    /// The transport failed to move the bytes.
    Transport = 21, "transport", Retry;
    /// The bytes that arrived are not the bytes that were sent.
    Corrupt = 22, "corrupt", Retry;
    /// A documented limit was reached.
    Limit = 23, "limit", Retry;
    /// Memory could not be allocated or mapped, or CUDA failed.
    Memory = 24, "memory", Recompute;
    /// The other side broke the protocol.
    Protocol = 25, "protocol", Recompute;
    /// The client was closed, or belongs to the parent of a forked process.
    Closed = 26, "closed", FixRequest;
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether to retry, recompute or fix the request.
    pub fn remedy(&self) -> Remedy {
        self.kind.remedy()
    }
}

impl ErrorKind {
    /// An error of this kind. The message names the cause and, where there is one, the remedy.
    #[doc(hidden)]
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

/// Returns an error of the given kind, with a formatted message, unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::ErrorKind::$kind.because(format!($($message)+)));
        }
    };
}
pub use ensure;
