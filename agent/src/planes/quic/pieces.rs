//! Copies of a send slot's bytes, which QUIC keeps until the peer has acknowledged them.
//!
//! A slot is memory that its worker can change at any time, so it cannot be lent to QUIC as a slice.

use std::sync::Arc;

use bytes::Bytes;
use kvferry::Result;
use parking_lot::Mutex;

use crate::planes::buffer::Buffer;

/// Small enough to be in the processor's cache still when it is encrypted.
pub(super) const PIECE_BYTES: usize = 256 << 10;
/// Pieces that are kept for reuse, as fresh memory costs more in page faults than the copy does.
const SPARE_PIECES: usize = 32;
/// Pieces start on a cache line, as slots do. The allocator's own address is 16 bytes into a page, and
/// some AMD processors copy to there from the start of a page several times more slowly.
const ALIGN: usize = 64;

#[derive(Clone, Default)]
pub(super) struct Pieces {
    spare: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Pieces {
    /// Copies `len` bytes, at most [`PIECE_BYTES`], from `offset` in a slot.
    pub fn copy(&self, from: &Buffer, slot: u32, offset: usize, len: usize) -> Result<Bytes> {
        let memory = self.spare.lock().pop().unwrap_or_else(|| vec![0; ALIGN + PIECE_BYTES]);
        let start = memory.as_ptr().addr().wrapping_neg() % ALIGN;
        let mut piece = CopiedPiece { memory, home: self.clone() };
        from.read(slot, offset, &mut piece.memory[start..start + len])?;
        Ok(Bytes::from_owner(piece).slice(start..start + len))
    }
}

struct CopiedPiece {
    memory: Vec<u8>,
    home: Pieces,
}

impl AsRef<[u8]> for CopiedPiece {
    fn as_ref(&self) -> &[u8] {
        &self.memory
    }
}

impl Drop for CopiedPiece {
    fn drop(&mut self) {
        let mut spare = self.home.spare.lock();
        if spare.len() < SPARE_PIECES {
            spare.push(std::mem::take(&mut self.memory));
        }
    }
}
