//! Decides which segment each lane that waits is lent.

use std::collections::BTreeSet;

use kvferry::Transport;
use kvferry_core::limits::{DEVICE_SEGMENTS, HOST_SEGMENTS};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{Memory, ToWorker};

use super::Lender;
use super::held::{Held, SegmentState};
use crate::protocol::card::context::Context;
use crate::protocol::peer::{LaneId, Lent};
use crate::protocol::placement::{Cause, Fallback, OLD_PEER, QUIC_ON_HOST};
use crate::protocol::{Purpose, RailId, RingId, limits};

const OTHER_MACHINE: &str = "the two agents are on different machines, and tcp would move GPU \
                             memory in 8 KB copies; rdma does not";
const OTHER_NAMESPACE: &str = "the two agents are in different PID namespaces, between which \
                               there is no CUDA IPC; run both in the host's";
const UNKNOWN_PLACE: &str = "/proc does not tell one of the two agents its machine or PID \
                             namespace, so neither can rely on CUDA IPC; mount /proc for both";
const LOST_PEERS: &str = "lost or frozen peers hold all of the ring's device segments; those come \
                          back once the peers have exited or reconnected";

/// The kind of segment that a lane needs.
pub(super) enum Kind {
    Device,
    /// With the reason, unless the pool is in host memory too.
    Host(Option<Fallback>),
}

impl Lender {
    pub(super) fn kind_for(&self, lane: LaneId, cx: &Context) -> Kind {
        let (ring, rail) = (&self.rings[&lane.1.ring], &cx.rails[&lane.0]);
        if !ring.on_device {
            return Kind::Host(cx.why_host_memory(lane.1.ring, &ring.place));
        }
        let transport = cx.ring_transport(lane.0);
        let over_tcp = rail.source.as_ref().filter(|_| transport == Some(Transport::Tcp));
        let far = over_tcp
            .map(|source| &source.process)
            .filter(|it| !cx.settings.process.is_neighbour_of(it));
        let in_reach = |held: &Held| held.is_on_device() && held.is_in_reach(cx.now);
        Kind::Host(Some(match (far, rail.unsuitable.get(&lane.1)) {
            _ if !cx.may_use_host_rings() => return Kind::Device,
            _ if transport == Some(Transport::Quic) => Cause::Transport.because(QUIC_ON_HOST),
            _ if !rail.device_loans => Cause::OldPeer.because(OLD_PEER),
            (Some(source), _) if cx.settings.process.may_be_neighbour_of(source) => {
                Cause::NoPeerAccess.because(UNKNOWN_PLACE)
            }
            (Some(source), _) if cx.settings.process.may_share_machine_with(source) => {
                Cause::NoPeerAccess.because(OTHER_NAMESPACE)
            }
            (Some(_), _) => Cause::OtherMachine.because(OTHER_MACHINE),
            (_, Some((why, _))) => why.clone(),
            _ if ring.segments.iter().any(|id| in_reach(&self.segments[id])) => {
                return Kind::Device;
            }
            _ => Cause::LostPeers.because(LOST_PEERS),
        }))
    }

    /// Lends the ring's free segments to the lanes that wait, and finds more for the rest.
    pub(super) fn serve(&mut self, id: RingId, cx: &mut Context) {
        let Some(ring) = self.rings.get_mut(&id) else { return };
        let (queue, mut waiting) = (std::mem::take(&mut ring.waiting), Vec::new());
        let widening = std::mem::take(&mut ring.widening);
        // Each recall that is under way will serve one lane.
        let mut spoken_for = BTreeSet::new();
        // A rail with nothing for one lane has nothing for its next, so a long queue costs little.
        let mut unserved = BTreeSet::new();
        for lane in queue {
            let kind = cx.is_up(lane.0).then(|| self.kind_for(lane, cx));
            let on_device = matches!(kind, Some(Kind::Device));
            let Some(kind) = kind.filter(|_| !unserved.contains(&(lane.0, on_device))) else {
                waiting.push(lane);
                continue;
            };
            let ring = self.rings.get_mut(&id).expect("it was just seen");
            let held = || {
                let all = ring.segments.iter().map(|id| (*id, &self.segments[id]));
                all.filter(|(_, held)| held.is_on_device() == on_device)
            };
            let most = if on_device { DEVICE_SEGMENTS } else { HOST_SEGMENTS };
            let of_peer = |held: &Held| held.borrower().is_some_and(|(rail, _)| rail == lane.0);
            // Segments that peers keep after a recall are made up for, but not for those peers.
            let kept = || held().filter(|(_, held)| !held.is_in_reach(cx.now));
            let count = held().count();
            let makes_up = || {
                count < limits::MOST_HOST_SEGMENTS.min(most + kept().count())
                    && !kept().any(|(_, held)| of_peer(held))
            };
            let can_grow = !on_device && !ring.short_of_memory && (count < most || makes_up());
            // Half for each peer, so that a frozen one starves no other.
            let within_share = 2 * held().filter(|(_, held)| of_peer(held)).count() < most;
            let free = held().filter(|(_, held)| within_share && held.state == SegmentState::Free);
            let free = free.min_by_key(|(_, held)| held.scattering.len()).map(|(id, _)| id);
            let next_to_go = held().filter_map(|(id, held)| match held.state {
                SegmentState::Lent { since, recalled, .. } if within_share || of_peer(held) => {
                    let candidate = !spoken_for.contains(&id) && held.is_in_reach(cx.now);
                    candidate.then_some((recalled.is_none(), since, id))
                }
                _ => None,
            });
            let next_to_go = next_to_go.min().map(|(_, _, id)| id);
            match (free, next_to_go) {
                (Some(id), _) => {
                    self.lend(id, lane, kind, cx);
                    continue;
                }
                _ if within_share && can_grow => {
                    // The lane may be gone by the time that the segment is there.
                    if let Kind::Host(Some(why)) = kind {
                        cx.fallbacks.note(id, why);
                    }
                    ring.order.get_or_insert_with(|| cx.order(&ring.place, [Purpose::Receive]));
                    unserved.insert((lane.0, on_device));
                }
                (_, Some(id)) => {
                    spoken_for.insert(id);
                    self.segments.get_mut(&id).expect("it is the ring's").recall(cx);
                }
                _ => drop(unserved.insert((lane.0, on_device))),
            }
            waiting.push(lane);
        }
        let none_waits = waiting.is_empty();
        let widening = widening
            .into_iter()
            .filter(|&(lane, wanted)| none_waits && self.lend_more(lane, wanted, cx));
        let widening = widening.collect();
        let ring = self.rings.get_mut(&id).expect("it was just seen");
        (ring.waiting, ring.widening) = (waiting.into(), widening);
    }

    /// Lends a lane spare segments until it has `wanted`, and says whether it waits for one to be made.
    fn lend_more(&mut self, lane: LaneId, wanted: u32, cx: &mut Context) -> bool {
        while (1..wanted as usize).contains(&self.loans_of(lane)) {
            let kind = self.kind_for(lane, cx);
            let on_device = matches!(kind, Kind::Device);
            let ring = self.rings.get_mut(&lane.1.ring).expect("it is being served");
            let all = ring.segments.iter().map(|id| (*id, &self.segments[id]));
            let held: Vec<_> = all.filter(|(_, held)| held.is_on_device() == on_device).collect();
            let most = if on_device { DEVICE_SEGMENTS } else { HOST_SEGMENTS };
            // Half of the ring stays free for lanes that have nothing.
            if 2 * held.iter().filter(|(_, held)| held.state != SegmentState::Free).count() >= most
            {
                return false;
            }
            match held.iter().find(|(_, held)| held.state == SegmentState::Free) {
                Some(&(id, _)) => self.lend(id, lane, kind, cx),
                None if on_device || ring.short_of_memory => return false,
                None => {
                    ring.order.get_or_insert_with(|| cx.order(&ring.place, [Purpose::Receive]));
                    return true;
                }
            }
        }
        false
    }

    fn lend(&mut self, id: SegmentId, lane: LaneId, kind: Kind, cx: &mut Context) {
        let (held, rail) = (self.segments.get_mut(&id).expect("it is free"), &cx.rails[&lane.0]);
        let near = lane.0 == RailId::LOCAL
            || rail
                .source
                .as_ref()
                .is_some_and(|it| cx.settings.process.is_neighbour_of(&it.process));
        let understood = rail.device_loans;
        let lent = match (kind, &held.segment.memory) {
            (Kind::Device, Memory::Device(handle)) => Some(Lent::Device {
                handle: near.then_some(*handle),
                insist: !cx.may_use_host_rings(),
            }),
            (Kind::Host(Some(why)), _) => {
                cx.fallbacks.note(lane.1.ring, why.clone());
                Some(Lent::Host(why))
            }
            _ => None,
        };
        held.lend(lane, lent.filter(|_| understood), cx);
        self.loans.insert((lane, id));
    }

    /// Frees what was made up for segments that have come back since.
    pub(super) fn trim(&mut self, cx: &mut Context) {
        for ring in self.rings.values_mut().filter(|ring| ring.segments.len() > HOST_SEGMENTS) {
            let all = ring.segments.iter().map(|id| (*id, &self.segments[id]));
            let usable = all.filter(|(_, held)| !held.is_on_device() && held.is_in_reach(cx.now));
            let surplus = usable.clone().count().saturating_sub(HOST_SEGMENTS);
            let idle =
                usable.filter(|(_, it)| it.state == SegmentState::Free && it.scattering.is_empty());
            for id in idle.take(surplus).map(|(id, _)| id).collect::<Vec<_>>() {
                ring.segments.remove(&id);
                self.segments.remove(&id);
                cx.tell_worker(ring.place.worker, ToWorker::Unmap { id });
                cx.free(id, false);
            }
        }
    }

    /// Recalls the host segments of lanes that can have a device segment again. A busy lane would
    /// otherwise keep its own for good.
    pub(super) fn promote(&mut self, cx: &mut Context) {
        let outgrown = |(lane, id): &&(LaneId, SegmentId)| {
            let ring = self.rings.get(&lane.1.ring).filter(|ring| ring.on_device);
            let is_free = |held: &Held| held.is_on_device() && held.state == SegmentState::Free;
            !self.segments[id].is_on_device()
                && ring
                    .is_some_and(|ring| ring.segments.iter().any(|id| is_free(&self.segments[id])))
                && matches!(self.kind_for(*lane, cx), Kind::Device)
        };
        for id in self.loans.iter().filter(outgrown).map(|(_, id)| *id).collect::<Vec<_>>() {
            self.segments.get_mut(&id).expect("it is lent").recall(cx);
        }
    }
}
