//! What the machine and the cgroup have left. The kernel answers a shortfall of ordinary pages by
//! killing a process, so the only way to get an error is to look first.

use std::fs;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::StorageError;
use super::error::os;

/// Where one version of cgroups keeps its memory accounts.
struct Accounts {
    /// As /proc/self/cgroup names it.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Entries of `memory.stat` that count as used, but that the kernel would give up.
    reclaimable: &'static [&'static str],
}

const CGROUPS: [Accounts; 2] = [
    Accounts {
        controller: "",
        mount: "/sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    Accounts {
        controller: "memory",
        mount: "/sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
];

impl Accounts {
    fn available(&self, group: &Path) -> Option<u64> {
        let limit = number(group.join(self.limit))?;
        let usage = number(group.join(self.usage))?;
        let stat = read(group.join("memory.stat"));
        let reclaimable = self.reclaimable.iter().filter_map(|key| field(&stat, key)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
    }
}

/// Fails unless the machine and every enclosing cgroup have room for `len` bytes of ordinary pages.
pub(super) fn check_room(len: usize) -> Result<(), StorageError> {
    // Page tables are charged too: 8 bytes for each 4 KiB.
    let need = len as u64 + len as u64 / 512;
    let short = |available: Option<u64>| available.filter(|&available| available < need);

    for line in read("/proc/self/cgroup").lines() {
        let mut parts = line.splitn(3, ':').skip(1);
        let (Some(controller), Some(path)) = (parts.next(), parts.next()) else { continue };
        let Some(accounts) = CGROUPS.iter().find(|a| a.controller == controller) else { continue };
        let own = Path::new(accounts.mount).join(path.trim_start_matches('/'));
        for group in own.ancestors().take_while(|group| group.starts_with(accounts.mount)) {
            if let Some(available) = short(accounts.available(group)) {
                let limit = format!("the cgroup limit {}", group.join(accounts.limit).display());
                return Err(StorageError::OutOfMemory { need, available, limit });
            }
        }
    }
    match short(field(&read("/proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024)) {
        Some(available) => {
            Err(StorageError::OutOfMemory { need, available, limit: "this machine".into() })
        }
        None => Ok(()),
    }
}

pub(super) fn too_few_huge_pages(len: usize, page: usize) -> StorageError {
    let page_kib = page as u64 / 1024;
    let count = |name| {
        number(format!("/sys/kernel/mm/hugepages/hugepages-{page_kib}kB/{name}")).unwrap_or(0)
    };
    let free = count("free_hugepages").saturating_sub(count("resv_hugepages"));
    StorageError::HugePages { need: (len / page) as u64, free, page_kib }
}

pub(super) fn lock_refused(len: usize, errno: Errno) -> StorageError {
    match (errno, getrlimit(Resource::RLIMIT_MEMLOCK)) {
        (Errno::ENOMEM | Errno::EPERM, Ok((limit, _))) if limit != RLIM_INFINITY => {
            let locked = field(&read("/proc/self/status"), "VmLck:").unwrap_or(0) * 1024;
            StorageError::Memlock { need: len as u64, limit, locked }
        }
        _ => os("mlock", len)(errno),
    }
}

/// A kernel file's text, which is empty if this kernel has no such file.
pub(super) fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

pub(super) fn number(path: impl AsRef<Path>) -> Option<u64> {
    read(path).trim().parse().ok()
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == key { words.next()?.parse().ok() } else { None }
    })
}
