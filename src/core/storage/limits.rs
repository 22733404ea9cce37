//! What the machine and the cgroup have left. The kernel answers a shortfall of ordinary pages by
//! killing a process, so the only way to get an error is to look first.

use std::fs;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::StorageError;
use crate::storage_error::os;

/// Where one version of cgroups keeps its memory accounts.
struct Accounts {
    /// As /proc/self/cgroup names it, which is also its folder under /sys/fs/cgroup.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Entries of `memory.stat` that count as used, but that the kernel would give up.
    reclaimable: &'static [&'static str],
}

const CGROUPS: [Accounts; 2] = [
    Accounts {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    Accounts {
        controller: "memory",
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
    let machine = field(&read("/proc/meminfo"), "MemAvailable:")
        .map(|kib| (kib * 1024, "this machine".to_owned()));
    let cgroup = tightest_cgroup(Path::new("/sys/fs/cgroup"), &read("/proc/self/cgroup"));
    match machine.into_iter().chain(cgroup).min() {
        Some((available, limit)) if available < need => {
            Err(StorageError::OutOfMemory { need, available, limit })
        }
        _ => Ok(()),
    }
}

/// Whether `ulimit -v` has room for a mapping of `len` bytes, and then for the small allocations and
/// the start of a thread, which abort the process if they fail.
pub(super) fn has_address_space(len: usize) -> bool {
    const SPARE: u64 = 1 << 20;
    let limit = getrlimit(Resource::RLIMIT_AS).map_or(RLIM_INFINITY, |(soft, _)| soft);
    let used = || field(&read("/proc/self/status"), "VmSize:").unwrap_or(0) * 1024;
    limit == RLIM_INFINITY || limit.saturating_sub(used() + SPARE) >= len as u64
}

/// The least room that any of the process's cgroups or their ancestors has, and which limit that is.
fn tightest_cgroup(mounts: &Path, membership: &str) -> Option<(u64, String)> {
    let in_hierarchy = |line: &str| {
        let (controller, path) = line.split_once(':')?.1.split_once(':')?;
        let accounts = CGROUPS.iter().find(|accounts| accounts.controller == controller)?;
        let rooms = Path::new(path.trim_start_matches('/')).ancestors().filter_map(|group| {
            let group = mounts.join(controller).join(group);
            let available = accounts.available(&group)?;
            Some((available, format!("the cgroup limit {}", group.join(accounts.limit).display())))
        });
        rooms.min()
    };
    membership.lines().filter_map(in_hierarchy).min()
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

#[cfg(test)]
mod tests {
    use super::*;

    fn room(membership: &str, files: &[(&str, &str)]) -> Option<(u64, String)> {
        let mounts = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mounts.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        tightest_cgroup(mounts.path(), membership)
    }

    #[test]
    fn the_tightest_ancestor_counts_and_its_file_cache_is_room() {
        let files = [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 500\nshmem 100\ninactive_file 200\nactive_file 100\n"),
            ("pod/box/memory.max", "600\n"),
            ("pod/box/memory.current", "50\n"),
            ("pod/box/task/memory.max", "max\n"),
            ("pod/box/task/memory.current", "50\n"),
        ];
        let (available, limit) = room("0::/pod/box/task\n", &files).unwrap();
        assert_eq!(available, 400);
        assert!(limit.ends_with("/pod/memory.max"), "{limit}");
        assert_eq!(room("0::/elsewhere\n", &files), None);
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_root_of_the_mount() {
        let files = [
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.usage_in_bytes", "700\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ];
        assert_eq!(room("5:cpu:/\n4:memory:/docker/1f\n0::/\n", &files).unwrap().0, 350);
    }
}
