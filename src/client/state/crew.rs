//! What a client knows of its threads' health.

use kvferry_core::error::Error;

#[derive(Debug, Default)]
pub struct Crew {
    /// The threads that have been started and have not ended.
    pub running: usize,
    /// Set once one of them has panicked.
    pub failure: Option<Error>,
}
