use std::ffi::CStr;
use std::ptr::{null, null_mut};

use serde_json::json;
use sys::CUdevice_attribute::*;

use crate::cuda::*;
use crate::harness::{TRACE, alone, role, smi_text, traced};

#[test]
fn visible_devices_are_chosen_by_index_or_uuid() {
    let lister = role("lister", || {
        let mut count = 0;
        if cu!(cuInit(0)) != CUDA_ERROR_NO_DEVICE {
            ok!(cuDeviceGetCount(&mut count));
        }
        let gpus = (0..count).map(|ordinal| {
            context(ordinal);
            traced("cuDevicePrimaryCtxRetain").pop().unwrap()["gpu"].to_string()
        });
        assert_eq!(gpus.collect::<String>(), std::env::var("EXPECTED").unwrap());
    });
    alone(&[TRACE, ("EMULATED_GPUS", "3")], || {
        let uuids = smi_text(&["--uuids"]);
        let uuids: Vec<_> = uuids.lines().collect();
        let by_uuid = format!("{},{}", uuids[1], &uuids[0][..12]);
        for (list, gpus) in [("2,0", "20"), (&by_uuid, "10"), ("1,7,0", "1"), ("0,0", ""), ("", "")]
        {
            lister.run(&[("CUDA_VISIBLE_DEVICES", list), ("EXPECTED", gpus)]);
        }
    });
}

#[test]
fn a_function_fails_from_its_nth_call_and_the_trace_shows_it() {
    alone(&[TRACE, ("EMULATED_GPU_FAULTS", "cuMemAlloc=2@3,cuCtxSynchronize=UNKNOWN")], || {
        let allocate = || {
            context(1);
            [1, 2, 3, 4].map(|bytes| try_alloc(bytes).is_ok())
        };
        let thread = std::thread::Builder::new().name("allocator".into()).spawn(allocate);
        assert_eq!(thread.unwrap().join().unwrap(), [true, true, false, false]);
        assert_eq!(cu!(cuCtxSynchronize()), CUDA_ERROR_UNKNOWN);
        let lines = traced("cuMemAlloc");
        let second = json!({"pid": std::process::id(), "thread": "allocator", "call": "cuMemAlloc",
            "result": 0, "gpu": 1, "bytes": 2, "detail": ""});
        assert_eq!((&lines[1], &lines[2]["result"]), (&second, &json!(2)));

        let mut name = null();
        ok!(cuGetErrorName(CUDA_ERROR_OUT_OF_MEMORY, &mut name));
        // SAFETY: the driver's names are static, and end in a NUL.
        assert_eq!(unsafe { CStr::from_ptr(name) }, c"CUDA_ERROR_OUT_OF_MEMORY");
    });
}

#[test]
fn faults_change_what_the_gpus_can_do() {
    let check = role("check", || {
        use sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as OWNER;
        use sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;

        let (peer, _) = (context(1), context(0));
        let (mut options, mut can, mut uuids) = (9, 9, [sys::CUuuid { bytes: [0; 16] }; 4]);
        let attribute = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
        ok!(cuDeviceGetAttribute(&mut options, attribute, 0));
        ok!(cuDeviceCanAccessPeer(&mut can, 0, 1));
        for gpu in [0, 1] {
            ok!(cuDeviceGetUuid(&mut uuids[gpu], gpu as i32));
            ok!(cuDeviceGetUuid_v2(&mut uuids[2 + gpu], gpu as i32));
        }
        assert_ne!(uuids[2].bytes, uuids[3].bytes);
        let abilities = [
            options == 1,
            cu!(cuFlushGPUDirectRDMAWrites(CURRENT, OWNER)) == CUDA_SUCCESS,
            can == 1,
            cu!(cuCtxEnablePeerAccess(peer, 0)) == CUDA_SUCCESS,
            uuids[0].bytes != uuids[1].bytes,
        ];
        assert_eq!(abilities, [std::env::var("EMULATED_GPU_FAULTS").is_err(); 5]);
    });
    alone(&[], || {
        check.run(&[]);
        check.run(&[("EMULATED_GPU_FAULTS", "no-flush,no-peer-access,mig")]);
    });
}

#[test]
fn an_old_driver_refuses_newer_functions_and_newer_ptx() {
    alone(&[("EMULATED_GPU_DRIVER", "12020")], || {
        assert_eq!(cu!(cuCtxRecordEvent(context(0), event())), CUDA_ERROR_NOT_SUPPORTED);
        let load = |text: &CStr| cu!(cuModuleLoadData(&mut null_mut(), text.as_ptr().cast()));
        assert_eq!(load(KERNELS), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
        assert_eq!(load(c".version 8.2 .target sm_70 .address_size 64"), CUDA_SUCCESS);
        assert_eq!(load(c"\x7fELF"), CUDA_ERROR_INVALID_PTX);
    });
}

#[test]
fn what_the_emulator_does_not_know_ends_the_process_and_is_named() {
    let start = role("start", || ok!(cuInit(0)));
    let managed = role("managed", || ok!(cuMemAllocManaged(&mut 0, 1, 1)));
    let attribute = role("attribute", || {
        context(0);
        ok!(cuDeviceGetAttribute(&mut 0, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 0));
    });
    for (role, setting, named) in [
        (&start, ("EMULATED_GPU_FAULTS", "no-luck"), "`no-luck`"),
        (&start, ("EMULATED_GPU_FAULTS", "cuMemAloc=2"), "`cuMemAloc`"),
        (&start, ("EMULATED_GPU_FAULTS", "cuMemAlloc=12345"), "`cuMemAlloc=12345`"),
        (&start, ("EMULATED_GPUS", "two"), "EMULATED_GPUS"),
        (&start, ("EMULATED_GPU_DIR", "absent"), "EMULATED_GPU_DIR"),
        (&managed, TRACE, "cuMemAllocManaged"),
        (&attribute, TRACE, "device attribute 38"),
    ] {
        let output = role.on_new_machine(&[setting]);
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code().is_none() && log.contains(named), "{setting:?}: {log}");
    }
}
