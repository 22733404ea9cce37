use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use cudarc::driver::result::ctx;
use kvferry::{
    DeviceStorage, HostOptions, HostStorage, MemoryDescriptor, Memset, PinnedStorage, StorageError,
    StorageKind,
};
use kvferry_core::cuda;
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;

use crate::{MIB, alone, assert_conforms, random_bytes};

#[test]
#[ignore = "needs a GPU"]
fn gpu_storage_is_zeroed_and_checks_every_range() {
    // The second allocation is likely to be given the first one's dirty memory.
    for _ in 0..2 {
        let storage = DeviceStorage::new(3 * MIB + 1, 0).unwrap();
        assert_eq!(storage.storage_kind(), StorageKind::Device(0));
        assert_conforms!(storage, 3 * MIB + 1);
    }
    let pinned = PinnedStorage::new(MIB + 1).unwrap();
    assert!(pinned.is_cuda_pinned());
    assert_conforms!(pinned, MIB + 1);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_is_freed_on_drop_and_a_shortfall_is_an_error() {
    for _ in 0..500 {
        DeviceStorage::new(1 << 30, 0).unwrap();
    }
    assert!(matches!(DeviceStorage::new(1 << 42, 0), Err(StorageError::OutOfDeviceMemory { .. })));
    assert!(matches!(DeviceStorage::new(0, 0), Err(StorageError::InvalidLength { .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_reaches_shareable_storage_once_it_is_pinned() {
    let host = HostStorage::with_options(MIB, &HostOptions::default().shareable(true)).unwrap();
    let pinned = PinnedStorage::pin(host, Some(0)).unwrap();
    let (device, sent) = (DeviceStorage::new(MIB, 0).unwrap(), random_bytes(MIB));
    device.write_at(0, &sent).unwrap();
    cuda::flush_remote_writes(0).unwrap();
    // SAFETY: both are live storages of this length.
    unsafe { cuda::copy(pinned.device_addr().unwrap(), device.addr(), MIB, 0) }.unwrap();

    let mut received = vec![0; MIB];
    pinned.read_at(0, &mut received).unwrap();
    assert!(received == sent);
}

/// The memory policy of the pinned storage for GPU 0, and the node that sysfs gives that GPU.
fn placement() -> (String, Option<u32>) {
    let affinity = || sched_getaffinity(Pid::from_raw(0)).unwrap();
    let before = affinity();
    let storage = PinnedStorage::new_for_device(MIB, Some(0)).unwrap();
    assert_eq!(affinity(), before);
    assert_eq!(ctx::get_current().unwrap(), None, "the caller was left in our CUDA context");

    let path = format!("/sys/bus/pci/devices/{}/numa_node", cuda::pci_bus_id(0).unwrap());
    let node = fs::read_to_string(path).ok().and_then(|text| text.trim().parse().ok());
    let maps = fs::read_to_string("/proc/self/numa_maps").unwrap_or_default();
    let start = format!("{:x} ", storage.addr());
    (maps.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or_default().into(), node)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pinned_storage_is_on_its_node_and_leaves_the_caller_as_it_was() {
    alone(&[("DYN_KVBM_ENABLE_NUMA", "")], || match placement() {
        (pages, Some(node)) => assert!(pages.contains(&format!(" N{node}=")), "{pages}"),
        (pages, None) => assert!(!pages.starts_with("prefer"), "{pages}"),
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_placement_can_be_turned_off() {
    alone(&[("DYN_KVBM_ENABLE_NUMA", "0")], || assert!(!placement().0.starts_with("prefer")));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_storage_is_shared_with_another_process_by_its_handle() {
    let mut exported = None;
    let handle = env::var("HANDLE_FOR_TEST").unwrap_or_else(|_| {
        let storage = exported.insert(DeviceStorage::new(MIB, 0).unwrap());
        BASE64_STANDARD.encode(storage.ipc_handle().unwrap())
    });
    alone(&[("HANDLE_FOR_TEST", &handle)], || {
        let handle = BASE64_STANDARD.decode(&handle).unwrap().try_into().unwrap();
        let device = cuda::ordinal_of(cuda::uuid(0).unwrap()).unwrap();
        let too_long = DeviceStorage::import(handle, 64 * MIB, device);
        assert!(matches!(too_long, Err(StorageError::OutOfBounds { .. })), "{too_long:?}");
        DeviceStorage::import(handle, MIB, device).unwrap().memset(5, MIB - 1, 1).unwrap();
    });
    if let Some(storage) = exported {
        let mut bytes = [9; 2];
        storage.read_at(MIB - 2, &mut bytes).unwrap();
        assert_eq!(bytes, [0, 5]);
    }
}

#[test]
fn a_driver_that_found_no_descriptor_is_loaded_later() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    crate::alone(&[], || {
        let is_short =
            || DeviceStorage::new(MIB, 0).is_err_and(|it| it.to_string().contains("no descriptor"));
        let (soft, hard) = getrlimit(RLIMIT_NOFILE).unwrap();
        setrlimit(RLIMIT_NOFILE, 0, hard).unwrap();
        let was_short = is_short();
        setrlimit(RLIMIT_NOFILE, soft, hard).unwrap();
        assert!(was_short && !is_short());
    });
}
