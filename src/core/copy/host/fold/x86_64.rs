//! The fold with PCLMULQDQ, at any of its three widths.

use std::arch::x86_64::*;
use std::mem::transmute;

use crc_fast::{CrcAlgorithm, Digest};

use super::FACTORS;
use crate::copy::host::lanes::{LINE, Observer};

/// One instruction multiplies `CLMUL` bytes, which decides the one of the three forms that holds the line.
pub struct Fold<const CLMUL: usize> {
    quarters: [__m128i; 4],
    halves: [__m256i; 2],
    whole: __m512i,
    /// The CRC so far, which the first line takes in.
    carry: __m128i,
}

impl<const CLMUL: usize> Fold<CLMUL> {
    /// Goes on from `digest`.
    #[inline(always)]
    pub fn new(digest: &Digest) -> Self {
        // SAFETY: every x86-64 processor has SSE2, and a vector may be all zeros.
        unsafe {
            let carry = _mm_set_epi64x(0, digest.get_state() as i64);
            Self { carry, ..std::mem::zeroed() }
        }
    }

    /// The digest after the lines observed, of which there must have been one.
    #[inline(always)]
    pub fn finish(self) -> Digest {
        let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc64Nvme, 0);
        // SAFETY: all four types are 64 plain bytes.
        let line = unsafe {
            match CLMUL {
                64 => transmute::<__m512i, [u8; LINE]>(self.whole),
                32 => transmute::<[__m256i; 2], [u8; LINE]>(self.halves),
                _ => transmute::<[__m128i; 4], [u8; LINE]>(self.quarters),
            }
        };
        digest.update(&line);
        digest
    }
}

impl<const CLMUL: usize> Observer for Fold<CLMUL> {
    /// The processor must also have carry-less multiplication of that width.
    #[inline(always)]
    unsafe fn observe(&mut self, line: *const u8) {
        // SAFETY: the caller vouches for the line and the instruction.
        unsafe {
            let factors = _mm_set_epi64x(FACTORS[1] as i64, FACTORS[0] as i64);
            let carry = std::mem::replace(&mut self.carry, _mm_setzero_si128());
            if CLMUL == 64 {
                const XOR_OF_THREE: i32 = 0x96;
                let factors = _mm512_broadcast_i32x4(factors);
                let low = _mm512_clmulepi64_epi128::<0x00>(self.whole, factors);
                let high = _mm512_clmulepi64_epi128::<0x11>(self.whole, factors);
                let carry = _mm512_zextsi128_si512(carry);
                let next = _mm512_xor_si512(_mm512_loadu_si512(line.cast()), carry);
                self.whole = _mm512_ternarylogic_epi64::<XOR_OF_THREE>(low, high, next);
            } else if CLMUL == 32 {
                let factors = _mm256_broadcastsi128_si256(factors);
                for (index, folded) in self.halves.iter_mut().enumerate() {
                    let low = _mm256_clmulepi64_epi128::<0x00>(*folded, factors);
                    let high = _mm256_clmulepi64_epi128::<0x11>(*folded, factors);
                    let next = _mm256_loadu_si256(line.cast::<__m256i>().add(index));
                    *folded = _mm256_xor_si256(_mm256_xor_si256(low, high), next);
                }
                self.halves[0] = _mm256_xor_si256(self.halves[0], _mm256_zextsi128_si256(carry));
            } else {
                for (index, folded) in self.quarters.iter_mut().enumerate() {
                    let low = _mm_clmulepi64_si128::<0x00>(*folded, factors);
                    let high = _mm_clmulepi64_si128::<0x11>(*folded, factors);
                    let next = _mm_loadu_si128(line.cast::<__m128i>().add(index));
                    *folded = _mm_xor_si128(_mm_xor_si128(low, high), next);
                }
                self.quarters[0] = _mm_xor_si128(self.quarters[0], carry);
            }
        }
    }
}
