//! Opening shared libraries.

use std::error::Error;
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// Opens a library for the life of the process.
pub(super) fn open(path: &Path) -> Result<ManuallyDrop<Library>, String> {
    // SAFETY: the initialisers of NIXL and its dependencies ask nothing of us, and it is never closed.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    library.map(ManuallyDrop::new).map_err(|error| error.source().unwrap_or(&error).to_string())
}
