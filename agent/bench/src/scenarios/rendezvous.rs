//! Pulls that come before their offers: what they cost while they wait, and how soon they then move.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{both, milliseconds, one_page};
use crate::lab::{Lab, Pair};
use crate::namespaces::Link;
use crate::protocol::{ToWorker, now};
use crate::report::{Figure, median};
use crate::shape::Job;
use crate::site::Site;

const WAITING: usize = 10_000;
const WATCHED: Duration = Duration::from_secs(5);
/// Longer than an agent keeps an unused segment lent, so that each offer finds its path cold.
const QUIET: Duration = Duration::from_millis(1500);
const TRIPS: usize = 50;
/// Long enough that the time counts the protocol's trips.
const LONG_TRIP: Duration = Duration::from_millis(10);

/// Of 10,000 pulls of one page that wait, one gets its offer in each round. The time runs from the
/// `offer` call until the pull has ended.
pub fn rendezvous(lab: &Lab) -> Result<Vec<Figure>> {
    let sites = Site::namespaces(Link::Delayed { round_trip: LONG_TRIP }, lab.congestion)?;
    let (mut figures, far, workload) = (Vec::new(), Lab { sites, ..lab.clone() }, one_page());
    for &transport in &lab.transports {
        for (lab, is_near) in [(lab, true), (&far, false)] {
            let name = format!("{transport}, {} link", if is_near { "short" } else { "long" });
            lab.announce(format!("rendezvous: {name}"));
            let pair = lab.pair_over(workload.source.bytes(), transport)?;
            let trip = median(pair.sink.worker.process.call::<Vec<f64>>(pair.ping(TRIPS)?)?);
            let mut jobs = workload.jobs(pair.source.worker.seed, WAITING.max(lab.rounds + 1));
            start_waiting(&pair, &jobs)?;
            if is_near {
                figures.extend(cpu(&pair, &name)?);
            }
            let times = lab.repeat(&format!("rendezvous: {name}"), || {
                offer_last(&pair, jobs.pop().expect("there is one for each round"))
            })?;
            figures.extend(both(
                milliseconds(format!("{name}: bare QUIC round trip"), trip),
                milliseconds(format!("{name}: from the offer to the pull's end"), median(times)),
            ));
        }
    }
    Ok(figures)
}

/// Returns once the source's worker has heard of every pull.
fn start_waiting(pair: &Pair, jobs: &[Job]) -> Result<()> {
    let (source, sink) = (&pair.source.worker.process, &pair.sink.worker);
    let address = source.call(ToWorker::Address(jobs[0].source))?;
    sink.dirty(jobs)?;
    sink.process.tell(ToWorker::PullEarly { address, jobs: jobs.into() })?;
    source.tell(ToWorker::AwaitPulls(jobs.into()))
}

fn cpu(pair: &Pair, name: &str) -> Result<[Figure; 2]> {
    let read = || {
        let [source, sink] = [&pair.source, &pair.sink].map(|member| {
            let cpu = |pid| member.worker.site.cpu(&[pid]).context("a process has exited");
            anyhow::Ok([cpu(member.agent.pid)?, cpu(member.worker.pid)?])
        });
        anyhow::Ok((now(), [source?, sink?]))
    };
    sleep(QUIET);
    let (began, before) = read()?;
    sleep(WATCHED);
    let (ended, after) = read()?;
    Ok([(0, "agent"), (1, "worker")].map(|(which, who)| {
        let used = (0..2).map(|side| after[side][which] - before[side][which]).fold(0.0, f64::max);
        let name = format!("{name}: the busier {who} while 10,000 pulls wait");
        Figure::new(name, 100.0 * used / (ended - began), "% of a core")
    }))
}

fn offer_last(pair: &Pair, job: Job) -> Result<f64> {
    let sink = &pair.sink.worker;
    sink.process.send(ToWorker::Finish { within: None })?;
    sleep(QUIET);
    let offered: f64 = pair.source.worker.process.call(ToWorker::OfferLate(job.clone()))?;
    let (ended, failure): (f64, Option<String>) = sink.process.receive()?;
    ensure!(failure.is_none(), "a waiting pull has failed: {failure:?}");
    sink.check(&[job])?;
    Ok(ended - offered)
}
