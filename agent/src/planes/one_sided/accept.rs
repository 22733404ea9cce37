//! Keeps UCX's TCP listener open through a shortage.
//!
//! UCX closes its listener for good when `accept` fails with anything but "try again", and tells nobody.
//! No peer could then write to this agent until it restarted. The dynamic loader gives the libraries
//! that the agent loads this `accept` in place of the C library's. Rust's own sockets call `accept4`.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::libc::{self, c_int, sockaddr, socklen_t};

/// Whether the last call met a shortage.
static SHORT: AtomicBool = AtomicBool::new(false);

/// The connection stays in the listener's queue, and UCX asks again at once. A pause here would hold the
/// lock that the transfers of every other peer need.
///
/// # Safety
/// As for the C library's `accept`.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(listener: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: with no flags this is the call that the caller has made.
    let connection = unsafe { libc::accept4(listener, address, len, 0) };
    match Errno::result(connection) {
        Err(cause @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM)) => {
            if !SHORT.swap(true, Relaxed) {
                tracing::error!(%cause, "NIXL cannot accept a peer for now; raise `ulimit -n`");
            }
            Errno::EAGAIN.set();
        }
        // These concern one connection, which has gone.
        Err(Errno::ECONNABORTED | Errno::EPROTO) => Errno::EAGAIN.set(),
        Err(_) => {}
        Ok(_) => SHORT.store(false, Relaxed),
    }
    connection
}
