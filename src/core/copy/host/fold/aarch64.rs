//! The fold with PMULL, which has one width.

use std::arch::aarch64::*;

use crc_fast::{CrcAlgorithm, Digest};

use super::FACTORS;
use crate::copy::host::lanes::{LINE, Observer};

pub struct Fold<const CLMUL: usize> {
    quarters: [uint64x2_t; 4],
    /// The CRC so far, which the first line takes in.
    carry: u64,
}

impl<const CLMUL: usize> Fold<CLMUL> {
    /// Goes on from `digest`.
    #[inline(always)]
    pub fn new(digest: &Digest) -> Self {
        // SAFETY: a vector may be all zeros.
        Self { quarters: unsafe { std::mem::zeroed() }, carry: digest.get_state() }
    }

    /// The digest after the lines observed, of which there must have been one.
    #[inline(always)]
    pub fn finish(self) -> Digest {
        let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc64Nvme, 0);
        // SAFETY: both types are 64 plain bytes.
        digest
            .update(&unsafe { std::mem::transmute::<[uint64x2_t; 4], [u8; LINE]>(self.quarters) });
        digest
    }
}

impl<const CLMUL: usize> Observer for Fold<CLMUL> {
    /// The processor must also have PMULL.
    #[inline(always)]
    unsafe fn observe(&mut self, line: *const u8) {
        // SAFETY: the caller vouches for the line and the instruction.
        unsafe {
            for (index, folded) in self.quarters.iter_mut().enumerate() {
                let low = vmull_p64(vgetq_lane_u64::<0>(*folded), FACTORS[0]);
                let high = vmull_p64(vgetq_lane_u64::<1>(*folded), FACTORS[1]);
                let product = veorq_u64(vreinterpretq_u64_p128(low), vreinterpretq_u64_p128(high));
                *folded = veorq_u64(product, vreinterpretq_u64_u8(vld1q_u8(line.add(16 * index))));
            }
            let carry = vsetq_lane_u64::<0>(std::mem::take(&mut self.carry), vdupq_n_u64(0));
            self.quarters[0] = veorq_u64(self.quarters[0], carry);
        }
    }
}
