//! How a primary context is named, inside the driver and to the application.

use super::Handle;
use crate::code::{Code, Result};

/// A primary context's handle follows from its ordinal, and stays the same when it is made anew.
const FIRST_CONTEXT: Handle = 0x1000;
pub(super) const LAST_CONTEXT: Handle = 0x2000;

/// One life of a primary context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextId {
    pub id: u64,
    pub ordinal: usize,
    /// The machine's index of the GPU.
    pub gpu: usize,
}

impl ContextId {
    pub fn handle(self) -> Handle {
        FIRST_CONTEXT + self.ordinal * 16
    }

    /// The ordinal of a handle's GPU, whether or not its context is alive.
    pub fn ordinal_of(handle: Handle) -> Result<usize> {
        let mut ordinals = 0..super::visible()?.len();
        ordinals.find(|ordinal| FIRST_CONTEXT + ordinal * 16 == handle).ok_or(Code::INVALID_CONTEXT)
    }
}
