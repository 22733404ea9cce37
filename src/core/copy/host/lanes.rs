//! Moving cache lines. Everything here is inlined, to be compiled for its caller's instruction set.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

pub(super) const LINE: usize = 64;

/// How far ahead of the copy the prefetches run.
pub(super) const PREFETCH_BYTES: usize = 4096;

/// Sees each whole line of the slot, just after it was copied.
pub(super) trait Observer {
    unsafe fn observe(&mut self, line: *const u8);
}

impl Observer for () {
    #[inline(always)]
    unsafe fn observe(&mut self, _: *const u8) {}
}

/// Starts to load the line at `addr`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(addr: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(addr.cast())
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) addr, options(nostack, readonly, preserves_flags))
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = addr;
}

/// Copies `len` consecutive bytes, and prefetches what the run `ahead` bytes further on will need.
///
/// Streaming stores measured slower than these prefetched ones, for the scatter too.
#[inline(always)]
pub(super) unsafe fn copy_run<const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    len: usize,
    ahead: usize,
    observer: &mut impl Observer,
) {
    let (later, whole) = (pool.wrapping_add(ahead), len / LINE * LINE);
    let (from, to) = if GATHER { (pool, slot) } else { (slot, pool) };
    // SAFETY: every access is within the run's `len` bytes.
    unsafe {
        for at in (0..whole).step_by(LINE) {
            // Another core, or a card, has had the slot last.
            prefetch(slot.wrapping_add(at).wrapping_add(PREFETCH_BYTES));
            prefetch(later.wrapping_add(at));
            from.add(at).copy_to_nonoverlapping(to.add(at), LINE);
            observer.observe(slot.add(at));
        }
        if whole < len || !later.addr().is_multiple_of(LINE) {
            prefetch(later.wrapping_add(len).wrapping_sub(1));
            copy_short(from.add(whole), to.add(whole), len % LINE);
        }
    }
}

/// Copies less than a line as two moves that may overlap, to spare a call of `memcpy`.
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    let both_ends = |width: usize| {
        // SAFETY: `width <= len`, so both moves are within the caller's bytes.
        unsafe {
            from.copy_to_nonoverlapping(to, width);
            from.add(len - width).copy_to_nonoverlapping(to.add(len - width), width);
        }
    };
    match len {
        32.. => both_ends(32),
        16.. => both_ends(16),
        8.. => both_ends(8),
        4.. => both_ends(4),
        2.. => both_ends(2),
        1 => both_ends(1),
        0 => {}
    }
}
