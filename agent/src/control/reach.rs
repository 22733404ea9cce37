//! What the two addresses of a dial say about why it cannot succeed.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};

use kvferry::{Error, ErrorKind, Result};
use nix::errno::Errno;

/// The address to dial for `peer` from a socket that is bound to `bound`.
pub(super) fn target(bound: SocketAddr, peer: SocketAddr) -> Result<SocketAddr> {
    let peer = canonical(peer);
    let (ours, theirs) = (family(bound.ip()), family(peer.ip()));
    if ours == theirs || bound.ip() == Ipv6Addr::UNSPECIFIED {
        return Ok(peer);
    }
    Err(ErrorKind::PeerRefused.because(format!(
        "the agent at {peer} has an {theirs} address, which this agent cannot dial because it listens \
         on {ours}, at {bound}; give both the same family, or start this one with \
         `--listen [::]:PORT --advertise IP`"
    )))
}

/// Adds what this node's side may have to do with it to the `error` that `peer` has not answered.
pub(super) fn explain_silence(bound: SocketAddr, peer: SocketAddr, error: &Error) -> Error {
    let is_loopback = |address: SocketAddr| address.ip().to_canonical().is_loopback();
    let why = match route(bound, peer) {
        Err(Errno::EINVAL) if is_loopback(bound) => format!(
            "the agent at {peer} cannot be reached from {bound}, which is a loopback address; give this \
             agent's --listen an address at which other nodes reach it"
        ),
        Err(cause) => format!(
            "the agent at {peer} cannot be reached from {bound}: {}; check this node's routes, and \
             this agent's --listen",
            cause.desc()
        ),
        Ok(()) if is_loopback(peer) => format!(
            "{error}. That is a loopback address: if the ticket is from another node, give its agent a \
             --listen or --advertise address that this node reaches"
        ),
        Ok(()) => return error.clone(),
    };
    error.kind().because(why)
}

/// Asks the kernel for a route, which sends no packet. If it cannot be asked, nothing is known against one.
fn route(mut bound: SocketAddr, peer: SocketAddr) -> Result<(), Errno> {
    bound.set_port(0);
    let Ok(socket) = UdpSocket::bind(canonical(bound)) else { return Ok(()) };
    socket
        .connect(canonical(peer))
        .map_err(|cause| Errno::from_raw(cause.raw_os_error().unwrap_or(0)))
}

/// An IPv4-mapped address becomes its IPv4 address.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

fn family(ip: IpAddr) -> &'static str {
    if ip.to_canonical().is_ipv4() { "IPv4" } else { "IPv6" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mapped_form_on_either_side_is_not_taken_for_a_missing_route() {
        let own = UdpSocket::bind("127.0.0.1:0").unwrap();
        let plain = own.local_addr().unwrap();
        let mapped = format!("[::ffff:127.0.0.1]:{}", plain.port()).parse().unwrap();
        for (bound, peer) in [(plain, mapped), (mapped, plain), (mapped, mapped)] {
            assert_eq!((target(bound, peer), route(bound, peer)), (Ok(plain), Ok(())));
        }
    }
}
