//! The plane of `rdma` and `tcp`: the memory of the rings, and the one place that calls NIXL.
//!
//! Each RDMA card, or else the whole agent, has one [owner](owner) thread. A worker's rings belong to
//! the owner of its nearest card, so workers on different cards never queue behind one another.

pub mod devices;
mod fabric;
mod gpus;
mod neighbours;
mod nixl;
mod obstacle;
mod owner;
mod rings;
pub mod trial;
pub mod ucx;

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use kvferry::Transport;
use kvferry_core::wire::SegmentId;
use tokio::sync::mpsc::UnboundedSender;

use self::gpus::Gpus;
use self::owner::{Owner, Task};
use self::rings::Rings;
use super::buffer::Buffer;
use super::plane::{Done, Front, Job, Plane};
use crate::config::Config;
use crate::protocol::{Cause, LinkId, Order, Purpose, Reach, Read, Segment, Write};
use crate::topology::Topology;

/// Hands the protocol's work to the owner threads.
#[derive(Debug)]
pub struct OneSided {
    topology: Topology,
    rings: Arc<Rings>,
    gpus: Arc<Gpus>,
    owners: Vec<Owner>,
    done: UnboundedSender<Done>,
    /// For each link that is down, how many owners may still be writing to it.
    closing: HashMap<LinkId, usize>,
    buffers: HashMap<SegmentId, Arc<Buffer>>,
}

impl OneSided {
    /// Starts NIXL for `rdma` or `tcp`. `ip` is where peers reach this agent. It sets variables, so
    /// call it before any thread starts.
    pub fn with_nixl(
        config: &Config,
        transport: Transport,
        ip: IpAddr,
        done: &UnboundedSender<Done>,
    ) -> Result<Self> {
        let devices = match transport {
            Transport::Rdma => devices::usable_rdma_ports(&config.rdma_devices)?,
            _ => vec![devices::interface_of(ip)?],
        };
        ucx::configure(transport, ip);
        kvferry::storage::load_nixl()
            .with_context(|| format!("the {transport} transport needs NIXL"))?;
        Self::spawn(config, transport, devices.into_iter().map(Some).collect(), done)
    }

    /// A plane that only makes rings, and copies between them. They suit `quic`, which is the only
    /// transport between rings that is left.
    pub fn without_nixl(config: &Config, done: &UnboundedSender<Done>) -> Result<Self> {
        Self::spawn(config, Transport::Quic, vec![None], done)
    }

    /// Starts an owner for each network device.
    fn spawn(
        config: &Config,
        transport: Transport,
        devices: Vec<Option<String>>,
        done: &UnboundedSender<Done>,
    ) -> Result<Self> {
        let topology = Topology::detect()?;
        let rings = Arc::new(Rings::new(config, transport));
        let owners = devices.into_iter().enumerate().map(|(index, device)| {
            let place = device.as_deref().and_then(|port| topology.place_card(devices::card(port)));
            Owner::spawn(index, device, place, rings.clone(), done.clone())
        });
        let owners = owners.collect::<Result<_>>()?;
        Ok(Self {
            topology,
            rings,
            gpus: Arc::default(),
            owners,
            done: done.clone(),
            closing: HashMap::new(),
            buffers: HashMap::new(),
        })
    }

    /// The network devices in use, as UCX names them.
    pub fn devices(&self) -> Vec<&str> {
        self.owners.iter().filter_map(|owner| owner.device.as_deref()).collect()
    }

    pub fn stranded_bytes(&self) -> u64 {
        self.rings.stranded_bytes.load(Ordering::Relaxed)
    }

    /// The memory of a segment that the protocol has been told of, and has not freed.
    pub fn buffer(&self, id: SegmentId) -> &Arc<Buffer> {
        &self.buffers[&id]
    }

    /// `files` are those of the order's imports of host memory.
    pub fn allocate(&self, order: Order, files: Vec<OwnedFd>) {
        let gpu = order.place.gpu.as_ref().map(|gpu| gpu.pci_bus_id.as_str());
        let placement = self.topology.place(gpu, order.place.pid);
        let nearest = self.owners.iter().position(|owner| {
            owner.device.as_deref().map(devices::card) == placement.card.as_deref()
        });
        let owner = nearest.unwrap_or(order.place.worker.0 as usize % self.owners.len());
        match order.segments.first() {
            Some((_, Purpose::DeviceSend)) => {
                self.allocate_on_gpu(order, self.owners[owner].clone())
            }
            _ => self.owners[owner].send(Task::Allocate(order, files, placement.numa_node)),
        }
    }

    fn allocate_on_gpu(&self, order: Order, owner: Owner) {
        let (id, gpus, done) = (order.id, self.gpus.clone(), self.done.clone());
        let port = owner.device.clone().filter(|_| self.rings.transport == Transport::Rdma);
        let prepare = move || match gpus
            .open(order.place.gpu.as_ref().expect("it is for a GPU"), port.as_deref())
        {
            Ok(gpu) => owner.send(Task::AllocateOn(gpu, order)),
            Err(why) => drop(done.send(Done::NoDeviceRing(id, why))),
        };
        if let Err(cause) = std::thread::Builder::new().name("kvferry-gpu".into()).spawn(prepare) {
            let why = Cause::Failed.because(format!("the agent cannot start a thread: {cause}"));
            let _ = self.done.send(Done::NoDeviceRing(id, why));
        }
    }

    /// Takes what [`Done::Allocated`] has brought.
    pub fn adopt(&mut self, made: Vec<(Segment, Arc<Buffer>)>) -> Vec<Segment> {
        let (segments, buffers): (Vec<_>, Vec<_>) = made.into_iter().unzip();
        self.buffers.extend(segments.iter().map(|segment| segment.remote.id).zip(buffers));
        segments
    }

    /// Host memory that NIXL has known is never unmapped, so a quarantined segment needs no more.
    pub fn free(&mut self, id: SegmentId) {
        if let Some(buffer) = self.buffers.remove(&id) {
            self.owners[buffer.owner].send(Task::Free(buffer));
        }
    }

    pub fn rekey(&self, id: SegmentId) {
        let buffer = self.buffer(id).clone();
        self.owners[buffer.owner].send(Task::Rekey(id, buffer));
    }

    pub fn reach(&self, reach: Reach) {
        let from = self.buffer(reach.from).clone();
        let local = (reach.link == LinkId::LOCAL).then(|| self.buffer(reach.to.id).clone());
        self.owners[from.owner].send(Task::Reach(reach, from, local));
    }

    pub fn leave(&self, link: LinkId, segment: SegmentId) {
        self.owners.iter().for_each(|owner| owner.send(Task::Leave(link, segment)));
    }

    /// Writes with NIXL or, on the local link, copies.
    fn write(&self, write: Write, from: Arc<Buffer>) {
        let owner = &self.owners[from.owner];
        owner.send(match write.link {
            LinkId::LOCAL => Task::Copy(from, self.buffer(write.to.id).clone(), write),
            _ => Task::Write(from, write),
        });
    }

    fn read(&self, read: Read) {
        let into: Vec<_> = read.to.iter().map(|id| self.buffer(*id).clone()).collect();
        self.owners[into[0].owner].send(Task::Read(into, read));
    }

    /// Takes a [`Done::Quiet`], and says whether it was the last owner's.
    pub fn is_quiet(&mut self, link: LinkId) -> bool {
        let Some(owners) = self.closing.get_mut(&link) else { return false };
        *owners -= 1;
        *owners == 0 && self.closing.remove(&link).is_some()
    }

    /// Takes a [`Done::GaveUp`]: the link will never be known to be quiet.
    pub fn give_up(&mut self, link: LinkId) {
        self.closing.remove(&link);
    }
}

impl Plane for OneSided {
    fn takes(&self, job: &Job) -> bool {
        match job {
            Job::Write { write, .. } => {
                matches!(write.transport, None | Some(Transport::Rdma | Transport::Tcp))
            }
            Job::Read(_) => true,
            Job::Store { .. } | Job::Connect(_) => false,
        }
    }

    fn start(&mut self, job: Job, _: &Rc<dyn Front>) -> Option<Done> {
        match job {
            Job::Write { write, from } => self.write(write, from),
            Job::Read(read) => self.read(read),
            Job::Store { .. } | Job::Connect(_) => unreachable!("it does not take them"),
        }
        None
    }

    /// In time NIXL also forgets what it knows of the link's peer.
    fn link_down(&mut self, link: LinkId) {
        *self.closing.entry(link).or_default() += self.owners.len();
        self.owners.iter().for_each(|owner| owner.send(Task::LinkDown(link)));
    }
}
