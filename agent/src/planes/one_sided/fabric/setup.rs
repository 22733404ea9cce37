//! Which provider and cards libfabric may use, and loading it.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result, anyhow};
use nix::libc;
use parking_lot::Mutex;

/// Stands for all the EFA cards in a list of ports, as the plugin spreads each write over them itself.
const EFA: &str = "libfabric:efa";
/// Stands for libfabric's `tcp` provider, which only tests may use.
const TCP: &str = "libfabric:tcp";
const TEST_VARIABLE: &str = "KVFERRY_TEST_LIBFABRIC_TCP";

/// Where AWS's installer puts libfabric.
const AWS_FOLDERS: [&str; 2] = ["/opt/amazon/efa/lib", "/opt/amazon/efa/lib64"];

/// The ports behind [`EFA`]. libfabric has one such list for the whole process.
static EFA_PORTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Whether an entry of a list of ports stands for libfabric.
pub fn is_fabric(port: &str) -> bool {
    [EFA, TCP].contains(&port)
}

/// Whether a test has asked for the `tcp` provider in place of a fabric.
pub fn is_under_test() -> bool {
    env::var_os(TEST_VARIABLE).is_some_and(|value| value == "1")
}

/// Loads libfabric for these EFA ports, or for a test, and returns the entry that stands for them.
///
/// Call it before NIXL is loaded, which gives the name of libibverbs to an old copy of its own.
pub fn choose(ports: Vec<String>) -> Result<String> {
    let in_aws = AWS_FOLDERS.iter().map(|folder| Path::new(folder).join("libfabric.so.1"));
    open(Path::new("libfabric.so.1"))
        .or_else(|error| in_aws.into_iter().find_map(|path| open(&path).ok()).ok_or(error))
        .context("EFA needs libfabric: run AWS's EFA installer, or add it to LD_LIBRARY_PATH")?;
    *EFA_PORTS.lock() = ports;
    Ok(if is_under_test() { TCP } else { EFA }.into())
}

/// The ports that were chosen.
pub fn efa_ports() -> Vec<String> {
    EFA_PORTS.lock().clone()
}

/// Loads the plugin ahead of NIXL, which would not say what it lacks.
pub(super) fn load_plugin() -> Result<()> {
    let api = kvferry::storage::load_nixl()?;
    let folder = api.parent().context("NIXL is in no folder")?;
    let plugin = folder.join("plugins/libplugin_LIBFABRIC.so");
    if plugin.exists() && open(&plugin).is_err() {
        // The plugin links the CUDA runtime, which is seldom on the loader's path.
        cuda_runtimes(folder).for_each(|runtime| drop(open(&runtime)));
        open(&plugin).context(
            "NIXL's LIBFABRIC plugin cannot be loaded. It needs NVIDIA's driver and the CUDA runtime \
             even for host memory: install them, or add their folder to LD_LIBRARY_PATH",
        )?;
    }
    skip_destructors();
    Ok(())
}

/// Those of NVIDIA's wheels beside NIXL's, and of the toolkit.
fn cuda_runtimes(nixl: &Path) -> impl Iterator<Item = PathBuf> {
    let wheels = ["nvidia/cuda_runtime/lib", "nvidia/cu13/lib"].map(|it| nixl.with_file_name(it));
    let folders = wheels.into_iter().chain(["/usr/local/cuda/lib64".into()]);
    folders.flat_map(|folder| ["libcudart.so.12", "libcudart.so.13"].map(|it| folder.join(it)))
}

/// Opens a library for the life of the process.
fn open(path: &Path) -> Result<()> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: these libraries' initialisers ask nothing of us, and they are never closed. After a
    // failure `dlerror` gives a string that lasts until this thread's next call to the loader.
    unsafe {
        if libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL).is_null() {
            return Err(anyhow!("{}", CStr::from_ptr(libc::dlerror()).to_string_lossy()));
        }
    }
    Ok(())
}

/// At exit libfabric frees its providers under the threads that poll them, and a thread that is
/// blocked in the plugin cannot be stopped first.
fn skip_destructors() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn end_now(status: c_int, _: *mut c_void) {
        // SAFETY: the process is exiting, and Rust has flushed its own output.
        unsafe { libc::_exit(status) }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handler lasts as long as the process, and ignores its argument.
    ONCE.call_once(|| _ = unsafe { on_exit(end_now, std::ptr::null_mut()) });
}
