//! This agent's process, and those of other agents on its machine.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::protocol::limits;
use crate::protocol::peer::Process;

pub(super) fn this_process() -> Process {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Process {
        incarnation: fastrand::u64(..),
        machine: u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok(),
        namespace: fs::metadata("/proc/self/ns/pid").map(|namespace| namespace.ino()).ok(),
        pid: std::process::id(),
    }
}

/// Returns once every thread of the process has exited, and its files are closed.
pub(super) async fn exit_of(pid: u32) {
    if wait_on_pidfd(pid).await.is_err() {
        // An old kernel or a seccomp filter has no pidfd. This waits until the process is reaped, too.
        while kill(Pid::from_raw(pid as i32), None) != Err(Errno::ESRCH) {
            tokio::time::sleep(limits::TICK).await;
        }
    }
}

async fn wait_on_pidfd(pid: u32) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it, and it stays open until `fd` is dropped.
    let fd = unsafe {
        AsyncFd::register_with_interest(OwnedFd::from_raw_fd(fd as i32), Interest::READABLE)
    }?;
    fd.readable().await.map(drop)
}
