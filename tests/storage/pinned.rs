//! Pinned storage with no GPU. The tests hide any that the machine has.

use kvferry::{DeviceStorage, MemoryDescriptor, PinnedStorage, StorageError, StorageKind};
use kvferry_core::cuda;
use nix::sys::resource::{Resource, setrlimit};

use crate::{MIB, alone, assert_conforms, smaps_bytes};

const NO_CUDA: &[(&str, &str)] = &[("CUDA_VISIBLE_DEVICES", "")];

#[test]
fn without_cuda_pinned_storage_is_locked_and_says_so() {
    alone(NO_CUDA, || {
        let len = 64 << 10;
        for make in [PinnedStorage::new, |len| PinnedStorage::new_for_device(len, None)] {
            let storage = make(len).unwrap();
            assert!(!storage.is_cuda_pinned() && storage.device_addr().is_none());
            assert_eq!(storage.storage_kind(), StorageKind::Pinned);
            assert_eq!(smaps_bytes(storage.addr(), "Locked"), len);
            assert_conforms!(storage, len);
            assert!(matches!(make(0), Err(StorageError::InvalidLength { .. })));
        }
    });
}

#[test]
fn naming_an_absent_device_is_an_error() {
    for device in [cuda::device_count(), u32::MAX] {
        for error in [
            PinnedStorage::new_for_device(MIB, Some(device)).unwrap_err(),
            DeviceStorage::new(MIB, device).unwrap_err(),
            DeviceStorage::import([0; 64], MIB, device).unwrap_err(),
            cuda::context(device).unwrap_err(),
            cuda::flush_remote_writes(device).unwrap_err(),
        ] {
            assert!(matches!(error, StorageError::NoDevice { .. }), "{error}");
        }
    }
    assert_eq!(cuda::ordinal_of([0; 16]), None);
}

#[test]
fn too_low_a_memlock_limit_gives_the_need_the_limit_and_the_remedy() {
    alone(NO_CUDA, || {
        // SAFETY: no pointers are passed. Root ignores the limit; for anyone else this does nothing.
        unsafe { nix::libc::setuid(65534) };
        for limit in [65536, 0] {
            setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit).unwrap();
            let message = PinnedStorage::new(MIB).unwrap_err().to_string();
            for part in ["1048576 bytes", &format!("limit is {limit} bytes"), "ulimit -l"] {
                assert!(message.contains(part), "{message}");
            }
        }
    });
}
