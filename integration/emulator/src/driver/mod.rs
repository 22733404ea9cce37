//! What the driver keeps for one process.
//!
//! All of it is behind one lock. Nothing waits for a stream while it holds that lock: a call takes
//! [`Mark`]s of the work that it must wait for, unlocks, and then waits.

mod addresses;
mod capture;
mod capture_mode;
mod context;
mod context_id;
mod memory;
mod queue;
mod stream;
pub mod thread;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub use capture_mode::Mode;
pub use context::{enter, settle};
pub use context_id::ContextId;
pub use memory::{Exported, Kind, Region};
pub use queue::{Health, Mark, Wait};
pub use stream::Event;

use crate::code::{Code, Result, require};
use crate::machine;
use crate::ptx::Module;
use crate::settings::{Settings, settings};

/// A context, stream, event, module, function or graph, as the application sees it. No value is
/// used twice, so a stale handle is always recognised.
pub type Handle = usize;

pub type Locked = MutexGuard<'static, Driver>;

pub struct Driver {
    /// Each visible GPU's primary context, while it is retained.
    contexts: Vec<Option<context::Context>>,
    streams: BTreeMap<Handle, stream::Stream>,
    captures: BTreeMap<Handle, capture::Capture>,
    pub events: BTreeMap<Handle, Event>,
    pub modules: BTreeMap<Handle, Loaded>,
    pub graphs: Vec<Handle>,
    pub memory: memory::Memory,
    last_handle: Handle,
}

/// A module in a context.
pub struct Loaded {
    pub context: ContextId,
    pub module: Arc<Module>,
    /// A handle for each of the module's kernels.
    pub functions: Vec<Handle>,
}

struct Process {
    /// The machine's index of the GPU for each of this process's ordinals.
    visible: Vec<usize>,
    driver: Mutex<Driver>,
}

static PROCESS: OnceLock<Process> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

/// Starts the driver, if it has a GPU to show.
pub fn initialize() -> Result {
    require(!is_forked(), Code::NOT_INITIALIZED)?;
    let visible = visible_gpus(settings());
    require(!visible.is_empty(), Code::NO_DEVICE)?;
    PROCESS.get_or_init(|| {
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
        #[allow(unsafe_code)]
        unsafe {
            libc::pthread_atfork(None, None, Some(in_child))
        };
        let driver = Driver {
            contexts: visible.iter().map(|_| None).collect(),
            streams: BTreeMap::new(),
            captures: BTreeMap::new(),
            events: BTreeMap::new(),
            modules: BTreeMap::new(),
            graphs: Vec::new(),
            memory: memory::Memory::new(settings()),
            last_handle: context_id::LAST_CONTEXT,
        };
        Process { visible, driver: Mutex::new(driver) }
    });
    Ok(())
}

/// Whether this process was forked from one that had started the driver.
pub fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

pub fn lock() -> Result<Locked> {
    Ok(process()?.driver.lock().unwrap())
}

/// The machine's index of the GPU for each of this process's ordinals.
pub fn visible() -> Result<&'static [usize]> {
    Ok(&process()?.visible)
}

/// The machine's index of the GPU with this ordinal.
pub fn gpu(ordinal: i32) -> Result<usize> {
    visible()?.get(ordinal as usize).copied().ok_or(Code::INVALID_DEVICE)
}

/// Turns a failure of the host, such as a full disk, into the driver's error.
pub fn os_error(error: std::io::Error) -> Code {
    crate::report(format!("cannot use {}: {error}", settings().dir.display()));
    Code::OPERATING_SYSTEM
}

impl Driver {
    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        self.last_handle
    }
}

fn process() -> Result<&'static Process> {
    PROCESS.get().filter(|_| !is_forked()).ok_or(Code::NOT_INITIALIZED)
}

/// Reads `CUDA_VISIBLE_DEVICES`. As in the real driver, the list ends at an entry that names no GPU,
/// and one that names a GPU twice hides them all.
fn visible_gpus(settings: &Settings) -> Vec<usize> {
    let all = 0..settings.gpus;
    let Some(list) = &settings.visible_devices else { return all.collect() };
    let find = |entry: &str| {
        let uuid = entry.replacen("MIG-", "GPU-", 1);
        let names = |&gpu: &usize| {
            entry.parse() == Ok(gpu)
                || uuid.starts_with("GPU-") && machine::uuid_text(settings, gpu).starts_with(&uuid)
        };
        match all.clone().filter(names).collect::<Vec<_>>()[..] {
            [gpu] => Some(gpu),
            _ => None,
        }
    };
    let gpus: Vec<_> = list.split(',').map(str::trim).map_while(find).collect();
    let repeats = gpus.iter().enumerate().any(|(at, gpu)| gpus[..at].contains(gpu));
    if repeats { Vec::new() } else { gpus }
}
