//! The settings of UCX and libfabric. They go through the environment, since that overrides every other source and NIXL's
//! own parameter cannot hold a comma.
#![allow(unsafe_code)]

use std::env;
use std::net::IpAddr;

use kvferry::Transport;

use super::devices;
use super::fabric::setup;

/// What UCX needs to move GPU memory, whatever the transport.
///
/// UCX learns of GPU memory by hooking the CUDA runtime, which its wheel does not bring and the agent
/// does not use. So its two caches never hear of an allocation or of its end.
pub const FOR_GPUS: [(&str, &str); 2] = [
    // It would take every address for host memory, and no device ring would register.
    ("UCX_MEMTYPE_CACHE", "n"),
    // It would give a new ring the key of a freed one at the same address, and writes would go astray.
    // Under RDMA it would also keep a quarantined segment's key valid.
    ("UCX_RCACHE_ENABLE", "n"),
];

/// What keeps libfabric to the cards that were chosen. NIXL would otherwise fall back to its `tcp`.
fn for_libfabric(ip: IpAddr) -> Vec<(&'static str, String)> {
    let ports = setup::efa_ports();
    if setup::is_under_test() {
        tracing::warn!("rdma runs over libfabric's tcp provider, which is only for tests");
        let interface = devices::interface_of(ip).unwrap_or_else(|_| "lo".into());
        vec![("FI_PROVIDER", "tcp".into()), ("FI_TCP_IFACE", interface)]
    } else if ports.is_empty() {
        Vec::new()
    } else {
        let cards: Vec<_> = ports.iter().map(|port| devices::card(port)).collect();
        vec![("FI_PROVIDER", "efa".into()), ("FI_EFA_IFACE", cards.join(","))]
    }
}

/// Call this after the ports are chosen, before NIXL is loaded, and before the process has any thread but
/// this one and the log's.
pub(super) fn configure(transport: Transport, ip: IpAddr) {
    let libfabric = if transport == Transport::Rdma { for_libfabric(ip) } else { Vec::new() };
    // What the promises rest on. NIXL refuses a list without cuda_copy where there is a GPU.
    let mut required = vec![("UCX_NET_DEVICES", None)];
    required.extend(libfabric.iter().map(|(name, value)| (*name, Some(value.as_str()))));
    required.extend(FOR_GPUS.map(|(name, value)| (name, Some(value))));
    // A dead peer's GPU memory would stay mapped, and so allocated, until this agent exits.
    required.push(("UCX_CUDA_IPC_CACHE", Some("n")));
    // What a user's own variable may change.
    let mut defaults = vec![
        // UCX would otherwise take over SIGHUP, and log to standard output.
        ("UCX_DEBUG_SIGNO", "0"),
        ("UCX_LOG_FILE", "stderr"),
        // The CUDA transports are listed whether or not there is a GPU.
        ("UCX_WARN_INVALID_CONFIG", "n"),
        ("UCX_WARN_UNUSED_ENV_VARS", "n"),
        ("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on"),
    ];
    if transport == Transport::Rdma {
        required.extend([
            ("UCX_TLS", Some("rc,cuda_copy,cuda_ipc")),
            ("UCX_PROTO_EMULATION_ENABLE", Some("n")),
        ]);
        // A dead peer fails a transfer in under 2 s, where the defaults take 43 s.
        defaults.extend([("UCX_RC_TIMEOUT", "100ms"), ("UCX_RC_RETRY_COUNT", "6")]);
        // Trials show which cards reach which. UCX would go by the routing table, and crashes when
        // a peer connects to which it sees no route.
        defaults.push(("UCX_IB_ROCE_REACHABILITY_MODE", "all"));
    } else {
        let family = if ip.to_canonical().is_ipv6() { "inet6" } else { "inet" };
        required.extend([
            ("UCX_TLS", Some("tcp,cuda_copy,cuda_ipc")),
            ("UCX_TCP_AF_PRIO", Some(family)),
            // A blocking connect to an absent peer would stop every other peer's writes.
            ("UCX_TCP_CONN_NB", Some("y")),
        ]);
    }

    for (name, value) in &required {
        if env::var_os(name).is_some_and(|theirs| value.is_none_or(|ours| theirs != ours)) {
            tracing::warn!(
                "{name} is ignored: the agent decides it, from --transport and --rdma-devices"
            );
        }
    }
    defaults.retain(|(name, _)| env::var_os(name).is_none());
    for (name, value) in required.into_iter().chain(defaults.into_iter().map(|(n, v)| (n, Some(v))))
    {
        // SAFETY: the only other thread is the log's, which never reads the environment through C.
        unsafe {
            match value {
                Some(value) => env::set_var(name, value),
                None => env::remove_var(name),
            }
        }
    }
}
