//! How fast each stage of the host path can go when it waits for no other.

use std::hint::black_box;

use anyhow::Result;
use crc_fast::{CrcAlgorithm, checksum};
use kvferry_core::limits::HOST_SLOT_BYTES;

use super::{one_page, speed};
use crate::lab::Lab;
use crate::protocol::{Alone, Pace, ToWorker, now};
use crate::report::{Figure, median};
use crate::workload::{ROOM, Standard};

const CHECKSUM_SLOTS: usize = 100;
const PULLS: usize = 4000;

/// Copies run on one thread, with their checksums. Control is timed by pulls of one page, all opened
/// at once: each is a request, an acceptance, a slot, a credit, a close and a release.
pub fn stages(lab: &Lab) -> Result<Vec<Figure>> {
    let pair = lab.pair(ROOM)?;
    let mut figures = Vec::new();
    for standard in [Standard::Paged32k, Standard::Paged4k, Standard::Runs256] {
        let workload = standard.workload();
        let rounds = lab.repeat("stages", || {
            let job = pair.offer(&workload, 1, true)?.remove(0);
            pair.sink.worker.process.call::<Alone>(ToWorker::Alone { job, copies: true })
        })?;
        let (name, bytes) = (&workload.name, workload.bytes());
        let time = |of: fn(&Alone) -> f64| median(rounds.iter().map(of));
        figures.push(speed(format!("gather, {name}"), bytes, time(|alone| alone.gather)));
        figures.push(speed(format!("scatter, {name}"), bytes, time(|alone| alone.scatter)));
    }

    let slot = vec![1; HOST_SLOT_BYTES];
    let rounds = lab.repeat("stages", || {
        let began = now();
        for _ in 0..CHECKSUM_SLOTS {
            black_box(checksum(CrcAlgorithm::Crc64Nvme, black_box(&slot)));
        }
        let checksums = now() - began;
        let pulled = pair.sink.fetch(&pair.offer(&one_page(), PULLS, true)?, Pace::Together)?;
        Ok([checksums, pulled[PULLS - 1].ended - pulled[0].began])
    })?;
    let [checksums, pulls] = [0, 1].map(|index| median(rounds.iter().map(|round| round[index])));
    figures.push(speed("checksum alone", CHECKSUM_SLOTS * HOST_SLOT_BYTES, checksums));
    figures.push(Figure::new("one-page pulls", PULLS as f64 / pulls, "a second"));
    drop(pair);
    figures.extend(super::slots::slots(lab)?);
    Ok(figures)
}
