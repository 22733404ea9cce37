//! The first frame in each direction of every connection. Its form never changes.

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};

const MAGIC: [u8; 7] = *b"kvferry";

/// The protocol versions that one side speaks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    magic: [u8; 7],
    pub oldest: u16,
    pub newest: u16,
    /// The release, for messages only.
    pub software: String,
}

impl Default for Hello {
    fn default() -> Self {
        Self { magic: MAGIC, oldest: 1, newest: 3, software: env!("CARGO_PKG_VERSION").into() }
    }
}

impl Hello {
    /// The newest version that both sides speak.
    pub fn negotiate(&self, theirs: &Self) -> Result<u16> {
        ensure!(theirs.magic == MAGIC, Protocol, "the other side is not kvferry");
        let version = self.newest.min(theirs.newest);
        ensure!(
            version >= self.oldest.max(theirs.oldest),
            Incompatible,
            "no protocol in common: this side, kvferry {}, speaks {} to {} and the other, kvferry \
             {:.32}, speaks {} to {}; upgrade the older one",
            self.software,
            self.oldest,
            self.newest,
            theirs.software.escape_debug().to_string(),
            theirs.oldest,
            theirs.newest
        );
        Ok(version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_meet_or_both_are_named() {
        let newer =
            |oldest| Hello { oldest, newest: 4, software: "9.9.9".into(), ..Hello::default() };
        assert_eq!(Hello::default().negotiate(&newer(1)), Ok(3));
        let refusal = Hello::default().negotiate(&newer(4)).unwrap_err().to_string();
        assert!(refusal.contains("9.9.9") && refusal.contains(env!("CARGO_PKG_VERSION")));
    }
}
