//! Keeps the library safe in a process that forks.
//!
//! It tells a forked child from its parent without a system call. It also closes the child's copies
//! of the sockets to the agent, because an open copy would keep the agent from noticing that the
//! worker has died.
#![allow(unsafe_code)]

mod memory;

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64};

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

pub(crate) use self::memory::Withheld;
pub use self::memory::check_inherited;

const FREE: i32 = -1;

/// The process's agent sockets. A child of a threaded process can take no lock, hence the table.
static SOCKETS: [AtomicI32; 1024] = [const { AtomicI32::new(FREE) }; 1024];
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// How many forks lie between the first call and this process.
pub fn generation() -> u64 {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: the handler uses only atomics and `close`, which are safe after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
    GENERATION.load(SeqCst)
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, SeqCst);
    for fd in SOCKETS.iter().map(|entry| entry.swap(FREE, SeqCst)).filter(|&fd| fd != FREE) {
        // SAFETY: the descriptor's owner is held by a reactor thread, which the child does not have,
        // so nothing here uses or closes it again.
        unsafe { libc::close(fd) };
    }
}

/// A static that starts afresh in a forked child, which lacks the threads that held its locks.
pub(crate) struct PerProcess<T> {
    /// Null, or a value that is never freed, with the generation that made it.
    latest: AtomicPtr<(u64, T)>,
    shares: PhantomData<T>,
}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self { latest: AtomicPtr::new(std::ptr::null_mut()), shares: PhantomData }
    }

    pub fn get(&self) -> &T {
        loop {
            let (now, latest) = (generation(), self.latest.load(SeqCst));
            // SAFETY: the pointer is null or from `Box::into_raw` below, and is never freed.
            match unsafe { latest.as_ref() } {
                Some((made, value)) if *made == now => return value,
                // A thread that loses this race leaks its value, and takes the winner's.
                _ => {
                    let new = Box::into_raw(Box::new((now, T::default())));
                    let _ = self.latest.compare_exchange(latest, new, SeqCst, SeqCst);
                }
            }
        }
    }
}

/// A non-blocking connection that children do not inherit.
pub struct Socket {
    fd: OwnedFd,
    entry: &'static AtomicI32,
}

impl Socket {
    pub fn connect(path: &Path) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        let claim = |entry: &&AtomicI32| {
            entry.compare_exchange(FREE, fd.as_raw_fd(), SeqCst, SeqCst).is_ok()
        };
        let full = || io::Error::other(format!("a process may have {} clients", SOCKETS.len()));
        let socket = Self { entry: SOCKETS.iter().find(claim).ok_or_else(full)?, fd };
        connect(socket.fd.as_raw_fd(), &UnixAddr::new(path)?)?;
        Ok(socket)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.entry.store(FREE, SeqCst);
    }
}
