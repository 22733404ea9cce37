//! What an operator meets: the manual, starting an agent, `kvferry doctor` and the metrics.

mod doctor;
mod manual;
mod metrics;
mod starting;

use std::path::{Path, PathBuf};

/// A path in this repository.
fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

#[track_caller]
fn assert_mentions(text: &str, words: &str) {
    assert!(text.contains(words), "{text:?} does not mention {words:?}");
}
