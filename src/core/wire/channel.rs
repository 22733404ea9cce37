//! A channel, as a worker and its agent speak of it: the TCP connections between one pulling worker
//! and one offering pool, over which the `tls` and `plain` transports run. Agents make and watch
//! channels, and the two workers send everything about their pulls on them.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{ChannelId, PoolId};

/// One TCP connection, authenticated, with no byte of it unread. Its socket is the next descriptor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    pub channel: ChannelId,
    pub role: Role,
    /// The newest version that both workers speak.
    pub version: u16,
    /// `None` for `plain`.
    pub keys: Option<Keys>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Pulling { agent: SocketAddr, source: PoolId },
    Offering { pool: PoolId },
}

/// What TLS 1.3's record layer needs to go on from the agents' handshake. They protect this
/// connection alone: the node's own key never leaves the agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub cipher: Cipher,
    pub send: TrafficKey,
    pub receive: TrafficKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cipher {
    Aes128Gcm,
    Aes256Gcm,
    ChaCha20Poly1305,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrafficKey {
    /// The application traffic secret, from which this key and those after it are derived.
    #[serde(with = "serde_bytes")]
    pub secret: Vec<u8>,
    /// The number of the next record.
    pub sequence: u64,
}

impl fmt::Debug for TrafficKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrafficKey").finish_non_exhaustive()
    }
}

/// What a channel has done since its last report, for status and the metrics.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Payload bytes.
    pub bytes: u64,
    /// How many legs it has now.
    pub legs: u32,
    /// Why legs were refused, on either side.
    pub failures: Vec<crate::error::ErrorKind>,
}
