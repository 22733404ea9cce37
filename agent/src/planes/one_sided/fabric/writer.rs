//! The thread that writes to one peer. Only it waits when that peer is silent.
//!
//! It has one request in flight, which holds every write that was waiting. The plugin frees a dropped
//! request while its completions still point to it, so after a failure nothing may poll that agent
//! again: the whole agent is destroyed, which also stops it sending.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kvferry::{
    Error, ErrorKind, HostStorage, MemoryDescriptor, NixlRegistered, Result, register_with_nixl,
};
use nixl_sys::{Agent, MemType, OptArgs, RegistrationHandle, XferDescList, XferOp};
use parking_lot::{Condvar, Mutex};

use super::agent;
use super::target::{self, RECEIPTS_BYTES};
use crate::protocol::peer::NixlAccess;

/// A registration pins its pages even after their ring is freed, so one unused for this long ends.
const REGISTRATION_LIFE: Duration = Duration::from_secs(10);

/// Bytes of host memory that are contiguous on both sides.
pub struct Span {
    /// The allocation that they are in. Its addresses are never unmapped or reused.
    pub ring: Range<usize>,
    pub from: usize,
    /// NIXL's metadata for the peer's segment, and where that starts.
    pub registration: Vec<u8>,
    pub segment: u64,
    pub to: usize,
    pub len: usize,
}

/// A write's outcome, which is set once it has landed or can no longer be sent.
#[derive(Clone, Default)]
pub struct Pending(Arc<OnceLock<Result<()>>>);

impl Pending {
    pub fn has_landed(&self) -> Result<bool> {
        self.0.get().cloned().transpose().map(|landed| landed.is_some())
    }

    fn end(&self, outcome: Result<()>) {
        let _ = self.0.set(outcome);
    }
}

type Write = (Vec<Span>, Pending);

/// Dropping it fails its writes.
pub(super) struct Writer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    waiting: Mutex<Vec<Write>>,
    wake: Condvar,
    /// Both change only under the lock of `waiting`.
    ended: AtomicBool,
    moving: AtomicBool,
}

impl Writer {
    pub fn spawn(peer: &NixlAccess) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (theirs, peer) = (shared.clone(), peer.clone());
        let thread = std::thread::Builder::new().name("kvferry-writer".into());
        thread.spawn(move || theirs.run(&peer)).map_err(|cause| failed(cause.into()))?;
        Ok(Self(shared))
    }

    pub fn queue(&self, spans: Vec<Span>) -> Pending {
        let (pending, mut waiting) = (Pending::default(), self.0.waiting.lock());
        if self.has_ended() {
            pending.end(Err(lost()));
        } else {
            waiting.push((spans, pending.clone()));
            self.0.wake.notify_one();
        }
        pending
    }

    pub fn has_ended(&self) -> bool {
        self.0.ended.load(Relaxed)
    }

    /// Whether it works, and has nothing to write.
    pub fn is_idle(&self) -> bool {
        let waiting = self.0.waiting.lock();
        waiting.is_empty() && !self.0.moving.load(Relaxed) && !self.has_ended()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.end(&lost());
    }
}

impl Shared {
    fn run(&self, peer: &NixlAccess) {
        let mut batch = Vec::new();
        let Err(cause) = self.serve(peer, &mut batch) else { return };
        // The session is gone by now, so the send slots are read no more. What it sent may still land.
        let error = failed(cause);
        self.end(&error);
        batch.iter().for_each(|(_, pending)| pending.end(Err(error.clone())));
    }

    /// After an error, `batch` holds the writes that were moving.
    fn serve(&self, peer: &NixlAccess, batch: &mut Vec<Write>) -> anyhow::Result<()> {
        let mut session = Session::connect(peer)?;
        while let Some(next) = self.next_batch() {
            *batch = next;
            let spans: Vec<_> = batch.iter().flat_map(|(spans, _)| spans).collect();
            if spans.iter().any(|span| session.has_old_key(span)) {
                session = Session::connect(peer)?;
            }
            if !spans.is_empty() {
                session.write(&spans, &self.ended)?;
            }
            session.rings.retain(|_, (_, used)| used.elapsed() < REGISTRATION_LIFE);
            let _waiting = self.waiting.lock();
            self.moving.store(false, Relaxed);
            batch.drain(..).for_each(|(_, pending)| pending.end(Ok(())));
        }
        Ok(())
    }

    /// `None` once the writer has ended. It is empty if nothing has come for a while.
    fn next_batch(&self) -> Option<Vec<Write>> {
        let mut waiting = self.waiting.lock();
        if waiting.is_empty() && !self.ended.load(Relaxed) {
            self.wake.wait_for(&mut waiting, REGISTRATION_LIFE);
        }
        self.moving.store(!waiting.is_empty(), Relaxed);
        (!self.ended.load(Relaxed)).then(|| std::mem::take(&mut *waiting))
    }

    /// Fails the writes that have not started, and any that follow.
    fn end(&self, error: &Error) {
        let mut waiting = self.waiting.lock();
        self.ended.store(true, Relaxed);
        waiting.drain(..).for_each(|(_, pending)| pending.end(Err(error.clone())));
        self.wake.notify_one();
    }
}

/// A NIXL agent that knows one peer.
struct Session {
    agent: Agent,
    peer: String,
    /// The address of the peer's receipts, and where they are read to.
    receipts: (usize, NixlRegistered<Arc<HostStorage>>),
    /// The send rings that it has registered, by their address, and when each was last used.
    rings: HashMap<usize, (RegistrationHandle, Instant)>,
    /// The metadata that it has loaded, by the segment's address.
    segments: HashMap<u64, Vec<u8>>,
    /// Declared last, so that it outlives the agent, which may have a read into it in flight.
    copy: Arc<HostStorage>,
}

impl Session {
    /// Blocks until the peer has answered, or for a minute.
    fn connect(peer: &NixlAccess) -> anyhow::Result<Self> {
        let (receipts, metadata) =
            target::split(&peer.connection).context("the peer's address is cut short")?;
        let (copy, agent) = (Arc::new(HostStorage::new(RECEIPTS_BYTES)?), agent::start()?);
        let receipts = (receipts, register_with_nixl(copy.clone(), &agent, None)?);
        let (rings, segments) = (HashMap::new(), HashMap::new());
        let session = Self { agent, peer: peer.name.clone(), receipts, rings, segments, copy };
        session.learn(metadata)?;
        session.agent.make_connection(&peer.name, None).context(
            "the peer's card does not answer: EFA needs both nodes in one availability zone, in a \
             security group that allows all traffic within itself",
        )?;
        Ok(session)
    }

    fn learn(&self, metadata: &[u8]) -> anyhow::Result<()> {
        let name =
            self.agent.load_remote_md(metadata).context("NIXL refused the peer's address")?;
        ensure!(name == self.peer, "the peer described another agent's memory");
        Ok(())
    }

    /// NIXL refuses a new key for an address that it knows.
    fn has_old_key(&self, span: &Span) -> bool {
        self.segments.get(&span.segment).is_some_and(|known| *known != span.registration)
    }

    /// Returns once the bytes are in the peer's memory.
    fn write(&mut self, spans: &[&Span], ended: &AtomicBool) -> anyhow::Result<()> {
        for span in spans {
            if !self.segments.contains_key(&span.segment) {
                self.learn(&span.registration)?;
                self.segments.insert(span.segment, span.registration.clone());
            }
            let registration = match self.rings.remove(&span.ring.start) {
                Some((registration, _)) => registration,
                None => self.agent.register_memory(&Ring(span.ring.clone()), None)?,
            };
            self.rings.insert(span.ring.start, (registration, Instant::now()));
        }
        let number = fastrand::u64(1..);
        let mut options = OptArgs::new()?;
        options.set_notification_message(number.to_string().as_bytes())?;
        options.set_has_notification(true)?;
        let pieces: Vec<_> = spans.iter().map(|span| (span.from, span.to, span.len)).collect();
        self.transfer(XferOp::Write, &pieces, Some(&options), ended)?;

        let (sent, mut receipts) = (Instant::now(), [0; RECEIPTS_BYTES]);
        let table = (self.receipts.1.addr(), self.receipts.0, RECEIPTS_BYTES);
        loop {
            self.transfer(XferOp::Read, &[table], None, ended)?;
            self.copy.read_at(0, &mut receipts)?;
            if receipts.as_chunks().0.contains(&number.to_le_bytes()) {
                return Ok(());
            }
            target::pause(sent);
        }
    }

    /// Each piece is an address here, one there, and a length. An error must end the session.
    fn transfer(
        &self,
        op: XferOp,
        pieces: &[(usize, usize, usize)],
        options: Option<&OptArgs>,
        ended: &AtomicBool,
    ) -> anyhow::Result<()> {
        let list = || XferDescList::new(MemType::Dram);
        let (mut local, mut remote) = (list()?, list()?);
        for &(here, there, len) in pieces {
            local.add_desc(here, len, 0);
            remote.add_desc(there, len, 0);
        }
        let check_wanted = || (!ended.load(Relaxed)).then_some(()).context("the peer was lost");
        check_wanted()?;
        let request = self.agent.create_xfer_req(op, &local, &remote, &self.peer, options)?;
        let began = Instant::now();
        self.agent.post_xfer_req(&request, options)?;
        while !self.agent.get_xfer_status(&request)?.is_success() {
            check_wanted()?;
            target::pause(began);
        }
        Ok(())
    }
}

/// A send ring, in the form that nixl-sys registers.
#[derive(Debug)]
struct Ring(Range<usize>);

impl nixl_sys::MemoryRegion for Ring {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.0.start as *const u8
    }

    fn size(&self) -> usize {
        self.0.len()
    }
}

impl nixl_sys::NixlDescriptor for Ring {
    fn mem_type(&self) -> MemType {
        MemType::Dram
    }

    fn device_id(&self) -> u64 {
        0
    }
}

fn lost() -> Error {
    ErrorKind::Transport.because("the connection to the peer over EFA has ended; retry")
}

fn failed(cause: anyhow::Error) -> Error {
    ErrorKind::Transport.because(format!(
        "a write over EFA has failed: {cause:#}; retry, and if the peer is alive run `kvferry doctor --peer`"
    ))
}
