//! Decides which addresses the agent may connect to.
//!
//! The agent connects to the address in a ticket. Tickets pass through routers and clients, so that
//! address cannot be trusted. It is checked here before any packet is sent to it.

use std::net::{IpAddr, SocketAddr};

use ipnet::{IpNet, Ipv4Net};

/// The rule behind `--allow-peers`.
#[derive(Clone, Debug, Default)]
pub struct DialPolicy {
    allowed: Vec<IpNet>,
}

impl DialPolicy {
    /// Admits the addresses of `allowed` alone or, if it is empty, every unicast address that is not link-local.
    pub fn new(allowed: Vec<IpNet>) -> Self {
        Self { allowed: allowed.into_iter().map(canonical).collect() }
    }

    /// Says why `addr` must not be dialled, if so. An IPv4-mapped address counts as its IPv4 address.
    pub fn check(&self, addr: SocketAddr) -> Result<(), String> {
        let ip = addr.ip().to_canonical();
        if addr.port() == 0 {
            return Err(format!("{addr} has port 0, where no agent listens"));
        }
        if let Some(kind) = never_a_peer(ip) {
            return Err(format!("{addr} is {kind}, which no agent has"));
        }
        if self.allowed.iter().any(|network| network.contains(&ip)) {
            return Ok(());
        }
        if !self.allowed.is_empty() {
            let allowed: Vec<_> = self.allowed.iter().map(IpNet::to_string).collect();
            return Err(format!("{addr} is outside --allow-peers ({})", allowed.join(", ")));
        }
        if is_link_local(ip) {
            return Err(format!(
                "{addr} is link-local; to dial it, list its network in --allow-peers"
            ));
        }
        Ok(())
    }
}

/// What `ip` is, if it cannot name one host.
pub(crate) fn never_a_peer(ip: IpAddr) -> Option<&'static str> {
    match ip.to_canonical() {
        ip if ip.is_unspecified() => Some("the unspecified address"),
        ip if ip.is_multicast() => Some("a multicast address"),
        IpAddr::V4(ip) if ip.is_broadcast() => Some("the broadcast address"),
        _ => None,
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// Addresses are compared in IPv4 form, so a network written as `::ffff:10.0.0.0/104` must take it too.
fn canonical(network: IpNet) -> IpNet {
    match (network, network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (IpNet::V6(_), IpAddr::V4(ip), Some(prefix)) => Ipv4Net::new_assert(ip, prefix).into(),
        _ => network,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(allowed: &[&str], addr: &str) -> Result<(), String> {
        DialPolicy::new(allowed.iter().map(|network| network.parse().unwrap()).collect())
            .check(addr.parse().unwrap())
    }

    #[test]
    fn any_unicast_address_passes_by_default() {
        for addr in [
            "127.0.0.1:7470",
            "192.0.2.1:1",
            "[::1]:7470",
            "[fd00::1]:65535",
            "[::ffff:192.0.2.1]:7470",
        ] {
            assert_eq!(check(&[], addr), Ok(()));
        }
    }

    #[test]
    fn link_local_addresses_pass_only_when_listed() {
        for addr in
            ["169.254.7.7:7470", "[::ffff:169.254.7.7]:7470", "[fe80::1]:7470", "[febf::1%2]:7470"]
        {
            assert!(check(&[], addr).unwrap_err().contains("link-local"), "{addr}");
            assert_eq!(check(&["169.254.7.0/24", "fe80::/10"], addr), Ok(()));
        }
    }

    #[test]
    fn addresses_that_name_no_one_host_never_pass() {
        for (addr, cause) in [
            ("0.0.0.0:7470", "unspecified"),
            ("[::]:7470", "unspecified"),
            ("[::ffff:0.0.0.0]:7470", "unspecified"),
            ("224.0.0.1:7470", "multicast"),
            ("[ff02::1]:7470", "multicast"),
            ("[::ffff:239.1.1.1]:7470", "multicast"),
            ("255.255.255.255:7470", "broadcast"),
            ("[::ffff:255.255.255.255]:7470", "broadcast"),
            ("192.0.2.1:0", "port 0"),
        ] {
            for allowed in [&[][..], &["0.0.0.0/0", "::/0"]] {
                assert!(check(allowed, addr).unwrap_err().contains(cause), "{addr}");
            }
        }
    }

    #[test]
    fn a_list_admits_its_networks_and_nothing_else() {
        let allowed = ["10.1.0.0/16", "fd00:1::/64"];
        for addr in ["10.1.0.0:1", "10.1.255.255:1", "[::ffff:10.1.2.3]:1", "[fd00:1::9]:1"] {
            assert_eq!(check(&allowed, addr), Ok(()));
        }
        for addr in
            ["10.0.255.255:1", "10.2.0.0:1", "127.0.0.1:1", "[::ffff:10.2.0.0]:1", "[fd00:2::9]:1"]
        {
            assert!(
                check(&allowed, addr)
                    .unwrap_err()
                    .contains("--allow-peers (10.1.0.0/16, fd00:1::/64)"),
                "{addr}"
            );
        }
    }

    #[test]
    fn the_mapped_form_is_ipv4_in_networks_too() {
        assert_eq!(check(&["::ffff:10.1.0.0/112"], "10.1.2.3:1"), Ok(()));
        assert!(check(&["::ffff:10.1.0.0/112"], "10.2.2.3:1").is_err());
        assert!(check(&["::/0"], "[::ffff:10.1.2.3]:1").is_err());
    }
}
