//! Starts a NIXL agent that has the LIBFABRIC plugin and no other.

use anyhow::{Context, Result};
use nixl_sys::{Agent, AgentConfig};

use super::setup;

/// It tells a peer on this plugin from one on UCX.
const PREFIX: &str = "kvferry-fabric-";

pub(super) fn is_ours(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// Nothing moves unless the caller polls the agent. The plugin's own progress thread only sleeps for
/// a fixed time, and would run the callbacks of a request that has been dropped.
pub(super) fn start() -> Result<Agent> {
    setup::load_plugin()?;
    let name = format!("{PREFIX}{:032x}", fastrand::u128(..));
    let config = AgentConfig {
        enable_prog_thread: false,
        enable_listen_thread: false,
        ..AgentConfig::default()
    };
    let agent = Agent::new_configured(&name, &config).context("NIXL did not start")?;
    let plugin = agent.get_plugin_params("LIBFABRIC");
    let (_, parameters) = plugin.context("this NIXL has no LIBFABRIC plugin; install its wheel")?;
    agent.create_backend("LIBFABRIC", &parameters).context(
        "libfabric cannot use the EFA cards, and rdma takes no other provider: check that \
         `fi_info -p efa` lists them and that `ulimit -l` is unlimited",
    )?;
    Ok(agent)
}
