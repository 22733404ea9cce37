//! An agent's GPU memory: its budget, its keys and mappings, and what stops a write to it.
//!
//! The bytes themselves stay in host memory, with those of every other segment.

use std::collections::{BTreeMap, BTreeSet};

use kvferry::ErrorKind;
use kvferry_agent::protocol::peer::{NixlAccess, Remote};
use kvferry_agent::protocol::{CardId, LinkId, Order, Purpose, Reach, WorkerId, limits};
use kvferry_core::limits::DEVICE_SEGMENTS;
use kvferry_core::wire::SegmentId;

use crate::faults::Fault;
use crate::time::{Micros, Who};
use crate::world::World;

/// How long a dead process's writes go on landing: as long as the grace, on the fastest clock.
const AFTERLIFE: Micros = limits::QUARANTINE_GRACE.as_micros() as Micros * 9 / 10;

#[derive(Default)]
pub struct Gpu {
    /// The device segments that exist, each with its present key.
    segments: BTreeMap<SegmentId, Remote>,
    /// The worker and the card of every segment that was ever ordered, in either kind of memory.
    owners: BTreeMap<SegmentId, (WorkerId, CardId)>,
    /// How many device segments have been ordered for each worker.
    ordered: BTreeMap<WorkerId, usize>,
    /// The lent segments that are open to this agent's GPU.
    reached: BTreeSet<(LinkId, SegmentId)>,
    /// The agents that wait for this one's exit.
    watchers: BTreeSet<usize>,
    /// Whether it has been unable to make a device ring, or to reach one.
    pub has_failed: bool,
    pub has_lost_a_loan: bool,
    /// Whether it has turned a device segment down, and the workers that have had a device ring made since.
    pub has_turned_down: bool,
    later_rings: BTreeSet<WorkerId>,
}

pub fn is_for_device(purpose: &Purpose) -> bool {
    matches!(purpose, Purpose::DeviceSend | Purpose::DeviceReceive)
}

/// `None` for host memory.
pub fn key_of(remote: &Remote) -> Option<u64> {
    remote.nixl.as_ref().map(|access| access.addr)
}

fn with_key(remote: Remote, key: u64) -> Remote {
    let (name, connection, registration) = (String::new(), Vec::new(), Vec::new());
    let access = NixlAccess { name, connection, registration, addr: key, device: Some(0) };
    Remote { nixl: Some(access), ..remote }
}

impl Gpu {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.reached.is_empty()
    }

    pub fn holds(&self, id: SegmentId) -> bool {
        self.segments.contains_key(&id)
    }

    /// Whether the segment's worker has a device ring on the segment's card.
    pub fn serves(&self, id: SegmentId) -> bool {
        self.segments.keys().any(|device| self.owners[device] == self.owners[&id])
    }

    /// Whether the segment's pool may have turned a device segment down while its ring was on another card.
    pub fn may_have_moved(&self, id: SegmentId) -> bool {
        self.later_rings.contains(&self.owners[&id].0)
    }

    pub fn card_of(&self, id: SegmentId) -> usize {
        self.owners[&id].1.0 as usize
    }

    pub fn has_reached(&self, link: LinkId, id: SegmentId) -> bool {
        self.reached.contains(&(link, id))
    }

    pub fn order(&mut self, order: &Order) {
        let worker = order.place.worker;
        self.owners.extend(order.segments.iter().map(|(id, _)| (*id, (worker, order.card))));
        if self.has_turned_down && order.segments.iter().any(|(_, purpose)| is_for_device(purpose))
        {
            self.later_rings.insert(worker);
        }
        let ordered = self.ordered.entry(worker).or_default();
        *ordered += order.segments.iter().filter(|(_, purpose)| is_for_device(purpose)).count();
        assert!([0, 1 + DEVICE_SEGMENTS].contains(ordered), "a ring's GPU memory grows: {order:?}");
    }

    /// An order that has failed holds no memory, so the worker's next pool may try again.
    pub fn refuse(&mut self, order: &Order) {
        self.ordered.remove(&order.place.worker);
        self.has_failed = true;
    }

    pub fn make(&mut self, remote: Remote) -> Remote {
        self.segments.entry(remote.id).or_insert(with_key(remote, 0)).clone()
    }

    pub fn free(&mut self, id: SegmentId, quarantined: bool) {
        let held = self.segments.remove(&id).is_some();
        assert!(!(held && quarantined), "GPU memory was freed that a peer may still write to");
    }

    pub fn leave(&mut self, link: LinkId, id: SegmentId) {
        assert!(self.reached.remove(&(link, id)), "a segment was left that was not reached");
    }
}

impl World {
    /// The old key works until the new one is made, and goes on working if that fails.
    pub fn rekey(&mut self, agent: usize, id: SegmentId) {
        let node = self.agents[agent].node;
        let delay = self.transfer_time(node);
        self.pending(delay, Who::Agent(agent), move |world| {
            let failed = world.suffers(node, Fault::NoNewKey, 2);
            let remote = world.agents[agent].gpu.segments.get_mut(&id);
            let remote = remote.expect("a segment was freed while it got a new key");
            let outcome = if failed {
                Err(ErrorKind::Memory.because("the card has no room"))
            } else {
                *remote = with_key(remote.clone(), key_of(remote).unwrap() + 1);
                Ok(remote.clone())
            };
            world.note(if failed { "new key failed" } else { "new key made" });
            world.trace(Who::Agent(agent), format_args!("rekeyed {id:?}: {outcome:?}"));
            world.drive(agent, |core, now| core.rekeyed(now, id, outcome));
        });
    }

    pub fn reach(&mut self, agent: usize, Reach { link, from, to, .. }: Reach) {
        let here = &self.agents[agent];
        let lender = here.wires.get(&link).map_or(agent, |&wire| self.wires[wire].sink());
        let near = link == LinkId::LOCAL || here.site.is_neighbour_of(&self.agents[lender].site);
        assert!(near && here.gpu.holds(from), "CUDA IPC was tried where it cannot work");
        let node = here.node;
        let delay = self.transfer_time(node) + self.latency(node);
        self.pending(delay, Who::Agent(agent), move |world| {
            let failed = world.suffers(node, Fault::NoReach, 2);
            let here = &mut world.agents[agent];
            here.gpu.has_failed |= failed;
            if !failed && (link == LinkId::LOCAL || here.wires.contains_key(&link)) {
                assert!(here.gpu.reached.insert((link, to.id)), "a segment was reached twice");
            }
            let outcome = if failed { Err(ErrorKind::Memory.because("no way")) } else { Ok(()) };
            world.trace(Who::Agent(agent), format_args!("reached {:?}: {outcome:?}", to.id));
            world.drive(agent, |core, _| core.reached(link, to.id, outcome));
        });
    }

    pub fn watch(&mut self, agent: usize, pid: u32) {
        let watched = pid as usize;
        let near = self.agents[agent].site.is_neighbour_of(&self.agents[watched].site);
        assert!(near, "a PID of another machine or namespace is watched");
        self.agents[watched].gpu.watchers.insert(agent);
        if self.agents[watched].process.is_dead() {
            self.report_exit(watched);
        }
    }

    pub fn report_exit(&mut self, dead: usize) {
        for agent in std::mem::take(&mut self.agents[dead].gpu.watchers) {
            let delay = self.latency(self.agents[agent].node);
            self.pending(delay, Who::Agent(agent), move |world| {
                world.note("lost neighbour exited");
                world.drive(agent, |core, now| core.peer_exited(now, dead as u64));
            });
        }
    }

    /// The agent has just lost the link or rail. It hears that it is quiet after the last write has landed.
    pub fn await_quiet(&mut self, agent: usize, link: LinkId, wire: usize) {
        let here = &mut self.agents[agent];
        here.gpu.reached.retain(|(of, _)| *of != link);
        here.gpu.has_lost_a_loan |= here.core.status().stranded_bytes > 0;
        let node = here.node;
        let delay = self.wires[wire].last_landing.saturating_sub(self.now) + self.latency(node);
        self.pending(delay, Who::Agent(agent), move |world| {
            match world.wires[wire].last_landing >= world.now {
                true => world.await_quiet(agent, link, wire),
                false => world.drive(agent, |core, _| core.link_quiet(link)),
            }
        });
    }

    /// Whether a peer's write, which is about to land in a device segment, is stopped.
    pub fn stops(&mut self, wire: usize, to: &Remote) -> bool {
        let Some(key) = key_of(to) else { return false };
        let wire = &self.wires[wire];
        let (source, sink) = (&self.agents[wire.source()], &self.agents[wire.sink()]);
        // Within one machine even the rdma transport may write through a mapping.
        if self.rdma && source.site.machine != sink.site.machine {
            let refused = sink.gpu.segments.get(&to.id).and_then(key_of) != Some(key);
            assert!(wire.cut || !refused, "a segment was lent with a key that does not work");
            if refused {
                self.note("write refused for its old key");
            }
            return refused;
        }
        source.died.is_some_and(|died| self.now > died + AFTERLIFE)
    }
}
