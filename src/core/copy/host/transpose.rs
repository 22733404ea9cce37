//! Planes in which a token's elements are not next to each other.

use super::Axis;
use super::lanes::{LINE, copy_run, prefetch};

/// The largest patch that is transposed in a buffer: 64 tokens of 128 two-byte elements.
const BUFFER: usize = 16 << 10;

/// Copies one head's `tokens` by `dims` elements, and prefetches the pool `ahead` bytes further on.
#[inline(always)]
pub(super) unsafe fn copy<const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    tokens: Axis,
    dims: Axis,
    element: usize,
    ahead: usize,
) {
    let bytes = tokens.len * dims.len * element;
    let dense = tokens.pool == element && dims.pool == tokens.len * element;
    // SAFETY: a dense patch is `bytes` consecutive bytes of the pool, and the buffer is written in
    // full before it is read. Otherwise the caller's elements are passed on as they are.
    unsafe {
        if !GATHER && dense && bytes <= BUFFER {
            // A transposition stores 16 bytes here and there, which is slow on cold lines.
            let mut buffer = std::mem::MaybeUninit::<[u8; BUFFER]>::uninit();
            let buffer = buffer.as_mut_ptr().cast();
            by_width::<false>(buffer, slot, tokens, dims, element, 0);
            copy_run::<false>(pool, buffer, bytes, ahead, &mut ());
        } else {
            by_width::<GATHER>(pool, slot, tokens, dims, element, ahead);
        }
    }
}

#[inline(always)]
unsafe fn by_width<const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    tokens: Axis,
    dims: Axis,
    element: usize,
    ahead: usize,
) {
    // SAFETY: the caller's elements are passed on as they are.
    unsafe {
        match (element, tokens.pool == element) {
            (1, true) => squares::<16, GATHER>(pool, slot, tokens, dims, ahead),
            (2, true) => squares::<8, GATHER>(pool, slot, tokens, dims, ahead),
            (4, true) => squares::<4, GATHER>(pool, slot, tokens, dims, ahead),
            _ => elements::<GATHER>(pool, slot, tokens, dims, element),
        }
    }
}

/// Transposes squares of `N` by `N` elements whose rows are 16 bytes, then the edges that are left.
#[inline(always)]
unsafe fn squares<const N: usize, const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    tokens: Axis,
    dims: Axis,
    ahead: usize,
) {
    let element = 16 / N;
    let (whole_tokens, whole_dims) = (tokens.len / N * N, dims.len / N * N);
    let at = |token: usize, dim: usize| {
        (
            pool.wrapping_add(token.wrapping_mul(element))
                .wrapping_add(dim.wrapping_mul(dims.pool)),
            slot.wrapping_add(token.wrapping_mul(tokens.slot))
                .wrapping_add(dim.wrapping_mul(element)),
        )
    };
    // Several short rows share a line, which one prefetch covers.
    let rows_in_line = (LINE / dims.pool.max(1)).max(1);
    for dim in (0..whole_dims).step_by(N) {
        for token in (0..whole_tokens).step_by(N) {
            let (pool, slot) = at(token, dim);
            if ahead != 0 && token.is_multiple_of(LINE / element) {
                for row in (0..N).step_by(rows_in_line) {
                    prefetch(pool.wrapping_add(ahead).wrapping_add(row.wrapping_mul(dims.pool)));
                }
            }
            // SAFETY: the square lies within the caller's elements.
            unsafe {
                if GATHER {
                    square::<N>(pool, dims.pool, slot, tokens.slot);
                } else {
                    square::<N>(slot, tokens.slot, pool, dims.pool);
                }
            }
        }
    }
    let last_tokens = Axis { len: tokens.len - whole_tokens, ..tokens };
    let last_dims = Axis { len: dims.len - whole_dims, ..dims };
    // SAFETY: the two edges are the caller's elements that no square covered.
    unsafe {
        let (pool, slot) = at(whole_tokens, 0);
        elements::<GATHER>(pool, slot, last_tokens, Axis { len: whole_dims, ..dims }, element);
        let (pool, slot) = at(0, whole_dims);
        elements::<GATHER>(pool, slot, tokens, last_dims, element);
    }
}

/// Interleaving the first half of the rows with the second, log2(N) times over, is a transposition.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn square<const N: usize>(from: *const u8, from_row: usize, to: *mut u8, to_row: usize) {
    use std::arch::x86_64::*;
    // SAFETY: the caller vouches for `N` rows of 16 bytes on each side; all of x86-64 has SSE2.
    unsafe {
        let mut rows = [_mm_setzero_si128(); N];
        for (i, row) in rows.iter_mut().enumerate() {
            *row = _mm_loadu_si128(from.add(i.wrapping_mul(from_row)).cast());
        }
        for _ in 0..N.ilog2() {
            let before = rows;
            for i in 0..N / 2 {
                let (a, b) = (before[i], before[i + N / 2]);
                (rows[2 * i], rows[2 * i + 1]) = match N {
                    16 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                    8 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                    _ => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                };
            }
        }
        for (i, row) in rows.into_iter().enumerate() {
            _mm_storeu_si128(to.add(i.wrapping_mul(to_row)).cast(), row);
        }
    }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
unsafe fn square<const N: usize>(from: *const u8, from_row: usize, to: *mut u8, to_row: usize) {
    use std::arch::aarch64::*;
    use std::mem::transmute;
    // SAFETY: the caller vouches for `N` rows of 16 bytes on each side; all of AArch64 has NEON, and its
    // pairs of vectors are all 32 plain bytes.
    unsafe {
        let mut rows: [_; N] =
            std::array::from_fn(|i| vld1q_u8(from.add(i.wrapping_mul(from_row))));
        for _ in 0..N.ilog2() {
            let before = rows;
            for i in 0..N / 2 {
                let (a, b) = (before[i], before[i + N / 2]);
                uint8x16x2_t(rows[2 * i], rows[2 * i + 1]) = match N {
                    16 => vzipq_u8(a, b),
                    8 => transmute::<uint16x8x2_t, uint8x16x2_t>(vzipq_u16(
                        vreinterpretq_u16_u8(a),
                        vreinterpretq_u16_u8(b),
                    )),
                    _ => transmute::<uint32x4x2_t, uint8x16x2_t>(vzipq_u32(
                        vreinterpretq_u32_u8(a),
                        vreinterpretq_u32_u8(b),
                    )),
                };
            }
        }
        for (i, row) in rows.into_iter().enumerate() {
            vst1q_u8(to.add(i.wrapping_mul(to_row)), row);
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[inline(always)]
unsafe fn square<const N: usize>(from: *const u8, from_row: usize, to: *mut u8, to_row: usize) {
    let rows = Axis { len: N, pool: from_row, slot: 16 / N };
    let columns = Axis { len: N, pool: 16 / N, slot: to_row };
    // SAFETY: the caller vouches for `N` rows of 16 bytes on each side, and `from` is only read.
    unsafe { elements::<true>(from.cast_mut(), to, columns, rows, 16 / N) }
}

#[inline(always)]
unsafe fn elements<const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    tokens: Axis,
    dims: Axis,
    element: usize,
) {
    for token in 0..tokens.len {
        for dim in 0..dims.len {
            // SAFETY: the caller vouches for every element.
            unsafe {
                let pool = pool.add(token * tokens.pool + dim * dims.pool);
                let slot = slot.add(token * tokens.slot + dim * dims.slot);
                let (from, to) = if GATHER { (pool, slot) } else { (slot, pool) };
                from.copy_to_nonoverlapping(to, element);
            }
        }
    }
}
