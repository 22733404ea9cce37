//! The agent's settings: flags, then `KVFERRY_*` variables, then a TOML file, then defaults.
//!
//! [`AgentArgs`] declares each setting's name, variable and parser. The file is read through the same
//! declarations, so the three sources cannot disagree on a spelling.

mod address;
mod file;
#[cfg(test)]
mod tests;
mod values;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use kvferry::Transport;
use kvferry::storage::PageSize;

pub use self::address::{Advertise, socket_addr};
pub use self::values::{DeviceRingChoice, LogFormat, PathChoice, TransportChoice};

/// Loopback, so that an agent is reachable from other machines only when asked to be.
const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7470));
/// A pull's default timeout, so that pulls which began before the signal can end by themselves.
const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A user who waits for a first token notices this much.
const DEFAULT_SLOW: Duration = Duration::from_secs(1);

/// Run the agent that moves KV caches for this node's workers
#[derive(Clone, Debug, Default, clap::Args)]
pub struct AgentArgs {
    /// TOML file of settings; flags and variables override it
    #[arg(long, env = "KVFERRY_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Unix socket for local workers [default: $XDG_RUNTIME_DIR/kvferry.sock, else /tmp/kvferry-UID/agent.sock]
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// Let this group's members use the socket too, so that workers need not be the agent's user [default: none]
    #[arg(long, env = "KVFERRY_SOCKET_GROUP", value_name = "NAME", value_parser = values::group)]
    pub socket_group: Option<u32>,

    /// Address for other agents, where HOST is an IP address or the name of an interface or a host: UDP, and TCP too unless --transport is quic; port 0 picks a free one [default: 127.0.0.1:7470]
    #[arg(long, env = "KVFERRY_LISTEN", value_name = "HOST:PORT", value_parser = socket_addr)]
    pub listen: Option<SocketAddr>,

    /// Address that tickets tell other agents to dial; required when listening on 0.0.0.0 or ::
    #[arg(long, env = "KVFERRY_ADVERTISE", value_name = "HOST[:PORT]")]
    pub advertise: Option<Advertise>,

    /// Folder with ca.crt, tls.crt and tls.key, as `kvferry certs` makes it (required)
    #[arg(long, env = "KVFERRY_IDENTITY", value_name = "DIR")]
    pub identity: Option<PathBuf>,

    /// How bytes move between nodes: one transport, or a list in order of preference [default: auto]
    #[arg(
        long,
        env = "KVFERRY_TRANSPORT",
        value_name = "NAME,...",
        value_delimiter = ',',
        ignore_case = true
    )]
    pub transport: Option<Vec<TransportChoice>>,

    /// TCP connections from a pulling worker to each offering pool, over tls and plain [default: a quarter of the cores, from 2 to 4]
    #[arg(long, env = "KVFERRY_CONNECTIONS", value_name = "N", value_parser = values::connections)]
    pub connections: Option<usize>,

    /// For `kvferry bench`: puts at most this many bytes in a slot
    #[arg(long, hide = true)]
    pub fill_bytes: Option<usize>,

    /// Whether bytes pass through rings, or go straight between pools [default: auto]
    #[arg(long, env = "KVFERRY_PATH", ignore_case = true)]
    pub path: Option<PathChoice>,

    /// Networks or addresses that tickets may make this agent dial [default: any unicast address but link-local]
    #[arg(long, env = "KVFERRY_ALLOW_PEERS", value_name = "CIDR,...", value_delimiter = ',', value_parser = values::network)]
    pub allow_peers: Option<Vec<IpNet>>,

    /// RDMA cards to use, such as mlx5_0, or mlx5_0:2 for one port; each must work at start [default: all usable ones but a front-end card]
    #[arg(long, env = "KVFERRY_RDMA_DEVICES", value_name = "NAME,...", value_delimiter = ',', value_parser = values::device)]
    pub rdma_devices: Option<Vec<String>>,

    /// Size of a ring's slots for pools in host memory, such as 256KiB [default: chosen by the agent]
    #[arg(long, env = "KVFERRY_SLOT_SIZE", value_name = "SIZE", value_parser = values::slot_size)]
    pub slot_size: Option<usize>,

    /// Size of a ring's slots for pools in GPU memory, such as 16MiB; a device ring has 20 [default: chosen by the agent]
    #[arg(long, env = "KVFERRY_DEVICE_SLOT_SIZE", value_name = "SIZE", value_parser = values::slot_size)]
    pub device_slot_size: Option<usize>,

    /// Where the ring of a pool in GPU memory lives [default: auto]
    #[arg(long, env = "KVFERRY_DEVICE_RING", ignore_case = true)]
    pub device_ring: Option<DeviceRingChoice>,

    /// Pages behind rings in host memory: none, thp, 2MiB or 1GiB [default: none]
    #[arg(long, env = "KVFERRY_RING_PAGES", value_name = "PAGES")]
    pub ring_pages: Option<PageSize>,

    /// TCP address for Prometheus metrics and health checks [default: off]
    #[arg(long, env = "KVFERRY_METRICS", value_name = "HOST:PORT", value_parser = socket_addr)]
    pub metrics: Option<SocketAddr>,

    /// How long open transfers may go on after SIGTERM [default: 30s]
    #[arg(long, env = "KVFERRY_DRAIN_TIMEOUT", value_name = "DURATION", value_parser = values::timeout)]
    pub drain_timeout: Option<Duration>,

    /// How long a peer, a worker or this agent may be quiet before the pulls that wait for it fail [default: 3s]
    #[arg(long, env = "KVFERRY_SILENCE", value_name = "DURATION", value_parser = values::silence)]
    pub silence: Option<Duration>,

    /// Form of the log [default: text]
    #[arg(long, env = "KVFERRY_LOG_FORMAT", ignore_case = true)]
    pub log_format: Option<LogFormat>,

    /// Log each transfer that takes at least this long, as well as each that fails; 0s logs all [default: 1s]
    #[arg(long, env = "KVFERRY_LOG_SLOWER_THAN", value_name = "DURATION", value_parser = values::timeout)]
    pub log_slower_than: Option<Duration>,
}

/// The settings that an agent runs with.
#[derive(Clone, Debug)]
pub struct Config {
    /// The Unix socket for local workers.
    pub socket: PathBuf,
    /// The group that may use it, besides the agent's user.
    pub socket_group: Option<u32>,
    /// The address that QUIC binds, and TCP too unless `quic` is the only transport. Its port may be 0.
    pub listen: SocketAddr,
    /// What tickets carry in place of the bound address. Always set when `listen` is a wildcard.
    pub advertise: Option<Advertise>,
    /// The folder of PEM files.
    pub identity: PathBuf,
    /// How bytes may move between nodes, best first. There is at least one.
    pub transports: Vec<Transport>,
    /// TCP connections in each channel that this agent dials.
    pub connections: usize,
    /// The most that is put in a slot, if a benchmark limits that.
    pub fill_bytes: Option<usize>,
    /// Whether bytes pass through rings.
    pub path: PathChoice,
    /// The networks that may be dialled. Empty means the default policy.
    pub allow_peers: Vec<IpNet>,
    /// The RDMA devices to use. Empty means all usable ones.
    pub rdma_devices: Vec<String>,
    /// Bytes in a slot for pools in host memory. `None` lets the agent choose.
    pub slot_size: Option<usize>,
    /// Bytes in a slot for pools in GPU memory. `None` lets the agent choose.
    pub device_slot_size: Option<usize>,
    /// Where the ring of a pool in GPU memory lives.
    pub device_ring: DeviceRingChoice,
    /// The page size of rings in host memory.
    pub ring_pages: PageSize,
    /// Where metrics are served, if at all.
    pub metrics: Option<SocketAddr>,
    /// How long open transfers may go on after SIGTERM.
    pub drain_timeout: Duration,
    /// How long a process may be quiet before the pulls that wait for it fail.
    pub silence: Duration,
    /// The form of the log.
    pub log_format: LogFormat,
    /// How long a transfer that succeeds must take to be logged.
    pub log_slower_than: Duration,
}

impl Config {
    /// Fills what `args` leaves open from its file, and then from the defaults. clap has already applied the variables.
    pub fn resolve(args: AgentArgs) -> Result<Self> {
        let file = args.config.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let config = Self {
            socket: args.socket.or(file.socket).unwrap_or_else(kvferry::default_socket_path),
            socket_group: args.socket_group.or(file.socket_group),
            listen: args.listen.or(file.listen).unwrap_or(DEFAULT_LISTEN),
            advertise: args.advertise.or(file.advertise),
            identity: args.identity.or(file.identity).context(
                "the agent needs an identity: run `kvferry certs DIR` once for the cluster, then pass --identity DIR",
            )?,
            transports: values::transports(&args.transport.or(file.transport).unwrap_or(vec![TransportChoice::Auto]))?,
            connections: args.connections.or(file.connections).unwrap_or_else(kvferry_core::limits::network_lanes),
            fill_bytes: args.fill_bytes,
            path: args.path.or(file.path).unwrap_or_default(),
            allow_peers: args.allow_peers.or(file.allow_peers).unwrap_or_default(),
            rdma_devices: args.rdma_devices.or(file.rdma_devices).unwrap_or_default(),
            slot_size: args.slot_size.or(file.slot_size),
            device_slot_size: args.device_slot_size.or(file.device_slot_size),
            device_ring: args.device_ring.or(file.device_ring).unwrap_or_default(),
            ring_pages: args.ring_pages.or(file.ring_pages).unwrap_or_default(),
            metrics: args.metrics.or(file.metrics),
            drain_timeout: args.drain_timeout.or(file.drain_timeout).unwrap_or(DEFAULT_DRAIN_TIMEOUT),
            silence: args.silence.or(file.silence).unwrap_or(kvferry_core::limits::SILENCE),
            log_format: args.log_format.or(file.log_format).unwrap_or_default(),
            log_slower_than: args.log_slower_than.or(file.log_slower_than).unwrap_or(DEFAULT_SLOW),
        };
        ensure!(
            config.advertise.is_some() || !config.listen.ip().to_canonical().is_unspecified(),
            "--listen {} is a wildcard, which tickets cannot carry; add --advertise IP with the address at which \
             other agents reach this node, or listen on that address",
            config.listen
        );
        Ok(config)
    }

    /// The address for tickets, given the one that QUIC was bound to.
    pub fn advertised(&self, bound: SocketAddr) -> SocketAddr {
        self.advertise.map_or(bound, |Advertise { ip, port }| {
            SocketAddr::new(ip, port.unwrap_or(bound.port()))
        })
    }
}
