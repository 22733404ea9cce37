//! The errors for a message that breaks the protocol, and for a request that passes a limit.

use kvferry::{Error, ErrorKind, Result};
use kvferry_core::limits;

/// The error for which a worker or a peer is cut off.
pub(super) fn violation(what: &str) -> Error {
    ErrorKind::Protocol.because(format!("the protocol was broken: {what}"))
}

pub(super) fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(violation(otherwise)) }
}

/// Refuses a request that would pass a limit, unless there is `room`.
pub(super) fn within(room: bool, most: usize, what: &str) -> Result<()> {
    let refusal = || ErrorKind::Limit.because(format!("the limit is {most} {what}; retry"));
    room.then_some(()).ok_or_else(refusal)
}

/// What is relayed must fit the next hop's frame, or that hop would blame this agent.
pub(super) fn relayable(bytes: usize) -> Result<()> {
    require(bytes <= limits::PAYLOAD_BYTES, "a message is too large to relay")
}
