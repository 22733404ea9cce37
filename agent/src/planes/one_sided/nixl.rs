//! One NIXL agent: what it knows of its peers, and posting to them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::Context;
use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::cuda::Gpu;
use kvferry_core::wire::SegmentId;
use nixl_sys::{Agent, AgentConfig, MemType, RegDescList, XferDescList, XferOp, XferRequest};

use super::connections::Dialled;
use super::fabric::{Fabric, Pending, Span, setup};
use crate::planes::buffer::Buffer;
use crate::protocol::LinkId;
use crate::protocol::peer::{NixlAccess, Remote};

/// With a delay the progress thread sleeps on UCX's descriptor. With none it spins a whole core.
const PROGRESS_DELAY_US: u64 = 100_000;

/// NIXL forgets a peer's regions only all together, which is done once it has this many.
const REGIONS_PER_PEER: usize = 4096;

pub(super) struct Nixl {
    pub device: String,
    /// Starts transfers.
    agent: Agent,
    /// Is written to and read from. It is another agent over TCP, where polling does the copying and
    /// holds UCX's spin lock, so that a progress thread would only fight the poller for it.
    target: Agent,
    connection: Vec<u8>,
    peers: HashMap<String, Peer>,
    transport: Transport,
    /// Over EFA it does all the writing, and `peers` stays empty.
    fabric: Option<Fabric>,
}

#[derive(Default)]
struct Peer {
    regions: HashMap<SegmentId, Region>,
    links: HashSet<LinkId>,
    running: usize,
    /// Whether it must be forgotten, and learned again, before its next transfer.
    stale: bool,
    /// The first region that was learned for each pair of a GPU here and a GPU there. UCX maps it to
    /// see that it can, and keeps it mapped until the peer is forgotten. `None` once that has happened.
    first: HashMap<(u32, u32), Option<SegmentId>>,
    /// Over TCP, the connections to it.
    dialled: Option<Dialled>,
}

impl Peer {
    /// Forgets a stale peer's regions, unless a transfer still uses them.
    fn refresh(&mut self, name: &str, agent: &Agent) {
        if self.stale && self.running == 0 {
            // NIXL has done this by itself if it saw the peer disconnect.
            let _ = agent.invalidate_remote_md(name);
            (self.regions, self.stale, self.dialled) = (HashMap::new(), false, None);
            self.first.values_mut().for_each(|region| *region = None);
        }
    }
}

/// A peer's memory, as NIXL has learned it.
struct Region {
    device: Option<u32>,
    span: Range<u64>,
    /// A device segment keeps its id when it is given a new key.
    registration: Vec<u8>,
}

/// Bytes that are contiguous on both sides.
pub(super) struct Piece<'a> {
    pub here: (&'a Buffer, usize),
    pub there: (&'a Remote, u64),
    pub len: usize,
}

impl Piece<'_> {
    fn over_fabric(&self, op: XferOp) -> Result<Span> {
        let (Self { here: (buffer, offset), there: (_, at), len }, region) =
            (self, access(self.there.0)?);
        if op != XferOp::Write || buffer.device().or(region.device).is_some() {
            return Err(ErrorKind::Transport.because("EFA carries only writes between host rings"));
        }
        Ok(Span {
            ring: buffer.addr()..buffer.addr() + buffer.size(),
            from: buffer.addr() + offset,
            registration: region.registration.clone(),
            segment: region.addr,
            to: region.addr.checked_add(*at).ok_or_else(unreachable)? as usize,
            len: *len,
        })
    }
}

/// A transfer that NIXL has. Give it back to [`Nixl::finish`].
pub(super) enum Posted {
    Ucx { request: XferRequest, peer: String, complete: bool },
    Fabric(Pending),
}

impl Nixl {
    /// `device` is an interface, or an entry of [`usable_rdma_ports`](super::devices::usable_rdma_ports).
    pub fn start(device: &str, transport: Transport) -> anyhow::Result<Self> {
        let peers = HashMap::new();
        if setup::is_fabric(device) {
            let fabric = Fabric::start()?;
            let (target, connection) =
                (fabric.target.agent.clone(), fabric.target.connection.clone());
            let (device, agent, fabric) = (device.into(), target.clone(), Some(fabric));
            return Ok(Self { device, agent, target, connection, peers, transport, fabric });
        }
        let target = start_agent(device, true)?;
        let agent = match transport {
            Transport::Tcp => start_agent(device, false)?,
            _ => target.clone(),
        };
        let connection = target.get_local_partial_md(&RegDescList::new(MemType::Dram)?, None)?;
        let device = device.into();
        Ok(Self { device, agent, target, connection, peers, transport, fabric: None })
    }

    /// One that only writes, and has no progress thread. Such a thread would spin on UCX's lock for as
    /// long as a search for an absent peer holds it.
    pub fn start_writer(device: &str, transport: Transport) -> anyhow::Result<Self> {
        if setup::is_fabric(device) {
            return Self::start(device, transport);
        }
        let agent = start_agent(device, false)?;
        let (target, connection, peers) = (agent.clone(), Vec::new(), HashMap::new());
        let device = device.into();
        Ok(Self { device, agent, target, connection, peers, transport, fabric: None })
    }

    /// The same agents, for another thread to register memory with. It knows no peers.
    pub fn share(&self) -> Self {
        let (agent, target) = (self.agent.clone(), self.target.clone());
        let (device, connection) = (self.device.clone(), self.connection.clone());
        let fabric = self.fabric.as_ref().map(Fabric::share);
        let (peers, transport) = (HashMap::new(), self.transport);
        Self { device, agent, target, connection, peers, transport, fabric }
    }

    /// The agent to register memory with, given whether peers are to reach it.
    pub fn agent(&self, exposed: bool) -> &Agent {
        if exposed { &self.target } else { &self.agent }
    }

    /// What a peer needs to reach a buffer that is exposed.
    pub fn access(&self, buffer: &Buffer) -> Result<NixlAccess> {
        let (addr, device) = (buffer.addr(), buffer.device());
        let _current = buffer.gpu().map(Gpu::enter).transpose()?;
        let mut list = RegDescList::new(mem_type(device)).map_err(failed("describe memory"))?;
        list.add_desc(addr, buffer.size(), device.unwrap_or(0).into());
        let registration =
            self.target.get_local_partial_md(&list, None).map_err(failed("describe memory"))?;
        let (name, connection) = (self.target.name(), self.connection.clone());
        Ok(NixlAccess { name, connection, registration, addr: addr as u64, device })
    }

    /// Starts a transfer, or returns `None` if it must wait for the peer's others to end. An error can
    /// leave some of the pieces moving.
    pub fn post(&mut self, link: LinkId, op: XferOp, pieces: &[Piece]) -> Result<Option<Posted>> {
        let first = pieces.first().ok_or_else(unreachable)?;
        let (here, there) = (first.here.0.device(), access(first.there.0)?);
        if let Some(fabric) = &mut self.fabric {
            let spans = pieces.iter().map(|piece| piece.over_fabric(op)).collect::<Result<_>>()?;
            return Ok(Some(Posted::Fabric(fabric.writers.post(link, there, spans)?)));
        }
        let list = |device| XferDescList::new(mem_type(device)).map_err(failed("list memory"));
        let (mut local, mut remote) = (list(here)?, list(there.device)?);
        let _current = first.here.0.gpu().map(Gpu::enter).transpose()?;
        let name = &there.name;
        for Piece { here: (buffer, offset), there: (region, at), len } in pieces {
            if !self.learn(link, name, region, here)? {
                return Ok(None);
            }
            let region = access(region)?;
            local.add_desc(buffer.addr() + offset, *len, here.unwrap_or(0).into());
            let addr = region.addr.checked_add(*at).ok_or_else(unreachable)?;
            remote.add_desc(addr as usize, *len, region.device.unwrap_or(0).into());
        }
        let peer = self.peers.get_mut(name).expect("it was just learned");
        let posted =
            self.agent.create_xfer_req(op, &local, &remote, name, None).and_then(|request| {
                let complete = !self.agent.post_xfer_req(&request, None)?;
                Ok(Posted::Ucx { request, peer: name.clone(), complete })
            });
        peer.running += usize::from(posted.is_ok());
        peer.stale |= posted.is_err();
        posted.map(Some).map_err(failed("start a transfer"))
    }

    /// Says whether NIXL now knows the region. `here` is the GPU that will use it.
    fn learn(
        &mut self,
        link: LinkId,
        name: &str,
        region: &Remote,
        here: Option<u32>,
    ) -> Result<bool> {
        let access = access(region)?;
        let span = access.addr..access.addr.checked_add(region.len).ok_or_else(unreachable)?;
        if !self.peers.contains_key(name) {
            self.peers.insert(name.into(), Peer::default());
        }
        let peer = self.peers.get_mut(name).expect("it is there");
        peer.links.insert(link);
        let known = peer.regions.get(&region.id);
        if !peer.stale && known.is_some_and(|known| known.registration == access.registration) {
            return Ok(true);
        }
        // CUDA gives a freed address out again, and NIXL would go on using the old key for it.
        let overlaps = |old: &Region| {
            old.device == access.device && old.span.start < span.end && span.start < old.span.end
        };
        peer.stale |= peer.regions.len() >= REGIONS_PER_PEER || peer.regions.values().any(overlaps);
        if peer.stale {
            peer.refresh(name, &self.agent);
            return Ok(false);
        }
        let load = |blob| {
            let theirs = self.agent.load_remote_md(blob).map_err(failed("connect to the peer"))?;
            if theirs == name { Ok(()) } else { Err(unreachable()) }
        };
        let connected = match (peer.regions.is_empty(), self.transport) {
            (false, _) => Ok(()),
            (true, Transport::Tcp) => {
                let (dialled, loaded) =
                    Dialled::by(&access.connection, || load(&access.connection));
                peer.dialled = Some(dialled);
                loaded
            }
            (true, _) => load(&access.connection),
        };
        connected.and_then(|()| load(&access.registration)).inspect_err(|_| peer.stale = true)?;
        if let Some(gpus) = here.zip(access.device) {
            peer.first.entry(gpus).or_insert(Some(region.id));
        }
        let registration = access.registration.clone();
        peer.regions.insert(region.id, Region { device: access.device, span, registration });
        Ok(true)
    }

    /// Says whether the transfer is complete, at the far side too. Over TCP this also does the copying.
    pub fn poll(&self, posted: &Posted) -> Result<bool> {
        match posted {
            Posted::Ucx { request, complete, .. } => {
                let status =
                    || self.agent.get_xfer_status(request).map_err(failed("move the bytes"));
                Ok(*complete || status()?.is_success())
            }
            Posted::Fabric(pending) => pending.has_landed(),
        }
    }

    pub fn finish(&mut self, posted: Posted, succeeded: bool) {
        let Posted::Ucx { request, peer: name, .. } = posted else { return };
        drop(request);
        if let Some(peer) = self.peers.get_mut(&name) {
            peer.running -= 1;
            peer.stale |= !succeeded;
            peer.refresh(&name, &self.agent);
            if peer.links.is_empty() {
                self.forget_unused();
            }
        }
    }

    /// Makes UCX let go of a device segment that was mapped, so that its owner can free it.
    pub fn unmap(&mut self, link: LinkId, segment: SegmentId) {
        for (name, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.links.contains(&link)) {
            peer.stale |= peer.first.values().any(|first| *first == Some(segment));
            peer.refresh(name, &self.agent);
        }
    }

    pub fn link_down(&mut self, link: LinkId) {
        self.fabric.iter_mut().for_each(|fabric| fabric.writers.link_down(link));
        for peer in self.peers.values_mut() {
            peer.links.remove(&link);
        }
        self.forget_unused();
    }

    fn forget_unused(&mut self) {
        let unused = self.peers.extract_if(|_, peer| peer.links.is_empty() && peer.running == 0);
        for (name, peer) in unused {
            let _ = self.agent.invalidate_remote_md(&name);
            drop(peer.dialled);
        }
    }
}

fn start_agent(device: &str, progress_thread: bool) -> anyhow::Result<Agent> {
    // A peer refuses a name that it has seen with other details, so each incarnation has its own.
    let name = format!("kvferry-{:032x}", fastrand::u128(..));
    let config = AgentConfig {
        enable_prog_thread: progress_thread,
        enable_listen_thread: false,
        pthr_delay_us: PROGRESS_DELAY_US,
        ..AgentConfig::default()
    };
    let agent = Agent::new_configured(&name, &config).context("NIXL did not start")?;
    let plugin = agent.get_plugin_params("UCX");
    let (_, mut parameters) = plugin.context("this NIXL has no UCX plugin; install its wheel")?;
    parameters.set("engine_config", &format!("NET_DEVICES={device}"))?;
    agent.create_backend("UCX", &parameters).with_context(|| {
        format!(
            "UCX cannot use {device}: check that its link is up and, for an RDMA card, that its \
             driver (ibverbs-providers) is installed and `ulimit -l` is unlimited"
        )
    })?;
    Ok(agent)
}

fn mem_type(device: Option<u32>) -> MemType {
    if device.is_some() { MemType::Vram } else { MemType::Dram }
}

fn access(remote: &Remote) -> Result<&NixlAccess> {
    remote.nixl.as_ref().ok_or_else(unreachable)
}

fn unreachable() -> Error {
    ErrorKind::Protocol.because("the peer described memory that NIXL cannot reach")
}

fn failed(what: &'static str) -> impl Fn(nixl_sys::NixlError) -> Error {
    move |cause| {
        ErrorKind::Transport.because(format!(
            "NIXL could not {what}: {cause}; retry, and if the peer is alive run `kvferry doctor --peer`"
        ))
    }
}
