//! One connection to another agent, from its handshake to its end.

use std::cell::{OnceCell, RefCell};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result};
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::codec::push_frame;
use quinn::{Connection, ConnectionError, Incoming, SendStream};
use ring::rand::SystemRandom;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::greeting::{self, Greeted, Reader, Side};
use super::loss::{self, Loss, broken};
use super::{Control, reach};
use crate::identity::SERVER_NAME;
use crate::protocol::negotiation::Agreement;
use crate::protocol::peer::{Secret, Terms};
use crate::protocol::{Core, LinkId};

/// The running agent, as its links' tasks see it.
pub trait Host: Clone + 'static {
    /// Gives the protocol some events, and does what follows from them.
    fn with<R>(&self, events: impl FnOnce(&mut Core) -> R) -> R;

    /// Takes a caller's link. `None` if there are too many.
    fn link_accepted(
        &self,
        peer: SocketAddr,
        agreement: Agreement,
        link: &Rc<LinkHandle>,
    ) -> Option<LinkId>;

    /// A dialled link has its connection.
    fn link_up(&self, id: LinkId, agreement: Agreement);

    fn has_link(&self, id: LinkId) -> bool;

    /// See [`Core::link_down`].
    fn link_down(&self, id: LinkId, error: &Error, refused: bool);
}

/// The sending end of a link. It takes messages while the link is still being dialled.
#[derive(Default)]
pub struct LinkHandle {
    connection: OnceCell<Connection>,
    unsent: RefCell<Vec<u8>>,
    wake: Notify,
}

impl LinkHandle {
    /// `None` while it is being dialled.
    pub fn connection(&self) -> Option<&Connection> {
        self.connection.get()
    }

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
pub async fn dial(
    control: Rc<Control>,
    host: impl Host,
    id: LinkId,
    link: Rc<LinkHandle>,
    peer: SocketAddr,
) {
    let unanswered = || {
        let silent = Loss::silent(peer);
        Loss { error: reach::explain_silence(control.bound, peer, &silent.error), ..silent }
    };
    let made = Instant::now();
    let connect = async {
        let to = reach::target(control.bound, peer).map_err(Loss::own)?;
        let connecting = control.endpoint.connect_with(control.client_config(), to, SERVER_NAME);
        let connecting = connecting.map_err(|cause| {
            let why = format!("cannot dial {peer} from {}: {cause}", control.address);
            Loss::own(ErrorKind::PeerRefused.because(why))
        })?;
        let connection = connecting.await.map_err(|cause| match cause {
            ConnectionError::TimedOut => unanswered(),
            _ => Loss::of(peer, &cause),
        })?;
        let streams = connection.open_bi().await.map_err(|cause| Loss::of(peer, &cause))?;
        let greeted = async {
            let ours = host.with(|core| Terms::new(control.address, core.proposal(Some(id))));
            let mut greeted = greeting::exchange(streams, Side::Sink, ours).await?;
            if greeted.version >= 2 {
                let source = greeted.reader.next().await?;
                host.with(|core| core.introduced(id, source));
            }
            Ok(greeted)
        };
        Ok((greeted.await.map_err(|error| Loss::closing(&connection, peer, error))?, connection))
    };
    let loss = match timeout(control.silence, connect).await.unwrap_or_else(|_| Err(unanswered())) {
        Ok((Greeted { send, reader, agreement, .. }, connection)) if host.has_link(id) => {
            let connection = link.connection.get_or_init(|| connection);
            tracing::debug!(%peer, link = id.0, transports = ?agreement.transports, "connected");
            host.link_up(id, agreement);
            let Err(error) = run(&host, id, &link, (send, reader), Core::handle_as_sink).await;
            Loss::closing(connection, peer, error)
        }
        Ok(_) => return,
        Err(loss) => loss,
    };
    end(&host, id, &excuse(&control, (peer, made), loss));
}

/// Finishes a caller's handshake, and runs its link as the offering side.
pub(super) async fn answer(control: Rc<Control>, host: impl Host, incoming: Incoming) {
    let (caller, made) = (incoming.remote_address(), Instant::now());
    let accept = async {
        let connection = incoming.await.map_err(|cause| Loss::of(caller, &cause))?;
        let streams = connection.accept_bi().await.map_err(|cause| Loss::of(caller, &cause))?;
        let ours = host.with(|core| Terms::new(control.address, core.proposal(None)));
        let greeted = greeting::exchange(streams, Side::Source, ours).await;
        Ok((greeted.map_err(|error| Loss::closing(&connection, caller, error))?, connection))
    };
    let accepted = timeout(SILENCE, accept).await.unwrap_or_else(|_| Err(Loss::silent(caller)));
    control.handshakes.set(control.handshakes.get() - 1);
    let (Greeted { send, reader, version, peer, agreement }, connection) = match accepted {
        Ok(accepted) => accepted,
        Err(loss) => return control.complain(&loss.error),
    };
    let link = Rc::new(LinkHandle::default());
    let connection = link.connection.get_or_init(|| connection);
    let Some(id) = host.link_accepted(peer, agreement, &link) else {
        return loss::close(connection, &ErrorKind::Limit.because("it has too many peers"));
    };
    if version >= 2 {
        let secret = ring::rand::generate(&SystemRandom::new()).expect("TLS has had random bytes");
        link.push(&host.with(|core| core.introduce(id, Secret(secret.expose()))));
    }
    tracing::debug!(%peer, link = id.0, "accepted");
    let Err(error) = run(&host, id, &link, (send, reader), Core::handle_as_source).await;
    end(&host, id, &excuse(&control, (peer, made), Loss::closing(connection, peer, error)));
}

async fn run<T: DeserializeOwned>(
    host: &impl Host,
    id: LinkId,
    link: &LinkHandle,
    (mut send, mut reader): (SendStream, Reader),
    handle: fn(&mut Core, Instant, LinkId, T),
) -> Result<Infallible> {
    let read = async {
        loop {
            host.with(|core| {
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
            host.with(|core| core.link_congested(id, false));
            send.write_chunk(bytes.into()).await.map_err(broken)?;
        }
    };
    tokio::select! {
        biased;
        ended = read => ended,
        ended = write => ended,
    }
}

fn excuse(control: &Control, (peer, made): (SocketAddr, Instant), loss: Loss) -> Loss {
    let pause = control.pauses.excuse(made, Instant::now()).filter(|_| loss.lapsed);
    pause.map_or(loss, |pause| Loss::paused(peer, pause))
}

fn end(host: &impl Host, id: LinkId, loss: &Loss) {
    if host.has_link(id) {
        tracing::info!(link = id.0, "{}", loss.error);
        host.link_down(id, &loss.error, loss.refused);
    }
}
