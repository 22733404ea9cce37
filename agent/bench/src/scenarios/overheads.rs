//! What kvferry costs apart from moving bytes.

use std::time::Duration;

use anyhow::{Context, Result};

use super::resident::{agent_memory, worker_memory};
use super::{MIB, both, microseconds, one_page, paged};
use crate::lab::Lab;
use crate::protocol::{Alone, Pace, Pulled, ToWorker, now};
use crate::report::{Figure, median, quantile};

/// Pulls, and round trips, in one round.
const TRIPS: usize = 500;
const IDLE: Duration = Duration::from_secs(5);

/// 100,000 pages of 4 KiB, in a pool that just holds them and in one ten times larger.
pub fn planning(lab: &Lab) -> Result<Vec<Figure>> {
    const NAMES: [&str; 4] = [
        "offer call",
        "pull call",
        "both libraries, up to the first slot",
        "both libraries, all slots",
    ];
    let workloads = [1, 10].map(|times| paged(80, times * 100_000 * 4096, 625));
    let pair = lab.pair(workloads[1].source.bytes())?;
    let rounds = lab.repeat("planning", || {
        let mut round = Vec::new();
        for workload in &workloads {
            let mut jobs = workload.jobs(pair.source.worker.seed, 1);
            let offer = pair.source.offer(&mut jobs, true)?[0];
            let Pulled { began, called, .. } = pair.sink.fetch(&jobs, Pace::Together)?[0];
            let plan = ToWorker::Alone { job: jobs.remove(0), copies: false };
            let plan: Alone = pair.sink.worker.process.call(plan)?;
            round.push([offer, called - began, plan.first_slot, plan.all_slots]);
        }
        Ok(round)
    })?;
    let figures = NAMES.iter().enumerate().flat_map(|(index, name)| {
        let time = |pool: usize| median(rounds.iter().map(|round| round[pool][index]));
        both(microseconds(*name, time(0)), microseconds(format!("{name}, 10x pool"), time(1)))
    });
    Ok(figures.collect())
}

/// Agents that have a worker each, and have moved one request.
pub fn idle(lab: &Lab) -> Result<Vec<Figure>> {
    let [small, large] = [1, 10].map(|times| paged(80, times * 256 * MIB, times * 128));
    let pair = lab.pair(large.source.bytes())?;
    lab.announce("idle");
    pair.sample(&small)?;
    std::thread::sleep(IDLE / 5);
    let cpu = || {
        let [source, sink] = [&pair.source, &pair.sink].map(|member| {
            let cpu = |pid| member.worker.site.cpu(&[pid]).context("a process has exited");
            anyhow::Ok([cpu(member.agent.pid)?, cpu(member.worker.pid)?])
        });
        anyhow::Ok((now(), [source?, sink?]))
    };
    let (began, before) = cpu()?;
    std::thread::sleep(IDLE);
    let (ended, after) = cpu()?;
    let share = |name: &str, which: usize| {
        let used = (0..2).map(|side| after[side][which] - before[side][which]).fold(0.0, f64::max);
        Figure::new(name, 100.0 * used / (ended - began), "% of a core")
    };
    let first = agent_memory("agent memory besides rings", &pair)?;
    let worker = worker_memory("worker memory besides pool and rings", &pair)?;
    pair.sample(&large)?;
    let second = agent_memory("the same after 10x pool and request", &pair)?;
    let workers = both(worker, worker_memory("a worker's after 10x pool and request", &pair)?);
    Ok([[share("agent CPU", 0), share("worker CPU", 1)], both(first, second), workers].concat())
}

/// Pulls of one 4 KiB page, one after another, between warm agents.
pub fn latency(lab: &Lab) -> Result<Vec<Figure>> {
    let workload = one_page();
    let pair = lab.pair(workload.source.bytes())?;
    let ping = pair.ping(TRIPS)?;
    let rounds = lab.repeat("latency", || {
        let pulled = pair.sink.fetch(&pair.offer(&workload, TRIPS, true)?, Pace::InTurn(0.0))?;
        Ok((pair.sink.worker.process.call::<Vec<f64>>(&ping)?, pulled))
    })?;
    let figures = [("median", 0.5), ("99th percentile", 0.99)].into_iter().flat_map(|(name, q)| {
        let trips = rounds.iter().flat_map(|round| &round.0).copied();
        let pulls = rounds.iter().flat_map(|round| &round.1).map(Pulled::seconds);
        both(
            microseconds(format!("bare QUIC round trip, {name}"), quantile(trips, q)),
            microseconds(format!("one-page pull, {name}"), quantile(pulls, q)),
        )
    });
    Ok(figures.collect())
}
