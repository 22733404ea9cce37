//! How much of a transfer's work is the agents'.

use anyhow::{Context, Result};

use super::speed;
use crate::lab::{Lab, Member};
use crate::protocol::Pace;
use crate::report::Figure;
use crate::workload::{LLAMA_8B, ROOM, Workload};

/// Each agent's CPU time during pulls of 1 GiB, over the time that they took, for every transport.
/// Rounds are added up, since a median would hide work that is done only now and then.
pub fn agent_cpu(lab: &Lab) -> Result<Vec<Figure>> {
    let workload = Workload::new("the whole pool", LLAMA_8B, LLAMA_8B, 8192);
    let mut figures = Vec::new();
    for &transport in &lab.transports {
        let pair = lab.pair_over(ROOM, transport)?;
        let cpu = |member: &Member| {
            member.worker.site.cpu(&[member.agent.pid]).context("an agent has exited")
        };
        let rounds = lab.repeat(&format!("agent-cpu: {transport}"), || {
            let jobs = pair.offer(&workload, 1, true)?;
            pair.sink.worker.dirty(&jobs)?;
            let before = [cpu(&pair.source)?, cpu(&pair.sink)?];
            let pulled = pair.sink.pull(&jobs, Pace::Together)?.remove(0);
            let used = [cpu(&pair.source)? - before[0], cpu(&pair.sink)? - before[1]];
            pair.sink.worker.check(&jobs)?;
            Ok((pulled, used))
        })?;
        let carrier = &rounds[0].0.transport;
        let seconds: f64 = rounds.iter().map(|round| round.0.seconds()).sum();
        for (side, name) in ["source", "sink"].into_iter().enumerate() {
            let used: f64 = rounds.iter().map(|round| round.1[side]).sum();
            let name = format!("{carrier}: the {name}'s agent");
            figures.push(Figure::new(name, 100.0 * used / seconds, "% of a core"));
        }
        let bytes = workload.bytes() * rounds.len();
        figures.push(speed(format!("{carrier}: the pulls"), bytes, seconds));
    }
    Ok(figures)
}
