//! Waits for the process at the other end of a Unix socket to exit.
//!
//! A closed socket does not prove that the process is gone. The kernel closes a dying process's
//! files in no useful order, so its RDMA card may still be writing to memory after its socket has
//! closed.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{getsockopt, sockopt::PeerPidfd};

/// Returns true once the process has exited and closed all its files. Returns false after `limit` if it
/// has not, or if the kernel cannot say, as before Linux 6.5.
pub fn await_peer(socket: impl AsFd, limit: Duration) -> bool {
    let until = Instant::now() + limit;
    loop {
        let left = until.saturating_duration_since(Instant::now());
        match getsockopt(&socket, PeerPidfd) {
            Ok(process) => {
                let mut exited = [PollFd::new(process.as_fd(), PollFlags::POLLIN)];
                if ppoll(&mut exited, Some(left.into()), None) == Ok(1) {
                    return true;
                }
            }
            // It has been reaped already.
            Err(Errno::ESRCH | Errno::EINVAL) => return true,
            Err(_) => std::thread::sleep(left),
        }
        if left.is_zero() {
            return false;
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsRawFd;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn the_end_of_a_socket_is_not_taken_for_an_exit() {
        let name = format!("kvferry-test-exit-{}", std::process::id());
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let (fd, mut command) = (listener.as_raw_fd(), Command::new("sleep"));
        // Whoever last called `listen` is the peer of those who connect.
        // SAFETY: the closure makes one system call, which is safe after a fork.
        let listen = move || Ok(Errno::result(unsafe { nix::libc::listen(fd, 1) }).map(drop)?);
        // SAFETY: as above.
        let mut peer = unsafe { command.arg("600").pre_exec(listen) }.spawn().unwrap();
        let mut socket = UnixStream::connect_addr(&address).unwrap();
        drop(listener.accept());
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);

        let alive = !await_peer(&socket, Duration::from_millis(20));
        let kernel_can_say = getsockopt(&socket, PeerPidfd).is_ok();
        peer.kill().unwrap();
        assert!(alive);
        assert_eq!(await_peer(&socket, Duration::from_secs(10)), kernel_can_say);
        peer.wait().unwrap();
        assert_eq!(await_peer(&socket, Duration::ZERO), kernel_can_say);
    }
}
