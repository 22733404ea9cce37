//! Where a ring's slots are, and why those of a GPU's pool are not on that GPU.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::ids::RingId;

/// Whether pools on a GPU get rings there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceRings {
    #[default]
    WherePossible,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    /// On the pool's GPU.
    Device,
    /// In host memory that the pool's GPU reaches across PCIe.
    PinnedHost,
    /// In host memory, for a pool that is there too.
    #[default]
    Host,
}

impl Location {
    pub const ALL: [Self; 3] = [Self::Device, Self::PinnedHost, Self::Host];

    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::PinnedHost => "pinned_host",
            Self::Host => "host",
        }
    }
}

pub(super) const QUIC_ON_HOST: &str = "the quic transport sends from host memory";
pub(super) const OTHER_CARD: &str =
    "the ring on the GPU belongs to one card, and this leg uses another";
pub(super) const OLD_PEER: &str = "the peer's agent is too old for device rings; upgrade it";

/// Why a GPU's pool uses a pinned host ring.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fallback {
    pub cause: Cause,
    /// The same in words, with the remedy if there is one.
    pub detail: Cow<'static, str>,
}

/// These cross the wire by position. docs/gpu.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Configured,
    Transport,
    NoGpu,
    NoMemory,
    NoIpc,
    NoGpudirect,
    Failed,
    OtherMachine,
    NoPeerAccess,
    OldPeer,
    PeerOnHost,
    LostPeers,
    OtherCard,
}

impl Cause {
    /// Details come from workers and peers too, so they are cut to a length that suits a log.
    pub fn because(self, detail: impl Into<Cow<'static, str>>) -> Fallback {
        const MOST: usize = 512;
        let mut detail = detail.into();
        if detail.len() > MOST {
            detail = detail[..detail.floor_char_boundary(MOST)].to_owned().into();
        }
        Fallback { cause: self, detail }
    }

    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Configured => "configured",
            Self::Transport => "transport",
            Self::NoGpu => "no_gpu",
            Self::NoMemory => "no_memory",
            Self::NoIpc => "no_ipc",
            Self::NoGpudirect => "no_gpudirect",
            Self::Failed => "failed",
            Self::OtherMachine => "other_machine",
            Self::NoPeerAccess => "no_peer_access",
            Self::OldPeer => "old_peer",
            Self::PeerOnHost => "peer_on_host",
            Self::LostPeers => "lost_peers",
            Self::OtherCard => "other_card",
        }
    }
}

impl Fallback {
    /// What a peer's reason for using its host ring means for this agent's own.
    pub(super) fn of_peer(self) -> Self {
        match self.cause {
            Cause::OtherMachine | Cause::NoPeerAccess | Cause::OldPeer => {
                self.cause.because(self.detail)
            }
            _ => Cause::PeerOnHost.because(format!("the peer uses host memory: {}", self.detail)),
        }
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.detail.fmt(f)
    }
}

/// For each ring of a GPU, why it last used host memory, and the causes that have been logged. Clones
/// share them.
#[derive(Clone, Debug, Default)]
pub(super) struct Fallbacks(Arc<Mutex<BTreeMap<RingId, Reasons>>>);

type Reasons = (Fallback, BTreeSet<Cause>);

impl Fallbacks {
    pub fn note(&self, ring: RingId, why: Fallback) {
        let mut rings = self.0.lock();
        let mut logged = rings.remove(&ring).map(|(_, logged)| logged).unwrap_or_default();
        if logged.insert(why.cause) && why.cause != Cause::Configured {
            let cause = why.cause.name();
            tracing::warn!(ring = ring.0, cause, why = ?why.detail, "a GPU's pool uses pinned host memory");
        }
        rings.insert(ring, (why, logged));
    }

    pub fn latest(&self, ring: RingId) -> Option<Fallback> {
        self.0.lock().get(&ring).map(|(why, _)| why.clone())
    }

    pub fn forget(&self, ring: RingId) {
        self.0.lock().remove(&ring);
    }
}

/// Payload bytes that have been sent or received through each kind of ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub device: u64,
    pub pinned_host: u64,
    pub host: u64,
}

impl Traffic {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            device: self.device + other.device,
            pinned_host: self.pinned_host + other.pinned_host,
            host: self.host + other.host,
        }
    }

    pub fn through(&mut self, location: Location) -> &mut u64 {
        match location {
            Location::Device => &mut self.device,
            Location::PinnedHost => &mut self.pinned_host,
            Location::Host => &mut self.host,
        }
    }
}
