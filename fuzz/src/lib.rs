//! What each fuzz target does with an input. None may panic.
//!
//! `tests/fuzz.rs` compiles this too, and replays `fuzz/regressions` on the stable compiler.

mod conversation;
mod pair;
mod pool;
mod ticket;

pub use conversation::{leg, local};
pub use pool::pool;
pub use ticket::ticket;

/// A fuzzer's input, which reads as zeros past its end.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    /// Mostly small, and sometimes at or just below a power of two.
    fn number(&mut self) -> usize {
        match usize::from(self.byte()) {
            small @ ..192 => small,
            large => (2_usize << (large - 192)).wrapping_sub(self.below(3)),
        }
    }

    fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).unwrap()
    }
}
