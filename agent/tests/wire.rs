//! What agents say to each other: version 1 byte for byte, and its fuzz target as an ordinary test.

#[path = "../../tests/golden/file.rs"]
mod file;
#[path = "../../fuzz/src/input.rs"]
mod input;
#[path = "../../fuzz/src/peer.rs"]
mod peer;
#[path = "../../fuzz/src/replay.rs"]
mod replay;

use kvferry_agent::protocol::peer::{Greeting, ToSink, ToSource};
use kvferry_agent::{policy, protocol};

/// Released agents speak what the file says, so a line's bytes never change.
#[test]
fn messages_between_two_agents_keep_their_form() {
    let golden = include_str!("v1/peer.txt");
    file::values::<Greeting>(golden, "Greeting");
    file::variants::<ToSource>(golden, "ToSource");
    file::variants::<ToSink>(golden, "ToSink");
}

#[test]
fn nothing_that_a_peer_or_worker_says_panics_an_agent_or_stays_held() {
    replay::replay("peer", peer::peer);
}
