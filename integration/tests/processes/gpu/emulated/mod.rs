//! What only the emulated GPU can show: memory to the byte, calls to the driver, and faults.

mod driver;
mod fallbacks;
mod memory;

use kvferry_integration::{AgentCommand, Call, Machine};

use super::*;

const MIB: u64 = 1 << 20;

/// An agent, and a worker with a pool on its GPU.
struct Member {
    pool: Pool,
    agent: Agent,
}

impl Member {
    /// With default settings.
    fn new(machine: &Machine) -> Self {
        Self::start(machine, machine.agent(""), "")
    }

    /// `variables` are the worker's.
    #[track_caller]
    fn start(machine: &Machine, agent: AgentCommand, variables: &str) -> Self {
        let agent = agent.start();
        Self { pool: machine.worker(&agent, variables).register(&on_gpu()), agent }
    }

    #[track_caller]
    fn assert_sends(&self, sink: &Self, ring: &str) {
        assert_moves_through(ring, (&self.agent, &self.pool), (&sink.agent, &sink.pool));
    }
}

/// The directions of the copies among these calls, and the bytes that went in each.
fn copies(calls: &[Call]) -> Vec<(String, u64)> {
    let mut totals = std::collections::BTreeMap::new();
    for call in calls.iter().filter(|call| call.call.starts_with("cuMemcpy")) {
        *totals.entry(call.detail.clone().unwrap()).or_default() += call.bytes.unwrap();
    }
    totals.into_iter().collect()
}
