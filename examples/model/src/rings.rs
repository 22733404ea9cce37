//! Says which rings carried the cache, from what the two agents report.
//!
//! A ring is the buffer between a worker and its agent that a transfer's bytes pass through.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use serde::Deserialize;

#[derive(Args)]
pub struct Rings {
    /// What `kvferry status --json` said of prefill's agent, after the transfer and before the worker left
    prefill: PathBuf,
    /// The same for decode's agent
    decode: PathBuf,
}

impl Rings {
    pub fn run(self) -> Result<()> {
        let agents =
            [("prefill", Status::read(&self.prefill)?), ("decode", Status::read(&self.decode)?)];
        let [source, sink] = agents.each_ref().map(|(_, status)| status.carriers());
        if source == sink {
            println!("Rings:    {source} carried the cache, in both agents");
        } else {
            println!(
                "Rings:    {source} carried the cache in prefill's agent, and {sink} in decode's"
            );
        }
        for (name, status) in &agents {
            let rings = status.worker_details.iter().flat_map(|worker| &worker.rings);
            for Fallback { cause, detail } in rings.filter_map(|ring| ring.fallback.as_ref()) {
                println!("Fallback: {name}'s agent used host memory ({cause}): {detail}");
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Status {
    /// Bytes, by the kind of ring.
    moved_through: BTreeMap<String, u64>,
    worker_details: Vec<Worker>,
}

#[derive(Deserialize)]
struct Worker {
    rings: Vec<Ring>,
}

#[derive(Deserialize)]
struct Ring {
    fallback: Option<Fallback>,
}

#[derive(Deserialize)]
struct Fallback {
    cause: String,
    detail: String,
}

impl Status {
    fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        read().with_context(|| format!("cannot read an agent's status from {}", path.display()))
    }

    /// Such as `device rings`, or `device and pinned host rings`.
    fn carriers(&self) -> String {
        let used = self.moved_through.iter().filter(|(_, bytes)| **bytes > 0);
        let kinds: Vec<_> = used.map(|(kind, _)| kind.replace('_', " ")).collect();
        if kinds.is_empty() { "no ring".into() } else { kinds.join(" and ") + " rings" }
    }
}
