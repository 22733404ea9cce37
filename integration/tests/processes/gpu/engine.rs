//! Transfers wait for the engine's work that they must, and for no other, and never disturb it.

use kvferry::ErrorKind::Cancelled;
use kvferry_core::limits::SILENCE;
use kvferry_integration::{OfferArgs, PullArgs, Sequence, Worker};

use super::*;
use crate::fixture::{assert_fails, close, sequences};

/// Far longer than a transfer of a few tokens takes, if nothing holds it back.
const A_WHILE: std::time::Duration = std::time::Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fence {
    Context,
    Stream,
    Event,
}
use Fence::*;

impl Fence {
    fn offer(self) -> OfferArgs {
        OfferArgs { on_stream: self == Stream, on_event: self == Event, ..OfferArgs::default() }
    }

    fn pull(self) -> PullArgs {
        PullArgs { on_stream: self == Stream, on_event: self == Event, ..PullArgs::default() }
    }
}

/// Queues a step that waits for a `Resume`, and then overwrites the pool with `sequence`.
fn queue_step(pool: &Pool, sequence: &Sequence) {
    tell(pool, Command::Stall);
    let (sequence, time) = (sequence.clone(), std::time::Duration::ZERO);
    tell(pool, Command::FillSlowly { pool: pool.id, sequence, time });
    tell(pool, Command::RecordEvent);
}

#[test]
#[ignore = "needs a GPU"]
fn an_offer_behind_gpu_work_sends_the_final_bytes() {
    let pair = on_devices();
    for fence in [Context, Stream, Event] {
        let (sent, received) = sequences(&pair.source, &pair.sink, 100);
        queue_step(&pair.source, &sent);
        let offer = pair.source.offer_with(&sent, fence.offer()).unwrap();
        let pull = pair.sink.pull([offer.ticket], &received);
        std::thread::sleep(A_WHILE);
        assert!(pull.is_open(), "{fence:?}");
        tell(&pair.source, Command::Resume);
        pull.wait().unwrap();
        pair.sink.assert_holds(&received);
    }
    pair.assert_stayed_on_device();
}

#[test]
#[ignore = "needs a GPU"]
fn a_pull_into_blocks_with_gpu_work_pending_lands_after_it() {
    let pair = on_devices();
    for fence in [Context, Stream, Event] {
        let (sent, received) = sequences(&pair.source, &pair.sink, 100);
        let offer = pair.source.fill_and_offer(&sent);
        queue_step(&pair.sink, &Sequence::new(0, [], 0));
        let pull = pair.sink.pull_with([&offer.ticket], &received.blocks, fence.pull()).unwrap();
        std::thread::sleep(A_WHILE);
        tell(&pair.sink, Command::Resume);
        pull.wait().unwrap();
        tell(&pair.sink, Command::Synchronize);
        pair.sink.assert_holds_only(&received);
    }
    pair.assert_stayed_on_device();
}

/// The first transfer of each worker, so that nothing may be left to load or to map either.
#[test]
#[ignore = "needs a GPU"]
fn a_transfer_on_an_event_does_not_wait_for_a_later_step() {
    let pair = on_devices();
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    queue_step(&pair.source, &sent);
    queue_step(&pair.sink, &Sequence::new(0, [], 0));
    let both = [&pair.source, &pair.sink];
    both.iter().for_each(|pool| tell(pool, Command::Stall));

    let offer = pair.source.offer_with(&sent, Event.offer()).unwrap();
    let pull = pair.sink.pull_with([&offer.ticket], &received.blocks, Event.pull()).unwrap();
    // Recording the event again, behind the later step, changes nothing for calls already made.
    both.iter().for_each(|pool| tell(pool, Command::RecordEvent));
    both.iter().for_each(|pool| tell(pool, Command::Resume));
    pull.wait().unwrap();
    assert_eq!(offer.wait(), "released");

    both.iter().for_each(|pool| tell(pool, Command::Resume));
    pair.sink.assert_holds_only(&received);
    pair.assert_stayed_on_device();
}

#[test]
#[ignore = "needs a GPU"]
fn a_pull_cancelled_behind_gpu_work_ends_at_once_and_never_writes() {
    let pair = on_devices();
    pair.assert_serves_on_device();
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let offer = pair.source.fill_and_offer(&sent);
    queue_step(&pair.sink, &Sequence::new(0, [], 0));
    let pull = pair.sink.pull([&offer.ticket], &received);
    pull.cancel();
    assert_fails(pull.wait(), Cancelled, "cancelled");
    tell(&pair.sink, Command::Resume);
    tell(&pair.sink, Command::Synchronize);
    pair.wait_idle();
    pair.sink.assert_untouched();
}

/// A source in host memory makes the sink pin a new segment, which CUDA can hold up behind its work.
#[test]
#[ignore = "needs a GPU"]
fn long_gpu_work_delays_no_heartbeat_and_no_cancel() {
    let pair = pair("tcp", [&pool(Memory::Host), &on_gpu()], "");
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let offers = [(); 2].map(|()| pair.source.fill_and_offer(&sent));
    let bystander = pair.sink.offer_with(&received.part(0..1), OfferArgs::default()).unwrap();
    tell(&pair.sink, Command::RecordEvent);
    tell(&pair.sink, Command::Stall);
    let pull =
        |at: usize| pair.sink.pull_with([&offers[at].ticket], &received.blocks, Event.pull());

    let cancelled = pull(0).unwrap();
    pair.decode().wait_status("a slot arriving", |status| status.bytes_received > 0);
    cancelled.cancel();
    let patient = pull(1).unwrap();
    std::thread::sleep(SILENCE + A_WHILE * 2);
    assert!(bystander.is_open(), "the agent has taken its worker for dead");

    tell(&pair.sink, Command::Resume);
    patient.wait().unwrap();
    pair.sink.assert_holds(&received);
    assert_eq!(moved_through(pair.decode(), "device"), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_from_register_to_close_disturbs_a_graph_capture() {
    let pair = on_devices();
    let from_host = Worker::start(pair.prefill()).register(&pool(Memory::Host));
    let both = [&pair.source, &pair.sink];
    for fence in [Stream, Event] {
        both.iter().for_each(|pool| tell(pool, Command::RecordEvent));
        both.iter().for_each(|pool| tell(pool, Command::BeginCapture { blocking: false }));
        let sink = pair.sink.worker.register(&on_gpu());
        for source in [&pair.source, &from_host] {
            let (sent, received) = sequences(source, &sink, 100);
            sink.write_canaries(&received.blocks);
            source.fill(&sent);
            let fence_if_gpu =
                if source.geometry.memory == Memory::Device { fence } else { Context };
            let offer = source.offer_with(&sent, fence_if_gpu.offer()).unwrap();
            sink.pull_with([offer.ticket], &received.blocks, fence.pull()).unwrap().wait().unwrap();
            sink.assert_holds(&received);
        }
        close(sink);
        for pool in both {
            assert!(pool.worker.call::<bool>(Command::EndCapture).unwrap(), "{fence:?}");
        }
    }
    assert!(["device", "pinned_host"].iter().all(|ring| moved_through(pair.decode(), ring) > 0));
}

#[test]
#[ignore = "needs a GPU"]
fn an_offer_with_no_stream_waits_for_the_end_of_a_capture_that_it_can_see() {
    let pair = on_devices();
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.source.fill(&sent);
    tell(&pair.source, Command::BeginCapture { blocking: true });
    let offer = pair.source.offer_with(&sent, Context.offer()).unwrap();
    let pull = pair.sink.pull([offer.ticket], &received);
    std::thread::sleep(A_WHILE);
    assert!(pair.source.worker.call::<bool>(Command::EndCapture).unwrap());
    pull.wait().unwrap();
    pair.sink.assert_holds(&received);
    pair.assert_stayed_on_device();
}
