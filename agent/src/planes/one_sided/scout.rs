//! The thread that finds out whether one card reaches a peer's, by writing to it.
//!
//! It has a NIXL agent of its own, since looking for a card that is not there can block for a second,
//! and leaves NIXL unwilling to use that peer until it has been forgotten.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use kvferry::{ErrorKind, HostStorage, Result, Transport};
use kvferry_core::wire::SegmentId;
use nixl_sys::XferOp;
use tokio::sync::mpsc::UnboundedSender;

use super::devices;
use super::nixl::{Nixl, Piece, Posted};
use crate::planes::buffer::{Buffer, Storage};
use crate::planes::plane::Done;
use crate::protocol::peer::Remote;
use crate::protocol::{Trial, limits};

const BYTES: usize = 4096;
const POLL: Duration = Duration::from_micros(200);
const SLOW_POLL: Duration = Duration::from_millis(10);

/// Makes the memory that peers' scouts write to. Nothing reads it.
pub(super) fn target(nixl: &Nixl) -> Result<(Remote, Buffer)> {
    let buffer = page(nixl, true)?;
    Ok((Remote { id: SegmentId(0), len: BYTES as u64, nixl: Some(nixl.access(&buffer)?) }, buffer))
}

fn page(nixl: &Nixl, exposed: bool) -> Result<Buffer> {
    let storage = Storage::Host(Arc::new(HostStorage::new(BYTES)?));
    Ok(Buffer::new(storage, BYTES, 0, Some(nixl.agent(exposed)))?)
}

struct Running {
    trial: Trial,
    posted: Option<Posted>,
    /// Moved on by the time that the thread has been blocked, in which no trial could advance.
    since: Instant,
}

/// Only a card that is `among_others` is sure to be tried. Any other starts NIXL for its first trial.
pub(super) fn run(
    device: &str,
    transport: Transport,
    among_others: bool,
    trials: &mpsc::Receiver<Trial>,
    done: &UnboundedSender<Done>,
) {
    let mut tools = among_others.then(|| start(device, transport).ok()).flatten();
    let mut running = Vec::<Running>::new();
    let mut was_down = false;
    let report =
        |trial: &Trial, outcome| drop(done.send(Done::Tried(trial.link, trial.pair, outcome)));
    loop {
        let newest = running.iter().map(|it| it.since.elapsed()).min();
        let next = match newest {
            Some(age) => trials.recv_timeout((age / 8).clamp(POLL, SLOW_POLL)).ok(),
            None => match trials.recv() {
                Ok(trial) => Some(trial),
                Err(_) => return std::mem::forget(tools),
            },
        };
        for trial in next.into_iter().chain(trials.try_iter()) {
            let is_down = transport == Transport::Rdma && !devices::is_active(device);
            if !std::mem::replace(&mut was_down, is_down) && is_down {
                tracing::warn!(
                    card = device,
                    "a card's port is down; it is used again once it is up"
                );
            }
            if is_down {
                let why = format!("the port {device} is down");
                report(&trial, Err(ErrorKind::Transport.because(why)));
                continue;
            }
            match tools.take().map_or_else(|| start(device, transport), Ok) {
                Ok(started) => {
                    tools = Some(started);
                    running.push(Running { trial, posted: None, since: Instant::now() });
                }
                Err(error) => report(&trial, Err(error)),
            }
        }
        let Some((nixl, from)) = &mut tools else { continue };
        let began = Instant::now();
        running.retain_mut(|it| {
            let Some(outcome) = it.advance(nixl, from, began).transpose() else { return true };
            it.posted.take().into_iter().for_each(|posted| nixl.finish(posted, outcome.is_ok()));
            // The next trial must make a new connection, to prove anything.
            nixl.link_down(it.trial.link);
            report(&it.trial, outcome);
            false
        });
        let blocked = began.elapsed();
        running.iter_mut().for_each(|it| it.since += blocked);
    }
}

fn start(device: &str, transport: Transport) -> Result<(Nixl, Buffer)> {
    let nixl = Nixl::start_writer(device, transport)
        .map_err(|error| ErrorKind::Transport.because(format!("{error:#}")))?;
    let from = page(&nixl, false)?;
    Ok((nixl, from))
}

impl Running {
    /// `None` while the write goes on.
    fn advance(&mut self, nixl: &mut Nixl, from: &Buffer, now: Instant) -> Result<Option<()>> {
        if self.posted.is_none() {
            let piece = Piece { here: (from, 0), there: (&self.trial.to, 0), len: BYTES };
            self.posted = nixl.post(self.trial.link, XferOp::Write, &[piece])?;
        }
        if self.posted.as_ref().map(|posted| nixl.poll(posted)).transpose()? == Some(true) {
            return Ok(Some(()));
        }
        if now > self.since + limits::TRIAL_WAIT {
            let why = format!("a trial write did not finish within {:?}", limits::TRIAL_WAIT);
            return Err(ErrorKind::Transport.because(why));
        }
        Ok(None)
    }
}
