//! What stands between a transfer's blocks and everything that copies them.

/// Lets copies in while open, and yields its ending once it is closed and the last has left.
#[derive(Debug)]
pub(super) struct Gate<T> {
    inside: u32,
    ending: Option<T>,
}

impl<T> Gate<T> {
    pub fn new() -> Self {
        Self { inside: 0, ending: None }
    }

    pub fn ending(&self) -> Option<&T> {
        self.ending.as_ref()
    }

    pub fn is_open(&self) -> bool {
        self.ending.is_none()
    }

    /// Says whether the copy may run. If so, it must [`leave`](Self::leave).
    #[must_use]
    pub fn enter(&mut self) -> bool {
        self.inside += u32::from(self.is_open());
        self.is_open()
    }

    pub fn leave(&mut self) {
        self.inside -= 1;
    }

    /// The first ending stands. Says whether this was it.
    pub fn close(&mut self, ending: T) -> bool {
        let first = self.is_open();
        self.ending.get_or_insert(ending);
        first
    }

    /// The ending, once nothing can touch the blocks again.
    pub fn settled(&self) -> Option<&T> {
        self.ending().filter(|_| self.inside == 0)
    }
}
