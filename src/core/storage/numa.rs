//! Puts pages on a NUMA node, and asks where they are. This uses the kernel directly, so that a
//! worker builds without hwloc.

use std::collections::BTreeMap;
use std::{fs, io, ptr, thread};

use nix::libc::{self, c_int, c_ulong};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::mapping::Mapping;
use super::options::switch;
use super::{StorageError, limits};
use crate::cuda;

/// The kernel's greatest `MAX_NUMNODES`.
const MAX_NODES: usize = 1024;
/// Enough to see which node has most of the pages, in well under a millisecond.
const SAMPLES: usize = 256;
/// `MPOL_F_NODE | MPOL_F_ADDR`: which node holds the page at this address?
const NODE_OF_ADDRESS: c_ulong = 1 | 2;

/// The node for a GPU's host memory: its own, unless that is unknown or placement is turned off.
pub(super) fn node_for_gpu(ordinal: u32) -> Result<Option<u32>, StorageError> {
    let bus_id = cuda::pci_bus_id(ordinal)?;
    if switch("DYN_KVBM_ENABLE_NUMA")? == Some(false) {
        return Ok(None);
    }
    Ok(limits::read(format!("/sys/bus/pci/devices/{bus_id}/numa_node")).trim().parse().ok())
}

/// Runs `touch` on a new thread that is bound to `node`, so the caller's affinity never changes.
///
/// Either half places the pages. Containers often forbid the memory policy, and a node may have no
/// CPU that this process is allowed.
pub(super) fn first_touch<T: Send>(
    mapping: &Mapping,
    node: u32,
    touch: impl FnOnce() -> T + Send,
) -> Result<T, StorageError> {
    let cpus = cpus_of(node).ok_or(StorageError::NoNumaNode { node })?;
    let preferred = prefer(mapping, node as usize);
    thread::scope(|scope| {
        let toucher =
            thread::Builder::new().name("kvferry-touch".into()).spawn_scoped(scope, || {
                if sched_setaffinity(Pid::from_raw(0), &cpus).is_err() && !preferred {
                    tracing::warn!(node, "this process may not use the NUMA node; using another");
                }
                touch()
            });
        let toucher = toucher.map_err(|source| StorageError::Os {
            call: "clone",
            len: mapping.len(),
            source,
        })?;
        Ok(toucher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The node that holds the most of an even sample of the pages.
pub(super) fn node_of(mapping: &Mapping) -> Option<u32> {
    let mut pages = BTreeMap::<u32, usize>::new();
    for offset in (0..mapping.len()).step_by(mapping.len().div_ceil(SAMPLES)) {
        *pages.entry(node_at(mapping.ptr().addr() + offset).ok()?).or_default() += 1;
    }
    pages.into_iter().max_by_key(|&(_, count)| count).map(|(node, _)| node)
}

fn node_at(addr: usize) -> io::Result<u32> {
    let mut node: c_int = 0;
    let no_mask = ptr::null_mut::<c_ulong>();
    // SAFETY: the kernel writes only `node`, and checks `addr` itself.
    let status = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            no_mask,
            0usize,
            addr,
            NODE_OF_ADDRESS,
        )
    };
    if status == 0 { Ok(node as u32) } else { Err(io::Error::last_os_error()) }
}

/// A preference, since a strict binding would meet a full node with an OOM kill.
fn prefer(mapping: &Mapping, node: usize) -> bool {
    const BITS: usize = c_ulong::BITS as usize;
    let mut mask = [0 as c_ulong; MAX_NODES / BITS];
    let Some(word) = mask.get_mut(node / BITS) else { return false };
    *word = 1 << (node % BITS);
    let (addr, len, mode) = (mapping.ptr(), mapping.len(), libc::MPOL_PREFERRED as c_ulong);
    // SAFETY: a policy changes no contents, and the kernel reads one bit fewer than it is told of.
    unsafe {
        libc::syscall(libc::SYS_mbind, addr, len, mode, mask.as_ptr(), MAX_NODES + 1, 0usize) == 0
    }
}

pub(crate) fn cpus_of(node: u32) -> Option<CpuSet> {
    let mut cpus = CpuSet::new();
    let Ok(entries) = fs::read_dir(format!("/sys/devices/system/node/node{node}")) else {
        // A kernel built without NUMA lists no nodes, and all of its memory is node 0.
        return (node == 0).then_some(cpus);
    };
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    for cpu in names.filter_map(|name| name.strip_prefix("cpu")?.parse().ok()) {
        // A CPU past the set's capacity is left out, and the node's others serve.
        let _ = cpus.set(cpu);
    }
    Some(cpus)
}
