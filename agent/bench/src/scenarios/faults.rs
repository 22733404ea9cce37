//! Processes that die or freeze in mid-transfer. All of them are the benchmark's own.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{MIB, both, microseconds, milliseconds, one_page, paged};
use crate::lab::{Lab, Member, Pair, SINK, SOURCE};
use crate::protocol::{Pace, Pulled, ToWorker, now};
use crate::report::{Figure, median, quantile};
use crate::workload::Workload;

/// One-page pulls in a round: few enough to end before the frozen peer is given up for dead.
const PULLS: usize = 200;
/// Several times the silence after which a process is given up for dead.
const TO_FAIL: Duration = Duration::from_secs(20);
/// Ample for the ready layers to arrive, and shorter than that silence.
const TO_STALL: Duration = Duration::from_secs(2);

/// How many peers freeze at once.
const CROWD: usize = 16;
/// Ample for an agent to notice that they have, and shorter than the silence.
const TO_NOTICE: Duration = Duration::from_secs(1);

type Victim = (&'static str, fn(&Pair) -> i32);
const SOURCE_WORKER: Victim = ("source worker", |pair| pair.source.worker.pid);
const SOURCE_AGENT: Victim = ("source agent", |pair| pair.source.agent.pid);
const LOCAL_AGENT: Victim = ("local agent", |pair| pair.sink.agent.pid);

pub fn faults(lab: &Lab) -> Result<Vec<Figure>> {
    let workload = paged(80, 128 * MIB, 128);
    let mut figures = Vec::new();
    for (name, pid) in [SOURCE_WORKER, SOURCE_AGENT, LOCAL_AGENT] {
        for (fate, signal) in [("killed", Signal::SIGKILL), ("frozen", Signal::SIGSTOP)] {
            lab.announce(format!("faults: {name} {fate}"));
            let pair = lab.pair(workload.source.bytes())?;
            start_endless_pull(&pair, &workload)?;
            let struck = Struck::with(signal, pid(&pair))?;
            let (ended, error): (f64, Option<String>) =
                pair.sink.worker.process.call(ToWorker::Finish { within: Some(TO_FAIL) })?;
            let error = error.context("a pull succeeded without its last layer")?;
            figures.push(milliseconds(
                format!("time to fail, {name} {fate} ({error})"),
                ended - struck.at,
            ));
        }
    }

    // The sink's two pools overlay each other, which is safe while the endless pull is stalled.
    let pair = lab.pair(workload.source.bytes())?;
    let healthy = lab.member(SOURCE, one_page().source.bytes())?;
    for (name, pid) in [SOURCE_WORKER, SOURCE_AGENT] {
        let rounds = lab.repeat(&format!("faults: beside a frozen {name}"), || {
            let alone = small_pulls(&healthy, &pair.sink)?;
            start_endless_pull(&pair, &workload)?;
            let frozen = Struck::with(Signal::SIGSTOP, pid(&pair))?;
            // Where the workers move the bytes, a frozen agent stops none of them.
            if name == SOURCE_AGENT.0 && alone[0].went_between_workers() {
                let layers = workload.source.layers - 1;
                pair.sink.worker.process.tell(ToWorker::Reach { layers, within: TO_STALL })?;
            }
            // What was already on its way arrives meanwhile.
            std::thread::sleep(Duration::from_millis(100));
            let beside = small_pulls(&healthy, &pair.sink)?;
            let cancel: f64 = pair.sink.worker.process.call(ToWorker::Cancel)?;
            drop(frozen);
            std::thread::sleep(Duration::from_millis(100));
            Ok((alone, beside, cancel))
        })?;
        let worst = quantile(rounds.iter().map(|round| round.2), 1.0);
        figures.push(milliseconds(format!("slowest cancel, {name} frozen"), worst));
        let alone = median(rounds.iter().flat_map(|round| &round.0).map(Pulled::seconds));
        let beside = median(rounds.iter().flat_map(|round| &round.1).map(Pulled::seconds));
        figures.extend(both(
            microseconds("one-page pull, all healthy", alone),
            microseconds(format!("the same, another peer's {name} frozen"), beside),
        ));
    }
    for side in [SOURCE, SINK] {
        figures.extend(beside_a_frozen_crowd(lab, &workload, side)?);
    }
    Ok(figures)
}

/// Small pulls between two workers, one of which has open transfers with many frozen nodes on `side`.
fn beside_a_frozen_crowd(lab: &Lab, workload: &Workload, side: usize) -> Result<[Figure; 2]> {
    let pair = lab.pair(workload.source.bytes())?;
    let crowd = (0..CROWD).map(|_| lab.member(side, workload.source.bytes()));
    let crowd = crowd.collect::<Result<Vec<_>>>()?;
    let advance = |source: &Member, layers| {
        source.worker.process.call::<f64>(ToWorker::Advance { layers, seconds: 0.0 })
    };
    let offer_one_layer = |source: &Member| {
        let mut jobs = workload.jobs(source.worker.seed, 1);
        source.offer(&mut jobs, false)?;
        advance(source, 1).map(|_| jobs.remove(0))
    };
    let name = format!("{CROWD} frozen {}", if side == SOURCE { "sources" } else { "sinks" });
    let sinks: Vec<_> = crowd.iter().map(|it| if side == SINK { it } else { &pair.sink }).collect();
    let rounds = lab.repeat(&format!("faults: beside {name}"), || {
        let alone = small_pulls(&pair.source, &pair.sink)?;
        let jobs = match side {
            SOURCE => crowd.iter().map(offer_one_layer).collect::<Result<_>>()?,
            _ => vec![offer_one_layer(&pair.source)?; CROWD],
        };
        for (sink, job) in sinks.iter().zip(jobs) {
            sink.worker.process.tell(ToWorker::Start(job))?;
        }
        let pids = crowd.iter().flat_map(|member| [member.worker.pid, member.agent.pid]);
        let frozen = pids.map(|pid| Struck::with(Signal::SIGSTOP, pid));
        let frozen = frozen.collect::<Result<Vec<_>>>()?;
        if side == SINK {
            advance(&pair.source, workload.source.layers - 1)?;
        }
        std::thread::sleep(TO_NOTICE);
        let beside = small_pulls(&pair.source, &pair.sink)?;
        drop(frozen);
        for sink in &sinks {
            sink.worker.process.call::<f64>(ToWorker::Cancel)?;
        }
        std::thread::sleep(TO_NOTICE);
        Ok((alone, beside))
    })?;
    let alone = median(rounds.iter().flat_map(|round| &round.0).map(Pulled::seconds));
    let beside = median(rounds.iter().flat_map(|round| &round.1).map(Pulled::seconds));
    Ok(both(
        microseconds(format!("one-page pull, before {name}"), alone),
        microseconds(format!("the same, beside {name}"), beside),
    ))
}

/// Returns with bytes flowing, in a pull that cannot succeed because its last layer is never ready.
fn start_endless_pull(pair: &Pair, workload: &Workload) -> Result<()> {
    let job = pair.offer(workload, 1, false)?.remove(0);
    let all_but_one = ToWorker::Advance { layers: workload.source.layers - 1, seconds: 0.0 };
    pair.source.worker.process.call::<f64>(all_but_one)?;
    pair.sink.worker.process.tell(ToWorker::Start(job))
}

fn small_pulls(source: &Member, sink: &Member) -> Result<Vec<Pulled>> {
    let mut jobs = one_page().jobs(source.worker.seed, PULLS);
    source.offer(&mut jobs, true)?;
    sink.fetch(&jobs, Pace::InTurn(0.0))
}

/// A process that has had a signal. If that froze it, it thaws when this is dropped.
struct Struck {
    pid: Pid,
    at: f64,
}

impl Struck {
    fn with(signal: Signal, pid: i32) -> Result<Self> {
        let struck = Self { pid: Pid::from_raw(pid), at: now() };
        kill(struck.pid, signal)?;
        Ok(struck)
    }
}

impl Drop for Struck {
    fn drop(&mut self) {
        // A killed process has not been reaped yet, so the id is still its own.
        let _ = kill(self.pid, Signal::SIGCONT);
    }
}
