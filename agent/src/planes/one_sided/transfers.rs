//! The writes and reads that one NIXL agent has running. Only polling shows that one has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvferry::{Error, Result};
use kvferry_core::cuda::Gpu;
use kvferry_core::limits::HOST_SLOT_BYTES;
use nixl_sys::XferOp;

use super::nixl::{Nixl, Piece, Posted};
use super::rings::Rings;
use crate::planes::buffer::Buffer;
use crate::planes::plane::Done;
use crate::protocol::{LinkId, Read, Write};

/// A healthy transfer shows progress within this, so the thread polls without sleeping until then.
const SPIN: Duration = Duration::from_millis(2);
/// After that it sleeps for this share of the time that it has waited.
const SLEEP_SHARE: u32 = 16;
/// The same if there are only short writes. They are late because their peer is busy, and more polls
/// would only take time from the other processes.
const SHORT_SLEEP_SHARE: u32 = 4;
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// Transfers this old are polled only once in [`LONGEST_SLEEP`], however often the thread runs. Each
/// poll is a system call, which stalled peers would otherwise add to every round of a healthy one's pull.
const OVERDUE: Duration = LONGEST_SLEEP.saturating_mul(SLEEP_SHARE);
/// How long a write to a lost peer keeps its memory. NIXL can neither cancel it nor time it out.
const ABANDONED_LIFE: Duration = Duration::from_secs(60);
/// A read that NIXL has failed may have pieces still moving. The card's retries end well within this.
const READ_SETTLE: Duration = Duration::from_secs(2);

pub(super) struct Transfers {
    pub nixl: Option<Nixl>,
    rings: Arc<Rings>,
    transfers: Vec<Transfer>,
    all_polled: Instant,
    /// The outcomes that have not been taken yet.
    pub ended: Vec<Done>,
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

pub(super) enum What {
    Write(Arc<Buffer>, Write),
    Read(Vec<Arc<Buffer>>, Read),
}

enum TransferState {
    Unposted,
    Posted(Posted),
    Settling(Error, Instant),
}

impl Transfers {
    pub fn new(nixl: Option<Nixl>, rings: Arc<Rings>) -> Self {
        let (transfers, all_polled) = (Vec::new(), Instant::now());
        Self { nixl, rings, transfers, all_polled, ended: Vec::new(), stranded: Vec::new() }
    }

    pub fn start(&mut self, what: What) {
        let (state, since) = (TransferState::Unposted, Instant::now());
        self.transfers.push(Transfer { what, state, since, abandoned: false });
    }

    pub fn advance_all(&mut self) {
        let now = Instant::now();
        let all = now >= self.all_polled + LONGEST_SLEEP;
        if all {
            self.all_polled = now;
        }
        for transfer in std::mem::take(&mut self.transfers) {
            if all || now < transfer.since + OVERDUE {
                self.advance(transfer);
            } else {
                self.transfers.push(transfer);
            }
        }
    }

    /// How long to wait before polling again. `None` if there is nothing to poll.
    pub fn pause(&self) -> Option<Duration> {
        let waited = self.transfers.iter().map(|transfer| transfer.since).max()?.elapsed();
        if waited < SPIN {
            return Some(Duration::ZERO);
        }
        let all_short = self.transfers.iter().all(|transfer| transfer.what.is_short_write());
        let share = if all_short { SHORT_SLEEP_SHARE } else { SLEEP_SHARE };
        Some((waited / share).min(LONGEST_SLEEP))
    }

    /// Gives up the transfers of a link or a rail.
    pub fn abandon(&mut self, link: LinkId) {
        let of_link = |transfer: &Transfer| transfer.what.link() == link;
        let unposted = |t: &mut Transfer| of_link(t) && matches!(t.state, TransferState::Unposted);
        for transfer in self.transfers.extract_if(.., unposted).collect::<Vec<_>>() {
            let lost = kvferry::ErrorKind::PeerUnavailable.because("the peer was lost");
            self.ended.push(transfer.what.ended(Err(lost)));
        }
        for transfer in self.transfers.iter_mut().filter(|transfer| of_link(transfer)) {
            transfer.abandoned = matches!(transfer.what, What::Write(..));
        }
        self.nixl.iter_mut().for_each(|nixl| nixl.link_down(link));
    }

    pub fn writes_to(&self, link: LinkId) -> bool {
        let of_link = |what: &What| matches!(what, What::Write(_, write) if write.link == link);
        self.transfers.iter().any(|transfer| of_link(&transfer.what))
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
                return self.ended.push(transfer.what.ended(Err(error)));
            }
            settling => {
                transfer.state = settling;
                Ok(false)
            }
        };
        match (outcome, &transfer.what) {
            (Ok(false), What::Write(from, write)) if expired => {
                self.strand(from.clone());
                self.ended.push(Done::GaveUp(write.link));
            }
            (Ok(false), _) => self.transfers.push(transfer),
            (Err(error), What::Read(..)) => {
                transfer.state = TransferState::Settling(error, Instant::now() + READ_SETTLE);
                self.transfers.push(transfer);
            }
            (outcome, what) => self.ended.push(what.ended(outcome.map(drop))),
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
