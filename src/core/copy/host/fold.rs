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

/// With `WIDE`, one instruction multiplies the whole line.
pub(super) struct Fold<const WIDE: bool> {
    line: [__m128i; 4],
    /// Takes the place of `line` with `WIDE`.
    wide: __m512i,
    /// The CRC so far, which the first line takes in.
    carry: __m128i,
}

impl<const WIDE: bool> Fold<WIDE> {
    /// Goes on from `digest`.
    #[inline(always)]
    pub fn new(digest: &Digest) -> Self {
        // SAFETY: every x86-64 processor has SSE2, and a vector may be all zeros.
        unsafe {
            let carry = _mm_set_epi64x(0, digest.get_state() as i64);
            Self { line: [_mm_setzero_si128(); 4], wide: std::mem::zeroed(), carry }
        }
    }

    /// The digest after the lines observed, of which there must have been one.
    #[inline(always)]
    pub fn finish(self) -> Digest {
        let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc64Nvme, 0);
        // SAFETY: all three types are 64 plain bytes.
        let line = unsafe {
            if WIDE {
                transmute::<__m512i, [u8; LINE]>(self.wide)
            } else {
                transmute::<[__m128i; 4], [u8; LINE]>(self.line)
            }
        };
        digest.update(&line);
        digest
    }
}

impl<const WIDE: bool> Observer for Fold<WIDE> {
    /// The processor must also have PCLMULQDQ, and with `WIDE` VPCLMULQDQ and AVX-512.
    #[inline(always)]
    unsafe fn observe(&mut self, line: *const u8) {
        // SAFETY: the caller vouches for the line and the instruction.
        unsafe {
            let factors = _mm_set_epi64x(FACTORS[1] as i64, FACTORS[0] as i64);
            if WIDE {
                const XOR_OF_THREE: i32 = 0x96;
                let factors = _mm512_broadcast_i32x4(factors);
                let low = _mm512_clmulepi64_epi128::<0x00>(self.wide, factors);
                let high = _mm512_clmulepi64_epi128::<0x11>(self.wide, factors);
                let carry = _mm512_zextsi128_si512(self.carry);
                let next = _mm512_xor_si512(_mm512_loadu_si512(line.cast()), carry);
                self.wide = _mm512_ternarylogic_epi64::<XOR_OF_THREE>(low, high, next);
                self.carry = _mm_setzero_si128();
                return;
            }
            for (index, folded) in self.line.iter_mut().enumerate() {
                let low = _mm_clmulepi64_si128::<0x00>(*folded, factors);
                let high = _mm_clmulepi64_si128::<0x11>(*folded, factors);
                let next = _mm_loadu_si128(line.cast::<__m128i>().add(index));
                *folded = _mm_xor_si128(_mm_xor_si128(low, high), next);
            }
            self.line[0] = _mm_xor_si128(self.line[0], self.carry);
            self.carry = _mm_setzero_si128();
        }
    }
}
