//! What processes share.

use serde_json::json;
use sys::{CUipcMemHandle, CUresult};

use crate::cuda::*;
use crate::harness::{alone, role, say, smi};

fn export(address: u64) -> String {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    ok!(cuIpcGetMemHandle(&mut handle, address));
    json!(handle.reserved[..]).to_string()
}

fn open(handle: &str) -> Result<u64, CUresult> {
    let reserved = serde_json::from_str::<Vec<_>>(handle).unwrap().try_into().unwrap();
    let mut address = 0;
    let result = cu!(cuIpcOpenMemHandle_v2(&mut address, CUipcMemHandle { reserved }, 1));
    result.result().map(|()| address).map_err(|error| error.0)
}

/// Exports memory that is full of sevens, then frees it when asked again, and then waits.
fn own(bytes: usize) {
    context(0);
    let memory = alloc(bytes);
    set(memory, 7, bytes);
    say(|| export(memory));
    say(|| format!("{:?}", cu!(cuMemFree_v2(memory))));
    say(String::new);
}

#[test]
fn memory_is_finite_across_processes_and_comes_back_from_a_killed_one() {
    let owner = role("owner", || own(6 * MIB));
    alone(&[("EMULATED_GPU_MIB", "12"), ("EMULATED_GPU_CONTEXT_MIB", "2")], || {
        let mut owner = owner.start();
        owner.ask();
        let (pid, total) = (owner.pid(), 12 * MIB);
        let expected = json!([
            {"gpu": 0, "total": total, "used": 8 * MIB, "contexts": [pid],
             "processes": {pid.to_string(): 6 * MIB}},
            {"gpu": 1, "total": total, "used": 0, "contexts": [], "processes": {}},
        ]);
        assert_eq!(smi(), expected);
        context(0);
        let mut free = 0;
        ok!(cuMemGetInfo_v2(&mut free, &mut 0));
        assert_eq!((free, try_alloc(3 * MIB)), (2 * MIB, Err(CUDA_ERROR_OUT_OF_MEMORY)));
        drop(owner);
        assert!(try_alloc(10 * MIB).is_ok());
    });
}

#[test]
fn memory_that_is_open_elsewhere_outlives_its_owner_but_cannot_be_opened_again() {
    let owner = role("owner", || own(4 * MIB));
    alone(&[("EMULATED_GPU_CONTEXT_MIB", "0")], || {
        context(0);
        for is_killed in [false, true] {
            let mut owner = owner.start();
            let handle = owner.ask();
            let memory = open(&handle).unwrap();
            assert_eq!(open(&handle), Ok(memory));
            if is_killed {
                drop(owner);
            } else {
                assert_eq!(owner.ask(), "CUDA_SUCCESS");
            }
            assert_eq!(open(&handle), Err(CUDA_ERROR_INVALID_HANDLE));
            assert_eq!(cu!(cuMemFree_v2(memory)), CUDA_ERROR_INVALID_VALUE);
            ok!(cuIpcCloseMemHandle(memory));
            assert_eq!((peek(memory), &smi()[0]["used"]), (7, &json!(4 * MIB)));
            ok!(cuIpcCloseMemHandle(memory));
            assert_eq!(smi()[0]["used"], 0);
        }
    });
}

#[test]
fn who_may_open_a_handle() {
    let opener = role("opener", || {
        let variable = |name| std::env::var(name).unwrap();
        context(variable("ORDINAL").parse().unwrap());
        let result = open(&variable("HANDLE")).map(peek);
        assert_eq!(format!("{result:?}"), variable("EXPECTED"));
    });
    alone(&[], || {
        context(0);
        // They share a block, which outlives the first.
        let (freed, kept) = (alloc(8), alloc(8));
        set(kept, 7, 8);
        let (stale, handle) = (export(freed), export(kept));
        ok!(cuMemFree_v2(freed));
        assert_eq!(open(&handle), Err(CUDA_ERROR_INVALID_CONTEXT));
        assert_eq!(open(&json!(vec![1; 64]).to_string()), Err(CUDA_ERROR_INVALID_VALUE));
        for (handle, visible, ordinal, faults, expected) in [
            (&handle, "1,0", "1", "no-peer-access", "Ok(7)"),
            (&handle, "0,1", "1", "", "Ok(7)"),
            (&handle, "0,1", "1", "no-peer-access", "Err(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)"),
            (&handle, "1", "0", "", "Err(CUDA_ERROR_INVALID_DEVICE)"),
            (&handle, "0", "0", "no-ipc", "Err(CUDA_ERROR_MAP_FAILED)"),
            (&stale, "0", "0", "", "Err(CUDA_ERROR_INVALID_HANDLE)"),
        ] {
            opener.run(&[
                ("HANDLE", handle),
                ("CUDA_VISIBLE_DEVICES", visible),
                ("ORDINAL", ordinal),
                ("EMULATED_GPU_FAULTS", faults),
                ("EXPECTED", expected),
            ]);
        }
    });
}
