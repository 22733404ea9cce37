//! Storage against the real kernel, the real NIXL and, where there is one, a real GPU.

#![allow(unsafe_code)]

mod fork;
mod gpu;
mod host;
#[cfg(feature = "nixl")]
mod nixl;
mod pages;
mod pinned;

use std::process::Command;
use std::{env, fs, thread};

const MIB: usize = 1 << 20;

/// Runs the calling test again in a process of its own, with these variables, and `test` there.
fn alone(vars: &[(&str, &str)], test: impl FnOnce()) {
    if env::var_os("KVFERRY_TEST_ALONE").is_some() {
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"])
        .env("KVFERRY_TEST_ALONE", "1")
        .envs(vars.iter().copied())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{}\n{text}", output.status);
}

/// One field of the kernel's account of the mapping that holds `addr`, or `None` if none does.
fn smaps(addr: usize, field: &str) -> Option<String> {
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        Some((start?..end?).contains(&addr))
    };
    let text = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = text.lines().skip_while(|line| holds(line) != Some(true));
    lines.find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

fn smaps_bytes(addr: usize, field: &str) -> usize {
    smaps(addr, field).unwrap().trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
}

fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// What every kind of storage must do. It is a macro because `read_at` belongs to no trait.
macro_rules! assert_conforms {
    ($storage:expr, $len:expr) => {{
        use kvferry::{MemoryDescriptor, Memset, NixlCompatible, StorageError};

        fn crosses_threads(_: &(impl std::fmt::Debug + Send + Sync)) {}
        let (storage, len): (_, usize) = (&$storage, $len);
        let contents = || {
            let mut bytes = vec![0xff; len];
            storage.read_at(0, &mut bytes).unwrap();
            bytes
        };
        crosses_threads(storage);
        assert_eq!((storage.len(), storage.size(), storage.nixl_params().1), (len, len, len));
        assert_eq!(storage.nixl_params().0 as usize, storage.addr());
        assert_eq!(storage.nixl_descriptor(), None);
        assert!(contents() == vec![0; len], "new storage is not zeroed");

        let mut expected = $crate::random_bytes(len);
        storage.write_at(0, &expected).unwrap();
        storage.memset(7, 3, len - 5).unwrap();
        storage.write_at(len - 1, &[9]).unwrap();
        storage.memset(1, len, 0).unwrap();
        expected[3..len - 2].fill(7);
        expected[len - 1] = 9;

        for (offset, size) in [(len, 1), (len - 1, 2), (0, len + 1), (len + 1, 0), (usize::MAX, 2)]
        {
            let mut bytes = vec![1; size];
            for outcome in [
                storage.memset(1, offset, size),
                storage.write_at(offset, &bytes),
                storage.read_at(offset, &mut bytes),
            ] {
                assert!(matches!(outcome, Err(StorageError::OutOfBounds { .. })), "{outcome:?}");
            }
        }
        assert!(storage.memset(1, 2, usize::MAX).is_err());
        assert!(contents() == expected, "the bytes are not those written");
    }};
}
use assert_conforms;
