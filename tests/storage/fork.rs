//! What a forked child can do with its parent's storage: nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kvferry::{
    DeviceStorage, HostOptions, HostStorage, MemoryDescriptor, Memset, PinnedStorage, StorageError,
};
use kvferry_core::fork::check_inherited;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::{MIB, alone, smaps};

/// Runs `test` in a forked child. Call it only within [`alone`].
pub fn in_child(test: impl FnOnce()) {
    // SAFETY: the process's only other thread is the harness's, which waits and holds no lock.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let failed = catch_unwind(AssertUnwindSafe(test)).is_err();
            // SAFETY: nothing in the child needs to be cleaned up.
            unsafe { nix::libc::_exit(failed.into()) }
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
    }
}

#[track_caller]
pub fn assert_forked<T: std::fmt::Debug>(outcome: Result<T, StorageError>) {
    assert!(matches!(outcome, Err(StorageError::Forked)), "{outcome:?}");
}

macro_rules! assert_refuses {
    ($storage:expr) => {{
        assert_forked($storage.read_at(0, &mut [0]));
        assert_forked($storage.write_at(0, &[1]));
        assert_forked($storage.memset(1, 0, 1));
        let end = $storage.addr() + $storage.size();
        assert_forked(check_inherited(end - 1..end + 1));
    }};
}

#[test]
fn children_and_grandchildren_are_refused_host_storage_and_never_reuse_its_addresses() {
    alone(&[], || {
        let shared =
            HostStorage::with_options(MIB, &HostOptions::default().shareable(true)).unwrap();
        let imported = HostStorage::import(shared.fd().unwrap().try_clone_to_owned().unwrap(), MIB);
        let all = [HostStorage::new(MIB).unwrap(), imported.unwrap(), shared];
        let freed = HostStorage::new(MIB).unwrap().addr();
        let check = || {
            for storage in &all {
                assert_refuses!(storage);
                assert!(storage.fd().is_none() && storage.numa_node().is_none());
                let flags = smaps(storage.addr(), "VmFlags").unwrap();
                assert!(!flags.split(' ').any(|flag| matches!(flag, "rd" | "wr")), "{flags}");
            }
            check_inherited(freed..freed + MIB).unwrap();
        };
        in_child(|| {
            check();
            in_child(check);
            let own = HostStorage::new(MIB).unwrap();
            own.write_at(0, &[1]).unwrap();
            check_inherited(own.addr()..own.addr() + MIB).unwrap();
        });
        all.iter().for_each(|storage| storage.write_at(0, &[1]).unwrap());
        let [private, ..] = all;
        in_child(|| assert_forked(PinnedStorage::pin(private, None)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_storage_is_refused_in_a_child_whose_drop_leaves_it_to_the_parent() {
    alone(&[], || {
        let mut both =
            Some((DeviceStorage::new(MIB, 0).unwrap(), PinnedStorage::new(MIB).unwrap()));
        in_child(|| {
            let (device, pinned) = both.take().unwrap();
            assert_refuses!(device);
            assert_refuses!(pinned);
            assert_forked(device.ipc_handle());
        });
        let (device, pinned) = both.unwrap();
        device.write_at(0, &[1]).and_then(|()| pinned.write_at(0, &[1])).unwrap();
    });
}
