use std::fs::File;
use std::os::fd::OwnedFd;

use kvferry::{ErrorKind, HostOptions, HostStorage, MemoryDescriptor, StorageError, StorageKind};
use nix::sched::sched_getaffinity;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use crate::{MIB, alone, assert_conforms, mappings, smaps, smaps_bytes};

fn shareable(len: usize) -> HostStorage {
    HostStorage::with_options(len, &HostOptions::default().shareable(true)).unwrap()
}

fn fd_of(storage: &HostStorage) -> OwnedFd {
    storage.fd().unwrap().try_clone_to_owned().unwrap()
}

#[test]
fn storage_is_zeroed_and_checks_every_range() {
    let private = HostStorage::new(10_001).unwrap();
    assert_conforms!(private, 10_001);
    assert_conforms!(shareable(10_001), 10_001);
    assert_conforms!(HostStorage::import(fd_of(&shareable(MIB)), 10_001).unwrap(), 10_001);
    assert_eq!(private.storage_kind(), StorageKind::System);
    assert!(private.as_any().is::<HostStorage>() && private.fd().is_none());
}

#[test]
fn pages_are_resident_from_the_start_and_gone_after_drop() {
    alone(&[], || {
        for storage in [HostStorage::new(8 * MIB - 1).unwrap(), shareable(8 * MIB - 1)] {
            let addr = storage.addr();
            assert_eq!(smaps_bytes(addr, "Rss"), 8 * MIB);
            drop(storage);
            assert_eq!(smaps(addr, "Rss"), None);
        }
    });
}

#[test]
fn impossible_lengths_are_errors() {
    for len in [0, usize::MAX, isize::MAX as usize] {
        assert!(matches!(HostStorage::new(len), Err(StorageError::InvalidLength { .. })), "{len}");
    }
    let error = HostStorage::new(1 << 50).unwrap_err();
    assert!(matches!(error, StorageError::OutOfMemory { .. }), "{error}");
    assert_eq!(kvferry::Error::from(error).kind(), ErrorKind::Memory);
}

#[test]
fn an_import_shares_the_bytes_and_outlives_the_exporter() {
    let exporter = shareable(MIB);
    let importer = HostStorage::import(fd_of(&exporter), MIB).unwrap();
    exporter.write_at(MIB - 2, b"kv").unwrap();
    drop(exporter);
    let mut bytes = [0; 2];
    importer.read_at(MIB - 2, &mut bytes).unwrap();
    assert_eq!(&bytes, b"kv");
}

#[test]
fn shared_memory_cannot_be_resized() {
    let file = File::from(fd_of(&shareable(MIB)));
    assert!(file.set_len(0).is_err() && file.set_len(2 << 20).is_err());
}

#[test]
fn an_import_refuses_memory_that_is_short_or_could_shrink() {
    let short = HostStorage::import(fd_of(&shareable(MIB)), MIB + 1);
    assert!(matches!(short, Err(StorageError::OutOfBounds { .. })));
    let empty = HostStorage::import(fd_of(&shareable(MIB)), 0);
    assert!(matches!(empty, Err(StorageError::InvalidLength { .. })));

    let unsealed = File::from(memfd_create("test", MFdFlags::MFD_ALLOW_SEALING).unwrap());
    for file in [unsealed, tempfile::tempfile().unwrap()] {
        file.set_len(4096).unwrap();
        assert!(matches!(HostStorage::import(file.into(), 4096), Err(StorageError::Unsealed)));
    }
}

#[test]
fn a_late_write_to_retired_storage_lands_in_scratch_pages() {
    let storage = shareable(MIB);
    let worker = HostStorage::import(fd_of(&storage), MIB).unwrap();
    let addr = storage.addr();
    storage.retire();
    // SAFETY: a retired range stays writable for the life of the process.
    unsafe { (addr as *mut u8).write_bytes(0xee, MIB) };

    let mut seen = vec![1; MIB];
    worker.read_at(0, &mut seen).unwrap();
    assert!(seen.iter().all(|&byte| byte == 0));
}

#[test]
fn retired_ranges_are_never_reused_hold_no_memory_and_merge() {
    alone(&[], || {
        let mut addrs = Vec::with_capacity(1000);
        let before = mappings();
        for _ in 0..1000 {
            let storage = shareable(256 << 10);
            let addr = storage.addr();
            addrs.push(addr);
            storage.retire();
            // SAFETY: a retired range stays writable for the life of the process.
            unsafe { (addr as *mut u8).write(0xee) };
        }
        // Each gap between libraries that is filled adds one mapping.
        assert!(mappings() < before + 20, "{before} mappings became {}", mappings());
        let mut resident = [1; 64];
        // SAFETY: the kernel writes a byte for each page, and pages are at least 4 KiB.
        let status = unsafe { nix::libc::mincore(addrs[0] as _, 256 << 10, resident.as_mut_ptr()) };
        assert_eq!((status, resident[0] & 1), (0, 0));
        addrs.sort();
        assert!(addrs.windows(2).all(|pair| pair[1] - pair[0] >= 256 << 10));
    });
}

#[test]
fn pages_go_to_the_named_node_and_the_caller_keeps_its_affinity() {
    let affinity = || sched_getaffinity(Pid::from_raw(0)).unwrap();
    let before = affinity();
    let node = HostStorage::new(MIB).unwrap().numa_node().unwrap();
    for shareable in [false, true] {
        let options = HostOptions::default().numa_node(Some(node)).shareable(shareable);
        let storage = HostStorage::with_options(MIB, &options).unwrap();
        assert_eq!(storage.numa_node(), Some(node));

        // On a machine with one node, only the policy shows that anything was done.
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        let policy = format!("{:x} prefer:{node} ", storage.addr());
        let line = maps.lines().find(|line| line.starts_with(&policy));
        assert!(line.is_some_and(|line| line.contains(&format!(" N{node}="))), "{maps}");
    }
    assert_eq!(affinity(), before);
}

#[test]
fn storage_that_would_take_the_last_address_space_is_refused() {
    use nix::sys::resource::{Resource::RLIMIT_AS, getrlimit, setrlimit};
    alone(&[], || {
        let options = HostOptions::default().numa_node(HostStorage::new(MIB).unwrap().numa_node());
        // The stack of the thread that places pages is kept, so the next one is sure to be started.
        HostStorage::with_options(MIB, &options).unwrap();
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
        let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap();
        let used = statm.split(' ').next().unwrap().parse::<u64>().unwrap() * page as u64;
        let with_spare = |spare: usize| {
            setrlimit(RLIMIT_AS, used + (MIB + spare) as u64, getrlimit(RLIMIT_AS).unwrap().1)
                .unwrap();
            HostStorage::with_options(MIB, &options).map(drop)
        };
        for spare in [0, 4096, MIB / 2] {
            let message = with_spare(spare).unwrap_err().to_string();
            assert!(message.contains("ulimit -v"), "{message}");
        }
        with_spare(8 * MIB).unwrap();
    });
}

#[test]
fn an_absent_node_is_an_error() {
    for node in [1023, u32::MAX] {
        let outcome = HostStorage::with_options(MIB, &HostOptions::default().numa_node(Some(node)));
        assert!(matches!(outcome, Err(StorageError::NoNumaNode { .. })));
    }
}
