//! Wakes an asyncio loop through a descriptor, because the library's threads may not take the GIL.

use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use nix::sys::eventfd::{EfdFlags, EventFd};
use pyo3::prelude::*;

use crate::{Detached, lock};

/// Serves all the waits of one loop, each known by its token.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Doorbell(Arc<Bell>);

struct Bell {
    event: EventFd,
    rung: Mutex<Vec<u64>>,
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self(Arc::new(Bell { event, rung: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    /// The tokens rung since the last call.
    fn drain(&self) -> Vec<u64> {
        let _ = self.0.event.read();
        std::mem::take(&mut lock(&self.0.rung))
    }
}

impl Doorbell {
    /// Rings `token` once `future` is worth another look.
    pub fn watch(&self, token: u64, future: impl Future<Output = ()> + Send + 'static) -> Watch {
        let waker = Waker::from(Arc::new(Ringer { bell: self.0.clone(), token }));
        let mut future: Pending = Box::pin(future);
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
        Watch { _future: Mutex::new(future).into() }
    }
}

type Pending = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Keeps a wait registered for as long as it lives.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Watch {
    _future: Detached<Mutex<Pending>>,
}

struct Ringer {
    bell: Arc<Bell>,
    token: u64,
}

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        lock(&self.bell.rung).push(self.token);
        let _ = self.bell.event.write(1);
    }
}
