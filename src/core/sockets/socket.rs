//! The system calls on one connection.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::libc::{self, iovec};
use nix::sys::socket::{Shutdown, shutdown};

use crate::copy::Run;

/// A stream socket. Its calls take addresses, since a pool's memory must not become a Rust reference.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    /// Ends the connection for every process that has its descriptor, as a forked child may.
    pub fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = shutdown(self.0.as_raw_fd(), Shutdown::Both);
    }

    /// How many bytes the kernel would take now, and the size of its buffer.
    pub fn room(&self) -> (usize, usize) {
        /// `SO_MEMINFO`, and the places of `SK_MEMINFO_SNDBUF` and `SK_MEMINFO_WMEM_QUEUED` in it.
        const MEMINFO: (i32, usize, usize) = (55, 3, 5);
        let mut info = [0u32; 6];
        let (to, mut len) = (info.as_mut_ptr().cast(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes. If it writes none, there seems to be no room.
        unsafe { libc::getsockopt(self.0.as_raw_fd(), libc::SOL_SOCKET, MEMINFO.0, to, &mut len) };
        (info[MEMINFO.1].saturating_sub(info[MEMINFO.2]) as usize, info[MEMINFO.1] as usize)
    }

    /// How many bytes have arrived.
    pub(super) fn available(&self) -> io::Result<usize> {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the kernel writes only the count.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::FIONREAD, &mut bytes) })?;
        Ok(bytes as usize)
    }

    /// Makes the socket count as readable only once it has this many bytes, or can take no more.
    pub(super) fn wake_at(&self, bytes: usize) -> io::Result<()> {
        self.set(libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes as libc::c_int)
    }

    /// Sends the acknowledgement that the kernel may be holding back until the next read.
    pub(super) fn acknowledge(&self) {
        // Only speed depends on it.
        let _ = self.set(libc::IPPROTO_TCP, libc::TCP_QUICKACK, 1);
    }

    pub(super) fn set(
        &self,
        level: libc::c_int,
        option: libc::c_int,
        value: libc::c_int,
    ) -> io::Result<()> {
        let (from, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
        // SAFETY: the kernel reads only the value.
        Errno::result(unsafe { libc::setsockopt(self.0.as_raw_fd(), level, option, from, len) })?;
        Ok(())
    }

    /// Sends what the kernel takes, which may be nothing.
    ///
    /// # Safety
    /// The runs are readable.
    pub(super) unsafe fn send(&self, runs: &[Run]) -> io::Result<usize> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the caller vouches for the runs.
        with_message(runs, |message| unsafe { libc::sendmsg(self.0.as_raw_fd(), message, flags) })
            .map(Option::unwrap_or_default)
    }

    /// Receives what has arrived, which may be nothing. The end of the stream is an error.
    ///
    /// # Safety
    /// The runs are writable, and not all empty.
    pub(super) unsafe fn receive(&self, runs: &[Run]) -> io::Result<usize> {
        let (fd, flags) = (self.0.as_raw_fd(), libc::MSG_DONTWAIT);
        // SAFETY: the caller vouches for the runs.
        match with_message(runs, |message| unsafe { libc::recvmsg(fd, message, flags) })? {
            Some(0) => {
                Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other side closed it"))
            }
            len => Ok(len.unwrap_or_default()),
        }
    }
}

/// `None` if the call would have blocked.
fn with_message(
    runs: &[Run],
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> io::Result<Option<usize>> {
    let vector = |run: &Run| iovec { iov_base: run.addr as _, iov_len: run.len };
    let mut vectors: Vec<_> = runs.iter().map(vector).collect();
    // SAFETY: all zeros are an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
    match Errno::result(call(&mut message)) {
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
        outcome => Ok(Some(outcome? as usize)),
    }
}
