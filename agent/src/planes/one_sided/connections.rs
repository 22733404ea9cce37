//! The TCP connections that UCX keeps for the `tcp` transport. NIXL shows neither how far a write has
//! got nor a way to give it up, so the agent finds them among its own descriptors and asks the kernel.
//!
//! This happens only for a write that is overdue or abandoned, and when a peer is learned or forgotten.
//! No call here waits for the network.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::net::{IpAddr, Shutdown, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::path::PathBuf;
use std::sync::Mutex;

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

/// The connections that one NIXL agent made to one peer. Dropping this shuts them down.
///
/// When a peer is forgotten, UCX keeps its connection in case the peer still sends on it, and makes a new
/// one next time. Each lost link would so cost both agents a descriptor until one of them exits.
pub(super) struct Dialled {
    /// Whatever any thread opened meanwhile, by descriptor and by the kernel's name for it.
    opened: Vec<(RawFd, PathBuf)>,
    /// The peer's UCX address. Its format is private, but it holds the port that UCX dials.
    address: Vec<u8>,
}

impl Dialled {
    /// Notes what `dial` opens to the peer at `address`.
    pub fn by<T>(address: &[u8], dial: impl FnOnce() -> T) -> (Self, T) {
        // A scout and a mover dial the same ports, and must not take each other's connections.
        static DIALLING: Mutex<()> = Mutex::new(());
        let _alone = DIALLING.lock();
        let named = || -> Option<HashSet<_>> {
            Some(descriptors()?.into_iter().filter_map(|fd| Some((fd, name(fd)?))).collect())
        };
        let (before, outcome, after) = (named(), dial(), named());
        let opened = before.zip(after).map(|(before, after)| Vec::from_iter(&after - &before));
        (Self { opened: opened.unwrap_or_default(), address: address.into() }, outcome)
    }
}

impl Drop for Dialled {
    fn drop(&mut self) {
        for (fd, known_as) in &self.opened {
            let Some(stream) = duplicate(*fd) else { continue };
            let is_named = |port: u16| self.address.windows(2).any(|it| it == port.to_be_bytes());
            if name(stream.as_raw_fd()).as_ref() == Some(known_as)
                && stream.peer_addr().is_ok_and(|peer| is_named(peer.port()))
            {
                // UCX closes both ends once it sees this.
                let _ = stream.shutdown(Shutdown::Both);
            }
        }
    }
}

/// `None` if there is no descriptor to list them with.
fn descriptors() -> Option<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
    Some(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect())
}

fn name(fd: RawFd) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{fd}")).ok()
}

/// The caller must check that it is the connection that was meant.
fn duplicate(fd: RawFd) -> Option<TcpStream> {
    // SAFETY: duplicating changes nothing, whatever the number means by now.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: the duplicate is new, so nothing else owns it.
    (copy >= 0).then(|| unsafe { TcpStream::from_raw_fd(copy) })
}

/// Duplicates of this process's TCP connections to `peer`.
fn to(peer: IpAddr) -> impl Iterator<Item = (TcpStream, libc::tcp_info)> {
    let is_to_peer = move |fd: RawFd| {
        let address = getpeername::<SockaddrStorage>(fd).ok();
        let v4 = address.and_then(|it| Some(IpAddr::from(it.as_sockaddr_in()?.ip())));
        let v6 = address.and_then(|it| Some(IpAddr::from(it.as_sockaddr_in6()?.ip())));
        v4.or(v6).is_some_and(|ip| ip.to_canonical() == peer.to_canonical())
    };
    descriptors().into_iter().flatten().filter(move |fd| is_to_peer(*fd)).filter_map(move |fd| {
        let stream = duplicate(fd)?;
        let copy = stream.as_raw_fd();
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
