//! One transfer with no agent: two engines in one thread, to time its planning or its copies alone.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kvferry::{HostStorage, MemoryDescriptor, Transport};
use kvferry_core::engine::{Engine, Event, Layout, Mark, NewOffer, NewPull};
use kvferry_core::limits;
use kvferry_core::wire::local::{PathPolicy, Slot, ToAgent, ToWorker, Welcome};
use kvferry_core::wire::ticket::Ticket;
use kvferry_core::wire::{PoolId, SegmentId};

use crate::memory::Memory;
use crate::protocol::Alone;
use crate::shape::Job;

const WAIT: Duration = Duration::from_secs(60);

/// With `copies`, both pools lie in `memory`, whose contents are spoilt.
pub fn time(job: &Job, memory: &Memory, copies: bool) -> Result<Alone> {
    ensure!(!copies || matches!(memory, Memory::Host(_)), "the copies are timed on the host only");
    let layout = |shape| {
        let (layers, options) = memory.describe(shape)?;
        anyhow::Ok(Arc::new(Layout::new(layers, &options)?))
    };
    let [mut source, mut sink] = [1, 2].map(|port| {
        let (mut engine, address) = (Engine::new(port.into()), ([127, 0, 0, 1], port).into());
        engine.connected(Welcome { address, transport: Transport::Tcp, path: PathPolicy::Staged });
        engine
    });
    let source_layout = layout(job.source)?;
    sink.add_pool(PoolId(1), layout(job.sink)?, false);
    let capacity = match memory {
        Memory::Host(_) => limits::HOST_SLOT_BYTES,
        Memory::Device(_) => limits::DEVICE_SLOT_BYTES,
    };

    let ring = copies.then(|| HostStorage::new(capacity)).transpose()?;

    let now = Instant::now();
    let tickets = Ticket::parse_all([&job.ticket])?;
    let (key, tokens, fingerprint) = (tickets[0].key, job.tokens(), Vec::new());
    let blocks = (&job.into).into();
    let pull = NewPull { tickets, blocks, fingerprint, timeout: WAIT, ..NewPull::default() };
    let pull = sink.pull(now, PoolId(1), pull)?;
    sink.start_pull(now, pull);
    let Some(ToAgent::Open { leg, open, .. }) = sink.poll_message() else {
        bail!("the pull opened no leg")
    };

    source.add_pool(open.source, source_layout, false);
    let (blocks, fingerprint) = ((&job.from).into(), Vec::new());
    let offer = NewOffer { key, blocks, tokens, fingerprint, lease: WAIT, ..NewOffer::default() };
    let offer = source.offer(now, open.source, offer)?;
    source.mark_ready(offer, Mark { tokens, layers: job.source.layers });
    source.handle(now, ToWorker::Open { leg, open });

    let (slot, mut first) = (Slot { segment: SegmentId(1), index: 0 }, None);
    let plan_slot = |engine: &mut Engine, message| {
        engine.handle(now, message);
        let job = engine.poll_job(now).context("a slot was refused")?;
        let began = Instant::now();
        // SAFETY: the pools are in host memory, and the ring is as large as any slot is filled.
        let checksum = ring.as_ref().map_or(0, |ring| unsafe { job.copy_on_host(ring.addr()) });
        let seconds = began.elapsed().as_secs_f64();
        engine.finish_job(now, job, Ok(checksum));
        anyhow::Ok(seconds)
    };
    let (mut gather, mut scatter) = (0.0, 0.0);
    loop {
        while let Some(message) = source.poll_message() {
            match message {
                ToAgent::Reply { reply, .. } => sink.handle(now, ToWorker::Reply { leg, reply }),
                ToAgent::Filled { chunk: Some(chunk), .. } => {
                    scatter += plan_slot(&mut sink, ToWorker::Arrived { leg, slot, chunk })?;
                    first.get_or_insert_with(|| now.elapsed());
                }
                ToAgent::Refuse { error, .. } => bail!(error),
                _ => {}
            }
        }
        while sink.poll_message().is_some() {}
        while let Some(event) = sink.poll_event() {
            if let Event::PullEnded(_, stats) = event {
                let all = now.elapsed();
                ensure!(stats?.bytes == job.bytes() as u64, "the plan does not cover the job");
                let (first_slot, all_slots) =
                    (first.unwrap_or(all).as_secs_f64(), all.as_secs_f64());
                return Ok(Alone { first_slot, all_slots, gather, scatter });
            }
        }
        gather += plan_slot(&mut source, ToWorker::Fill { leg, slot, capacity })?;
    }
}
