#![no_main]

// The agent's protocol logic stands alone, so this takes it without NIXL, QUIC and hwloc.
#[allow(dead_code)]
#[path = "../../agent/src/policy.rs"]
mod policy;
#[allow(dead_code, unused_imports)]
#[path = "../../agent/src/protocol/mod.rs"]
mod protocol;

#[path = "../src/input.rs"]
mod input;
#[path = "../src/peer/mod.rs"]
mod peer;

libfuzzer_sys::fuzz_target!(|input: &[u8]| peer::peer(input));
