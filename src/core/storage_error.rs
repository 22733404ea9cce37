//! The errors of allocating and using memory. They have a module of their own because both
//! `storage` and `cuda`, on which `storage` builds, return them.

use std::io;

use nix::errno::Errno;

use crate::error::{Error, ErrorKind};

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why storage could not be allocated, accessed or registered.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StorageError {
    /// The length is zero, or too great for an address space.
    #[error("storage cannot be {len} bytes long: give a length from 1 byte to the size of memory")]
    InvalidLength {
        /// The length asked for.
        len: usize,
    },
    /// An access reaches past the end.
    #[error("{size} bytes at offset {offset} do not fit in storage of {len} bytes")]
    OutOfBounds {
        /// Where the access starts.
        offset: usize,
        /// How long it is.
        size: usize,
        /// How long the storage is.
        len: usize,
    },
    /// A page size or an environment variable has a value that is not one of its choices.
    #[error("{name} cannot be {value:?}: the choices are {choices}")]
    InvalidSetting {
        /// What was being set.
        name: &'static str,
        /// The value given.
        value: String,
        /// The values allowed.
        choices: &'static str,
    },
    /// The machine or the process's cgroup has too little memory left.
    #[error(
        "{need} bytes of memory are needed, but {limit} leaves {available}: \
         ask for less, free some memory or raise the limit"
    )]
    OutOfMemory {
        /// Bytes needed.
        need: u64,
        /// Bytes left, counting caches that the kernel can drop.
        available: u64,
        /// Which limit was met.
        limit: String,
    },
    /// Too few HugeTLB pages could be had. Ordinary pages are never used in their place.
    #[error(
        "{need} huge pages of {page_kib} KiB are needed, and {free} are free: raise \
         /sys/kernel/mm/hugepages/hugepages-{page_kib}kB/nr_hugepages (in a container, its \
         hugepages limit too), or choose the page size `thp` or `none`"
    )]
    HugePages {
        /// Pages needed.
        need: u64,
        /// Pages that are neither in use nor promised.
        free: u64,
        /// The size of each.
        page_kib: u64,
    },
    /// Locking would pass the process's memlock limit.
    #[error(
        "{need} bytes must be locked in memory, but the memlock limit is {limit} bytes, of which \
         {locked} are in use: raise it with `ulimit -l`, systemd's `LimitMEMLOCK=infinity` or \
         Docker's `--ulimit memlock=-1`"
    )]
    Memlock {
        /// Bytes to lock.
        need: u64,
        /// The limit in bytes.
        limit: u64,
        /// Bytes that the process has locked already.
        locked: u64,
    },
    /// The machine has no such NUMA node.
    #[error("there is no NUMA node {node}: `kvferry topology` lists this machine's nodes")]
    NoNumaNode {
        /// The node asked for.
        node: u32,
    },
    /// The process sees no such GPU.
    #[error(
        "there is no GPU {device}, as this process sees {count}: \
         check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
    )]
    NoDevice {
        /// The ordinal asked for.
        device: u32,
        /// How many GPUs there are.
        count: u32,
    },
    /// An NVIDIA driver is installed, but is too old or does not start.
    #[error(
        "the NVIDIA driver cannot be used: {reason}; kvferry needs a working one for CUDA 12.0 or \
         later (release 525), which `nvidia-smi` shows"
    )]
    UnusableDriver {
        /// What is wrong with it.
        reason: String,
    },
    /// The GPU has too little memory left for this process to start using it.
    #[error(
        "GPU {device} has too little free memory for a CUDA context, which takes several hundred \
         MiB: free some"
    )]
    NoRoomForContext {
        /// The GPU's ordinal.
        device: u32,
    },
    /// The GPU has too little memory left.
    #[error(
        "{need} bytes are needed on GPU {device}, which has {free} free: ask for less, or free some"
    )]
    OutOfDeviceMemory {
        /// The GPU's ordinal.
        device: u32,
        /// Bytes needed.
        need: u64,
        /// Bytes free.
        free: u64,
    },
    /// Another process's memory could shrink while in use.
    #[error("shared memory must be a memfd that is sealed against resizing")]
    Unsealed,
    /// The storage was made before a `fork`, and this is the child.
    #[error("this storage belongs to the parent process: allocate it after the fork")]
    Forked,
    /// A system call failed.
    #[error("{call} failed for {len} bytes: {source}{}", limit_behind(source))]
    Os {
        /// The call's name.
        call: &'static str,
        /// The length that it was given.
        len: usize,
        /// The kernel's error.
        source: io::Error,
    },
    /// The CUDA driver failed.
    #[error("{call} failed: {source}")]
    Cuda {
        /// The call's name.
        call: &'static str,
        /// The driver's error.
        source: Cause,
    },
    /// NIXL is not installed, or cannot be loaded.
    #[error(
        "{reason}. Install NIXL with `pip install --no-deps --target DIR nixl-cu12==1.5.2` \
         (nixl-cu13 for CUDA 13) and set KVFERRY_NIXL_DIR=DIR"
    )]
    NixlUnavailable {
        /// Where it was looked for, or what the loader said.
        reason: String,
    },
    /// NIXL refused to register the memory.
    #[error(
        "NIXL could not register {len} bytes ({source}): its agent needs a backend for this type \
         of memory and, for RDMA, a memlock limit (`ulimit -l`) that covers it; for GPU memory, UCX \
         also needs UCX_MEMTYPE_CACHE=n and UCX_RCACHE_ENABLE=n"
    )]
    Registration {
        /// The storage's length.
        len: usize,
        /// NIXL's error.
        source: Cause,
    },
}

/// What to change, if a call has failed for want of something.
fn limit_behind(cause: &std::io::Error) -> &'static str {
    match cause.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE) => "; retry, or raise the process's `ulimit -n`",
        Some(Errno::ENOMEM) => "; retry, or check the process's memory limit and `ulimit -v`",
        _ => "",
    }
}

/// Names the system call that failed: `.map_err(os("mmap", len))`.
pub(crate) fn os(call: &'static str, len: usize) -> impl Fn(Errno) -> StorageError {
    move |errno| StorageError::Os { call, len, source: errno.into() }
}

impl From<StorageError> for Error {
    fn from(error: StorageError) -> Self {
        ErrorKind::Memory.because(error.to_string())
    }
}
