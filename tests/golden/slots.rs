//! What a slot holds: the order of its bytes, their padding and both checksums.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry::{DType, HostStorage, PoolOptions, Region, Transport};
use kvferry_core::engine::{Engine, Layout, Mark, NewOffer};
use kvferry_core::wire::leg::{Payload, Request};
use kvferry_core::wire::local::{Open, PathPolicy, Slot, ToAgent, ToWorker, Welcome};
use kvferry_core::wire::{LegId, PoolId, RequestId, SegmentId};

use crate::file::{self, hex};

#[test]
fn slots_and_their_checksums_keep_their_form() {
    for (golden, request) in file::lines(include_str!("v1/slots.txt")) {
        assert_eq!(serve(serde_json::from_str(request).unwrap()).join(","), golden);
    }
}

/// The bytes and the description of each slot that answers `request`. The pool has one layer of two
/// planes `[2, 2, 2, 3]`, and each of its bytes holds its own offset.
#[allow(unsafe_code)]
fn serve(request: Request) -> Vec<String> {
    let storage = HostStorage::new(48).unwrap();
    storage.write_at(0, &Vec::from_iter(0..48)).unwrap();
    let region = Region::new(Arc::new(storage));
    let planes = [0, 24].map(|offset| region.plane(offset, DType::U8, [2, 2, 2, 3]).unwrap());
    let layout = Layout::new(vec![planes.into()], &PoolOptions::default()).unwrap();

    let (mut engine, now, source, leg) = (Engine::new(0), Instant::now(), PoolId(1), LegId(1));
    let address = "127.0.0.1:7470".parse().unwrap();
    engine.connected(Welcome { address, transport: Transport::Tcp, path: PathPolicy::Staged });
    engine.add_pool(source, Arc::new(layout), false);
    let (key, blocks, lease) = (request.key, [1, 0].into(), Duration::from_secs(1));
    let fingerprint = Vec::new();
    let offer = NewOffer { key, blocks, tokens: 3, fingerprint, lease, ..NewOffer::default() };
    let offer = engine.offer(now, source, offer).unwrap();
    engine.mark_ready(offer, Mark { tokens: 3, layers: 1 });
    let (id, request) = (RequestId(0), Payload::new(&request));
    let open = Open { source, id, priority: 0, eager: true, direct: false, request };
    engine.handle(now, ToWorker::Open { leg, open });

    let mut slots = Vec::new();
    loop {
        let (mut bytes, slot) = ([0xEE_u8; 48], Slot { segment: SegmentId(1), index: 0 });
        engine.handle(now, ToWorker::Fill { leg, slot, capacity: bytes.len() });
        let Some(job) = engine.poll_job(now) else { return slots };
        assert!(job.len <= bytes.len());
        // SAFETY: the pool is in host memory, and the slot holds the job.
        let checksum = unsafe { job.copy_on_host(bytes.as_mut_ptr() as usize) };
        engine.finish_job(now, job, Ok(checksum));
        while let Some(message) = engine.poll_message() {
            if let ToAgent::Filled { chunk: Some(chunk), .. } = message {
                slots.push(format!("{}:{}", hex(&bytes[..chunk.len]), hex(&chunk.contents.0)));
            }
        }
    }
}
