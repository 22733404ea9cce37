//! The control stream of a link, and the first frames on it.

use std::net::SocketAddr;

use kvferry::Result;
use kvferry_core::wire::Hello;
use kvferry_core::wire::codec::{Frames, push_frame};
use quinn::{RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::loss::broken;
use crate::protocol::negotiation::Agreement;
use crate::protocol::peer::{Greeting, Terms};

/// The incoming half of a control stream.
pub(super) struct Reader {
    stream: RecvStream,
    pub frames: Frames,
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

/// Which end of a link an agent is.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Sink,
    Source,
}

/// A control stream on which both sides have greeted.
pub(super) struct Greeted {
    pub send: SendStream,
    pub reader: Reader,
    /// The protocol that both sides have settled on.
    pub version: u16,
    /// The address in the other side's tickets.
    pub peer: SocketAddr,
    pub agreement: Agreement,
}

/// Both sides speak first. Hearing the other also shows that it has accepted this side's certificate.
pub(super) async fn exchange(
    (mut send, stream): (SendStream, RecvStream),
    side: Side,
    ours: Terms,
) -> Result<Greeted> {
    // Above the slots of the quic transport.
    send.set_priority(1).map_err(broken)?;
    let mut reader = Reader { stream, frames: Frames::default() };
    say(&mut send, &Hello::default()).await?;
    let version = Hello::default().negotiate(&reader.next().await?)?;
    let theirs: Terms = match version {
        1 => reader.next::<Greeting>().await?.into(),
        _ => {
            say(&mut send, &ours).await?;
            reader.next().await?
        }
    };
    let agreement = match side {
        Side::Sink => Agreement::between(&ours, &theirs)?,
        Side::Source => Agreement::between(&theirs, &ours)?,
    };
    if version == 1 {
        // Such an agent has one transport, and insists on hearing the same.
        say(&mut send, &Greeting { address: ours.address, transport: agreement.transports[0] })
            .await?;
    }
    Ok(Greeted { send, reader, version, peer: theirs.address, agreement })
}

async fn say(send: &mut SendStream, message: &impl Serialize) -> Result<()> {
    let mut bytes = Vec::new();
    push_frame(message, &mut bytes);
    send.write_all(&bytes).await.map_err(broken)
}
