//! What agents say to each other: each version byte for byte, and its fuzz target as an ordinary test.

#[path = "../../tests/golden/file.rs"]
mod file;
#[path = "../../fuzz/src/input.rs"]
mod input;
#[path = "../../fuzz/src/peer/mod.rs"]
mod peer;
#[path = "../../fuzz/src/replay.rs"]
mod replay;

use kvferry_agent::protocol::Cause;
use kvferry_agent::protocol::peer::{
    Claim, Greeting, Introduction, Lent, Terms, ToSink, ToSource, Verdict,
};
use kvferry_agent::{policy, protocol};

const V1: &str = include_str!("v1/peer.txt");
const V2: &str = include_str!("v2/peer.txt");

/// Released agents speak what the files say, so a line's bytes never change.
#[test]
fn messages_between_two_agents_keep_their_form() {
    file::values::<Greeting>(V1, "Greeting");
    file::values::<Terms>(V2, "Terms");
    file::values::<Claim>(V2, "Claim");
    file::variants::<Verdict>(V2, "Verdict");
    file::values::<Introduction>(V2, "Introduction");
    file::variants::<ToSource>(&file::joined(&[V1, V2], "ToSource"), "ToSource");
    file::variants::<ToSink>(&file::joined(&[V1, V2], "ToSink"), "ToSink");
    file::variants::<Lent>(V2, "Lent");
    file::variants::<Cause>(V2, "Cause");
}

#[test]
fn a_cause_has_the_same_name_in_logs_as_in_json() {
    for cause in file::values::<Cause>(V2, "Cause") {
        assert_eq!(serde_json::to_value(cause).unwrap(), cause.name());
    }
}

#[test]
fn nothing_that_a_peer_or_worker_says_panics_an_agent_or_stays_held() {
    replay::replay("peer", peer::peer);
}
