//! The slot's CRC, taken line by line inside the copy loop, where it runs while the loads wait.
//!
//! A line that is multiplied by x⁵¹² modulo the CRC's polynomial and added to the next leaves the CRC
//! as it was. So any number of lines fold into one, and crc-fast takes the CRC of that.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub(super) use self::aarch64::Fold;
#[cfg(target_arch = "x86_64")]
pub(super) use self::x86_64::Fold;
use super::lanes::LINE;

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
