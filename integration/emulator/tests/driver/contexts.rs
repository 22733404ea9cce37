use std::ptr::null_mut;

use crate::cuda::*;
use crate::harness::{alone, smi};

#[test]
fn calls_need_the_driver_started_and_a_current_context() {
    alone(&[], || {
        assert_eq!(try_alloc(1), Err(CUDA_ERROR_NOT_INITIALIZED));
        ok!(cuInit(0));
        assert_eq!(try_alloc(1), Err(CUDA_ERROR_INVALID_CONTEXT));
        let (second, first, mut popped) = (context(1), context(0), null_mut());
        ok!(cuCtxPushCurrent_v2(second));
        for expected in [second, first] {
            ok!(cuCtxPopCurrent_v2(&mut popped));
            assert_eq!(popped, expected);
        }
        assert_eq!(try_alloc(1), Err(CUDA_ERROR_INVALID_CONTEXT));
    });
}

#[test]
fn a_forked_child_cannot_use_the_driver() {
    alone(&[], || {
        context(0);
        alloc(1);
        let mut status = -1;
        // SAFETY: no other thread holds a lock that the child takes, and it ends at once.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(sys::cuInit(0) as i32 * 10 + sys::cuMemAlloc_v2(&mut 0, 1) as i32),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(libc::WEXITSTATUS(status), 33, "both results are NOT_INITIALIZED");
    });
}

#[test]
fn another_contexts_handles_are_refused() {
    alone(&[], || {
        context(0);
        let (foreign_stream, foreign_event, foreign_kernel) =
            (stream(false), event(), kernel(c"poke"));
        context(1);
        let (own_stream, memory) = (stream(false), alloc(8));
        for result in [
            launch(foreign_kernel, memory, own_stream),
            launch(kernel(c"poke"), memory, foreign_stream),
            cu!(cuMemcpyAsync(memory, memory + 4, 4, foreign_stream)),
            cu!(cuEventRecord(foreign_event, own_stream)),
        ] {
            assert_eq!(result, CUDA_ERROR_INVALID_HANDLE);
        }
        ok!(cuStreamWaitEvent(own_stream, foreign_event, 0));
    });
}

#[test]
fn the_last_release_destroys_the_context_and_all_that_was_made_in_it() {
    alone(&[], || {
        let (handle, mut old_id, mut new_id) = (context(0), 0, 0);
        let (old_stream, old_event, memory) = (stream(false), event(), alloc(MIB));
        ok!(cuCtxGetId(handle, &mut old_id));
        context(0);
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!(smi()[0]["used"], 402 * MIB);
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!(smi()[0]["used"], 0);
        assert_eq!(try_alloc(1), Err(CUDA_ERROR_CONTEXT_IS_DESTROYED));
        assert_eq!(cu!(cuDevicePrimaryCtxRelease_v2(0)), CUDA_ERROR_INVALID_CONTEXT);

        ok!(cuCtxGetId(context(0), &mut new_id));
        assert_ne!(old_id, new_id);
        assert_eq!(cu!(cuStreamQuery(old_stream)), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(cu!(cuEventQuery(old_event)), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(cu!(cuMemFree_v2(memory)), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn a_kernel_that_strays_fails_its_context_until_that_is_destroyed() {
    alone(&[], || {
        context(1);
        let (on_other_gpu, pinned_for_other, portable) = (alloc(8), pinned(8, 0), pinned(8, 1));
        let pageable = Box::into_raw(Box::new(0u64)) as u64;
        let poke = |address: &dyn Fn() -> u64| {
            context(0);
            assert_eq!(launch(kernel(c"poke"), address(), LEGACY), CUDA_SUCCESS);
            let result = cu!(cuCtxSynchronize());
            assert_eq!(try_alloc(1).err().unwrap_or(CUDA_SUCCESS), result);
            ok!(cuDevicePrimaryCtxRelease_v2(0));
            result
        };
        let freed = || {
            let address = alloc(8);
            ok!(cuMemFree_v2(address));
            address
        };
        for stray in [on_other_gpu, pinned_for_other, pageable] {
            assert_eq!(poke(&|| stray), CUDA_ERROR_ILLEGAL_ADDRESS);
        }
        assert_eq!(poke(&freed), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(poke(&|| alloc(8) + 8), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(poke(&|| alloc(8) + 1), CUDA_ERROR_MISALIGNED_ADDRESS);
        assert_eq!(poke(&|| portable), CUDA_SUCCESS);
    });
}

#[test]
fn poison_fails_only_the_current_context_and_stops_its_kernels() {
    alone(&[], || {
        context(0);
        assert_eq!(launch(kernel(c"spin"), 3600 * 1_000_000_000, stream(false)), CUDA_SUCCESS);
        // SAFETY: the emulator exports this function with this type.
        let poison = unsafe { sys::culib().get::<extern "C" fn() -> i32>(b"emulatedGpuPoison") };
        assert_eq!(poison.unwrap()(), 0);
        assert_eq!(try_alloc(1), Err(CUDA_ERROR_ILLEGAL_ADDRESS));
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        context(1);
        assert!(try_alloc(1).is_ok());
    });
}
