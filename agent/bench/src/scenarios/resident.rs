//! The memory that agents and workers take for themselves.

use anyhow::{Context, Result};

use crate::lab::{Member, Pair};
use crate::report::Figure;

/// The resident memory of the larger agent, less its shared memory, which is the rings.
pub fn agent_memory(name: &str, pair: &Pair) -> Result<Figure> {
    larger(name, pair, |member| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", member.agent.pid))?;
        let field = |field: &str| {
            let found = status.lines().find_map(|line| kib(line, field));
            found.with_context(|| format!("the agent's status has no {field}"))
        };
        Ok(field("RssAnon:")? + field("RssFile:")?)
    })
}

/// The resident memory of the larger worker, less its pool and its shared memory. Over `tls` and
/// `plain` the buffers are here. So are the benchmark's own block tables.
pub fn worker_memory(name: &str, pair: &Pair) -> Result<Figure> {
    larger(name, pair, |Member { worker, .. }| {
        let mappings = std::fs::read_to_string(format!("/proc/{}/smaps", worker.pid))?;
        let (mut total, mut size, mut resident) = (0, 0, 0);
        // A mapping's flags are the last of its lines.
        for line in mappings.lines() {
            size = kib(line, "Size:").unwrap_or(size);
            resident = kib(line, "Rss:").unwrap_or(resident);
            if let Some(flags) = line.strip_prefix("VmFlags:") {
                let (is_pool, is_shared) = (size * 1024 >= worker.bytes, flags.contains(" sh"));
                total += if is_pool || is_shared { 0 } else { resident };
            }
        }
        Ok(total)
    })
}

fn larger(name: &str, pair: &Pair, kib_of: fn(&Member) -> Result<usize>) -> Result<Figure> {
    let most = kib_of(&pair.source)?.max(kib_of(&pair.sink)?);
    Ok(Figure::new(name, most as f64 * 1024.0 / 1e6, "MB"))
}

/// The number in a line such as `Rss: 12 kB`.
fn kib(line: &str, field: &str) -> Option<usize> {
    line.strip_prefix(field)?.trim_end_matches("kB").trim().parse().ok()
}
