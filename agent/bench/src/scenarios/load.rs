//! Many pulls at once, and small ones beside large ones.

use anyhow::{Result, ensure};

use super::resident::{agent_memory, worker_memory};
use super::{MIB, both, milliseconds, paged, speed};
use crate::lab::{Lab, SOURCE};
use crate::protocol::{Pace, Pulled, ToWorker};
use crate::report::{Figure, median, quantile};
use crate::shape::Job;
use crate::workload::{GIB, Workload};

const PEERS: usize = 32;
const PULLS: usize = 1000;
/// With this many layers a block is 64 KiB, and 16 blocks are one small pull of 1 MiB.
const LAYERS: usize = 8;
const SMALL_BLOCKS: usize = 16;

/// 1,000 pulls of 1 MiB, all opened at once, from 32 workers that have an agent each.
pub fn fan_in(lab: &Lab) -> Result<Vec<Figure>> {
    let sized = |pulls: usize| paged(LAYERS, 2 * GIB, pulls * SMALL_BLOCKS);
    let (small, tenth, whole) = (sized(1), sized(PULLS / 10), sized(PULLS));
    let pair = lab.pair(whole.source.bytes())?;

    pair.sample(&tenth)?;
    let before = agent_memory("agent memory after 105 MB", &pair)?;
    pair.sample(&whole)?;
    let memory = both(before, agent_memory("agent memory after ten times the tokens", &pair)?);

    let one_peer = worker_memory("worker memory with one peer", &pair)?;

    lab.announce(format!("fan-in: starting {PEERS} peers"));
    let small = Workload { source: paged(LAYERS, 2 * GIB / PEERS, 1).source, ..small };
    let peers = (0..PEERS).map(|_| lab.member(SOURCE, small.source.bytes()));
    let peers = peers.collect::<Result<Vec<_>>>()?;
    let rounds = lab.repeat("fan-in", || {
        let mut jobs = small.jobs(0, PULLS);
        let shares = (0..PEERS).map(|peer| peer * PULLS / PEERS..(peer + 1) * PULLS / PEERS);
        for (peer, share) in peers.iter().zip(shares) {
            jobs[share.clone()].iter_mut().for_each(|job| job.seed = peer.worker.seed);
            peer.offer(&mut jobs[share], true)?;
        }
        fastrand::shuffle(&mut jobs);
        let pulled = pair.sink.fetch(&jobs, Pace::Together)?;
        let many = pulled[PULLS - 1].ended - pulled[0].began;
        Ok([many, pair.sample(&whole)?.0.seconds, pair.sample(&tenth)?.0.seconds])
    })?;
    let [many, one, short] = [0, 1, 2].map(|index| median(rounds.iter().map(|round| round[index])));
    let speeds = both(
        speed("one pull of 1,049 MB", whole.bytes(), one),
        speed("1,000 pulls from 32 peers", whole.bytes(), many),
    );
    let times =
        both(milliseconds("one pull of 105 MB", short), milliseconds("ten times the tokens", one));
    let workers = both(one_peer, worker_memory("worker memory with 32 more", &pair)?);
    Ok([speeds, times, memory, workers].concat())
}

/// Pulls of 1 MiB that start after a pull of 4 GB between the same workers, at the same priority.
pub fn fairness(lab: &Lab) -> Result<Vec<Figure>> {
    const SMALL_PULLS: usize = 5;
    let blocks = 4_000_000_000usize.div_ceil(64 << 10);
    let pool_bytes = (blocks << 16) + SMALL_PULLS * MIB;
    let small = paged(LAYERS, pool_bytes, SMALL_BLOCKS);
    let everything = paged(LAYERS, pool_bytes, small.sink.blocks());
    let pair = lab.pair(pool_bytes)?;
    let sink = &pair.sink;
    let rounds = lab.repeat("fairness", || {
        let alone = sink.fetch(&pair.offer(&small, SMALL_PULLS, true)?, Pace::InTurn(0.0))?;

        // The small pulls take their blocks from the end of the large one's.
        let mut jobs = everything.jobs(pair.source.worker.seed, 1);
        for _ in 0..SMALL_PULLS {
            let keep = jobs[0].into.len() - SMALL_BLOCKS;
            let (from, into) = (jobs[0].from.split_off(keep), jobs[0].into.split_off(keep));
            jobs.push(Job { from, into, ticket: String::new(), ..jobs[0] });
        }
        pair.source.offer(&mut jobs, true)?;
        sink.worker.dirty(&jobs)?;
        sink.worker.process.tell(ToWorker::Start(jobs[0].clone()))?;
        let behind = sink.pull(&jobs[1..], Pace::InTurn(0.0))?;
        let overtook: bool = sink.worker.process.call(ToWorker::IsRunning)?;
        let (_, error): (f64, Option<String>) =
            sink.worker.process.call(ToWorker::Finish { within: None })?;
        ensure!(error.is_none(), "the large pull failed: {}", error.unwrap_or_default());
        sink.worker.check(&jobs)?;
        Ok((alone, behind, overtook))
    })?;
    let alone = median(rounds.iter().flat_map(|round| &round.0).map(Pulled::seconds));
    let behind = |q| quantile(rounds.iter().flat_map(|round| &round.1).map(Pulled::seconds), q);
    let overtook = rounds.iter().filter(|round| round.2).count();
    let [alone_figure, behind_figure] =
        both(milliseconds("1 MB alone", alone), milliseconds("1 MB behind 4 GB", behind(0.5)));
    Ok(vec![
        alone_figure,
        behind_figure,
        milliseconds("delay, median", behind(0.5) - alone),
        milliseconds("delay, worst", behind(1.0) - alone),
        Figure::new(
            "rounds in which the 4 GB pull ended last",
            100.0 * overtook as f64 / rounds.len() as f64,
            "%",
        ),
    ])
}
