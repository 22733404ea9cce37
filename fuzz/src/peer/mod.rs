//! Two agents' protocol logic, each with one worker, whose messages the input drops, repeats, reorders
//! and rewrites.
//!
//! Whatever is said, neither agent may panic, write outside a segment, or hold anything once its worker
//! and its peer have gone. The first bytes of the input decide how the two are set up.

mod cards;
mod versions;
mod worker;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kvferry::{Error, ErrorKind, Transport};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Gpu, Memory, Open, PathPolicy, Slot, ToAgent, Welcome};
use kvferry_core::wire::{ChannelId, LegId, PoolId, RequestId, SegmentId, codec};

use self::cards::hardware;
use self::versions::{check_version_2, check_worker_version};
use self::worker::answer;
use crate::input::Input;
use crate::policy::DialPolicy;
use crate::protocol::negotiation::Agreement;
use crate::protocol::peer::{
    Claim, Greeting, Introduction, Process, Remote, Secret, Terms, ToSink, ToSource, Verdict,
};
use crate::protocol::{
    Action, CardId, Connect, Core, DeviceRings, LinkId, Order, Purpose, RailId, ReadId, Segment,
    Trial, WorkerId,
};

const POOL: PoolId = PoolId(1);
const WORKER: WorkerId = WorkerId(1);
const SLOTS: u32 = 4;
const SLOT_LEN: usize = kvferry_core::limits::SMALLEST_SLOT_BYTES;

/// Something on its way to an agent.
#[derive(Clone)]
enum Event {
    Worker(ToAgent),
    /// By the worker's queue to a card.
    Queued(CardId, ToAgent),
    ToSource(LinkId, ToSource),
    ToSink(LinkId, ToSink),
    /// A TCP connection, with the claim and the verdict that the input has made up for it, if any.
    Connect(Connect, Option<Verdict>),
    // These come from the agent's own transport, which may be late but never lies.
    Allocated(Order),
    /// A write and a trial each say whether they have succeeded.
    Written(LinkId, Slot, bool),
    Tried(Trial, bool),
    Drained(ReadId),
    Reached(LinkId, SegmentId),
    Rekeyed(SegmentId),
    Quiet(LinkId),
}

struct World {
    now: Instant,
    cores: [Core; 2],
    /// Whether the two speak version 2.
    introduced: bool,
    /// The protocol version of each worker.
    versions: [u16; 2],
    queue: VecDeque<(usize, Event)>,
    /// The other agent's name for each link of each agent.
    links: BTreeMap<(usize, LinkId), LinkId>,
    /// The card of each rail that is open, and the other agent's name for the rail.
    rails: BTreeMap<(usize, RailId), (CardId, RailId)>,
    segments: BTreeSet<(usize, SegmentId)>,
}

/// The protocol between two agents, and the agent's side of that with its workers.
pub fn peer(input: &[u8]) {
    let _ = (codec::decode::<Greeting>(input), codec::decode::<ToSource>(input));
    let _ = (codec::decode::<Introduction>(input), codec::decode::<ToSink>(input));
    let _ = (codec::decode::<Claim>(input), codec::decode::<Verdict>(input));
    if let Ok(terms) = codec::decode::<Terms>(input) {
        let _ = Agreement::between(&terms, &Terms::new(address(0), &[Transport::Tls]));
    }

    let mut input = Input(input);
    let mut world = World::new(&mut input);
    while !input.0.is_empty() {
        world.step(&mut input);
    }
    world.leave();
    for status in world.cores.iter().map(Core::status) {
        assert_eq!(
            [
                status.workers,
                status.legs,
                status.channels,
                status.slots_in_use,
                status.lent_segments
            ],
            [0; 5]
        );
    }
    assert_eq!(world.segments, BTreeSet::new(), "segments were never freed");
    assert_eq!(world.rails, BTreeMap::new(), "rails were never closed");
}

fn address(side: usize) -> SocketAddr {
    ([192, 0, 2, 1 + side as u8], 7470).into()
}

fn lost() -> Error {
    ErrorKind::PeerUnavailable.because("the link is down")
}

fn remote(id: SegmentId) -> Remote {
    Remote { id, len: u64::from(SLOTS) * SLOT_LEN as u64, nixl: None }
}

impl World {
    fn new(input: &mut Input<'_>) -> Self {
        let (now, path, setup) = (Instant::now(), PathPolicy::Auto, input.byte());
        let transport = if setup & 1 == 0 { Transport::Rdma } else { Transport::Tcp };
        let (apart, on_host) = (setup & 2 != 0, [setup & 4 != 0, setup & 8 != 0]);
        let (device_rings, introduced) = match input.below(4) {
            0 => (DeviceRings::Always, true),
            version => (DeviceRings::WherePossible, version < 3),
        };
        let transports = match (setup % 7, introduced) {
            (1, true) => vec![Transport::Tls],
            (2 | 3, true) => vec![Transport::Tls, transport],
            (4, true) => vec![transport, Transport::Plain, Transport::Quic],
            (5, true) => vec![Transport::Quic, transport],
            _ => vec![transport],
        };
        let versions =
            [16, 32].map(|bit| if setup & bit == 0 { 2 + u16::from(setup & 1) } else { 1 });
        let cards = [(); 2].map(|()| if introduced { (input.below(4) as u64 + 2) % 4 } else { 0 });
        let welcome = |side| Welcome { address: address(side), transport, path };
        let cores = [0, 1].map(|side| {
            let machine = Some(if apart { side as u128 } else { 0 });
            let process = Process { incarnation: side as u64, machine, namespace: Some(0), pid: 1 };
            let core = Core::new(now, welcome(side), DialPolicy::default())
                .with_transports(transports.clone(), 1)
                .with_endings(Duration::ZERO)
                .with_gpus(device_rings, process);
            if cards[side] > 0 { core.with_hardware(hardware(cards[side])) } else { core }
        });
        let mut world = Self {
            now,
            cores,
            introduced,
            versions,
            queue: VecDeque::new(),
            links: BTreeMap::new(),
            rails: BTreeMap::new(),
            segments: BTreeSet::new(),
        };
        for side in [0, 1] {
            assert_eq!(world.cores[side].worker_connected(now, None, versions[side]), Ok(WORKER));
            let share = ToAgent::Share { memory: Memory::Host, len: 4096 };
            let gpu = (!on_host[side]).then(|| Gpu { uuid: [0; 16], pci_bus_id: String::new() });
            let register = ToAgent::Register { pool: POOL, gpu, host_ring: None };
            world.queue.extend([share, register].map(|message| (side, Event::Worker(message))));
        }
        while world.deliver() {}
        world
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let choice = usize::from(input.byte());
        let (side, leg, payload) = (choice / 16 % 2, LegId(choice as u64 / 32), Payload(vec![1]));
        let mut say = |message| self.queue.push_back((side, Event::Worker(message)));
        match choice % 16 {
            0 | 1 => {
                let (id, direct, eager) = (RequestId(0), leg.0 % 2 == 1, leg.0 % 4 == 0);
                let open = Open { source: POOL, id, priority: 0, eager, direct, request: payload };
                say(ToAgent::Open { leg, pool: POOL, agent: address(1 - input.below(2)), open });
            }
            2..=5 => (0..=input.below(8)).for_each(|_| _ = self.deliver()),
            6..=8 => match self.queue.front_mut() {
                Some((_, Event::Worker(message) | Event::Queued(_, message))) => {
                    input.rewrite(message)
                }
                Some((_, Event::Written(.., succeeded) | Event::Tried(_, succeeded))) => {
                    *succeeded = false
                }
                Some((_, Event::ToSource(_, message))) => input.rewrite(message),
                Some((_, Event::ToSink(_, message))) => input.rewrite(message),
                Some((_, Event::Connect(connect, _))) if input.flag() => {
                    input.rewrite(&mut connect.claim)
                }
                Some((_, Event::Connect(_, verdict))) => {
                    input.rewrite(verdict.insert(Verdict::OldWorker))
                }
                _ => {}
            },
            9 if input.below(4) == 0 => say(ToAgent::ListTransfers),
            9 if input.flag() => say(ToAgent::Close { leg }),
            9 => say(ToAgent::Notify { agent: address(1), pool: POOL, notice: payload }),
            10 => self.queue.rotate_left(self.queue.len().min(1)),
            11 | 12 if self.queue.front().is_some_and(|(_, event)| event.is_message()) => {
                let message = self.queue.pop_front().unwrap();
                self.queue.extend(std::iter::repeat_n(message, 2 * input.below(2)));
            }
            13 => self.wait(Duration::from_millis(250 * input.below(128) as u64)),
            14 if leg.0 < 4 => self.cut(side),
            14 => {
                let rail =
                    self.rails.iter().nth(input.below(8)).map(|(id, (card, _))| (*id, *card));
                if let Some(((side, rail), card)) = rail {
                    self.on_card(side, card, |card| card.rail_lost(rail));
                    self.act(side);
                }
            }
            15 => {
                let channel = ChannelId(input.below(4) as u64);
                let error = ErrorKind::Closed.because("idle");
                self.queue
                    .push_back((side, Event::Worker(ToAgent::CloseChannel { channel, error })));
            }
            _ => {}
        }
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        for side in [0, 1] {
            self.cores[side].handle_worker(self.now, WORKER, ToAgent::Heartbeat);
            self.cores[side].handle_timeout(self.now);
            self.act(side);
        }
    }

    /// One agent loses its links. The other does not know yet.
    fn cut(&mut self, side: usize) {
        let links = self.links.extract_if((side, LinkId(0))..(side + 1, LinkId(0)), |_, _| true);
        for ((_, link), _) in links.collect::<Vec<_>>() {
            self.cores[side].link_down(self.now, link, &lost(), false);
            self.queue.push_back((side, Event::Quiet(link)));
        }
        self.act(side);
    }

    fn leave(&mut self) {
        self.queue.retain(|(_, event)| !event.is_message());
        self.cores.iter_mut().for_each(|core| core.worker_gone(self.now, WORKER));
        // Notices are dialled for again, until they are given up, and so are lost links, to settle them.
        for _ in 0..3 {
            self.wait(Duration::from_secs(600));
            while self.deliver() {}
            self.cut(0);
            self.cut(1);
        }
    }

    fn deliver(&mut self) -> bool {
        let Some((side, event)) = self.queue.pop_front() else { return false };
        let (core, now) = (&mut self.cores[side], self.now);
        let outcome =
            |succeeded| if succeeded { Ok(()) } else { Err(ErrorKind::Transport.because("")) };
        let card_of = |rail| self.rails.get(&(side, rail)).map(|(card, _)| *card);
        match event {
            Event::Connect(connect, verdict) => self.connect(side, &connect, verdict),
            Event::Queued(card, message) => self.on_card(side, card, |card| {
                if let Err(error) = card.handle_worker(WORKER, message) {
                    card.dismiss(WORKER, error);
                }
            }),
            Event::Tried(trial, succeeded) => {
                core.tried(now, trial.link, trial.pair, outcome(succeeded))
            }
            Event::Worker(message) => core.handle_worker(now, WORKER, message),
            Event::ToSource(link, message) => match card_of(link) {
                Some(card) => self.on_card(side, card, |card| card.hear_sink(link, Ok(message))),
                None => core.handle_as_source(now, link, message),
            },
            Event::ToSink(link, message) => match card_of(link) {
                Some(card) => self.on_card(side, card, |card| card.hear_source(link, Ok(message))),
                None => core.handle_as_sink(now, link, message),
            },
            Event::Written(link, slot, succeeded) => {
                if let Some(card) = card_of(link) {
                    self.on_card(side, card, |card| card.written(link, slot, outcome(succeeded)));
                } else if link == LinkId::LOCAL || self.links.contains_key(&(side, link)) {
                    core.written(now, link, slot, outcome(succeeded));
                }
            }
            Event::Drained(read) => core.drained(now, read, Ok(8)),
            Event::Reached(link, segment) => {
                core.reached(link, segment, if segment.0 == 3 { Err(lost()) } else { Ok(()) });
            }
            Event::Rekeyed(segment) => core.rekeyed(now, segment, Ok(remote(segment))),
            Event::Quiet(link) => core.link_quiet(link),
            Event::Allocated(order) => {
                let segments = order.segments.iter().map(|(id, purpose)| {
                    self.segments.insert((side, *id));
                    let memory = match purpose {
                        Purpose::DeviceSend | Purpose::DeviceReceive => Memory::Device([0; 64]),
                        _ => Memory::Host,
                    };
                    let (remote, backing) = (remote(*id), String::new());
                    Segment { remote, slots: SLOTS, slot_len: SLOT_LEN, memory, backing }
                });
                core.allocated(now, order.id, Ok(segments.collect()));
            }
        }
        self.act(side);
        true
    }

    fn connect(&mut self, side: usize, connect: &Connect, made_up: Option<Verdict>) {
        let (source, claim) = (&mut self.cores[1 - side], &connect.claim);
        let verdict = source.judge(claim);
        let mut their_rail = None;
        if claim.rail.is_some() {
            their_rail = source.rail_accepted(self.now, claim);
            assert_eq!(their_rail.is_some(), matches!(verdict, Verdict::Accepted { .. }));
        } else if let Verdict::Accepted { .. } = verdict {
            assert!(source.accepted(self.now, claim).is_some() && self.versions[1 - side] >= 2);
        }
        let outcome = match made_up.unwrap_or(verdict) {
            Verdict::UnknownLink => Err("another agent answers there".into()),
            verdict => Ok(verdict),
        };
        let channel = claim.channel.map(|channel| channel.id);
        let mut our_rail = None;
        match claim.rail {
            Some(_) => {
                our_rail = self.cores[side].rail_connected(self.now, connect.link, claim, outcome)
            }
            None => drop(self.cores[side].connected(self.now, connect.link, channel, outcome)),
        }
        // What is said on a rail that has only one end goes nowhere.
        for (side, here, there) in [(side, our_rail, their_rail), (1 - side, their_rail, our_rail)]
        {
            let theirs = there.map_or(LinkId(u64::MAX), |(_, rail)| rail);
            self.rails.extend(here.map(|(card, rail)| ((side, rail), (card, theirs))));
        }
        self.act(1 - side);
    }

    fn move_bytes(&mut self, side: usize, action: Action) {
        match action {
            Action::Write(write) => {
                assert!(write.len <= SLOT_LEN && write.from.index < SLOTS);
                assert!((write.offset + write.len) as u64 <= write.to.len);
                self.queue.push_back((side, Event::Written(write.link, write.from, true)));
            }
            Action::Store(_, slot, bytes) => {
                assert!(self.segments.contains(&(side, slot.segment)));
                assert!(bytes.len() <= SLOT_LEN && slot.index < SLOTS);
            }
            _ => {}
        }
    }

    fn act(&mut self, side: usize) {
        let (now, other) = (self.now, 1 - side);
        while let Some(action) = self.cores[side].poll_action() {
            check_version_2(&action, self.introduced);
            let mut later = |side, event| self.queue.push_back((side, event));
            match action {
                Action::ToWorker(_, message) => {
                    check_worker_version(&message, self.versions[side]);
                    answer(message).into_iter().for_each(|it| later(side, Event::Worker(it)));
                }
                Action::Dial(link, to) if to == address(other) => {
                    let sink = Terms::new(address(side), self.cores[side].proposal(Some(link)));
                    let mut source = Terms::new(to, self.cores[other].proposal(None));
                    source.capabilities.retain(|_| self.introduced);
                    let agreement = Agreement::between(&sink, &source).unwrap();
                    let theirs =
                        self.cores[other].link_accepted(address(side), agreement.clone()).unwrap();
                    self.links.extend([((side, link), theirs), ((other, theirs), link)]);
                    if self.introduced {
                        let source = self.cores[other].introduce(theirs, Secret::default());
                        self.cores[side].introduced(link, source);
                    }
                    self.cores[side].link_up(now, link, agreement);
                }
                Action::Dial(link, _) => self.cores[side].link_down(now, link, &lost(), false),
                Action::ToSource(link, message) => {
                    later(other, Event::ToSource(self.links[&(side, link)], message));
                }
                Action::ToSink(link, message) => {
                    later(other, Event::ToSink(self.links[&(side, link)], message));
                }
                Action::Close(link, _) => {
                    self.links.remove(&(side, link));
                    later(side, Event::Quiet(link));
                }
                Action::Reach(reach) => {
                    assert!(self.segments.contains(&(side, reach.from)));
                    later(side, Event::Reached(reach.link, reach.to.id));
                }
                Action::Rekey(segment) => {
                    assert!(self.segments.contains(&(side, segment)));
                    later(side, Event::Rekeyed(segment));
                }
                Action::Allocate(order) => later(side, Event::Allocated(order)),
                Action::Free { segment, .. } => assert!(self.segments.remove(&(side, segment))),
                Action::Write(_) | Action::Store(..) => self.move_bytes(side, action),
                Action::Wake(card) => self.on_card(side, card, |_| {}),
                Action::Try(trial) => later(side, Event::Tried(trial, true)),
                Action::CloseRail(rail) => {
                    assert!(self.rails.remove(&(side, rail)).is_some());
                    later(side, Event::Quiet(rail));
                }
                Action::Connect(connect) => later(side, Event::Connect(connect, None)),
                Action::Read(read) => later(side, Event::Drained(read.id)),
                _ => {}
            }
        }
    }
}

impl Event {
    fn is_message(&self) -> bool {
        matches!(
            self,
            Self::Worker(_)
                | Self::Queued(..)
                | Self::ToSource(..)
                | Self::ToSink(..)
                | Self::Connect(..)
        )
    }
}
