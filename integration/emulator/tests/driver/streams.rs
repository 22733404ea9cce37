use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::cuda::*;
use crate::harness::{TRACE, alone, traced};

#[test]
fn streams_run_on_their_own_and_events_order_them() {
    alone(&[TRACE], || {
        context(0);
        let (first, second, done, memory) = (stream(false), stream(false), event(), alloc(2));
        set(memory, 0, 2);
        let stalled = stall(first);
        ok!(cuMemsetD8Async(memory, 7, 1, first));
        ok!(cuEventRecord(done, first));
        ok!(cuStreamWaitEvent(second, done, 0));
        ok!(cuMemcpyAsync(memory + 1, memory, 1, second));
        pause();
        assert_eq!([peek(memory), peek(memory + 1)], [0, 0]);
        for _ in 0..3 {
            assert_eq!(cu!(cuEventQuery(done)), CUDA_ERROR_NOT_READY);
        }
        drop(stalled);
        ok!(cuStreamSynchronize(second));
        ok!(cuEventQuery(done));
        assert_eq!(peek(memory + 1), 7);
        assert_eq!(traced("cuEventQuery").len(), 2, "a repeated poll is not traced");
    });
}

#[test]
fn the_legacy_stream_and_blocking_streams_wait_for_each_other() {
    alone(&[], || {
        context(0);
        let (blocking, other, free) = (stream(true), stream(true), stream(false));
        let cases = [
            (blocking, LEGACY, true),
            (LEGACY, blocking, true),
            (blocking, other, false),
            (free, LEGACY, false),
            (LEGACY, free, false),
        ];
        for (first, second, waits) in cases {
            let (stalled, reached) = (stall(first), event());
            ok!(cuEventRecord(reached, second));
            assert_eq!(cu!(cuEventQuery(reached)) == CUDA_ERROR_NOT_READY, waits);
            drop(stalled);
            ok!(cuCtxSynchronize());
        }
    });
}

#[test]
fn a_kernel_that_spins_holds_up_no_other_stream() {
    alone(&[], || {
        let (handle, everything) = (context(0), event());
        let (spin, poke, memory) = (kernel(c"spin"), kernel(c"poke"), alloc(4));
        let (busy, idle) = (stream(false), stream(false));
        assert_eq!(launch(spin, 60_000_000_000, busy), CUDA_SUCCESS);
        assert_eq!(launch(poke, memory, idle), CUDA_SUCCESS);
        ok!(cuStreamSynchronize(idle));
        assert_eq!((peek(memory), cu!(cuStreamQuery(busy))), (1, CUDA_ERROR_NOT_READY));
        ok!(cuStreamDestroy_v2(busy));
        ok!(cuCtxRecordEvent(handle, everything));
        assert_eq!(cu!(cuEventQuery(everything)), CUDA_ERROR_NOT_READY);
    });
}

#[test]
fn freeing_pinning_and_loading_wait_for_the_context_but_block_no_other_thread() {
    alone(&[], || {
        context(0);
        let (memory, host, mut module) = (alloc(1), pinned(8, 0), null_mut());
        ok!(cuModuleLoadData(&mut module, KERNELS.as_ptr().cast()));
        let module = module as usize;
        let calls: [&(dyn Fn() + Sync); 5] = [
            &|| ok!(cuMemFree_v2(memory)),
            &|| ok!(cuMemHostUnregister(host as *mut _)),
            &|| ok!(cuMemHostRegister_v2(host as *mut _, 8, 0)),
            &|| ok!(cuModuleUnload(module as *mut _)),
            &|| ok!(cuModuleLoadData(&mut null_mut(), KERNELS.as_ptr().cast())),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            let (stalled, returned) = (stall(stream(false)), AtomicBool::new(false));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    context(0);
                    call();
                    returned.store(true, Ordering::SeqCst);
                });
                pause();
                peek(alloc(1));
                assert!(!returned.load(Ordering::SeqCst), "call {index} did not wait");
                drop(stalled);
            });
        }
    });
}

#[test]
fn a_queued_copy_takes_pageable_bytes_at_once_and_pinned_bytes_when_it_runs() {
    alone(&[], || {
        context(0);
        let (queue, memory, host) = (stream(false), alloc(2), pinned(8, 0));
        let (stalled, mut pageable) = (stall(queue), [1u8]);
        ok!(cuMemcpyHtoDAsync_v2(memory, pageable.as_ptr().cast(), 1, queue));
        ok!(cuMemcpyHtoDAsync_v2(memory + 1, host as *const _, 1, queue));
        pageable.fill(2);
        set(host, pageable[0], 1);
        drop(stalled);
        // This one waits for its stream, because it is to pageable memory.
        let mut landed = [0u8; 2];
        ok!(cuMemcpyDtoHAsync_v2(landed.as_mut_ptr().cast(), memory, 2, queue));
        assert_eq!(landed, [1, 2]);
    });
}
