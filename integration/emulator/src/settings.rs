//! The settings, which each process reads once from its own environment.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::code::Code;

/// Each GPU has a PCI bus of its own, and UCX keeps tables of limited size.
const MAX_GPUS: usize = 16;

#[derive(Debug)]
pub struct Settings {
    /// Processes that name the same folder share their GPUs.
    pub dir: PathBuf,
    pub gpus: usize,
    /// Each GPU's memory, in bytes.
    pub memory: u64,
    pub(crate) context_bytes: u64,
    pub(crate) driver_version: i32,
    pub(crate) jit_time: Duration,
    pub(crate) visible_devices: Option<String>,
    pub(crate) trace: Option<PathBuf>,
    pub(crate) faults: Faults,
}

impl Settings {
    /// Reads the environment. The error names the variable that is wrong.
    pub fn from_environment() -> Result<Self, String> {
        let path = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let dir = path("EMULATED_GPU_DIR").filter(|dir| dir.is_dir());
        let gpus = number("EMULATED_GPUS", 2)?;
        if gpus > MAX_GPUS {
            return Err(format!("EMULATED_GPUS is {gpus}, and the most is {MAX_GPUS}"));
        }
        let bytes = |name, default: u32| number(name, default).map(|mib| u64::from(mib) << 20);
        Ok(Self {
            dir: dir.ok_or("EMULATED_GPU_DIR must name a folder. Use scripts/emulate-gpu.")?,
            gpus,
            memory: bytes("EMULATED_GPU_MIB", 8192)?,
            context_bytes: bytes("EMULATED_GPU_CONTEXT_MIB", 400)?,
            driver_version: number("EMULATED_GPU_DRIVER", 12080)?,
            jit_time: Duration::from_millis(number("EMULATED_GPU_JIT_MS", 0)?),
            visible_devices: std::env::var("CUDA_VISIBLE_DEVICES").ok(),
            trace: path("EMULATED_GPU_TRACE"),
            faults: std::env::var("EMULATED_GPU_FAULTS").unwrap_or_default().parse()?,
        })
    }
}

/// This process's settings. Wrong ones end it.
pub(crate) fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings::from_environment().unwrap_or_else(|why| crate::fatal(why)))
}

fn number<T: FromStr>(name: &str, default: T) -> Result<T, String> {
    match std::env::var(name).unwrap_or_default().as_str() {
        "" => Ok(default),
        text => text.parse().map_err(|_| format!("{name} is `{text}`, which is not a number")),
    }
}

/// What `EMULATED_GPU_FAULTS` asks for.
#[derive(Debug, Default)]
pub(crate) struct Faults {
    pub no_ipc: bool,
    pub no_peer_access: bool,
    pub no_flush: bool,
    pub mig: bool,
    pub failures: Vec<Failure>,
}

/// A driver function that is made to fail.
#[derive(Debug)]
pub(crate) struct Failure {
    pub function: String,
    code: Code,
    /// The first call that fails, counting from 1.
    first: u64,
    calls: AtomicU64,
}

impl Faults {
    /// Counts a call of `function`, and fails if that call is to fail.
    pub fn inject(&self, function: &str) -> Result<(), Code> {
        let mut outcome = Ok(());
        for failure in self.failures.iter().filter(|failure| failure.function == function) {
            if failure.calls.fetch_add(1, Ordering::Relaxed) + 1 >= failure.first {
                outcome = Err(failure.code);
            }
        }
        outcome
    }
}

impl FromStr for Faults {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut faults = Self::default();
        for word in list.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            match word {
                "no-ipc" => faults.no_ipc = true,
                "no-peer-access" => faults.no_peer_access = true,
                "no-flush" => faults.no_flush = true,
                "mig" => faults.mig = true,
                _ => faults.failures.push(Failure::parse(word).ok_or_else(|| {
                    format!(
                        "EMULATED_GPU_FAULTS has `{word}`. It takes no-ipc, no-peer-access, \
                         no-flush, mig, FUNCTION=CODE and FUNCTION=CODE@N, with a CODE from code.rs"
                    )
                })?),
            }
        }
        Ok(faults)
    }
}

impl Failure {
    fn parse(word: &str) -> Option<Self> {
        let (function, rest) = word.split_once('=')?;
        let (code, first) = rest.split_once('@').unwrap_or((rest, "1"));
        Some(Self {
            function: function.to_owned(),
            code: Code::parse(code)?,
            first: first.parse().ok().filter(|&first| first > 0)?,
            calls: AtomicU64::new(0),
        })
    }
}
