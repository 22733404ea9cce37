//! A forked child that outlives its worker, as a data loader's does.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::os::fd::AsFd;

use kvferry::{OfferOptions, Pool, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{ForkResult, dup2_stdout, fork};

pub fn offer_in_child(pool: &Pool) -> Result<()> {
    let (from_child, mut to_parent) = io::pipe().expect("a pipe");
    // SAFETY: the child takes no lock but the allocator's, which glibc resets across a fork. That the
    // library takes none is the claim under test.
    if let ForkResult::Parent { .. } = unsafe { fork() }.expect("a process") {
        drop(to_parent);
        return serde_json::from_reader(from_child).expect("the child answers");
    }
    // The harness takes the end of standard output for the worker's death.
    dup2_stdout(io::stderr()).expect("standard error is open");
    let outcome = pool.offer([0], 1, OfferOptions::default()).map(drop);
    let _ = to_parent.write_all(&serde_json::to_vec(&outcome).expect("answers serialise"));
    drop(to_parent);
    let _ = poll(&mut [PollFd::new(io::stdin().as_fd(), PollFlags::empty())], PollTimeout::NONE);
    // SAFETY: `_exit` runs none of the parent's exit handlers.
    unsafe { nix::libc::_exit(0) }
}
