//! The TCP connections that UCX keeps for the `tcp` transport. NIXL shows neither how far a write has
//! got nor a way to give it up, so the agent finds them among its own descriptors and asks the kernel.
//!
//! This happens only for a write that is overdue or abandoned, and no call here waits.
#![allow(unsafe_code)]

use std::net::{IpAddr, Shutdown, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use nix::libc;
use nix::sys::socket::{SockaddrStorage, getpeername};

use crate::protocol::limits::CARRIED_BYTES;

/// A connection that moves has sent within this many milliseconds, and a cut one has heard nothing for as long.
const RECENT_MS: u32 = 2000;

/// Whether a connection to `peer` has part of a write left to send, and is getting it through.
pub fn is_moving(peer: IpAddr) -> bool {
    to(peer).any(|(stream, info)| {
        let mut left: libc::c_int = 0;
        // SAFETY: the kernel writes only the count.
        unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &mut left) };
        left as usize > CARRIED_BYTES
            && info.tcpi_retransmits == 0
            && info.tcpi_last_data_sent < RECENT_MS
    })
}

/// Resets the connections to `peer` that it has stopped answering. TCP would retry them at ever longer
/// intervals, and once the network is back, new writes would wait behind the old for the next retry.
pub fn sever(peer: IpAddr) {
    let cut = to(peer).filter(|(_, info)| {
        (info.tcpi_retransmits > 0 || info.tcpi_probes > 0) && info.tcpi_last_ack_recv >= RECENT_MS
    });
    for (stream, _) in cut {
        // Unlike a shutdown, this also drops the unsent bytes, so that they cannot land later.
        let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
        // SAFETY: the kernel reads only the address. The descriptor stays open for its owner.
        unsafe { libc::connect(stream.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) };
        // This reports an error, but makes the socket readable, without which UCX might never notice.
        let _ = stream.shutdown(Shutdown::Both);
    }
}

/// Duplicates of this process's TCP connections to `peer`.
fn to(peer: IpAddr) -> impl Iterator<Item = (TcpStream, libc::tcp_info)> {
    let is_to_peer = move |fd: RawFd| {
        let address = getpeername::<SockaddrStorage>(fd).ok();
        let v4 = address.and_then(|it| Some(IpAddr::from(it.as_sockaddr_in()?.ip())));
        let v6 = address.and_then(|it| Some(IpAddr::from(it.as_sockaddr_in6()?.ip())));
        v4.or(v6).is_some_and(|ip| ip.to_canonical() == peer.to_canonical())
    };
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let fds: Vec<RawFd> = entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    fds.into_iter().filter(move |fd| is_to_peer(*fd)).filter_map(move |fd| {
        // SAFETY: duplicating changes nothing, whatever the number means by now.
        let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
        // SAFETY: the duplicate is new, so nothing else owns it.
        let stream = (copy >= 0).then(|| unsafe { TcpStream::from_raw_fd(copy) })?;
        // SAFETY: it holds only integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (into, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        let is_tcp =
            unsafe { libc::getsockopt(copy, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len) }
                == 0;
        // Another thread may have closed the original, and opened something else under its number.
        (is_tcp && is_to_peer(copy)).then_some((stream, info))
    })
}
