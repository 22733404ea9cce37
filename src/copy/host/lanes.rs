//! Moving cache lines with the widest instructions that the processor has.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

pub(super) const LINE: usize = 64;

/// Runs that a gather reads side by side.
pub(super) const STREAMS: usize = 8;

/// An instruction set. Callers of its unsafe methods must know that the processor has it.
pub(super) trait Lanes {
    /// Copies one line, at any alignment.
    #[inline(always)]
    unsafe fn copy(from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for both lines.
        unsafe { from.copy_to_nonoverlapping(to, LINE) }
    }

    /// Copies one line to an aligned address without first reading it, if the set can.
    unsafe fn stream(from: *const u8, to: *mut u8);

    /// Orders streamed lines before every later store, such as the one that reports them done.
    #[inline(always)]
    fn fence() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE.
        unsafe {
            _mm_sfence()
        }
    }
}

/// Starts to load the line at `addr`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(addr: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(addr.cast())
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = addr;
}

/// Copies `len` consecutive bytes, and prefetches what the run `ahead` bytes further on will read.
#[inline(always)]
pub(super) unsafe fn copy_run<L: Lanes, const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    len: usize,
    ahead: usize,
) {
    let later = pool.wrapping_add(ahead);
    // SAFETY: every access is within the run's `len` bytes, and streamed lines are aligned.
    unsafe {
        if GATHER {
            let whole = len / LINE * LINE;
            for line in 0..len / LINE {
                let at = line * LINE;
                prefetch(later.wrapping_add(at));
                L::copy(pool.add(at), slot.add(at));
            }
            if whole < len || !later.addr().is_multiple_of(LINE) {
                prefetch(later.wrapping_add(len).wrapping_sub(1));
                copy_short(pool.add(whole), slot.add(whole), len % LINE);
            }
        } else {
            // Lines that the run covers only in part have to be read, and are not worth streaming.
            let head = (pool.addr().wrapping_neg() % LINE).min(len);
            if head > 0 {
                prefetch(later);
                copy_short(slot, pool, head);
            }
            let (lines, tail) = ((len - head) / LINE, (len - head) % LINE);
            let (from, to) = (slot.add(head), pool.add(head));
            for line in 0..lines {
                L::stream(from.add(line * LINE), to.add(line * LINE));
            }
            if tail > 0 {
                prefetch(later.wrapping_add(len - 1));
                copy_short(slot.add(len - tail), pool.add(len - tail), tail);
            }
        }
    }
}

/// Copies `len` bytes, a whole number of lines, for each pair of source and target addresses.
///
/// The hardware prefetcher follows each page on its own, and with several pages under way keeps
/// more loads in flight than prefetch instructions can.
#[inline(always)]
pub(super) unsafe fn copy_streams<L: Lanes>(runs: [(usize, usize); STREAMS], len: usize) {
    for at in (0..len).step_by(LINE) {
        for (from, to) in runs {
            // SAFETY: the line is within the caller's run.
            unsafe { L::copy((from as *const u8).add(at), (to as *mut u8).add(at)) };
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

/// What the compiler makes of a plain copy.
pub(super) struct Portable;

impl Lanes for Portable {
    #[inline(always)]
    unsafe fn stream(from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for both lines.
        unsafe { Self::copy(from, to) }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) struct Avx2;

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    pub fn detected() -> bool {
        is_x86_feature_detected!("avx2")
    }
}

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx2 {
    #[inline(always)]
    unsafe fn stream(from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for both lines, the alignment and AVX2.
        unsafe {
            _mm256_stream_si256(to.cast(), _mm256_loadu_si256(from.cast()));
            _mm256_stream_si256(to.add(32).cast(), _mm256_loadu_si256(from.add(32).cast()));
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) struct Avx512;

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    pub fn detected() -> bool {
        is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq")
    }
}

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx512 {
    #[inline(always)]
    unsafe fn stream(from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for both lines, the alignment and AVX-512.
        unsafe { _mm512_stream_si512(to.cast(), _mm512_loadu_si512(from.cast())) }
    }
}
