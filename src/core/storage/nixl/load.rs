//! Finds NIXL's C API and loads it.
//!
//! nixl-sys opens the library by its bare name, and aborts if that fails. The loader gives it one
//! that is already open under that name, so opening it first by path needs no `LD_LIBRARY_PATH`.

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::os::unix::Library;
use parking_lot::Mutex;

use super::library::open;
use super::verbs_alias;
use crate::storage::StorageError;

const LIBRARY: &str = "libnixl_capi.so";
/// CUDA 12 comes first because it runs on the drivers of both.
const WHEELS: [&str; 2] = ["nixl_cu12", "nixl_cu13"];

/// Loads NIXL, once, and returns the path of its C API. Call it before anything in [`nixl_sys`].
///
/// If `KVFERRY_NIXL_DIR` is set, NIXL must be there: in an unpacked wheel, a `site-packages` folder,
/// an installation prefix or a folder of libraries. Otherwise the first of these is used:
///
/// 1. `nixl/` beside the executable, or `.cache/nixl/` in a folder above it;
/// 2. the Python environment that holds the executable, then `VIRTUAL_ENV` and `CONDA_PREFIX`;
/// 3. the packages of `python3`;
/// 4. `/opt/nvidia/nvda_nixl`;
/// 5. the dynamic loader's own path.
pub fn load_nixl() -> Result<PathBuf, StorageError> {
    static LOADED: Mutex<Option<PathBuf>> = Mutex::new(None);

    let mut loaded = LOADED.lock();
    if let Some(path) = &*loaded {
        return Ok(path.clone());
    }
    let path = load().map_err(|reason| StorageError::NixlUnavailable { reason })?;
    Ok(loaded.insert(path).clone())
}

fn load() -> Result<PathBuf, String> {
    let found = match env::var_os("KVFERRY_NIXL_DIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => Some(library_in(Path::new(&dir)).ok_or_else(|| {
            format!("KVFERRY_NIXL_DIR is {dir:?}, which holds neither a NIXL wheel nor {LIBRARY}")
        })?),
        None => usual_places().find_map(|dir| library_in(&dir)),
    };
    let library = match found {
        Some(path) => {
            open(&path).map_err(|why| format!("NIXL at {path:?} cannot be loaded: {why}"))?
        }
        None => open(Path::new(LIBRARY)).map_err(|why| {
            format!(
                "NIXL is not beside the executable, in a Python environment, \
                 in /opt/nvidia/nvda_nixl or on the loader's path ({why})"
            )
        })?,
    };
    let path = real_path(&library).ok_or(format!("the {LIBRARY} that was found is not NIXL's"))?;
    if let Some(verbs) = bundled_verbs(&path) {
        verbs_alias::install(&verbs)
            .map_err(|why| format!("NIXL's {verbs:?} cannot be loaded: {why}"))?;
        open_rdma_drivers();
    }
    if nixl_sys::is_stub() {
        return Err(format!("nixl-sys cannot see {path:?}: it was called before `load_nixl`"));
    }
    Ok(path)
}

/// The file that the loader took the C API from, with links resolved.
fn real_path(library: &Library) -> Option<PathBuf> {
    // SAFETY: the symbol is never called, and `dladdr` fills in `info` when it succeeds, with a
    // name that lasts as long as the library is open.
    let name = unsafe {
        let symbol = library.get::<*const c_void>("nixl_capi_create_agent").ok()?;
        let mut info = MaybeUninit::uninit();
        if nix::libc::dladdr(*symbol, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}

/// Lazy, so that Python is started only if the places before it have failed.
fn usual_places() -> impl Iterator<Item = PathBuf> {
    let exe = env::current_exe().unwrap_or_default();
    let above: Vec<&Path> = exe.ancestors().skip(1).collect();
    let beside = above.first().map(|dir| dir.join("nixl"));
    let caches = above.iter().map(|dir| dir.join(".cache/nixl")).filter(|dir| is_trusted(dir));
    let own_packages = above.iter().filter(|dir| dir.ends_with("site-packages")).map(PathBuf::from);
    let prefixes = above.get(1).map(PathBuf::from).into_iter().chain(
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from),
    );
    let packages = prefixes
        .filter(|prefix| prefix.is_absolute())
        .flat_map(|prefix| entries(&prefix.join("lib"), "python3"))
        .map(|python| python.join("site-packages"))
        .filter(|dir| is_trusted(dir));
    let near: Vec<_> =
        beside.into_iter().chain(caches).chain(own_packages).chain(packages).collect();

    near.into_iter()
        .chain(std::iter::once_with(python_path).flatten())
        .chain([PathBuf::from("/opt/nvidia/nvda_nixl")])
}

/// The search climbs through folders such as /tmp, where any user could leave a library. A folder
/// counts only if it belongs to root, to this user or to the executable's owner.
fn is_trusted(dir: &Path) -> bool {
    let owner = |path: &Path| path.metadata().map(|metadata| metadata.uid()).ok();
    owner(dir).is_some_and(|uid| {
        uid == 0 || ["/proc/self", "/proc/self/exe"].iter().any(|p| owner(p.as_ref()) == Some(uid))
    })
}

fn python_path() -> Vec<PathBuf> {
    let Ok(output) =
        Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output()
    else {
        return Vec::new();
    };
    let lines = String::from_utf8_lossy(&output.stdout);
    lines.lines().map(PathBuf::from).filter(|dir| dir.is_absolute()).collect()
}

fn library_in(dir: &Path) -> Option<PathBuf> {
    let wheels = WHEELS.map(|wheel| format!(".{wheel}.mesonpy.libs"));
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let folders = wheels.iter().map(String::as_str).chain(["", "lib", "lib64", &multiarch]);
    folders.into_iter().find_map(|folder| {
        std::path::absolute(dir.join(folder).join(LIBRARY)).ok().filter(|path| path.is_file())
    })
}

/// The renamed libibverbs of the wheel that `library` is part of.
fn bundled_verbs(library: &Path) -> Option<PathBuf> {
    let folder = library.parent()?;
    let wheel = folder.file_name()?.to_str()?.strip_prefix('.')?.strip_suffix(".mesonpy.libs")?;
    entries(&folder.with_file_name(format!("{wheel}.libs")), "libibverbs-").pop()
}

/// The wheel's libibverbs looks for drivers only where Red Hat keeps them. Debian's and Ubuntu's
/// register with it once they are open.
fn open_rdma_drivers() {
    let folder = format!("/usr/lib/{}-linux-gnu/libibverbs", env::consts::ARCH);
    // UCX can drive an mlx5 card only if the wheel's own copy of that driver has opened it.
    let bundled = entries(folder.as_ref(), "libmlx5-");
    for driver in entries(folder.as_ref(), "lib").iter().filter(|path| !bundled.contains(path)) {
        if let Err(why) = open(driver) {
            tracing::debug!(why, "an RDMA driver does not fit NIXL's libibverbs");
        }
    }
}

fn entries(dir: &Path, prefix: &str) -> Vec<PathBuf> {
    let named = |name: &OsStr| name.as_encoded_bytes().starts_with(prefix.as_bytes());
    let all = dir.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = all.filter(|e| named(&e.file_name())).map(|e| e.path()).collect();
    paths.sort();
    paths
}
