use std::os::unix::process::ExitStatusExt;

use sys::CUpointer_attribute::*;

use crate::cuda::*;
use crate::harness::{TRACE, alone, role, smi, traced};

#[test]
fn the_host_cannot_dereference_device_memory() {
    let reader = role("reader", || {
        context(0);
        // SAFETY: this is meant to end the process, which holds nothing of value.
        unsafe { (alloc(1) as *const u8).read_volatile() };
    });
    assert_eq!(reader.on_new_machine(&[]).status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn memory_is_charged_in_blocks_and_comes_dirty_at_reused_addresses() {
    alone(&[("EMULATED_GPU_MIB", "10"), ("EMULATED_GPU_CONTEXT_MIB", "2")], || {
        context(0);
        let (small, large) = ([alloc(100), alloc(MIB)], alloc(4 * MIB + 1));
        assert_eq!((smi()[0]["used"].clone(), small[1] - small[0]), ((10 * MIB).into(), 512));
        assert_eq!(try_alloc(MIB), Err(CUDA_ERROR_OUT_OF_MEMORY));
        assert_eq!(try_alloc(usize::MAX), Err(CUDA_ERROR_OUT_OF_MEMORY));
        assert_eq!(try_alloc(0), Err(CUDA_ERROR_INVALID_VALUE));

        set(large + 1, 0, 4 * MIB - 1);
        let edges = [0, 1, 4 * MIB - 1, 4 * MIB].map(|at| peek(large + at as u64) == 0);
        assert_eq!(edges, [false, true, true, false]);
        assert_eq!(cu!(cuMemFree_v2(large + 1)), CUDA_ERROR_INVALID_VALUE);
        ok!(cuMemFree_v2(large));
        assert_eq!(cu!(cuMemsetD8_v2(large, 0, 1)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(alloc(3 * MIB), large);
        assert_ne!(peek(large + 1), 0);
    });
}

#[test]
fn a_copy_must_stay_within_its_memory_and_go_the_way_it_says() {
    alone(&[], || {
        context(0);
        let (device, host, mut pageable) = (alloc(16), pinned(8, 0), [0u8; 32]);
        let pageable = pageable.as_mut_ptr() as u64;
        for result in [
            cu!(cuMemcpy(pageable, device + 1, 16)),
            cu!(cuMemcpy(host, device, 9)),
            cu!(cuMemcpy(device, 0, 1)),
            cu!(cuMemcpyDtoD_v2(device, pageable, 1)),
            cu!(cuMemcpyHtoD_v2(device, device as *const _, 1)),
        ] {
            assert_eq!(result, CUDA_ERROR_INVALID_VALUE);
        }
        let again = cu!(cuMemHostRegister_v2((host + 4) as *mut _, 2, 0));
        assert_eq!(again, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        assert_eq!(cu!(cuMemHostRegister_v2(device as *mut _, 8, 0)), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn a_copy_between_gpus_is_staged_until_peer_access_is_enabled() {
    alone(&[TRACE], || {
        let (peer, far) = (context(1), alloc(8));
        context(0);
        let (near, host) = (alloc(8), pinned(8, 0));
        for (to, from) in
            [(near, host), (host, near), (host, host + 4), (near, near + 4), (far, near)]
        {
            ok!(cuMemcpy(to, from, 4));
        }
        ok!(cuCtxEnablePeerAccess(peer, 0));
        assert_eq!(cu!(cuCtxEnablePeerAccess(peer, 0)), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
        ok!(cuMemcpy(far, near, 4));
        let routes: Vec<_> = traced("cuMemcpy").iter().map(|line| line["detail"].clone()).collect();
        let same_gpu = ["host-to-device", "device-to-host", "host-to-host", "device-to-device"];
        assert_eq!(routes, [&same_gpu[..], &["staged", "peer"]].concat());

        assert_eq!(launch(kernel(c"poke"), far, LEGACY), CUDA_SUCCESS);
        ok!(cuCtxSynchronize());
        assert_eq!((peek(far), &traced("cuLaunchKernel")[0]["detail"]), (1, &"poke".into()));
    });
}

#[test]
fn pointer_attributes_tell_device_pinned_and_unknown_memory_apart() {
    alone(&[], || {
        context(1);
        let describe = |address: u64| {
            let mut attributes = [
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CU_POINTER_ATTRIBUTE_IS_MANAGED,
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            ];
            let (mut numbers, mut range) = ([9i32; 4], [9u64; 2]);
            let places = numbers.iter_mut().map(|number| (&raw mut *number).cast());
            let mut places: Vec<_> =
                places.chain(range.iter_mut().map(|n| (&raw mut *n).cast())).collect();
            ok!(cuPointerGetAttributes(6, attributes.as_mut_ptr(), places.as_mut_ptr(), address));
            let alone = cu!(cuPointerGetAttribute(places[0], attributes[0], address));
            (numbers, range, alone)
        };
        let (device, host) = (alloc(100), pinned(16, 0));
        assert_eq!(describe(device + 99), ([2, 0, 1, 1], [device, 100], CUDA_SUCCESS));
        assert_eq!(describe(host + 1), ([1, 0, 1, 0], [host, 16], CUDA_SUCCESS));
        assert_eq!(describe(device + 100), ([0, 0, -2, 0], [0, 0], CUDA_ERROR_INVALID_VALUE));
    });
}
