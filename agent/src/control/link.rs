//! One connection to another agent, from its handshake to its end.

use std::cell::{OnceCell, RefCell};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result};
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::codec::push_frame;
use quinn::{Connection, Incoming, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::greeting::{self, Reader};
use super::loss::{self, Loss, broken};
use super::{Control, bulk};
use crate::identity::SERVER_NAME;
use crate::protocol::{Core, LinkId};
use crate::server::Hub;

/// The sending end of a link. It takes messages while the link is still being dialled.
#[derive(Default)]
pub struct Link {
    pub(super) connection: OnceCell<Connection>,
    unsent: RefCell<Vec<u8>>,
    wake: Notify,
}

impl Link {
    /// Returns how many bytes are waiting.
    pub fn push(&self, message: &impl Serialize) -> usize {
        let mut unsent = self.unsent.borrow_mut();
        push_frame(message, &mut unsent);
        self.wake.notify_one();
        unsent.len()
    }

    pub fn close(&self, error: &Error) {
        self.connection.get().inspect(|connection| loss::close(connection, error));
    }
}

/// Makes the link, and runs it as the pulling side.
pub async fn dial(control: Rc<Control>, hub: Hub, id: LinkId, link: Rc<Link>, peer: SocketAddr) {
    let connect = async {
        let connecting = control.endpoint.connect_with(control.client_config(), peer, SERVER_NAME);
        let connecting = connecting.map_err(|cause| {
            let why = format!("cannot dial {peer} from {}: {cause}", control.greeting.address);
            Loss { error: ErrorKind::PeerRefused.because(why), refused: false }
        })?;
        let connection = connecting.await.map_err(|cause| Loss::of(peer, &cause))?;
        let streams = connection.open_bi().await.map_err(|cause| Loss::of(peer, &cause))?;
        let greeted = async {
            let (send, mut reader, _) = greeting::exchange(streams, &control.greeting).await?;
            if reader.version >= 2 {
                let source = reader.next().await?;
                hub.with(|core| core.introduced(id, source));
            }
            Ok((send, reader))
        };
        let (send, reader) =
            greeted.await.map_err(|error| Loss::closing(&connection, peer, error))?;
        Ok((connection, send, reader))
    };
    let loss = match timeout(SILENCE, connect).await.unwrap_or_else(|_| Err(Loss::silent(peer))) {
        Ok((connection, send, reader)) if hub.has_link(id) => {
            let connection = link.connection.get_or_init(|| connection);
            tracing::debug!(%peer, link = id.0, "connected");
            hub.with(|core| core.link_up(Instant::now(), id));
            let Err(error) = tokio::select! {
                biased;
                ended = run(&hub, id, &link, (send, reader), Core::handle_source) => ended,
                ended = bulk::receive_all(&hub, id, connection) => ended,
            };
            Loss::closing(connection, peer, error)
        }
        Ok(_) => return,
        Err(loss) => loss,
    };
    end(&hub, id, &loss);
}

/// Finishes a caller's handshake, and runs its link as the offering side.
pub(super) async fn answer(control: Rc<Control>, hub: Hub, incoming: Incoming) {
    let caller = incoming.remote_address();
    let accept = async {
        let connection = incoming.await.map_err(|cause| Loss::of(caller, &cause))?;
        let streams = connection.accept_bi().await.map_err(|cause| Loss::of(caller, &cause))?;
        let greeted = greeting::exchange(streams, &control.greeting).await;
        Ok((greeted.map_err(|error| Loss::closing(&connection, caller, error))?, connection))
    };
    let accepted = timeout(SILENCE, accept).await.unwrap_or_else(|_| Err(Loss::silent(caller)));
    control.handshakes.set(control.handshakes.get() - 1);
    let ((send, reader, greeting), connection) = match accepted {
        Ok(accepted) => accepted,
        Err(loss) => return control.complain(&loss.error),
    };
    let Some((id, link)) = hub.accept_link(greeting.address) else {
        return loss::close(&connection, &ErrorKind::Limit.because("it has too many peers"));
    };
    let connection = link.connection.get_or_init(|| connection);
    if reader.version >= 2 {
        link.push(&hub.with(|core| core.introduce(id)));
    }
    tracing::debug!(peer = %greeting.address, link = id.0, "accepted");
    let Err(error) = run(&hub, id, &link, (send, reader), Core::handle_sink).await;
    end(&hub, id, &Loss::closing(connection, greeting.address, error));
}

async fn run<T: DeserializeOwned>(
    hub: &Hub,
    id: LinkId,
    link: &Link,
    (mut send, mut reader): (SendStream, Reader),
    handle: fn(&mut Core, Instant, LinkId, T),
) -> Result<Infallible> {
    let read = async {
        loop {
            hub.with(|core| {
                let now = Instant::now();
                while let Some(message) = reader.frames.pop()? {
                    handle(core, now, id, message);
                }
                Result::<_>::Ok(())
            })?;
            reader.fill().await?;
            tokio::task::consume_budget().await;
        }
    };
    let write = async {
        loop {
            link.wake.notified().await;
            let bytes = link.unsent.take();
            hub.with(|core| core.link_congested(id, false));
            send.write_chunk(bytes.into()).await.map_err(broken)?;
        }
    };
    tokio::select! {
        biased;
        ended = read => ended,
        ended = write => ended,
    }
}

fn end(hub: &Hub, id: LinkId, loss: &Loss) {
    if hub.has_link(id) {
        tracing::info!(link = id.0, "{}", loss.error);
        hub.link_down(id, &loss.error, loss.refused);
    }
}
