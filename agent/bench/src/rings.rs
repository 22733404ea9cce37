//! Which rings carried a measurement, as the two agents report it.

use anyhow::Result;
use serde::Serialize;

use crate::lab::Pair;
use crate::protocol::Pulled;
use crate::status::{Fallback, Status, Traffic};

#[derive(Clone, Debug, Serialize)]
pub struct Rings {
    /// `device`, `pinned_host` or `host`, or `none` if no ring carried bytes: on the direct path,
    /// and over `tls` and `plain`. If several kinds did, it is the slowest.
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
    /// What pulls like `pulled` have used since the agents' statuses were `before`.
    pub fn of(pair: &Pair, pulled: &Pulled, before: &[Status; 2]) -> Result<Self> {
        let after = statuses(pair)?;
        let carried = |bytes: fn(&Traffic) -> u64| {
            let mut agents = before.iter().zip(&after);
            !pulled.went_between_workers()
                && agents.any(|(before, after)| {
                    bytes(&after.moved_through) > bytes(&before.moved_through)
                })
        };
        let slowest_first = [
            ("pinned_host", carried(|traffic| traffic.pinned_host)),
            ("host", carried(|traffic| traffic.host)),
            ("device", carried(|traffic| traffic.device)),
        ];
        let ring =
            slowest_first.iter().find(|(_, carried)| *carried).map_or("none", |(name, _)| name);
        let workers = || after.iter().flat_map(|status| &status.worker_details);
        let fallback =
            workers().flat_map(|worker| &worker.rings).find_map(|ring| ring.fallback.clone());
        Ok(Self {
            ring,
            fallback: fallback.filter(|_| ring == "pinned_host"),
            device_bytes: workers().map(|worker| worker.device_bytes()).max().unwrap_or(0),
        })
    }
}
