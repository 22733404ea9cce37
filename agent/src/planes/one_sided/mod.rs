//! The plane of `rdma` and `tcp`: the memory of the rings, and the one place that calls NIXL.
//!
//! Each card has a thread that [moves](mover) slots, one that [keeps](keeper) its memory, and one that
//! [tries](scout) its way to peers. An agent with no NIXL has the first two, for no card.

mod accept;
pub mod connections;
pub mod devices;
mod fabric;
mod front_end;
mod gpus;
mod keeper;
mod mover;
mod neighbours;
mod nixl;
mod obstacle;
mod owner;
mod rings;
mod scout;
mod transfers;
pub mod trial;
pub mod ucx;
mod wire;

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use kvferry::Transport;
use kvferry_core::queue::Queue;
use kvferry_core::wire::SegmentId;
use tokio::sync::mpsc::UnboundedSender;

use self::gpus::Gpus;
use self::keeper::Chore;
use self::mover::Task;
use self::owner::{Common, Owner};
use self::rings::Rings;
use self::wire::Wire;
use super::buffer::{Buffer, Buffers};
use super::plane::{Done, Front, Job, Plane, Socket};
use crate::config::Config;
use crate::metrics::SharedTally;
use crate::protocol::{
    CardId, Cause, Hardware, LinkId, Order, Place, Purpose, RailId, Reach, Read, Segment,
    SharedCard, Trial, WorkerId, Write, limits,
};
use crate::topology::Topology;

/// Gives the `tcp` transport these interfaces for its cards, so that tests need no RDMA to have several.
const TEST_INTERFACES: &str = "KVFERRY_TEST_INTERFACES";

/// Hands the protocol's work to the cards' threads.
#[derive(Debug)]
pub struct OneSided {
    topology: Rc<Topology>,
    rings: Arc<Rings>,
    gpus: Arc<Gpus>,
    owners: Vec<Owner>,
    done: UnboundedSender<Done>,
    /// For each link or rail that is down, how many cards may still be writing to it.
    closing: HashMap<LinkId, usize>,
    buffers: Buffers,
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
        let mut devices = match (transport, std::env::var(TEST_INTERFACES)) {
            (Transport::Rdma, _) => devices::usable_rdma_ports(&config.rdma_devices)?,
            (_, Ok(names)) => names.split(',').map(String::from).collect(),
            _ => vec![devices::interface_of(ip)?],
        };
        if transport == Transport::Rdma && config.rdma_devices.is_empty() {
            front_end::leave_out(&mut devices, ip);
        }
        devices.truncate(limits::CARDS);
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

    /// Starts the threads of each network device. One that does not start is left out, unless it was
    /// asked for by name or none starts.
    fn spawn(
        config: &Config,
        transport: Transport,
        devices: Vec<Option<String>>,
        done: &UnboundedSender<Done>,
    ) -> Result<Self> {
        let mut topology = Topology::detect()?;
        let (rings, buffers) = (Arc::new(Rings::new(config, transport)), Buffers::default());
        let common = Common {
            rings: rings.clone(),
            buffers: buffers.clone(),
            done: done.clone(),
            several_cards: devices.len() > 1,
        };
        let (mut owners, mut failures) = (Vec::new(), Vec::new());
        for device in devices {
            let place = device.as_deref().and_then(|port| topology.place_card(devices::card(port)));
            match Owner::spawn(owners.len(), device.clone(), place, common.clone()) {
                Ok(owner) => owners.push(owner),
                Err(error) => failures.push((device, error)),
            }
        }
        for (card, error) in failures {
            if owners.is_empty() || !config.rdma_devices.is_empty() {
                return Err(error);
            }
            tracing::warn!(card, error = ?format!("{error:#}"), "leaving out a card that does not start");
        }
        topology.keep_cards(|name| {
            owners.iter().any(|it| it.device().map(devices::card) == Some(name))
        });
        let (topology, gpus, closing) = (Rc::new(topology), Arc::default(), HashMap::new());
        Ok(Self { topology, rings, gpus, owners, done: done.clone(), closing, buffers })
    }

    /// The network devices in use, as UCX names them.
    pub fn devices(&self) -> Vec<&str> {
        self.owners.iter().filter_map(Owner::device).collect()
    }

    /// What the protocol must know of the cards, if there are any.
    pub fn hardware(&self) -> Option<Hardware> {
        let cards: Vec<_> =
            self.owners.iter().map(|owner| owner.card.clone()).collect::<Option<_>>()?;
        let names: Vec<_> = cards.iter().map(|card| devices::card(&card.name).to_owned()).collect();
        let topology = self.topology.clone();
        let locator = move |place: &Place| {
            let near = topology.near_cards(bus_id(place), place.pid);
            let index = |card: &&str| names.iter().position(|name| name == card);
            let mut near: Vec<_> = near.iter().filter_map(index).collect();
            // Where nothing is known of distances, all are near, and workers start on different ones.
            if near.is_empty() {
                near.extend(0..names.len());
                near.rotate_left(place.worker.0 as usize % names.len());
            }
            near.into_iter().map(|index| CardId(index as u64)).collect()
        };
        // Over libfabric, an old key works again once its memory has been registered anew.
        let has_keys = !cards.iter().any(|card| devices::is_fabric(&card.name));
        Some(Hardware { cards, locator: Box::new(locator), has_keys })
    }

    /// Gives each card's thread its state machine.
    pub fn drive(&self, cards: &[SharedCard], tally: &SharedTally) {
        for (owner, card) in self.owners.iter().zip(cards).filter(|(owner, _)| owner.card.is_some())
        {
            owner.send(Task::Drive(card.clone(), tally.clone()));
        }
    }

    pub fn wake(&self, card: CardId) {
        self.owners[card.0 as usize].wake();
    }

    /// Gives each card's thread a queue to the worker, and returns the worker's ends.
    pub fn open_queues(&self, worker: WorkerId) -> kvferry::Result<Vec<OwnedFd>> {
        let open = |owner: &Owner| {
            let (queue, theirs) = Queue::create()?;
            owner.send(Task::Queue(worker, queue));
            Ok(theirs)
        };
        self.owners.iter().map(open).collect()
    }

    pub fn close_queues(&self, worker: WorkerId) {
        self.owners.iter().for_each(|owner| owner.send(Task::WorkerGone(worker)));
    }

    /// With `pulls`, this agent is the rail's sink.
    pub fn add_rail(
        &self,
        (card, rail): (CardId, RailId),
        link: LinkId,
        pulls: bool,
        socket: Socket,
    ) {
        self.owners[card.0 as usize].send(Task::Rail(rail, Wire::new(link, pulls, socket).into()));
    }

    pub fn try_out(&self, trial: Trial) {
        self.owners[trial.pair.source.0 as usize].try_out(trial);
    }

    pub fn stranded_bytes(&self) -> u64 {
        self.rings.stranded_bytes.load(Ordering::Relaxed)
    }

    /// The memory of a segment that the protocol has been told of, and has not freed.
    pub fn buffer(&self, id: SegmentId) -> Arc<Buffer> {
        self.buffers.get(id).expect("the protocol names only what it has")
    }

    /// `files` are those of the order's imports of host memory.
    pub fn allocate(&self, order: Order, files: Vec<OwnedFd>) {
        let owner = &self.owners[order.card.0 as usize];
        match order.segments.first() {
            Some((_, Purpose::DeviceSend)) => self.allocate_on_gpu(order, owner.clone()),
            _ => {
                let placement = self.topology.place(bus_id(&order.place), order.place.pid);
                owner.keep(Chore::Allocate(order, files, placement.numa_node));
            }
        }
    }

    fn allocate_on_gpu(&self, order: Order, owner: Owner) {
        let (id, gpus, done) = (order.id, self.gpus.clone(), self.done.clone());
        let port =
            owner.device().map(String::from).filter(|_| self.rings.transport == Transport::Rdma);
        let prepare = move || match gpus
            .open(order.place.gpu.as_ref().expect("it is for a GPU"), port.as_deref())
        {
            Ok(gpu) => owner.keep(Chore::AllocateOn(gpu, order)),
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
        segments
            .iter()
            .zip(buffers)
            .for_each(|(it, buffer)| self.buffers.insert(it.remote.id, buffer));
        segments
    }

    /// Host memory that NIXL has known is never unmapped, so a quarantined segment needs no more.
    pub fn free(&mut self, id: SegmentId) {
        if let Some(buffer) = self.buffers.remove(id) {
            self.owners[buffer.owner].keep(Chore::Free(buffer));
        }
    }

    pub fn rekey(&self, id: SegmentId) {
        let buffer = self.buffer(id);
        self.owners[buffer.owner].keep(Chore::Rekey(id, buffer));
    }

    pub fn reach(&self, reach: Reach) {
        let from = self.buffer(reach.from);
        let local = (reach.link == LinkId::LOCAL).then(|| self.buffer(reach.to.id));
        self.owners[from.owner].send(Task::Reach(reach, from, local));
    }

    pub fn leave(&self, link: LinkId, segment: SegmentId) {
        self.owners.iter().for_each(|owner| owner.send(Task::Leave(link, segment)));
    }

    /// Writes with NIXL or, on the local link, copies.
    fn write(&self, write: Write, from: Arc<Buffer>) {
        let owner = &self.owners[from.owner];
        owner.send(match write.link {
            LinkId::LOCAL => Task::Copy(from, self.buffer(write.to.id), write),
            _ => Task::Write(from, write),
        });
    }

    fn read(&self, read: Read) {
        let into: Vec<_> = read.to.iter().map(|id| self.buffer(*id)).collect();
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

fn bus_id(place: &Place) -> Option<&str> {
    place.gpu.as_ref().map(|gpu| gpu.pci_bus_id.as_str())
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
        self.owners.iter().for_each(|owner| owner.send(Task::Down(link)));
    }
}
