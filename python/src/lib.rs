//! `kvferry._native`: the library's calls, one for one. Defaults, argument checks and documentation
//! are in the Python package around it.
//!
//! No thread of the library ever takes the GIL, and no call into the library holds it.

mod client;
mod dlpack;
mod doorbell;
mod keys;
mod maybe;
mod memory;
mod metadata;
mod options;
mod plan;
mod transfer;

use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, PoisonError};

use kvferry_core::log;
use pyo3::prelude::*;
use tracing_subscriber::filter::LevelFilter;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // The library's warnings name slow paths, and must not be lost for want of a subscriber.
    let warnings = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).with_ansi(false);
    drop(warnings.with_writer(|| log::Stderr).try_init());
    // The standard hook could wait for standard error, in a thread that holds a client's lock. This
    // module has its own copy of the standard library, so the hook concerns no other.
    std::panic::set_hook(Box::new(log::report_panic));

    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<client::Client>()?;
    module.add_class::<client::Pool>()?;
    module.add_class::<doorbell::Doorbell>()?;
    module.add_class::<doorbell::Watch>()?;
    module.add_class::<memory::Plane>()?;
    module.add_class::<memory::Region>()?;
    module.add_class::<memory::Storage>()?;
    module.add_class::<metadata::PageMetadata>()?;
    module.add_class::<transfer::Offer>()?;
    module.add_class::<transfer::Pull>()?;
    module.add_function(wrap_pyfunction!(client::default_socket_path, module)?)?;
    module.add_function(wrap_pyfunction!(keys::check_key, module)?)?;
    module.add_function(wrap_pyfunction!(keys::ticket, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::describe, module)?)?;
    module.add_function(wrap_pyfunction!(flush_log, module)?)?;
    module.add_function(wrap_pyfunction!(plan::plan, module)?)
}

#[pyfunction]
fn flush_log(py: Python<'_>) {
    py.detach(log::flush);
}

/// The standard lock keeps no table of sleepers, which a forked child would inherit without them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The exception of `kvferry.errors` that stands for `error`.
fn raise(error: impl Into<kvferry::Error>) -> PyErr {
    let error = error.into();
    Python::attach(|py| {
        let arguments = (error.kind().name(), error.to_string());
        let made =
            py.import("kvferry.errors").and_then(|errors| errors.call_method1("_make", arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// A value that is dropped without the GIL. Dropping a handle waits for running copies, and with the
/// GIL it could run an array's destructor, and so any Python code, under the library's lock.
struct Detached<T: Send>(Option<T>);

impl<T: Send> From<T> for Detached<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
