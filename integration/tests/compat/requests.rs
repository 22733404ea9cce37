//! The requests that every pair of workers must be able to serve.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use kvferry::ErrorKind;
use kvferry_integration::{Geometry, Layout, Memory, Offer, OfferArgs, Pool, Pull, Sequence};

/// 16 MB, which is more than a segment of host slots holds, so that slots are granted again.
const LONG: usize = 2001;
const SHORT: usize = 100;

pub fn prefill_pool(memory: Memory) -> Geometry {
    Geometry { memory, blocks: 128, ..Geometry::default() }
}

pub fn decode_pool(memory: Memory) -> Geometry {
    let layout = Layout::TokenMajor;
    Geometry { memory, blocks: 86, block_tokens: 24, layout, ..Geometry::default() }
}

/// Ends a request in each way. The whole pull is last, to show that the others left nothing broken.
pub fn assert_serves(source: &Pool, sink: &Pool) {
    let (offer, pull, received) = stream_half(source, sink);
    offer.advance(None, None);
    pull.wait().unwrap();
    sink.assert_holds(&received);
    assert_eq!(offer.wait(), "released");

    let (offer, pull, _) = stream_half(source, sink);
    pull.cancel();
    assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(offer.wait(), "released");

    let (offer, received) = new_offer(source, sink, SHORT, false);
    sink.worker.decline([&offer.ticket]).unwrap();
    assert_eq!(offer.wait(), "declined");
    let refusal = sink.pull([&offer.ticket], &received).wait().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::UsedUp, "{refusal}");
    sink.assert_canaries(received.blocks);

    let (offer, received) = new_offer(source, sink, LONG, false);
    let pulled = sink.pull([&offer.ticket], &received).wait().unwrap();
    assert_eq!(pulled.bytes, sink.geometry.bytes(LONG));
    sink.assert_holds_only(&received);
    assert_eq!(offer.wait(), "released");
}

/// A pull that has half of the layers, and waits for the rest to be advanced.
fn stream_half(source: &Pool, sink: &Pool) -> (Offer, Pull, Sequence) {
    let (offer, received) = new_offer(source, sink, SHORT, true);
    let pull = sink.pull([&offer.ticket], &received);
    let half = source.geometry.total_layers / 2;
    offer.advance(None, Some(half));
    assert_eq!(pull.wait_layers(half).unwrap().layers, half);
    assert!(pull.is_open() && offer.is_open());
    (offer, pull, received)
}

/// Offers bytes that no other request has, and gives the place for them in a sink full of canaries.
fn new_offer(source: &Pool, sink: &Pool, tokens: usize, streamed: bool) -> (Offer, Sequence) {
    static SEED: AtomicU64 = AtomicU64::new(1);
    let seed = SEED.fetch_add(1, Relaxed);
    let [sent, received] = [source, sink].map(|pool| {
        let mut table: Vec<_> = (0..pool.geometry.blocks as u32).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut table);
        table.truncate(tokens.div_ceil(pool.geometry.block_tokens));
        Sequence::new(seed, table, tokens)
    });
    source.fill(&sent);
    sink.write_canaries(&Vec::from_iter(0..sink.geometry.blocks as u32));
    // Longer than any wait, so that only decode's word can end the offer.
    let lease = Some(Duration::from_secs(600));
    let args = OfferArgs { streamed, lease, ..OfferArgs::default() };
    (source.offer_with(&sent, args).unwrap(), received)
}
