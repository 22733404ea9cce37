use std::ptr::null_mut;

use sys::CUstreamCaptureMode::{
    self, CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED as RELAXED,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as LOCAL,
};
use sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as ACTIVE;
use sys::{CUresult, CUstream};

use crate::cuda::*;
use crate::harness::alone;

const SPOILED: (CUresult, CUresult) =
    (CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
const UNHARMED: (CUresult, CUresult) = (CUDA_SUCCESS, CUDA_SUCCESS);

/// Runs `call` while a blocking stream captures. Returns its result, and that of the capture.
fn during(
    mode: CUstreamCaptureMode,
    call: impl FnOnce(CUstream) -> CUresult,
) -> (CUresult, CUresult) {
    let (capturing, mut graph) = (stream(true), null_mut());
    ok!(cuStreamBeginCapture_v2(capturing, mode));
    let results = (call(capturing), cu!(cuStreamEndCapture(capturing, &mut graph)));
    assert_eq!(cu!(cuGraphDestroy(graph)) == CUDA_SUCCESS, results.1 == CUDA_SUCCESS);
    results
}

fn in_mode(mut mode: CUstreamCaptureMode, call: impl FnOnce() -> CUresult) -> CUresult {
    ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    let result = call();
    ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    result
}

#[test]
fn captured_work_is_not_run() {
    alone(&[], || {
        context(0);
        let (memory, poke) = (alloc(4), kernel(c"poke"));
        set(memory, 0, 4);
        assert_eq!(during(GLOBAL, |capturing| launch(poke, memory, capturing)), UNHARMED);
        ok!(cuCtxSynchronize());
        assert_eq!(peek(memory), 0);
    });
}

#[test]
fn the_modes_of_the_capture_and_of_the_thread_decide_whether_a_call_is_unsafe() {
    alone(&[], || {
        context(0);
        let allocate = || cu!(cuMemAlloc_v2(&mut 0, 1));
        let expected = |refused| if refused { SPOILED } else { UNHARMED };
        for capture in [GLOBAL, LOCAL, RELAXED] {
            for thread in [GLOBAL, LOCAL, RELAXED] {
                let own = during(capture, |_| in_mode(thread, allocate));
                assert_eq!(own, expected(capture != RELAXED && thread != RELAXED));
                let other = during(capture, |_| elsewhere(|| in_mode(thread, allocate)));
                assert_eq!(other, expected(capture == GLOBAL && thread == GLOBAL));
            }
        }
    });
}

#[test]
fn waiting_and_changing_memory_are_unsafe_calls() {
    alone(&[], || {
        context(0);
        let (idle, done, memory, host) = (stream(false), event(), alloc(1), pinned(8, 0));
        let calls: [&dyn Fn() -> CUresult; 8] = [
            &|| cu!(cuStreamQuery(idle)),
            &|| cu!(cuStreamSynchronize(idle)),
            &|| cu!(cuEventQuery(done)),
            &|| cu!(cuEventSynchronize(done)),
            &|| cu!(cuModuleLoadData(&mut null_mut(), KERNELS.as_ptr().cast())),
            &|| cu!(cuMemHostUnregister(host as *mut _)),
            &|| cu!(cuMemHostRegister_v2(host as *mut _, 8, 0)),
            &|| cu!(cuMemFree_v2(memory)),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            assert_eq!(during(GLOBAL, |_| call()), SPOILED, "call {index}");
            assert_eq!(during(GLOBAL, |_| in_mode(RELAXED, call)), UNHARMED, "call {index}");
        }
    });
}

#[test]
fn some_calls_spoil_a_capture_in_any_mode() {
    alone(&[], || {
        let (handle, marker) = (context(0), event());
        let relaxed = |call: &dyn Fn(CUstream) -> CUresult| {
            during(RELAXED, |capturing| in_mode(RELAXED, || call(capturing)))
        };
        assert_eq!(relaxed(&|_| cu!(cuCtxSynchronize())), SPOILED);
        assert_eq!(relaxed(&|_| cu!(cuCtxRecordEvent(handle, marker))), SPOILED);
        assert_eq!(relaxed(&|capturing| cu!(cuStreamQuery(capturing))), SPOILED);
        let legacy = relaxed(&|_| cu!(cuEventRecord(marker, LEGACY)));
        assert_eq!(legacy, (CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, SPOILED.1));
        let captured = relaxed(&|capturing| {
            ok!(cuEventRecord(marker, capturing));
            cu!(cuEventQuery(marker))
        });
        assert_eq!(captured, (CUDA_ERROR_CAPTURED_EVENT, SPOILED.1));
    });
}

#[test]
fn asking_whether_a_stream_captures_spoils_nothing() {
    alone(&[], || {
        context(0);
        let results = during(GLOBAL, |capturing| {
            let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            ok!(cuStreamIsCapturing(capturing, &mut status));
            assert_eq!(status, ACTIVE);
            cu!(cuStreamIsCapturing(LEGACY, &mut status))
        });
        assert_eq!(results, (CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, CUDA_SUCCESS));
    });
}

#[test]
fn a_stream_that_is_drawn_into_a_capture_must_be_joined() {
    alone(&[], || {
        context(0);
        let (side, marker, memory) = (stream(false), event(), alloc(1));
        let follow = |first, second| {
            ok!(cuEventRecord(marker, first));
            cu!(cuStreamWaitEvent(second, marker, 0))
        };
        let fork = |capturing| {
            assert_eq!(follow(capturing, side), CUDA_SUCCESS);
            cu!(cuMemsetD8Async(memory, 0, 1, side))
        };
        assert_eq!(during(GLOBAL, fork), (CUDA_SUCCESS, CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
        let joined = during(GLOBAL, |capturing| {
            assert_eq!(fork(capturing), CUDA_SUCCESS);
            follow(side, capturing)
        });
        assert_eq!(joined, UNHARMED);
        let outside = during(GLOBAL, |capturing| follow(side, capturing));
        assert_eq!(outside, (CUDA_ERROR_STREAM_CAPTURE_ISOLATION, SPOILED.1));
    });
}
