//! Unequal layouts, and transfers that hide behind a prefill.

use anyhow::Result;

use super::{both, milliseconds, speed};
use crate::lab::Lab;
use crate::protocol::{Pace, Pulled, ToWorker};
use crate::report::{Figure, median};
use crate::shape::{Order, Shape};
use crate::workload::{LLAMA_8B, ROOM, Standard, Workload};

/// Each pair moves as many bytes as `paged-4k`, in Llama 3.1 8B's eight heads.
pub fn layouts(lab: &Lab) -> Result<Vec<Figure>> {
    let shape = |order| Shape { order, ..LLAMA_8B };
    let head_major = ("head-major", LLAMA_8B);
    let others = [
        ("token-major", shape(Order::TokenMajor)),
        ("transposed", shape(Order::Transposed)),
        ("cross-layer", shape(Order::CrossLayer)),
        ("K/V-interleaved", shape(Order::Interleaved)),
        ("blocks of 128", Shape { block_tokens: 128, ..LLAMA_8B }),
    ];
    let pairs = others
        .into_iter()
        .flat_map(|other| [(head_major, other), (other, head_major), (other, other)]);
    let pairs = [(head_major, head_major)].into_iter().chain(pairs).map(|(source, sink)| {
        Workload::new(format!("{} to {}", source.0, sink.0), source.1, sink.1, 1280)
    });
    let workloads: Vec<_> = [Standard::Paged4k.workload()].into_iter().chain(pairs).collect();

    let pair = lab.pair(ROOM)?;
    let rounds = lab.repeat("layouts", || {
        workloads
            .iter()
            .map(|workload| Ok(pair.sample(workload)?.0.seconds))
            .collect::<Result<Vec<_>>>()
    })?;
    let figure = |index: usize| {
        let workload = &workloads[index];
        speed(&workload.name, workload.bytes(), median(rounds.iter().map(|round| round[index])))
    };
    let reference = figure(0);
    let pairs = (1..workloads.len()).map(|index| figure(index).against(&reference));
    Ok([reference.clone()].into_iter().chain(pairs).collect())
}

/// `paged-4k`, made ready layer by layer over twice the time that it takes to move.
pub fn streaming(lab: &Lab) -> Result<Vec<Figure>> {
    let (pair, workload) = (lab.pair(ROOM)?, Standard::Paged4k.workload());
    let (source, sink) = (&pair.source.worker, &pair.sink.worker);
    let rounds = lab.repeat("streaming", || {
        let whole = pair.sample(&workload)?.0.seconds;
        let jobs = pair.offer(&workload, 1, false)?;
        sink.dirty(&jobs)?;
        sink.process.send(ToWorker::Pull { jobs: jobs.clone(), pace: Pace::Together })?;
        let prefill = ToWorker::Advance { layers: workload.source.layers, seconds: 2.0 * whole };
        let last_advance: f64 = source.process.call(prefill)?;
        let pulled: Vec<Pulled> = sink.process.receive()?;
        sink.check(&jobs)?;
        Ok((whole, pulled[0].ended - last_advance))
    })?;
    Ok(both(
        milliseconds("unstreamed pull", median(rounds.iter().map(|round| round.0))),
        milliseconds(
            "last advance to the end of the pull",
            median(rounds.iter().map(|round| round.1)),
        ),
    )
    .into())
}
