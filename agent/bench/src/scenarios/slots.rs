//! What the slot protocol costs the agents' threads, apart from the bytes that it moves.

use anyhow::{Result, ensure};

use super::{MIB, paged};
use crate::choices::{PathChoice, TransportChoice};
use crate::lab::{Lab, Member};
use crate::protocol::{Pace, ThreadTimes};
use crate::report::{Figure, median};

/// One token of the workload's pages. Such a slot travels among the rail's messages.
const TINY: usize = 256;
/// The smallest whole number of pages that is written with NIXL.
const WRITTEN: usize = 16 << 10;
const SLOTS: usize = 32_768;
const LAYERS: usize = 8;
/// With that many layers.
const BLOCK_BYTES: usize = 64 << 10;

/// One pull between two agents that put very little in each slot, over `rdma` if that is the
/// benchmark's transport and otherwise over `tcp`.
pub fn slots(lab: &Lab) -> Result<Vec<Figure>> {
    if lab.agents.is_some() || lab.device {
        return Ok(Vec::new());
    }
    let transport = match lab.transport() {
        TransportChoice::Rdma => TransportChoice::Rdma,
        _ => TransportChoice::Tcp,
    };
    let mut figures = Vec::new();
    let kinds = [(TINY, SLOTS, "256 B slots"), (WRITTEN, SLOTS / 8, "16 KiB slots through NIXL")];
    for (fill, count, name) in kinds {
        let lab = Lab { fill_bytes: Some(fill), path: PathChoice::Staged, ..lab.clone() };
        let pair = lab.pair_over(1024 * MIB, transport)?;
        let times = |member: &Member| member.worker.site.thread_times(&member.agent);
        let measure = |slots: usize| {
            let workload = paged(LAYERS, 1024 * MIB, slots * fill / BLOCK_BYTES);
            let rounds = lab.repeat("stages", || {
                let jobs = pair.offer(&workload, 1, true)?;
                pair.sink.worker.dirty(&jobs)?;
                let before = [times(&pair.source)?, times(&pair.sink)?];
                let pulled = pair.sink.pull(&jobs, Pace::Together)?.remove(0);
                let after = [times(&pair.source)?, times(&pair.sink)?];
                pair.sink.worker.check(&jobs)?;
                ensure!(pulled.bytes == slots * fill, "the pull was not of {slots} slots");
                let used =
                    |side: usize, of: fn(&ThreadTimes) -> f64| of(&after[side]) - of(&before[side]);
                let front = used(0, |it| it.front).max(used(1, |it| it.front));
                Ok([pulled.seconds(), used(0, |it| it.cards), used(1, |it| it.cards), front])
            })?;
            Result::<_>::Ok(
                [0, 1, 2, 3].map(|index| median(rounds.iter().map(|round| round[index]))),
            )
        };
        let [seconds, source, sink, front] = measure(count)?;
        let rate = |what: &str, seconds: f64, unit| {
            Figure::new(format!("{name}{what}"), count as f64 / seconds, unit)
        };
        figures.push(rate("", seconds, "a second"));
        figures.push(rate(", the source's card thread", source, "a CPU second"));
        figures.push(rate(", the sink's card thread", sink, "a CPU second"));
        if fill == TINY {
            let [.., few] = measure(SLOTS / 16)?;
            figures.extend(super::both(
                super::microseconds("front thread, for a pull of 2,048 slots", few),
                super::microseconds("front thread, for a pull of 32,768 slots", front),
            ));
            // Its timers run however few slots move, so its time grows with a pull's.
            figures.push(Figure::new(
                "front thread, share of a core",
                100.0 * front / seconds,
                "%",
            ));
        }
    }
    Ok(figures)
}
