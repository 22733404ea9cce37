//! What the gather takes from a model that runs on the same GPU.

use std::rc::Rc;

use anyhow::{Result, ensure};

use super::both;
use crate::door::strings;
use crate::lab::{Lab, Needs, Pair, SINK, SOURCE, Worker};
use crate::protocol::{Pace, ToWorker, now, sleep_until};
use crate::report::{Figure, median};
use crate::shape::Shape;
use crate::workload::{GIB, LLAMA_8B, Workload};

const BYTES_PER_SECOND: f64 = 10e9;
/// Pulls of 268 MB that fill the sink's pool, and at that rate take 0.4 s.
const PULLS: usize = 16;

/// No network here is that fast, so the sink is a worker in host memory on the source's own agent.
/// The source's is then the only process that runs anything on the GPU.
pub fn interference(lab: &Lab) -> Result<Vec<Figure>> {
    let workload =
        Workload::new("paged-32k", LLAMA_8B, Shape { least_bytes: 4 * GIB, ..LLAMA_8B }, 2048);
    let site = &lab.sites[SOURCE];
    let agent = Rc::new(site.agent(&strings(["--transport", "quic", "--device-ring", "host"]))?);
    let member = |side, shape: Shape| {
        let needs = Needs { side, bytes: shape.bytes(), device: side == SOURCE, shareable: false };
        Worker::start(site, "worker", needs, &[])?.attach(agent.clone(), false)
    };
    let pair =
        Pair { source: member(SOURCE, workload.source)?, sink: member(SINK, workload.sink)? };
    let (source, sink) = (&pair.source.worker, &pair.sink.worker);
    let interval = workload.bytes() as f64 / BYTES_PER_SECOND;

    let rounds = lab.repeat("interference", || {
        let jobs = pair.offer(&workload, PULLS, true)?;
        sink.dirty(&jobs)?;
        source.process.tell(ToWorker::Multiply)?;
        // The GPU's clocks settle first.
        let quiet = (now() + 0.2, now() + 0.6);
        sleep_until(quiet.1);
        let pulled = pair.sink.pull(&jobs, Pace::InTurn(interval))?;
        let busy =
            (pulled[0].began, pulled[PULLS - 1].ended.max(pulled[PULLS - 1].began + interval));
        sleep_until(busy.1);
        let products: Vec<f64> = source.process.call(ToWorker::StopMultiplying)?;
        let drained = sink.check(&jobs)? as f64 / 1e9 / (busy.1 - busy.0);
        Ok([rate(&products, quiet)?, rate(&products, busy)?, drained])
    })?;
    let [alone, beside, drained] =
        [0, 1, 2].map(|index| median(rounds.iter().map(|round| round[index])));
    let [alone, beside] = both(
        Figure::new("matrix products alone", alone, "a second"),
        Figure::new("matrix products while the pool drains", beside, "a second"),
    );
    Ok(vec![alone, beside, Figure::new("drained into the pinned host ring", drained, "GB/s")])
}

/// Whole products a second, between two times.
fn rate(products: &[f64], (from, to): (f64, f64)) -> Result<f64> {
    let within: Vec<_> = products.iter().filter(|time| (from..=to).contains(time)).collect();
    ensure!(
        within.len() > 2,
        "the GPU finished only {} products in {:.1} s",
        within.len(),
        to - from
    );
    Ok((within.len() - 1) as f64 / (within[within.len() - 1] - within[0]))
}
