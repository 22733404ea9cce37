//! The threads that move a cache over channels. Each has its own connections, and does all the work on
//! a frame, from the blocks to the socket or back, while the frame is in its core's cache.

mod buffer;
mod receive;
mod send;

use std::collections::BTreeMap;
use std::time::Instant;

use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};

use self::buffer::Buffers;
use crate::client::state::{Guard, MutexGuard, Post, Shared, State, Wire};
use kvferry_core::sockets::Loss;

pub fn run(shared: &Shared, index: usize) {
    let mut state = shared.state.lock();
    let post = state.wires.threads[index].post.clone();
    let mut network = Network { shared, post: &post, buffers: Buffers::new(&shared.copiers) };
    let mut wires = BTreeMap::new();
    let mut events = [EpollEvent::empty(); 64];
    while !state.closed {
        let idle = state.wires.threads[index].new.is_empty() && senders(&wires, &state).is_empty();
        state.wires.threads[index].asleep = idle;
        let timeout = if idle { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        // An interrupted sleep is only a short one.
        let count = MutexGuard::unlocked(&mut state, || post.epoll.wait(&mut events, timeout));
        let thread = &mut state.wires.threads[index];
        thread.asleep = false;
        wires.extend(thread.new.drain(..).map(|wire| (wire.token, wire)));

        for event in &events[..count.unwrap_or_default()] {
            match event.data() {
                Post::WOKEN => _ = post.wake.read(),
                token => network.step(&mut wires, token, &mut state, |network, wire, state| {
                    network.serve(wire, event.events(), state)
                }),
            }
        }
        for token in senders(&wires, &state) {
            network.step(&mut wires, token, &mut state, |network, wire, state| {
                Ok(network.send(wire, state)?)
            });
        }
        shared.publish(&mut state);
    }
}

/// The connections that send a frame each in the next round: those with messages, and those whose data
/// come first.
fn senders(wires: &BTreeMap<u64, Wire>, State { channels, .. }: &State) -> Vec<u64> {
    let free = wires.values().filter(|wire| wire.writer.is_some() && !wire.awaits_room);
    let due: Vec<_> = free.filter(|wire| channels.due(wire.channel) != (false, false)).collect();
    let ids: Vec<_> = due.iter().map(|wire| wire.channel).collect();
    let comes_first = channels.foremost(&ids);
    let chosen =
        due.iter().filter(|wire| channels.due(wire.channel).0 || comes_first(wire.channel));
    chosen.map(|wire| wire.token).collect()
}

struct Network<'a> {
    shared: &'a Shared,
    post: &'a Post,
    buffers: Buffers<'a>,
}

impl Network<'_> {
    /// Works on a connection, and lets go of it if it or its channel has ended.
    fn step(
        &mut self,
        wires: &mut BTreeMap<u64, Wire>,
        token: u64,
        state: &mut Guard<'_>,
        work: impl FnOnce(&mut Self, &mut Wire, &mut Guard<'_>) -> Result<(), Loss>,
    ) {
        let Some(wire) = wires.get_mut(&token) else { return };
        let id = wire.channel;
        let outcome = if state.wants_wire(wire) { work(self, wire, state) } else { Ok(()) };
        let wanted = state.wants_wire(wire);
        let State { channels, engine, .. } = &mut **state;
        match outcome {
            _ if !wanted => {}
            Ok(()) => return,
            Err(Loss::Ended(cause)) => channels.lost(Instant::now(), id, &cause, engine),
            Err(Loss::Refused(error)) => {
                kvferry_core::log::warn(&error, "closed a connection to another worker");
                channels.close(Instant::now(), id, error, engine);
            }
        }
        // Closing the socket would not do, since a forked child may have it too.
        let _ = self.post.epoll.delete(&*wire.socket);
        wires.remove(&token);
    }

    fn serve(
        &mut self,
        wire: &mut Wire,
        events: EpollFlags,
        state: &mut Guard<'_>,
    ) -> Result<(), Loss> {
        if events != EpollFlags::EPOLLOUT {
            self.receive(wire, state)?;
        }
        if events.contains(EpollFlags::EPOLLOUT) {
            let State { wires, channels, .. } = &mut **state;
            match wire.writer {
                Some(_) => MutexGuard::unlocked(state, || self.resume(wire))?,
                None => wires.send_messages(wire.channel, channels),
            }
        }
        Ok(())
    }
}
