//! What two workers say to each other on a channel. [`sockets`](crate::sockets) puts it on the wire.

use serde::{Deserialize, Serialize};

use super::LegId;
use super::leg::Payload;
use super::local::{Chunk, Open};
use crate::error::Error;

/// The start of a frame. If it has `data`, that many bytes of a cache follow it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub messages: Vec<Message>,
    pub data: Option<Data>,
}

/// Legs go by the pulling worker's names for them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    // From the pulling worker.
    Open { leg: LegId, open: Open },
    Start { leg: LegId },
    Close { leg: LegId },

    // From the offering worker.
    Reply { leg: LegId, reply: Payload },
    Refuse { leg: LegId, error: Error },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Data {
    pub leg: LegId,
    /// The leg's reply again, since this frame may overtake it on another of the channel's connections.
    pub reply: Payload,
    pub chunk: Chunk,
}
