//! Starting the driver, and asking about the library itself.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};

use super::{Out, getter, is_in_this_version, traced};
use crate::code::{Code, require};
use crate::driver;
use crate::settings::settings;

/// The values of `CUdriverProcAddressQueryResult`.
const FOUND: u32 = 0;
const NOT_FOUND: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Code {
    traced("cuInit", |_| {
        require(flags == 0, Code::INVALID_VALUE).and_then(|()| driver::initialize())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Code {
    getter("cuDriverGetVersion", || version.set(settings().driver_version))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Code, text: Out<*const c_char>) -> Code {
    error_text(code.describe().map(|(name, _)| name), text)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Code, text: Out<*const c_char>) -> Code {
    error_text(code.describe().map(|(_, meaning)| meaning), text)
}

fn error_text(found: Option<&'static CStr>, text: Out<*const c_char>) -> Code {
    text.offer(found.map_or(null(), CStr::as_ptr));
    if found.is_some() { Code::SUCCESS } else { Code::INVALID_VALUE }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: Out<*mut c_void>,
    version: i32,
    _flags: u64,
    status: Out<u32>,
) -> Code {
    getter("cuGetProcAddress", || {
        require(!name.is_null(), Code::INVALID_VALUE)?;
        // SAFETY: the caller passes a string that ends in a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let address = find(&name).unwrap_or_else(|| super::unmodelled::refuse(&name));
        let available = is_in_this_version(&name) && version <= settings().driver_version;
        status.offer(if available { FOUND } else { NOT_FOUND });
        function.set(if available { address } else { null_mut() })
    })
}

/// The newest version of a function that this library exports.
pub fn find(name: &str) -> Option<*mut c_void> {
    // SAFETY: the name ends in a NUL, and `RTLD_NOLOAD` only finds a library that is loaded.
    let library =
        unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    // `dlsym` also searches the libraries that this one needs.
    let ours = !library.is_null() && name.starts_with("cu");
    [format!("{name}_v2"), name.to_owned()].into_iter().filter(|_| ours).find_map(|symbol| {
        let symbol = CString::new(symbol).ok()?;
        // SAFETY: the library is open, and the name ends in a NUL.
        Some(unsafe { libc::dlsym(library, symbol.as_ptr()) }).filter(|found| !found.is_null())
    })
}
