//! Small writes, which travel among the messages of their link or rail. Messages keep their order, so
//! such a write is as good as done for whatever is sent after it, which saves a round trip.

use kvferry::{ErrorKind, Result};
use kvferry_core::wire::local::Slot;

use super::buffer::Buffer;
use crate::protocol::peer::ToSink;
use crate::protocol::{LinkId, Write, limits};

/// Whether the write is small enough, and is between host rings.
pub(super) fn fits(write: &Write, from: &Buffer) -> bool {
    let to_host = write.to.nixl.as_ref().is_none_or(|access| access.device.is_none());
    write.link != LinkId::LOCAL
        && write.len <= limits::CARRIED_BYTES
        && to_host
        && from.is_on_host()
}

pub(super) fn message(write: &Write, from: &Buffer) -> Result<ToSink> {
    let mut bytes = vec![0; write.len];
    from.read(write.from.index, 0, &mut bytes)?;
    Ok(ToSink::Carry { slot: Slot { segment: write.to.id, index: write.index }, bytes })
}

pub(super) fn store(into: &Buffer, slot: Slot, bytes: &[u8]) -> Result<()> {
    into.write(slot.index, 0, bytes)
        .map_err(|_| ErrorKind::Protocol.because("carried bytes fit no host slot"))
}
