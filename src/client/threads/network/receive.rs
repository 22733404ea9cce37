//! Takes frames from a connection, and puts their data in the blocks.
#![allow(unsafe_code)]

use std::time::Instant;

use super::Network;
use crate::client::state::{Guard, MutexGuard, State, Wire};
use kvferry_core::engine::Job;
use kvferry_core::error::{ErrorKind, Result};
use kvferry_core::sockets::Loss;
use kvferry_core::wire::frame::Data;

/// After this many frames of messages, the thread's other connections have their turn.
const FRAMES_PER_TURN: usize = 256;

impl Network<'_> {
    pub(super) fn receive(&mut self, wire: &mut Wire, state: &mut Guard<'_>) -> Result<(), Loss> {
        wire.reader.begin_turn();
        for frame in 0.. {
            if frame == FRAMES_PER_TURN {
                wire.reader.end_turn();
            }
            if wire.announced.is_none() {
                let head = MutexGuard::unlocked(state, || wire.reader.head(&wire.socket))?;
                let Some(head) = head.filter(|_| state.wants_wire(wire)) else { break };
                if head.data.is_some() && wire.writer.is_some() {
                    return Err(ErrorKind::Protocol.because("the pulling worker sent data").into());
                }
                let (now, State { channels, engine, .. }) = (Instant::now(), &mut **state);
                for message in head.messages {
                    channels.receive(now, wire.channel, message, engine)?;
                }
                wire.announced = head.data;
                state.sort_messages();
            }
            if wire.announced.is_some() {
                let arrived = MutexGuard::unlocked(state, || wire.reader.has_data(&wire.socket))?;
                if !arrived || !state.wants_wire(wire) {
                    break;
                }
                let data = wire.announced.take().expect("it was just seen");
                self.take_data(wire, &data, state)?;
            }
        }
        Ok(())
    }

    /// The data have all arrived, so nothing inside the gate waits for the network.
    fn take_data(
        &mut self,
        wire: &mut Wire,
        data: &Data,
        state: &mut Guard<'_>,
    ) -> Result<(), Loss> {
        let State { channels, engine, .. } = &mut **state;
        let Some(job) = channels.scatter(Instant::now(), wire.channel, data, engine) else {
            let discard = || wire.reader.take_data(&wire.socket, self.buffers.lend(None).bytes());
            return MutexGuard::unlocked(state, discard);
        };
        let (checksum, outcome) = match MutexGuard::unlocked(state, || self.scatter(wire, &job)) {
            Ok(checksum) => (checksum, Ok(())),
            Err(Loss::Refused(error)) => (Err(error.clone()), Err(error.into())),
            Err(Loss::Ended(cause)) => {
                let why = format!("the connection ended within a frame: {cause}; retry");
                (Err(ErrorKind::Transport.because(why)), Err(cause.into()))
            }
        };
        state.engine.scattered(Instant::now(), job, checksum);
        self.shared.publish(state);
        outcome
    }

    /// The inner error is the pull's alone, and the outer one the connection's.
    fn scatter(&mut self, wire: &mut Wire, job: &Job) -> Result<Result<u64>, Loss> {
        if let Some(runs) = wire.runs_in_place(job) {
            // SAFETY: these are the job's runs, which lie in a pull's blocks, and it is inside its gate.
            return unsafe {
                wire.reader.take_runs(&wire.socket, &runs)?;
                Ok(Ok(job.checksum_of(&runs)))
            };
        }
        let mut buffer = self.buffers.lend(job.device());
        wire.reader.take_data(&wire.socket, buffer.bytes())?;
        Ok(buffer.copy(job))
    }
}
