//! The thread that owns one NIXL agent: NIXL has one lock for all calls, and only polling to show that
//! a transfer has ended.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Context;
use kvferry::{Error, Result};
use kvferry_core::cuda::Gpu;
use kvferry_core::limits::HOST_SLOT_BYTES;
use kvferry_core::wire::SegmentId;
use nixl_sys::XferOp;
use tokio::sync::mpsc::UnboundedSender;

use super::neighbours::Neighbours;
use super::nixl::{Nixl, Piece, Posted};
use super::rings::{Maker, Rings};
use crate::planes::buffer::Buffer;
use crate::planes::plane::Done;
use crate::protocol::peer::Remote;
use crate::protocol::{LinkId, Order, Reach, Read, Write};
use crate::topology::Placement;

/// A healthy transfer shows progress within this, so the thread polls without sleeping until then.
const SPIN: Duration = Duration::from_millis(2);
/// After that it sleeps for this share of the time that it has waited.
const SLEEP_SHARE: u32 = 16;
/// The same if there are only short writes. They are late because their peer is busy, and more polls
/// would only take time from the other processes.
const SHORT_SLEEP_SHARE: u32 = 4;
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// How long a write to a lost peer keeps its memory. NIXL can neither cancel it nor time it out.
const ABANDONED_LIFE: Duration = Duration::from_secs(60);
/// A read that NIXL has failed may have pieces still moving. The card's retries end well within this.
const READ_SETTLE: Duration = Duration::from_secs(2);

pub(super) enum Task {
    Allocate(Order, Vec<OwnedFd>, Option<u32>),
    AllocateOn(Arc<Gpu>, Order),
    Free(Arc<Buffer>),
    Rekey(SegmentId, Arc<Buffer>),
    /// With the send slots, and with the lent segment if it is this agent's own.
    Reach(Reach, Arc<Buffer>, Option<Arc<Buffer>>),
    Leave(LinkId, SegmentId),
    Copy(Arc<Buffer>, Arc<Buffer>, Write),
    Write(Arc<Buffer>, Write),
    Read(Vec<Arc<Buffer>>, Read),
    LinkDown(LinkId),
}

#[derive(Clone, Debug)]
pub(super) struct Owner {
    pub device: Option<String>,
    /// The protocol's slots and limits bound this queue.
    commands: mpsc::Sender<Task>,
}

impl Owner {
    /// Returns once NIXL has started on `device`. With none, the thread only allocates and copies.
    pub fn spawn(
        index: usize,
        device: Option<String>,
        placement: Option<Placement>,
        rings: Arc<Rings>,
        done: UnboundedSender<Done>,
    ) -> anyhow::Result<Self> {
        let ((commands, inbox), (report, started)) = (mpsc::channel(), mpsc::channel());
        let owner = Self { device: device.clone(), commands };
        let run = move || {
            // NIXL's progress thread inherits the binding.
            if let Some(Err(error)) = placement.map(|placement| placement.bind_current_thread()) {
                tracing::warn!(%error, "a card's thread could not be bound to its CPUs");
            }
            match device.as_deref().map(|device| Nixl::start(device, rings.transport)).transpose() {
                Ok(nixl) => {
                    let _ = report.send(Ok(()));
                    let thread = Thread {
                        index,
                        nixl,
                        rings,
                        done,
                        transfers: Vec::new(),
                        neighbours: Neighbours::default(),
                        lost: Vec::new(),
                        stranded: Vec::new(),
                    };
                    thread.run(&inbox);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        std::thread::Builder::new().name(format!("kvferry-move{index}")).spawn(run)?;
        started.recv().context("the transport's thread has ended")??;
        Ok(owner)
    }

    pub fn send(&self, command: Task) {
        self.commands.send(command).expect("the thread runs for as long as it has an owner");
    }
}

struct Thread {
    index: usize,
    nixl: Option<Nixl>,
    rings: Arc<Rings>,
    done: UnboundedSender<Done>,
    transfers: Vec<Transfer>,
    neighbours: Neighbours,
    /// Links that are down, and may have writes running.
    lost: Vec<LinkId>,
    /// GPU memory that a write may still read. It cannot be covered as host memory can.
    stranded: Vec<Arc<Buffer>>,
}

/// A transfer in flight owns its memory.
struct Transfer {
    what: What,
    state: TransferState,
    since: Instant,
    /// Whether its link is gone, so that nobody waits for it.
    abandoned: bool,
}

enum What {
    Write(Arc<Buffer>, Write),
    Read(Vec<Arc<Buffer>>, Read),
}

enum TransferState {
    Unposted,
    Posted(Posted),
    Settling(Error, Instant),
}

impl Thread {
    fn run(mut self, inbox: &mpsc::Receiver<Task>) {
        loop {
            let command = match self.pause() {
                Some(Duration::ZERO) => {
                    std::thread::yield_now();
                    inbox.try_recv().ok()
                }
                Some(pause) => inbox.recv_timeout(pause).ok(),
                None => match inbox.recv() {
                    Ok(command) => Some(command),
                    // Destroying a NIXL agent can abort its peers, and the process is about to exit.
                    Err(_) => return std::mem::forget(self),
                },
            };
            command.into_iter().chain(inbox.try_iter()).for_each(|command| self.obey(command));
            for transfer in std::mem::take(&mut self.transfers) {
                self.advance(transfer);
            }
            self.report_quiet_links();
        }
    }

    /// How long to wait for a command before polling again. `None` if there is nothing to poll.
    fn pause(&self) -> Option<Duration> {
        let waited = self.transfers.iter().map(|transfer| transfer.since).max()?.elapsed();
        if waited < SPIN {
            return Some(Duration::ZERO);
        }
        let all_short = self.transfers.iter().all(|transfer| transfer.what.is_short_write());
        let share = if all_short { SHORT_SLEEP_SHARE } else { SLEEP_SHARE };
        Some((waited / share).min(LONGEST_SLEEP))
    }

    fn obey(&mut self, command: Task) {
        let start = |what| Transfer {
            what,
            state: TransferState::Unposted,
            since: Instant::now(),
            abandoned: false,
        };
        match command {
            Task::Allocate(order, files, numa_node) => {
                let maker = Maker { owner: self.index, nixl: self.nixl.as_ref(), numa_node };
                self.report(Done::Allocated(order.id, self.rings.fill(&order, files, maker)));
            }
            Task::AllocateOn(gpu, order) => {
                let maker = Maker { owner: self.index, nixl: self.nixl.as_ref(), numa_node: None };
                let made = self.rings.fill_on(&gpu, &order, maker);
                // The context has closed by the time that anybody hears of a failure.
                drop(gpu);
                self.report(match made {
                    Ok(made) => Done::Allocated(order.id, Ok(made)),
                    Err(why) => Done::NoDeviceRing(order.id, why),
                });
            }
            Task::Free(buffer) => drop(buffer),
            Task::Rekey(id, buffer) => self.report(Done::Rekeyed(id, self.rekey(id, &buffer))),
            Task::Reach(reach, from, local) => {
                let outcome = self.neighbours.reach(&reach, &from, local.as_deref());
                self.report(Done::Reached(reach.link, reach.to.id, outcome));
            }
            Task::Leave(link, segment) => {
                if self.neighbours.leave(link, segment) {
                    self.nixl.iter_mut().for_each(|nixl| nixl.unmap(link, segment));
                }
            }
            Task::Copy(from, to, write) => {
                let copied =
                    from.copy_to(from.offset(write.from.index), &to, write.offset, write.len);
                self.report(Done::Written(write.link, write.from, copied.map_err(Error::from)));
            }
            Task::Write(from, write) => self.transfers.push(start(What::Write(from, write))),
            Task::Read(into, read) => self.transfers.push(start(What::Read(into, read))),
            Task::LinkDown(link) => {
                let of_link = |transfer: &Transfer| transfer.what.link() == link;
                let unposted =
                    |t: &mut Transfer| of_link(t) && matches!(t.state, TransferState::Unposted);
                for transfer in self.transfers.extract_if(.., unposted).collect::<Vec<_>>() {
                    let lost = kvferry::ErrorKind::PeerUnavailable.because("the peer was lost");
                    self.report(transfer.what.ended(Err(lost)));
                }
                for transfer in self.transfers.iter_mut().filter(|transfer| of_link(transfer)) {
                    transfer.abandoned = matches!(transfer.what, What::Write(..));
                }
                self.nixl.iter_mut().for_each(|nixl| nixl.link_down(link));
                self.lost.push(link);
            }
        }
    }

    fn rekey(&self, id: SegmentId, buffer: &Buffer) -> Result<Remote> {
        let nixl = self.nixl.as_ref().expect("only RDMA has keys");
        buffer.register(nixl.agent(true))?;
        Ok(Remote { id, len: buffer.size() as u64, nixl: Some(nixl.access(buffer)?) })
    }

    fn report_quiet_links(&mut self) {
        let writes_to = |link: LinkId| {
            let of_link = |what: &What| matches!(what, What::Write(_, write) if write.link == link);
            self.transfers.iter().any(|transfer| of_link(&transfer.what))
        };
        for link in self.lost.extract_if(.., |link| !writes_to(*link)).collect::<Vec<_>>() {
            let quiet = self.neighbours.leave_all(link);
            self.report(if quiet { Done::Quiet(link) } else { Done::GaveUp(link) });
        }
    }

    /// Posts or polls a transfer, and keeps it unless it has ended.
    fn advance(&mut self, mut transfer: Transfer) {
        let nixl = self.nixl.as_mut().expect("only NIXL's transports write and read here");
        let expired = transfer.abandoned && transfer.since.elapsed() > ABANDONED_LIFE;
        let outcome = match std::mem::replace(&mut transfer.state, TransferState::Unposted) {
            TransferState::Unposted => transfer.what.post(nixl).map(|posted| {
                transfer.state = posted.map_or(TransferState::Unposted, TransferState::Posted);
                false
            }),
            TransferState::Posted(posted) => {
                let outcome = nixl.poll(&posted);
                match outcome {
                    Ok(false) if !expired => transfer.state = TransferState::Posted(posted),
                    _ => nixl.finish(posted, outcome == Ok(true)),
                }
                outcome
            }
            TransferState::Settling(error, until) if Instant::now() >= until => {
                return self.report(transfer.what.ended(Err(error)));
            }
            settling => {
                transfer.state = settling;
                Ok(false)
            }
        };
        match (outcome, &transfer.what) {
            (Ok(false), What::Write(from, write)) if expired => {
                self.strand(from.clone());
                self.report(Done::GaveUp(write.link));
            }
            (Ok(false), _) => self.transfers.push(transfer),
            (Err(error), What::Read(..)) => {
                transfer.state = TransferState::Settling(error, Instant::now() + READ_SETTLE);
                self.transfers.push(transfer);
            }
            (outcome, what) => self.report(what.ended(outcome.map(drop))),
        }
    }

    fn strand(&mut self, buffer: Arc<Buffer>) {
        if buffer.device().is_some() && !self.stranded.iter().any(|kept| Arc::ptr_eq(kept, &buffer))
        {
            tracing::warn!(
                bytes = buffer.size(),
                "keeping GPU memory that a lost peer may still use"
            );
            self.rings.stranded_bytes.fetch_add(buffer.size() as u64, Ordering::Relaxed);
            self.stranded.push(buffer);
        }
    }

    /// Nobody listens once the agent is exiting.
    fn report(&self, done: Done) {
        let _ = self.done.send(done);
    }
}

impl What {
    fn link(&self) -> LinkId {
        match self {
            Self::Write(_, write) => write.link,
            Self::Read(_, read) => read.link,
        }
    }

    fn is_short_write(&self) -> bool {
        matches!(self, Self::Write(_, write) if write.len <= HOST_SLOT_BYTES)
    }

    fn post(&self, nixl: &mut Nixl) -> Result<Option<Posted>> {
        match self {
            Self::Write(from, write) => {
                let here = (&**from, from.offset(write.from.index));
                let piece = Piece { here, there: (&write.to, write.offset as u64), len: write.len };
                nixl.post(write.link, XferOp::Write, &[piece])
            }
            Self::Read(into, read) => {
                let pieces = read.runs.iter().map(|run| Piece {
                    here: (&*into[run.to.0 as usize], run.to.1 as usize),
                    there: (&read.from[run.from.0 as usize], run.from.1),
                    len: run.len as usize,
                });
                nixl.post(read.link, XferOp::Read, &pieces.collect::<Vec<_>>())
            }
        }
    }

    fn ended(&self, outcome: Result<()>) -> Done {
        match self {
            Self::Write(_, write) => Done::Written(write.link, write.from, outcome),
            Self::Read(into, read) => {
                // The worker launches kernels on the blocks as soon as it hears.
                let flush = |gpu: &Gpu| Ok(gpu.flush_remote_writes()?);
                let outcome = outcome.and_then(|()| into[0].gpu().map_or(Ok(()), flush));
                Done::Drained(read.id, outcome.map(|()| read.runs.iter().map(|run| run.len).sum()))
            }
        }
    }
}
