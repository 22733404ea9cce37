//! The `quic` transport: a slot's write is a stream of its own, which the sink answers once the last
//! byte is in its slot. Unlike NIXL's writes, each of these is checked against the slots granted.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use kvferry::{ErrorKind, Result};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Slot;
use quinn::{Connection, RecvStream, SendStream};

use super::pieces::{PIECE_BYTES, Pieces};
use crate::control::loss::{self, broken};
use crate::planes::buffer::Buffer;
use crate::planes::plane::{Done, Front};
use crate::protocol::{LinkId, Write};

/// A stream starts with its segment, slot and length, each a little-endian `u64`.
type Header = [[u8; 8]; 3];

fn header(slot: Slot, len: usize) -> Header {
    [slot.segment.0, slot.index.into(), len as u64].map(u64::to_le_bytes)
}

pub(super) async fn send(
    front: Rc<dyn Front>,
    connection: Connection,
    pieces: Pieces,
    from: Arc<Buffer>,
    write: Write,
) {
    let outcome = async {
        let (mut stream, mut answer) = connection.open_bi().await.map_err(broken)?;
        let header = header(Slot { segment: write.to.id, index: write.index }, write.len);
        stream.write_all(header.as_flattened()).await.map_err(broken)?;
        for offset in (0..write.len).step_by(PIECE_BYTES) {
            let len = PIECE_BYTES.min(write.len - offset);
            let piece = pieces.copy(&from, write.from.index, offset, len)?;
            stream.write_chunk(piece).await.map_err(broken)?;
        }
        stream.finish().map_err(broken)?;
        let answer = answer.read_to_end(1).await.map_err(broken)?;
        if answer.is_empty() { Err(broken("the write was not confirmed")) } else { Ok(()) }
    };
    let outcome = outcome.await;
    // The link's own task reports a lost connection.
    if connection.close_reason().is_none() {
        front.report(Done::Written(write.link, write.from, outcome));
    }
}

/// Takes the source's writes until the connection ends.
pub(super) async fn receive_all(front: Rc<dyn Front>, link: LinkId, connection: Connection) {
    while let Ok(streams) = connection.accept_bi().await {
        let (front, connection) = (front.clone(), connection.clone());
        tokio::task::spawn_local(async move {
            if let Err(error) = receive(&*front, link, streams).await
                && connection.close_reason().is_none()
            {
                loss::close(&connection, &error);
            }
        });
    }
}

async fn receive(front: &dyn Front, link: LinkId, streams: (SendStream, RecvStream)) -> Result<()> {
    let ((mut answer, mut stream), mut header) = (streams, Header::default());
    stream.read_exact(header.as_flattened_mut()).await.map_err(broken)?;
    let [segment, index, len] = header.map(u64::from_le_bytes);
    let slot = Slot { segment: SegmentId(segment), index: index.try_into().unwrap_or(u32::MAX) };
    let (len, mut received) = (len as usize, 0);
    let misfit = || ErrorKind::Protocol.because("a write is not as long as it says");
    let mut chunks = [const { Bytes::new() }; 32];
    while let Some(count) = stream.read_chunks(&mut chunks).await.map_err(broken)? {
        let buffer = front.granted(link, slot, len)?;
        for chunk in chunks[..count].iter_mut().map(std::mem::take) {
            if chunk.len() > len - received {
                return Err(misfit());
            }
            buffer.write(slot.index, received, &chunk)?;
            received += chunk.len();
        }
    }
    if received < len {
        return Err(misfit());
    }
    answer.write_all(&[1]).await.map_err(broken)?;
    answer.finish().map_err(broken)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Released agents read this, so it never changes.
    #[test]
    fn a_streams_header_keeps_its_form() {
        let header = header(Slot { segment: SegmentId(0x0102), index: 3 }, 0x04_0506);
        assert_eq!(
            header.as_flattened(),
            b"\x02\x01\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x06\x05\x04\0\0\0\0\0"
        );
    }
}
