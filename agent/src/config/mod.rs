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

/// Run this node's agent, which connects its serving engines to those of other nodes
///
/// Run one agent on each node. The serving engine's processes on this node (workers) reach
/// it through a Unix socket. The agents of other nodes (peers) reach it at the address
/// given with --listen.
///
/// Each worker registers the memory of its KV cache, which is called a pool. A prefill
/// worker offers a request's blocks and gets a ticket, a short string that says where they
/// are. A decode worker then uses the ticket to pull those blocks into its own pool.
///
/// Over the rdma, tcp and quic transports, and within one node, the bytes pass through a
/// ring: a staging buffer that the agent shares with a worker, divided into equal slots.
///
/// Only --identity is required. To be reachable from other machines, give --listen too.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(verbatim_doc_comment)]
pub struct AgentArgs {
    /// Read settings from this TOML file; flags and environment variables override it
    ///
    /// The file's keys are the names of these flags, as in: slot_size = "1MiB"
    #[arg(long, env = "KVFERRY_CONFIG", value_name = "FILE", verbatim_doc_comment)]
    pub config: Option<PathBuf>,

    /// Unix socket on which this node's workers connect [default: $XDG_RUNTIME_DIR/kvferry.sock, else /tmp/kvferry-UID/agent.sock]
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// Let this group's members use the socket too, so that workers can run as other users [default: none]
    #[arg(long, env = "KVFERRY_SOCKET_GROUP", value_name = "NAME", value_parser = values::group)]
    pub socket_group: Option<u32>,

    /// Address on which to listen for other nodes' agents [default: 127.0.0.1:7470]
    ///
    /// HOST is an IP address, an interface's name or a host's name. Port 0 picks a free port.
    /// The port is used for UDP, and for TCP too unless --transport is quic, so open both in
    /// your firewall. No other machine can reach the default address.
    #[arg(long, env = "KVFERRY_LISTEN", value_name = "HOST:PORT", value_parser = socket_addr, verbatim_doc_comment)]
    pub listen: Option<SocketAddr>,

    /// Address at which other agents reach this one; required when listening on 0.0.0.0 or ::
    ///
    /// Every ticket made on this node carries this address. By default it is the address that
    /// the agent listens on. If you leave out the port, the listening port is used.
    #[arg(long, env = "KVFERRY_ADVERTISE", value_name = "HOST[:PORT]", verbatim_doc_comment)]
    pub advertise: Option<Advertise>,

    /// Folder with this node's certificates and key: ca.crt, tls.crt and tls.key (required)
    ///
    /// `kvferry certs` makes such a folder. An agent talks only to agents whose certificates
    /// come from the same cluster's certificate authority.
    #[arg(long, env = "KVFERRY_IDENTITY", value_name = "DIR", verbatim_doc_comment)]
    pub identity: Option<PathBuf>,

    /// How caches travel between nodes: one transport, or a list in order of preference [default: auto]
    ///
    /// Two agents use the first transport in the pulling agent's list that both of them have.
    /// If it does not work, they fall back to a later one. A list cannot include auto, or both
    /// rdma and tcp.
    #[arg(
        long,
        env = "KVFERRY_TRANSPORT",
        value_name = "NAME,...",
        value_delimiter = ',',
        ignore_case = true,
        verbatim_doc_comment
    )]
    pub transport: Option<Vec<TransportChoice>>,

    /// Number of parallel TCP connections for the tls and plain transports [default: a quarter of the cores, from 2 to 4]
    ///
    /// Each worker on this node gets this many connections to each remote pool that it pulls
    /// from. More of them help when one core cannot fill the link, or the round trip is long.
    #[arg(long, env = "KVFERRY_CONNECTIONS", value_name = "N", value_parser = values::connections, verbatim_doc_comment)]
    pub connections: Option<usize>,

    /// For `kvferry bench`: puts at most this many bytes in a slot
    #[arg(long, hide = true)]
    pub fill_bytes: Option<usize>,

    /// Whether RDMA may read straight into a cache's blocks, with no staging buffer [default: auto]
    ///
    /// A direct transfer saves a copy on each side, but has no checksum. It needs the rdma
    /// transport, and both workers must have registered their pools with the `direct` option.
    /// Every other transfer is staged.
    #[arg(long, env = "KVFERRY_PATH", ignore_case = true, verbatim_doc_comment)]
    pub path: Option<PathChoice>,

    /// Connect only to agents in these networks, or at these addresses [default: any unicast address but link-local]
    ///
    /// The agent connects to the address in a ticket, and tickets arrive from outside, with
    /// requests. This limits where they can send it. It does not limit incoming connections.
    #[arg(long, env = "KVFERRY_ALLOW_PEERS", value_name = "CIDR,...", value_delimiter = ',', value_parser = values::network, verbatim_doc_comment)]
    pub allow_peers: Option<Vec<IpNet>>,

    /// RDMA cards to use, such as mlx5_0, or mlx5_0:2 for one port [default: all usable ones but a front-end card]
    ///
    /// The agent refuses to start if a card named here does not work. A front-end card is one
    /// that carries the node's own IP address, and differs in speed or kind from all the other
    /// cards.
    #[arg(long, env = "KVFERRY_RDMA_DEVICES", value_name = "NAME,...", value_delimiter = ',', value_parser = values::device, verbatim_doc_comment)]
    pub rdma_devices: Option<Vec<String>>,

    /// Size of each staging slot for caches in host memory, such as 256KiB [default: chosen by the agent]
    ///
    /// Small pages are packed into a slot, which is then sent as one piece. The size must be a
    /// multiple of 4 KiB, from 64 KiB to 1 GiB. It does not affect tls and plain.
    #[arg(long, env = "KVFERRY_SLOT_SIZE", value_name = "SIZE", value_parser = values::slot_size, verbatim_doc_comment)]
    pub slot_size: Option<usize>,

    /// Size of each staging slot for caches in GPU memory, such as 16MiB [default: chosen by the agent]
    ///
    /// A ring on the GPU has 20 slots, so each worker needs 20 times this much GPU memory.
    #[arg(long, env = "KVFERRY_DEVICE_SLOT_SIZE", value_name = "SIZE", value_parser = values::slot_size, verbatim_doc_comment)]
    pub device_slot_size: Option<usize>,

    /// Where to put the staging buffer (ring) of a cache in GPU memory [default: auto]
    ///
    /// Only the rdma and tcp transports can send from a ring on the GPU.
    #[arg(long, env = "KVFERRY_DEVICE_RING", ignore_case = true, verbatim_doc_comment)]
    pub device_ring: Option<DeviceRingChoice>,

    /// Huge pages for staging buffers in host memory: none, thp (transparent), 2MiB or 1GiB [default: none]
    #[arg(long, env = "KVFERRY_RING_PAGES", value_name = "PAGES")]
    pub ring_pages: Option<PageSize>,

    /// Serve Prometheus metrics and health checks over HTTP on this address [default: off]
    #[arg(long, env = "KVFERRY_METRICS", value_name = "HOST:PORT", value_parser = socket_addr)]
    pub metrics: Option<SocketAddr>,

    /// How long to wait, after SIGTERM, for open transfers to finish before exiting [default: 30s]
    #[arg(long, env = "KVFERRY_DRAIN_TIMEOUT", value_name = "DURATION", value_parser = values::timeout)]
    pub drain_timeout: Option<Duration>,

    /// How long a process may be unresponsive before transfers that wait for it fail [default: 3s]
    ///
    /// This applies to other nodes' agents, to workers and to this agent. Raise it if your
    /// processes can pause for seconds, as on an overloaded machine. The minimum is 2s.
    #[arg(long, env = "KVFERRY_SILENCE", value_name = "DURATION", value_parser = values::silence, verbatim_doc_comment)]
    pub silence: Option<Duration>,

    /// Format of the log [default: text]
    #[arg(long, env = "KVFERRY_LOG_FORMAT", ignore_case = true)]
    pub log_format: Option<LogFormat>,

    /// Log every transfer that takes at least this long; 0s logs all, and failures are always logged [default: 1s]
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
