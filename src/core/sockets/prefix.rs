//! The first unit of a frame.

use crc_fast::{CrcAlgorithm, Digest};

use crate::error::{Result, ensure};
use crate::limits::FRAME_BYTES;

pub(super) const PREFIX_BYTES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Prefix {
    /// The frame's number on its connection, which is not sent.
    frame: u64,
    pub head_len: usize,
    head_checksum: u64,
}

impl Prefix {
    pub fn of(frame: u64, head: &[u8]) -> Self {
        Self { frame, head_len: head.len(), head_checksum: checksum(frame, head) }
    }

    pub fn to_bytes(self) -> [u8; PREFIX_BYTES] {
        let len = (self.head_len as u32).to_le_bytes();
        let mut bytes = [0; PREFIX_BYTES];
        bytes[..4].copy_from_slice(&len);
        bytes[4..8].copy_from_slice(&(checksum(self.frame, &len) as u32).to_le_bytes());
        bytes[8..].copy_from_slice(&self.head_checksum.to_le_bytes());
        bytes
    }

    /// The length has a check of its own, so that nobody waits for a head that is not coming.
    pub fn parse(frame: u64, bytes: [u8; PREFIX_BYTES]) -> Result<Self> {
        let [a, b, c, d, _, _, _, _, head_checksum @ ..] = bytes;
        let head_len = u32::from_le_bytes([a, b, c, d]) as usize;
        let prefix = Self { frame, head_len, head_checksum: u64::from_le_bytes(head_checksum) };
        ensure!(prefix.to_bytes() == bytes, Corrupt, "{DAMAGED}");
        ensure!(
            (1..=FRAME_BYTES).contains(&head_len),
            Protocol,
            "a frame's head of {head_len} bytes is empty, or past the limit of {FRAME_BYTES}"
        );
        Ok(prefix)
    }

    pub fn check(&self, head: &[u8]) -> Result<()> {
        ensure!(checksum(self.frame, head) == self.head_checksum, Corrupt, "{DAMAGED}");
        Ok(())
    }
}

pub(super) const DAMAGED: &str = "a frame arrived damaged or out of turn; if a retry fails too, \
                                  check the network between the two nodes";

fn checksum(frame: u64, bytes: &[u8]) -> u64 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc64Nvme, !frame);
    digest.update(bytes);
    digest.finalize()
}
