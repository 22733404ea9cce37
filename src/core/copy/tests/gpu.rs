use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};
use parking_lot::RwLock;

use super::case::Case;
use crate::copy::Direction::{self, Gather, Scatter};
use crate::copy::{
    After, Algorithm, Checksum, ChunkedPrefillPageMetadata, DeviceCopier, Event, Fence, Stream,
};
use crate::error::ErrorKind;
use crate::storage::{DeviceStorage, MemoryDescriptor, PinnedStorage};

/// The fence test stalls the context, which would deadlock with a test that frees memory.
static GPU: RwLock<()> = RwLock::new(());

/// Runs cases on GPU 0, with the slot there or in pinned host memory.
struct Rig {
    copier: DeviceCopier,
    device: DeviceStorage,
    host: PinnedStorage,
}

impl Rig {
    fn new() -> Self {
        Self {
            copier: DeviceCopier::new(0).unwrap(),
            device: DeviceStorage::new(64 << 20, 0).unwrap(),
            host: PinnedStorage::new_for_device(64 << 20, Some(0)).unwrap(),
        }
    }

    fn equals_cpu(&mut self, case: &Case, to: Direction, host: bool) -> bool {
        let seed = case.memory.len() as u64 * 0x1_2345_6789;
        self.device.write_at(0, &case.memory).unwrap();
        self.host.write_at(0, &case.memory).unwrap();
        let base = if host { self.host.device_addr().unwrap() } else { self.device.addr() };
        let (tiles, slot) = (case.tiles_at(self.device.addr()), base + case.slot);
        // SAFETY: the tiles are within the copies of the memory, and do not overlap.
        let sum = unsafe { self.copier.copy(to, &tiles, &case.tables, slot, host, seed) };
        let mut memory = vec![0; case.memory.len()];
        self.device.read_at(0, &mut memory).unwrap();
        if host {
            self.host.read_at(case.slot - 64, &mut memory[case.slot - 64..]).unwrap();
        }
        (memory, sum.unwrap()) == case.on_cpu(to, Checksum { algorithm: Algorithm::Sum, seed })
    }

    fn check(&mut self, case: &Case, name: impl std::fmt::Debug) {
        for (to, host) in [(Gather, false), (Scatter, false), (Gather, true), (Scatter, true)] {
            assert!(self.equals_cpu(case, to, host), "{name:?}, {to:?}, host slot: {host}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernels_equal_the_cpu_in_any_layout() {
    let _shared = GPU.read();
    let mut rig = Rig::new();
    for seed in 0..1000 {
        rig.check(&Case::random(seed), seed);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernels_equal_the_cpu_from_no_tile_to_the_most() {
    let _shared = GPU.read();
    let mut rig = Rig::new();
    for (tiles, tokens) in [(0, 1), (1, 1), (1, 50_001), (33, 1000), (4096, 1), (4096, 13)] {
        rig.check(&Case::paged(tiles, tokens), (tiles, tokens));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tables_may_change_between_launches_and_outgrow_their_buffer() {
    let _shared = GPU.read();
    let (mut rig, mut case) = (Rig::new(), Case::paged(1, 32));
    // Each copy reads the newest entry of the table, which differs from the one before.
    for blocks in (3..200).step_by(7) {
        case.tables[0].resize(blocks, blocks as u32 % 2);
        case.tiles[0].tokens = (blocks - 1) * 16..blocks * 16;
        assert!(rig.equals_cpu(&case, Gather, false), "{blocks} blocks");
    }
    for blocks in [1 << 17, (1 << 17) + 1, 1 << 19, 3] {
        rig.check(&Case::tiny_pages(blocks), blocks);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_metadata_follows_the_chunks_whatever_its_public_numbers_say() {
    let _shared = GPU.read();
    let entries = |buffer: &DeviceStorage| {
        let mut bytes = vec![0; buffer.size()];
        buffer.read_at(0, &mut bytes).unwrap();
        bytes.as_chunks().0.iter().map(|&entry| u32::from_ne_bytes(entry)).collect::<Vec<_>>()
    };
    let mut metadata = ChunkedPrefillPageMetadata::new(0, 4).unwrap();
    assert_eq!(metadata.update(&[7, 3], 20, None), Ok(0..2));
    metadata.block_table.write_at(0, &99u32.to_ne_bytes()).unwrap();
    assert_eq!(metadata.update(&[7, 5, 9], 40, None), Ok(1..3));
    assert_eq!(entries(&metadata.block_table), [99, 5, 9, 0], "the head was uploaded again");
    assert_eq!((entries(&metadata.seq_len), metadata.uploaded_blocks), (vec![40], 3));

    assert_eq!(metadata.update(&[1; 5], 80, None).unwrap_err().kind(), ErrorKind::InvalidBlocks);
    assert_eq!((entries(&metadata.seq_len), metadata.uploaded_blocks), (vec![40], 3));
    (metadata.block_capacity, metadata.uploaded_blocks) = (usize::MAX, usize::MAX);
    assert_eq!(metadata.update(&[1; 5], 80, None).unwrap_err().kind(), ErrorKind::InvalidBlocks);
    assert_eq!(metadata.update(&[7, 5, 9, 2], 64, None), Ok(0..4));
    assert_eq!(entries(&metadata.block_table), [7, 5, 9, 2]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_fences_wait_for_their_event_their_stream_or_the_whole_context() {
    static GO: AtomicBool = AtomicBool::new(false);
    unsafe extern "C" fn stall(_: *mut c_void) {
        let start = Instant::now();
        while !GO.load(Ordering::Acquire) && start.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let finishes = |fence: &mut Fence| {
        (0..5000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            fence.is_done().unwrap()
        })
    };

    let _alone = GPU.write();
    let mut rig = Rig::new();
    rig.check(&Case::paged(1, 16), "warm-up");
    crate::cuda::context(0).unwrap();
    let new_stream = || result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
    let (busy, idle) = (new_stream(), new_stream());
    let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).unwrap();
    let record = |after| Fence::record(0, after).unwrap();
    // SAFETY: the streams and the event are never destroyed, `stall` calls no CUDA, and null means
    // no context.
    let mut held = unsafe {
        let on_event = After::Event(Event::from_raw(event as usize));
        result::event::record(event, busy).unwrap();
        let mut earlier = record(on_event);
        sys::cuLaunchHostFunc(busy, Some(stall), null_mut()).result().unwrap();
        result::event::record(event, busy).unwrap();
        let later = record(on_event);
        // Neither fence may follow the event from here on.
        result::event::record(event, idle).unwrap();
        result::ctx::set_current(null_mut()).unwrap();
        let [busy, idle] = [busy, idle].map(|raw| After::Stream(Stream::from_raw(raw as usize)));
        assert!(finishes(&mut earlier) && finishes(&mut record(idle)));
        [later, record(busy), record(After::Context)]
    };
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(held.each_mut().map(|fence| fence.is_done().unwrap()), [false; 3]);
    GO.store(true, Ordering::Release);
    assert!(held.iter_mut().all(finishes));
    drop(held);
    assert_eq!(result::ctx::get_current().unwrap(), None);
}

#[test]
fn an_absent_device_is_an_error() {
    assert_eq!(Fence::record(u32::MAX, After::Context).unwrap_err().kind(), ErrorKind::Memory);
    assert!(DeviceCopier::new(u32::MAX).is_err());
    assert!(ChunkedPrefillPageMetadata::new(u32::MAX, 1).is_err());
}
