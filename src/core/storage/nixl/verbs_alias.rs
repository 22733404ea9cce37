//! Makes the name `libibverbs.so.1` mean the copy in NIXL's wheel.
//!
//! The wheel's copy is renamed. It loads the system's drivers for RDMA cards, which ask for
//! `libibverbs.so.1`, get a second copy and register with that one: UCX then sees no card, and the
//! process crashes at exit. The loader satisfies a dependency with any open library that has the
//! name, so we open an empty one that has it, and that depends on the wheel's copy in turn.

use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::path::Path;

use nix::libc::{EM_AARCH64, EM_X86_64, ET_DYN, PF_R, PF_W, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD};
use nix::sys::memfd::{MFdFlags, memfd_create};

const NAME: &[u8] = b"libibverbs.so.1";
/// NIXL's wheels exist for these two machines, both 64-bit and little-endian.
const MACHINE: u16 = if cfg!(target_arch = "aarch64") { EM_AARCH64 } else { EM_X86_64 };

const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SONAME: u64 = 14;

// The file, in order: its header, three segment headers, six dynamic entries, the null symbol, strings.
const HEADER_SIZE: u16 = 64;
const SEGMENT_SIZE: u16 = 56;
const DYNAMIC_AT: u64 = (HEADER_SIZE + 3 * SEGMENT_SIZE) as u64;
const SYMBOLS_AT: u64 = DYNAMIC_AT + 6 * 16;
const STRINGS_AT: u64 = SYMBOLS_AT + 24;

pub(super) fn install(bundled: &Path) -> Result<(), String> {
    let file = memfd_create("kvferry-verbs-alias", MFdFlags::MFD_CLOEXEC);
    let mut file = File::from(file.map_err(|errno| errno.to_string())?);
    file.write_all(&alias_for(bundled)).map_err(|error| error.to_string())?;
    // Never closed: the loader would mistake a later file with this number for the alias.
    super::library::open(format!("/proc/self/fd/{}", file.into_raw_fd()).as_ref()).map(drop)
}

/// An ELF library with no code or symbols, called [`NAME`], that needs `target`.
fn alias_for(target: &Path) -> Vec<u8> {
    let strings = [b"\0", NAME, b"\0", target.as_os_str().as_encoded_bytes(), b"\0"].concat();
    let words = |words: &[u64]| words.iter().flat_map(|w| w.to_le_bytes()).collect::<Vec<_>>();
    let segment = |kind: u32, at: u64, size: u64, align: u64| {
        words(&[u64::from(kind) | u64::from(PF_R | PF_W) << 32, at, at, at, size, size, align])
    };
    let dynamic = [
        [DT_SONAME, 1],
        [DT_NEEDED, NAME.len() as u64 + 2],
        [DT_SYMTAB, SYMBOLS_AT],
        [DT_STRTAB, STRINGS_AT],
        [DT_STRSZ, strings.len() as u64],
        [DT_NULL, 0],
    ];
    [
        // 64-bit, little-endian, version 1.
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        [ET_DYN, MACHINE, 1, 0].map(u16::to_le_bytes).concat(),
        // No entry point, segment headers next, no sections.
        words(&[0, HEADER_SIZE.into(), 0]),
        [0, 0, HEADER_SIZE, SEGMENT_SIZE, 3, 0, 0, 0].map(u16::to_le_bytes).concat(),
        segment(PT_LOAD, 0, STRINGS_AT + strings.len() as u64, 1 << 16),
        segment(PT_DYNAMIC, DYNAMIC_AT, SYMBOLS_AT - DYNAMIC_AT, 8),
        // Without this the loader would make every stack executable.
        segment(PT_GNU_STACK, 0, 0, 16),
        words(dynamic.as_flattened()),
        words(&[0; 3]),
        strings,
    ]
    .concat()
}
