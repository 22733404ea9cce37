//! What agents say to each other: each version byte for byte, and its fuzz target as an ordinary test.

#[path = "../../tests/golden/file.rs"]
mod file;
#[path = "../../fuzz/src/input.rs"]
mod input;
#[path = "../../fuzz/src/peer.rs"]
mod peer;
#[path = "../../fuzz/src/replay.rs"]
mod replay;

use kvferry_agent::protocol::Cause;
use kvferry_agent::protocol::peer::{Greeting, Introduction, Lent, ToSink, ToSource};
use kvferry_agent::{policy, protocol};

const V1: &str = include_str!("v1/peer.txt");
const V2: &str = include_str!("v2/peer.txt");

/// The lines of an enum that has gained variants, as one section.
fn in_all_versions(name: &str) -> String {
    let [first, second] = [V1, V2].map(|golden| file::section(golden, name).trim_end());
    format!("# {name}\n{first}\n{second}")
}

/// Released agents speak what the files say, so a line's bytes never change.
#[test]
fn messages_between_two_agents_keep_their_form() {
    file::values::<Greeting>(V1, "Greeting");
    file::values::<Introduction>(V2, "Introduction");
    file::variants::<ToSource>(&in_all_versions("ToSource"), "ToSource");
    file::variants::<ToSink>(&in_all_versions("ToSink"), "ToSink");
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
