//! Addresses, as numbers or by the name of an interface or a host. A name is looked up once, here.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use crate::policy::never_a_peer;

/// The address at which other agents reach this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advertise {
    /// A unicast address.
    pub ip: IpAddr,
    /// `None` means the port that the agent is bound to.
    pub port: Option<u16>,
}

impl FromStr for Advertise {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = split(text)
            .ok_or("expected HOST or HOST:PORT, such as 10.0.0.5, eth0 or [fd00::5]:7470")?;
        let ip = resolve(host)?;
        if let Some(kind) = never_a_peer(ip) {
            return Err(format!("other agents cannot dial {kind}; give this node's own address"));
        }
        if port == Some(0) {
            return Err("other agents cannot dial port 0; leave the port out to use the one that the agent binds".into());
        }
        Ok(Self { ip, port })
    }
}

pub fn socket_addr(text: &str) -> Result<SocketAddr, String> {
    // Only this keeps the scope of an IPv6 address.
    if let Ok(address) = text.trim().parse() {
        return Ok(address);
    }
    match split(text) {
        Some((host, Some(port))) => Ok(SocketAddr::new(resolve(host)?, port)),
        _ => Err("expected HOST:PORT, such as 10.0.0.5:7470, eth0:7470 or [fd00::5]:7470".into()),
    }
}

/// The host, and the port if there is one.
fn split(text: &str) -> Option<(&str, Option<u16>)> {
    let text = text.trim();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, Some(port.parse().ok()?))
        }
        _ => (text, None),
    };
    Some((host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host), port))
}

fn resolve(host: &str) -> Result<IpAddr, String> {
    if let Ok(ip) = host.parse() {
        return Ok(ip);
    }
    let interfaces = nix::ifaddrs::getifaddrs()
        .map_err(|cause| format!("cannot list the interfaces: {cause}"))?;
    let own: Vec<_> =
        interfaces.filter(|it| it.interface_name == host).map(|it| it.address).collect();
    if !own.is_empty() {
        let ips = own.iter().flatten().filter_map(|address| {
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
        });
        return only(&format!("the interface {host}"), ips);
    }
    // The resolver would take a mistyped address, such as 10.0.5, for another one.
    let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && host.contains(|c: char| c.is_ascii_alphabetic());
    if !is_name {
        return Err(format!(
            "{host:?} is neither an IP address nor the name of an interface or a host"
        ));
    }
    let found = (host, 0).to_socket_addrs().map_err(|cause| {
        format!("there is no interface or host {host} ({cause}); `ip address` lists the interfaces")
    })?;
    let ip = only(&format!("the host {host}"), found.map(|address| address.ip()))?;
    // Many systems give their own name a loopback address, which no other node could reach.
    match ip.is_loopback() && !host.eq_ignore_ascii_case("localhost") {
        true => Err(format!(
            "the host {host} stands for the loopback address {ip} here; give an interface's name, or an address"
        )),
        false => Ok(ip),
    }
}

/// The one address that a peer could dial. IPv6 counts only if there is none of IPv4.
fn only(what: &str, ips: impl Iterator<Item = IpAddr>) -> Result<IpAddr, String> {
    let on_link = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let mut ips: Vec<_> = ips.filter(|ip| !on_link(ip)).collect();
    ips.sort();
    ips.dedup();
    let has_v4 = ips.iter().any(IpAddr::is_ipv4);
    ips.retain(|ip| ip.is_ipv4() == has_v4);
    match ips[..] {
        [ip] => Ok(ip),
        [] => Err(format!("{what} has no address; give it one, or name another")),
        _ => Err(format!("{what} has several addresses, {ips:?}; give one of them")),
    }
}
