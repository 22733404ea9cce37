//! How strictly a graph capture treats the calls that are made meanwhile.

use crate::code::{Code, Result};

/// A `CUstreamCaptureMode`, of a capture or of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Global = 0,
    ThreadLocal = 1,
    Relaxed = 2,
}

impl Mode {
    pub fn from_number(number: u32) -> Result<Self> {
        let modes = [Self::Global, Self::ThreadLocal, Self::Relaxed];
        modes.get(number as usize).copied().ok_or(Code::INVALID_VALUE)
    }
}
