//! Where each node's agent runs and how it is set up, and the slots that it may therefore use.

use fastrand::Rng;
use kvferry_agent::protocol::peer::{Lent, Process, ToSink, ToSource};
use kvferry_agent::protocol::{Cause, DeviceRings, LinkId, Location, Write};

use crate::faults::{Fault, Weather};
use crate::gpu::key_of;
use crate::world::World;

#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub machine: u8,
    namespace: u8,
    /// Whether /proc tells the agent its machine and its PID namespace.
    knows_its_place: bool,
    /// Such an agent is played by one that introduces itself to nobody, and has no device rings.
    pub first_release: bool,
    pub device_rings: DeviceRings,
}

impl Site {
    pub fn draw(rng: &mut Rng, nodes: usize, weather: &Weather) -> Vec<Self> {
        use DeviceRings::*;
        let machines = rng.choice([1, 1, 2, 200]).unwrap();
        let draw = |_| Self {
            machine: rng.u8(..machines),
            namespace: u8::from(rng.u32(..6) == 0),
            knows_its_place: rng.u32(..16) > 0,
            first_release: false,
            device_rings: *rng
                .choice(&[[WherePossible; 4], [Always, Always, Never, WherePossible]].concat())
                .unwrap(),
        };
        let mut sites: Vec<_> = (0..nodes).map(draw).collect();
        let strict = sites.iter().any(Self::insists);
        for (node, site) in sites.iter_mut().enumerate() {
            // See `World::upgrade`, which must not disturb a node that the weather spares.
            let may_be_old = !site.insists() && (!strict || weather.may_strike(node));
            site.first_release = may_be_old && rng.u32(..8) == 0;
        }
        sites
    }

    /// A machine of its own, with the default settings.
    pub fn apart(machine: u8) -> Self {
        let device_rings = DeviceRings::WherePossible;
        Self { machine, namespace: 0, knows_its_place: true, first_release: false, device_rings }
    }

    /// With only `tls` or `plain`, an agent cannot insist on device rings or talk to the first release.
    /// Nor has it any failover if it does.
    pub fn make_flexible(&mut self) {
        (self.first_release, self.device_rings) = (false, DeviceRings::WherePossible);
    }

    pub fn insists(&self) -> bool {
        self.device_rings == DeviceRings::Always
    }

    pub fn choice(&self) -> DeviceRings {
        if self.first_release { DeviceRings::Never } else { self.device_rings }
    }

    /// An agent's incarnation and its PID are both its index.
    pub fn process(&self, agent: usize) -> Process {
        Process {
            incarnation: agent as u64,
            machine: self.knows_its_place.then_some(self.machine.into()),
            namespace: self.knows_its_place.then_some(self.namespace.into()),
            pid: agent as u32,
        }
    }

    /// Whether the two can tell that CUDA IPC joins them.
    pub fn is_neighbour_of(&self, other: &Self) -> bool {
        (self.machine, self.namespace) == (other.machine, other.namespace)
            && self.knows_its_place
            && other.knows_its_place
    }
}

impl World {
    /// An agent that insists on device rings lends them even to the first release, and gets a lost one
    /// back only when a newer agent answers in that one's place.
    pub fn upgrade(&mut self) {
        if self.sites.iter().any(Site::insists) {
            for node in 0..self.sites.len() {
                if std::mem::take(&mut self.sites[node].first_release) {
                    self.restart_agent(self.nodes[node]);
                }
            }
        }
    }

    pub fn speaks_version_2(&self, wire: usize) -> bool {
        let ends = [self.wires[wire].sink(), self.wires[wire].source()];
        ends.iter().all(|&agent| !self.agents[agent].site.first_release)
    }

    pub fn check_to_source(&mut self, wire: usize, message: &ToSource) {
        use ToSource::*;
        match message {
            Recall { .. } => self.note("segment recalled"),
            NoRails => self.note("rails forsaken"),
            _ => {}
        }
        let new = matches!(
            message,
            LendAs { .. } | Settle { .. } | Cards(_) | OpenStriped { .. } | NoRails | Pong
        );
        assert!(!new || self.speaks_version_2(wire), "the first release was sent {message:?}");
        let ToSource::LendAs { lent: Lent::Host(why), .. } = message else { return };
        let (sink, source) = (self.wires[wire].sink(), self.wires[wire].source());
        let (here, there) = (self.agents[sink].site, self.agents[source].site);
        let known = here.knows_its_place && there.knows_its_place;
        let apart = known && here.machine != there.machine;
        let is_true = match why.cause {
            Cause::Configured => here.device_rings == DeviceRings::Never,
            Cause::NoIpc => self.workers.iter().any(|worker| worker.lacks_ipc),
            Cause::NoMemory | Cause::Failed => self.agents[sink].gpu.has_failed,
            Cause::OtherMachine => !self.rdma && apart,
            Cause::NoPeerAccess if here.is_neighbour_of(&there) => {
                !self.rdma && self.weather.may_bring(Fault::NoReach)
            }
            Cause::NoPeerAccess => !self.rdma && !apart,
            Cause::PeerOnHost => !self.rdma && here.is_neighbour_of(&there),
            Cause::LostPeers => !self.healed,
            Cause::OtherCard => self.agents[sink].movers.len() > 1,
            Cause::Transport => self.channels.as_ref().is_some_and(|it| it.transports.len() == 1),
            Cause::NoGpu | Cause::NoGpudirect | Cause::OldPeer => false,
        };
        assert!(is_true, "a false reason was given for host memory: {why:?}");
        self.note(format!("host memory: {}", why.cause.name()));
    }

    pub fn check_to_sink(&mut self, source: usize, wire: usize, message: &ToSink) {
        self.agents[source].gpu.has_turned_down |= matches!(message, ToSink::Unsuitable { .. });
        let what = match message {
            ToSink::Unsuitable { .. } => "device segment turned down",
            ToSink::Settled { .. } => "lost link settled",
            ToSink::OpenRail { .. } => "rail asked for",
            ToSink::Widen { .. } => "lane widened",
            ToSink::Retire => "rail retired",
            _ => return,
        };
        assert!(self.speaks_version_2(wire), "the first release was sent {message:?}");
        self.note(what);
    }

    /// A write must use device slots where they are fast, and only there unless an agent insists.
    pub fn check_slots(&mut self, source: usize, sink: usize, wire: Option<usize>, write: &Write) {
        let (writer, target) = (&self.agents[source], &self.agents[sink]);
        let from_device = writer.gpu.holds(write.from.segment);
        let to_device = key_of(&write.to).is_some();
        let over_rdma = self.rdma && write.link != LinkId::LOCAL;
        let reached = writer.gpu.has_reached(write.link, write.to.id);
        let fast = over_rdma || (from_device && to_device && reached);
        let insisted = (from_device && writer.site.insists() && !to_device)
            || (to_device && target.site.insists());
        assert!(
            fast || insisted || !(from_device || to_device),
            "a write takes a slow way to or from a GPU: {write:?}"
        );

        let has_device = [writer.gpu.serves(write.from.segment), target.gpu.serves(write.to.id)];
        assert!(!over_rdma || from_device == has_device[0], "RDMA passed over a device ring");
        let joined = wire.is_none() || writer.site.is_neighbour_of(&target.site);
        // A lane whose source has turned a device segment down tries again only after a minute.
        let waits = writer.gpu.has_failed || writer.gpu.may_have_moved(write.from.segment);
        let usable = over_rdma || (joined && has_device[0] && !waits);
        if self.healed && has_device[1] && usable && wire.is_none_or(|it| self.speaks_version_2(it))
        {
            assert!(to_device, "a lane stays on host memory in calm weather: {write:?}");
            if target.gpu.has_lost_a_loan {
                self.note("ring back on its GPU");
            }
        }
        self.note(match (to_device, over_rdma, wire) {
            (false, ..) if has_device[1] => "write: to a device ring's host slots",
            (false, ..) => "write: to a host ring",
            (true, true, _) => "write: to a GPU by RDMA",
            _ if !fast => "write: to a GPU that insists",
            (true, false, Some(_)) => "write: to a GPU by CUDA IPC",
            (true, false, None) => "write: to a GPU of the same agent",
        });
    }

    pub fn assert_host_rings_have_reasons(&self) {
        for &agent in &self.nodes {
            let workers = self.agents[agent].core.status().worker_details;
            for ring in workers.iter().flat_map(|worker| &worker.rings) {
                assert_eq!(
                    ring.fallback.is_some(),
                    ring.location == Location::PinnedHost,
                    "{ring:?}"
                );
            }
        }
    }
}
