//! The members of `kvferry status --json` that the benchmark reads.

use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize)]
pub struct Status {
    #[serde(default)]
    pub moved_through: Traffic,
    pub worker_details: Vec<WorkerStatus>,
}

/// Payload bytes that have passed through each kind of ring.
#[derive(Debug, Default, Deserialize)]
pub struct Traffic {
    pub device: u64,
    pub pinned_host: u64,
    pub host: u64,
}

#[derive(Debug, Deserialize)]
pub struct WorkerStatus {
    pub rings: Vec<RingStatus>,
}

#[derive(Debug, Deserialize)]
pub struct RingStatus {
    #[serde(default)]
    pub device_bytes: u64,
    pub fallback: Option<Fallback>,
}

/// Why a GPU's pool uses a pinned host ring.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fallback {
    pub cause: String,
    pub detail: String,
}

impl WorkerStatus {
    pub fn device_bytes(&self) -> u64 {
        self.rings.iter().map(|ring| ring.device_bytes).sum()
    }
}
