//! Ends a client's transfers when one of its threads has panicked.
//!
//! The panic may have left the engine half changed, or a gate with a copy inside that will never leave.
//! So the client closes, and the last of its threads to end reports every transfer that the engine has
//! not. By then none of them can touch a block.

use std::any::Any;
use std::mem::{replace, take};
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, Shutdown, recv, shutdown};

use crate::client::state::{Progress, Shared};
use kvferry_core::engine::{Engine, OfferEnd};
use kvferry_core::error::{Error, ErrorKind};
use kvferry_core::fork::Socket;

/// Runs the body of a thread that is counted in [`Shared::crew`].
pub fn guard(shared: &Shared, body: impl FnOnce(&Shared)) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(shared))) {
        let error = describe(&*panic);
        kvferry_core::log::warn(&error, "a thread has died");
        close(shared, &error);
        shared.crew.lock().failure.get_or_insert(error);
    }
    leave(shared);
}

/// Takes a thread off the count, when it has ended or could not be started.
pub fn leave(shared: &Shared) {
    let mut crew = shared.crew.lock();
    crew.running -= 1;
    if let Some(error) = crew.failure.clone().filter(|_| crew.running == 0) {
        drop(crew);
        end_the_rest(shared, &error);
    }
}

fn describe(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    ErrorKind::Closed.because(format!(
        "the client has closed, because its thread {} panicked with {text:?}; connect a new client",
        std::thread::current().name().unwrap_or_default()
    ))
}

/// Tells the other threads to end, and closes the gates as far as the engine still works.
fn close(shared: &Shared, error: &Error) {
    let mut state = shared.state.lock();
    state.closed = true;
    attempt(|| state.end_all(error.clone()));
    attempt(|| shared.publish(&mut state));
    state.wires.wake_all();
    super::wake_all(shared);
}

fn end_the_rest(shared: &Shared, error: &Error) {
    // Only a reactor that has died leaves its connection behind.
    let mut state = shared.state.lock();
    let link = state.link.take();
    let awaits_reads = attempt(|| state.engine.awaits_reads()).unwrap_or(true);
    drop(state);
    if let Some(link) = link.filter(|_| awaits_reads) {
        wait_for_hang_up(&link.socket);
    }

    let mut state = shared.state.lock();
    attempt(|| {
        state.channels.clear();
        shared.publish(&mut state);
    });
    // Calls on the client's handles go on, and must meet an engine that is sound.
    let broken = (replace(&mut state.engine, Engine::new(0)), take(&mut state.channels));
    attempt(|| state.end_all(error.clone()));
    let (offers, pulls) = (take(&mut state.offers), take(&mut state.pulls));
    let arrivals = take(&mut state.arrivals);
    drop(state);

    // A waiter's waker is the application's code, and may be what panicked.
    for ending in offers.into_values() {
        attempt(|| ending.set(Some(OfferEnd::Revoked)));
    }
    for progress in pulls.into_values() {
        let outcome = Some(Err(error.clone()));
        attempt(|| progress.set(Progress { outcome, ..Progress::default() }));
    }
    for (pulls, _) in arrivals.into_values() {
        attempt(|| pulls.set(Some(Err(error.clone()))));
    }
    shared.connected.update(|first| {
        first.get_or_insert(Err(error.clone()));
        true
    });
    // This may free a pool's memory, which must not happen under the lock.
    drop(broken);
}

/// On the direct path the agent writes to the blocks. Told that nothing more will come, it hangs up once
/// those reads have drained.
fn wait_for_hang_up(socket: &Socket) {
    let _ = shutdown(socket.as_fd().as_raw_fd(), Shutdown::Write);
    loop {
        let _ = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        match recv(socket.as_fd().as_raw_fd(), &mut [0; 4096], MsgFlags::empty()) {
            Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR) => {}
            Ok(0) | Err(_) => return,
        }
    }
}

/// `None` if the step panics too.
fn attempt<R>(step: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(step)).ok()
}
