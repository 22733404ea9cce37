//! The slot's CRC, taken line by line inside the copy loop, where it runs while the loads wait.
//!
//! A line that is multiplied by x⁵¹² modulo the CRC's polynomial and added to the next leaves the CRC
//! as it was. So any number of lines fold into one, and crc-fast takes the CRC of that.

use std::arch::x86_64::*;
use std::mem::transmute;

use crc_fast::{CrcAlgorithm, Digest};

use super::lanes::{LINE, Observer};

/// CRC-64/NVME's polynomial, with x⁰ in the top bit as the CRC has it.
const POLYNOMIAL: u64 = 0x9A6C_9329_AC4B_C9B5;

const fn power_of_x(exponent: usize) -> u64 {
    let (mut value, mut done) = (1 << 63, 0);
    while done < exponent {
        value = (value >> 1) ^ ((value & 1) * POLYNOMIAL);
        done += 1;
    }
    value
}

/// What moves the two words of 16 bytes one line on. With reversed bits, a product gains one x.
const FACTORS: [u64; 2] = [power_of_x(8 * LINE + 63), power_of_x(8 * LINE - 1)];

/// One instruction multiplies `CLMUL` bytes, which decides the one of the three forms that holds the line.
pub(super) struct Fold<const CLMUL: usize> {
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
