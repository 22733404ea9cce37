//! Choices and changes, read from a fuzzer's bytes.

use kvferry_core::wire::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A fuzzer's input, which reads as zeros past its end.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    /// Mostly small, and sometimes at or just below a power of two.
    pub fn number(&mut self) -> usize {
        match usize::from(self.byte()) {
            small @ ..192 => small,
            large => (2_usize << (large - 192)).wrapping_sub(self.below(3)),
        }
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).unwrap()
    }

    /// Replaces some bytes with others, or one small number with a large one.
    pub fn splice(&mut self, bytes: &mut Vec<u8>) {
        let start = self.below(bytes.len() + 1);
        let (removed, new) = match self.below(3) {
            0 => (1, codec::encode(&self.number())),
            1 => (self.below(4), self.bytes(3).to_vec()),
            _ => (self.number(), self.bytes(255).to_vec()),
        };
        bytes.splice(start..bytes.len().min(start.saturating_add(removed)), new);
    }

    /// Splices a message as it is on the wire, and keeps the result if it decodes.
    pub fn rewrite<T: Serialize + DeserializeOwned>(&mut self, message: &mut T) {
        let mut bytes = codec::encode(message);
        self.splice(&mut bytes);
        if let Ok(rewritten) = codec::decode(&bytes) {
            *message = rewritten;
        }
    }
}
