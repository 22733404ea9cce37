//! Which rings carried a measurement, as the two agents report it.

use anyhow::Result;
use serde::Serialize;

use super::lab::Pair;
use crate::protocol::{Fallback, Location, Status};

#[derive(Clone, Debug, Serialize)]
pub struct Rings {
    /// `device`, `pinned_host` or `host`, or `none` on the direct path. If several kinds carried
    /// bytes, it is the slowest.
    pub ring: &'static str,
    /// Why, for `pinned_host`.
    pub fallback: Option<Fallback>,
    /// The most GPU memory that one worker's rings hold.
    pub device_bytes: u64,
}

pub fn statuses(pair: &Pair) -> Result<[Status; 2]> {
    let [source, sink] = [&pair.source, &pair.sink].map(|it| it.worker.site.status(&it.agent));
    Ok([source?, sink?])
}

impl Rings {
    /// What was used since the agents' statuses were `before`.
    pub fn of(pair: &Pair, before: &[Status; 2]) -> Result<Self> {
        let after = statuses(pair)?;
        let carried = |location: &Location| {
            let bytes = |status: &Status| *{ status.moved_through }.through(*location);
            before.iter().zip(&after).any(|(before, after)| bytes(after) > bytes(before))
        };
        let ring =
            [Location::PinnedHost, Location::Host, Location::Device].into_iter().find(carried);
        let workers = || after.iter().flat_map(|status| &status.worker_details);
        let fallback =
            workers().flat_map(|worker| &worker.rings).find_map(|ring| ring.fallback.clone());
        Ok(Self {
            ring: ring.map_or("none", Location::name),
            fallback: fallback.filter(|_| ring == Some(Location::PinnedHost)),
            device_bytes: workers().map(|worker| worker.device_bytes()).max().unwrap_or(0),
        })
    }
}
