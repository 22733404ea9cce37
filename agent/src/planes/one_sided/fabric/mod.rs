//! NIXL's LIBFABRIC plugin, which is how `rdma` reaches AWS's Elastic Fabric Adapter (EFA).
//!
//! The plugin cannot be driven as UCX is. Its calls block on a silent peer, one peer's error fails
//! another's transfer, and a peer that it has forgotten can never be learned again. So each peer is
//! written to by a [`Writer`], a thread with a NIXL agent of its own, and all peers write to one
//! [`Target`]. `docs/efa.md` has the measurements behind this.
//!
//! Only writes between host rings are offered: no read is known to end, and no key to be revoked.

mod agent;
pub(super) mod setup;
mod target;
mod writer;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use kvferry::{ErrorKind, Result};

pub(super) use self::target::Target;
use self::writer::Writer;
pub(super) use self::writer::{Pending, Span};
use crate::protocol::LinkId;
use crate::protocol::peer::NixlAccess;

/// Links close when they are idle, and a target admits only 255 writers in its life. So this many
/// writers outlast their links, for the peer's next pull.
const SPARE_WRITERS: usize = 32;

/// The writers of one thread, by the name of their peer's target.
#[derive(Default)]
pub(super) struct Writers(HashMap<String, Peer>);

struct Peer {
    writer: Writer,
    links: HashSet<LinkId>,
    used: Instant,
}

impl Writers {
    /// Queues a write to `peer`. It never blocks.
    pub fn post(&mut self, link: LinkId, peer: &NixlAccess, spans: Vec<Span>) -> Result<Pending> {
        if !agent::is_ours(&peer.name) {
            return Err(ErrorKind::Transport.because(
                "this node's RDMA is EFA, and the peer's is InfiniBand or RoCE; \
                 use --transport auto or tls between them",
            ));
        }
        if self.0.get(&peer.name).is_none_or(|known| known.writer.has_ended()) {
            let writer = Writer::spawn(peer)?;
            let new = Peer { writer, links: HashSet::new(), used: Instant::now() };
            self.0.insert(peer.name.clone(), new);
        }
        let known = self.0.get_mut(&peer.name).expect("it is there");
        known.links.insert(link);
        known.used = Instant::now();
        Ok(known.writer.queue(spans))
    }

    /// Stops the writes to a peer whose last link this was.
    pub fn link_down(&mut self, link: LinkId) {
        self.0.retain(|_, peer| {
            peer.links.remove(&link);
            !peer.links.is_empty() || peer.writer.is_idle()
        });
        let spare = self.0.values().filter(|peer| peer.links.is_empty());
        let mut used: Vec<_> = spare.map(|peer| peer.used).collect();
        used.sort_by(|a, b| b.cmp(a));
        if let Some(&too_old) = used.get(SPARE_WRITERS) {
            self.0.retain(|_, peer| !peer.links.is_empty() || peer.used > too_old);
        }
    }
}

/// What a [`Nixl`](super::nixl::Nixl) holds when it runs on this plugin.
pub(super) struct Fabric {
    pub target: Arc<Target>,
    pub writers: Writers,
}

impl Fabric {
    pub fn start() -> anyhow::Result<Self> {
        Ok(Self { target: Target::start()?, writers: Writers::default() })
    }

    /// The same target, with no writers.
    pub fn share(&self) -> Self {
        Self { target: self.target.clone(), writers: Writers::default() }
    }
}
