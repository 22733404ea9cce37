//! `kvferry bench`: hands the `kvferry-bench` crate what it needs from the agent.

use std::path::Path;

use anyhow::Result;
pub use kvferry_bench::Args;
pub use kvferry_bench::child::Args as ChildArgs;
use kvferry_bench::child::QuicTls;

use crate::identity::{Identity, SERVER_NAME};
use crate::planes::one_sided::ucx;

pub fn run(args: Args) -> Result<()> {
    kvferry_bench::run(args, &ucx::FOR_GPUS)
}

/// Runs one of the processes that the benchmark starts.
pub fn run_child(args: ChildArgs) -> Result<()> {
    kvferry_bench::child::run(args, quic_tls)
}

fn quic_tls(dir: &Path) -> Result<QuicTls> {
    let identity = Identity::load(dir)?;
    Ok(QuicTls {
        server: identity.server_config(),
        client: identity.client_config(),
        server_name: SERVER_NAME,
    })
}
