//! The control stream of a link, and the first frames on it.

use kvferry::{ErrorKind, Result};
use kvferry_core::wire::Hello;
use kvferry_core::wire::codec::{Frames, push_frame};
use quinn::{RecvStream, SendStream};
use serde::de::DeserializeOwned;

use super::loss::broken;
use crate::protocol::peer::Greeting;

/// The incoming half of a control stream.
pub(super) struct Reader {
    stream: RecvStream,
    pub frames: Frames,
    /// The protocol that both sides have settled on.
    pub version: u16,
}

impl Reader {
    /// Waits for more bytes. Cancel safe.
    pub async fn fill(&mut self) -> Result<()> {
        let chunk = self.stream.read_chunk(usize::MAX, true).await.map_err(broken)?;
        self.frames.extend(&chunk.ok_or_else(|| broken("it has ended"))?.bytes);
        Ok(())
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            match self.frames.pop()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            }
        }
    }
}

/// Both sides speak first. Hearing the other also shows that it has accepted this side's certificate.
pub(super) async fn exchange(
    (mut send, stream): (SendStream, RecvStream),
    ours: &Greeting,
) -> Result<(SendStream, Reader, Greeting)> {
    // Above the slots of the quic transport.
    send.set_priority(1).map_err(broken)?;
    let mut bytes = Vec::new();
    push_frame(&Hello::default(), &mut bytes);
    push_frame(ours, &mut bytes);
    send.write_all(&bytes).await.map_err(broken)?;

    let mut reader = Reader { stream, frames: Frames::default(), version: 0 };
    reader.version = Hello::default().negotiate(&reader.next().await?)?;
    let theirs: Greeting = reader.next().await?;
    if theirs.transport != ours.transport {
        return Err(ErrorKind::Incompatible.because(format!(
            "no transport in common: {} uses {} and {} uses {}; start both with the same --transport",
            ours.address, ours.transport, theirs.address, theirs.transport
        )));
    }
    Ok((send, reader, theirs))
}
