//! The public API: [`Client`], [`Pool`], [`Offer`] and [`Pull`].
//!
//! These are handles on the [`Engine`](kvferry_core::engine), which makes every decision but does
//! no I/O. The background threads that do the I/O and the copies are in `threads`, and what they
//! share with the handles is in `state`.

mod arrival;
mod handle;
mod offer;
mod options;
mod pool;
mod pull;
mod state;
mod threads;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use handle::{Handle, Owner};
pub use offer::Offer;
pub use options::{Advance, OfferOptions, PullOptions};
pub use pool::Pool;
pub use pull::Pull;
use state::{Outcome, Registration, Shared};

use kvferry_core::error::Result;
use kvferry_core::geometry::{Layout, Plane, PoolOptions};
use kvferry_core::wire::PoolId;
use kvferry_core::wire::leg::{News, ReaderId};
use kvferry_core::wire::ticket::{Place, Ticket, random};
use kvferry_core::wire::transfer::check_name;

/// The socket that an agent serves unless told otherwise: `$KVFERRY_SOCKET`, else
/// `$XDG_RUNTIME_DIR/kvferry.sock`, else `/tmp/kvferry-UID/agent.sock`.
pub fn default_socket_path() -> PathBuf {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("KVFERRY_SOCKET")
        .or_else(|| variable("XDG_RUNTIME_DIR").map(|dir| dir.join("kvferry.sock")))
        .unwrap_or_else(|| format!("/tmp/kvferry-{}/agent.sock", nix::unistd::geteuid()).into())
}

/// A worker's connection to the `kvferry agent` on its node. Clones share the connection.
///
/// Connect once, and then [`register`](Self::register) the KV cache to get a [`Pool`].
///
/// If the agent dies, every offer and pull ends. The client then reconnects and registers its pools
/// again by itself. Until it has, calls fail with
/// [`AgentUnavailable`](crate::ErrorKind::AgentUnavailable).
#[derive(Clone, Debug)]
pub struct Client(Arc<Owner>);

impl Client {
    /// Connects to the agent on `socket`. Cancel safe.
    pub async fn connect(socket: impl AsRef<Path>) -> Result<Self> {
        Self::connect_within(socket, Duration::ZERO).await
    }

    /// As [`connect`](Self::connect), but waits this long for an agent that has yet to start.
    pub async fn connect_within(socket: impl AsRef<Path>, wait: Duration) -> Result<Self> {
        let client = Self(Arc::new(Owner(threads::start(socket.as_ref(), wait)?)));
        client.shared().connected.wait(None, |outcome| outcome.clone()).await??;
        Ok(client)
    }

    /// The blocking twin of [`connect`](Self::connect).
    pub fn connect_blocking(socket: impl AsRef<Path>) -> Result<Self> {
        Self::connect_within_blocking(socket, Duration::ZERO)
    }

    /// The blocking twin of [`connect_within`](Self::connect_within).
    pub fn connect_within_blocking(socket: impl AsRef<Path>, wait: Duration) -> Result<Self> {
        let client = Self(Arc::new(Owner(threads::start(socket.as_ref(), wait)?)));
        client.shared().connected.wait_blocking(None, |outcome| outcome.clone())??;
        Ok(client)
    }

    /// Registers the memory of a KV cache, so that its blocks can be offered or pulled into.
    ///
    /// `layers` gives the *planes* of each layer. A plane is one array of the cache, so most models
    /// have two in a layer, K and V, and MLA has one, the latent.
    ///
    /// The cost does not grow with the number of blocks. For a pool on a GPU, this also loads the
    /// kernels and takes all the GPU memory that transfers will need. Cancel safe.
    pub async fn register<L: IntoIterator<Item = Plane>>(
        &self,
        layers: impl IntoIterator<Item = L>,
        options: PoolOptions,
    ) -> Result<Pool> {
        let (pool, outcome) = self.begin_registration(layers, &options)?;
        outcome.wait(None, |outcome| outcome.clone()).await??;
        Ok(pool)
    }

    /// The blocking twin of [`register`](Self::register).
    pub fn register_blocking<L: IntoIterator<Item = Plane>>(
        &self,
        layers: impl IntoIterator<Item = L>,
        options: PoolOptions,
    ) -> Result<Pool> {
        let (pool, outcome) = self.begin_registration(layers, &options)?;
        outcome.wait_blocking(None, |outcome| outcome.clone())??;
        Ok(pool)
    }

    fn begin_registration<L: IntoIterator<Item = Plane>>(
        &self,
        layers: impl IntoIterator<Item = L>,
        options: &PoolOptions,
    ) -> Result<(Pool, Arc<Outcome>)> {
        self.shared().check_process()?;
        let layers = layers.into_iter().map(|planes| planes.into_iter().collect()).collect();
        let layout = Arc::new(Layout::new(layers, options)?);
        layout.extents().try_for_each(|(_, plane)| kvferry_core::fork::check_inherited(plane))?;
        kvferry_core::cuda::check_memory(layout.device, layout.extents())?;
        let id = PoolId(u64::from_le_bytes(random()));
        let registration = Registration::new(layout.clone())?;
        let outcome = registration.outcome.clone();
        if layout.device.is_some() {
            threads::start_for_gpu(&self.0.0)?;
        }
        self.shared().with(|state| state.register(id, registration))??;
        let handle =
            Handle { client: self.0.clone(), id, place: Place::of(&layout), device: layout.device };
        Ok((Pool(Arc::new(handle)), outcome))
    }

    /// Whether offers and pulls can start now. It is false while the agent is absent, frozen or
    /// shutting down.
    ///
    /// This does no I/O, so a scheduler can call it at every step. Just after the agent restarts, a
    /// pool may refuse transfers a moment longer, until it has been registered again.
    pub fn available(&self) -> bool {
        self.shared().with(|state| state.engine.is_available()).unwrap_or(false)
    }

    /// Tells prefill that no decode rank will pull these tickets, which frees their blocks. It needs no
    /// pool, returns at once, and is delivered in the background.
    pub fn decline<T: AsRef<str>>(&self, tickets: impl IntoIterator<Item = T>) -> Result<()> {
        self.notify(&Ticket::parse_all(tickets)?, &News::Decline)
    }

    /// Like [`decline`](Self::decline), but speaks for only one [reader](PullOptions::reader),
    /// which is one of the decode engines that share an offer. The offer counts that reader as
    /// done.
    pub fn decline_as<T: AsRef<str>>(
        &self,
        reader: &str,
        tickets: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        check_name("reader", Some(reader))?;
        self.notify(&Ticket::parse_all(tickets)?, &News::DeclineAs(ReaderId::new(Some(reader))))
    }

    /// Asks prefill to hold the blocks behind these tickets for at least `lease` from now, as when
    /// the request waits in decode's queue. No offer is held beyond its
    /// [`max_lease`](OfferOptions::max_lease).
    ///
    /// This needs no pool and returns at once. The message is delivered in the background.
    pub fn renew<T: AsRef<str>>(
        &self,
        tickets: impl IntoIterator<Item = T>,
        lease: Duration,
    ) -> Result<()> {
        self.notify(&Ticket::parse_all(tickets)?, &News::Renew(lease))
    }

    fn notify(&self, tickets: &[Ticket], news: &News) -> Result<()> {
        self.shared().with(|state| state.engine.notify(tickets, news))?
    }

    /// Ends every offer and pull, and disconnects. No block is touched after this returns. The same
    /// happens once the client and all of its pools, offers and pulls have been dropped.
    pub fn close(&self) {
        threads::stop(self.shared());
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }
}
