//! The `quic` transport: a slot's write is a stream of its own, which the sink answers once the last
//! byte is in its slot. Unlike NIXL's writes, each of these is checked against the slots granted.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use kvferry::{ErrorKind, Result};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Slot;
use quinn::{Connection, RecvStream, SendStream};

use super::Link;
use super::loss::{self, broken};
use crate::protocol::{LinkId, Write};
use crate::server::Hub;
use crate::transport::Buffer;

/// A stream starts with its segment, slot and length, each a little-endian `u64`.
type Header = [[u8; 8]; 3];

pub async fn send(hub: Hub, link: Rc<Link>, from: Arc<Buffer>, write: Write) {
    let Some(connection) = link.connection.get() else { return };
    let outcome = async {
        let (mut stream, mut answer) = connection.open_bi().await.map_err(broken)?;
        let header: Header =
            [write.to.id.0, write.index.into(), write.len as u64].map(u64::to_le_bytes);
        stream.write_all(header.as_flattened()).await.map_err(broken)?;
        let bytes = from.view(write.from.index, write.len).ok_or_else(not_on_host)?;
        stream.write_chunk(bytes).await.map_err(broken)?;
        stream.finish().map_err(broken)?;
        let answer = answer.read_to_end(1).await.map_err(broken)?;
        if answer.is_empty() { Err(broken("the write was not confirmed")) } else { Ok(()) }
    };
    let outcome = outcome.await;
    // The link's own task reports a lost connection.
    if connection.close_reason().is_none() {
        hub.with(|core| core.written(Instant::now(), write.link, write.from, outcome));
    }
}

pub(super) async fn receive_all(
    hub: &Hub,
    link: LinkId,
    connection: &Connection,
) -> Result<Infallible> {
    loop {
        let streams = connection.accept_bi().await.map_err(broken)?;
        let (hub, connection) = (hub.clone(), connection.clone());
        tokio::task::spawn_local(async move {
            if let Err(error) = receive(&hub, link, streams).await
                && connection.close_reason().is_none()
            {
                loss::close(&connection, &error);
            }
        });
    }
}

async fn receive(hub: &Hub, link: LinkId, streams: (SendStream, RecvStream)) -> Result<()> {
    let ((mut answer, mut stream), mut header) = (streams, Header::default());
    stream.read_exact(header.as_flattened_mut()).await.map_err(broken)?;
    let [segment, index, len] = header.map(u64::from_le_bytes);
    let slot = Slot { segment: SegmentId(segment), index: index.try_into().unwrap_or(u32::MAX) };
    let (len, mut received) = (len as usize, 0);
    let misfit = || ErrorKind::Protocol.because("a write is not as long as it says");
    let mut chunks = [const { Bytes::new() }; 32];
    while let Some(count) = stream.read_chunks(&mut chunks).await.map_err(broken)? {
        let buffer = hub.granted(link, slot, len)?;
        let memory = buffer.host().ok_or_else(not_on_host)?;
        for chunk in chunks[..count].iter_mut().map(std::mem::take) {
            if chunk.len() > len - received {
                return Err(misfit());
            }
            memory.write_at(buffer.offset(slot.index) + received, &chunk)?;
            received += chunk.len();
        }
    }
    if received < len {
        return Err(misfit());
    }
    answer.write_all(&[1]).await.map_err(broken)?;
    answer.finish().map_err(broken)
}

fn not_on_host() -> kvferry::Error {
    ErrorKind::Transport.because("the quic transport needs a host ring")
}
