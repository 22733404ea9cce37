//! The GPUs that processes share, kept as files in one folder.
//!
//! Each claim on a GPU's memory is a sparse file, which also holds the memory's contents. A claim
//! counts for as long as some process has a lock on the file's first byte. The kernel drops a dead
//! process's locks, so memory comes back however its users end. No process ever waits for a lock,
//! so one that is frozen holds up nobody else.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::settings::Settings;

/// The byte that every user of a claim locks. Each later byte stands for one exported allocation.
const IN_USE: u64 = 0;

/// How often to try for memory that other processes are claiming at the same moment.
const ATTEMPTS: usize = 4;

/// Some of a GPU's memory that is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub gpu: usize,
    /// The process that made the claim, which may have ended since.
    pub pid: u32,
    pub bytes: u64,
    /// Whether this is a context's own overhead, and not an allocation.
    pub is_context: bool,
    /// Random, so that no name is used twice.
    pub(crate) token: u64,
}

impl Claim {
    fn file_name(&self) -> String {
        let kind = if self.is_context { "context" } else { "memory" };
        format!("{kind}-{}-{}-{}-{}", self.gpu, self.pid, self.bytes, self.token)
    }

    fn from_file_name(name: &str) -> Option<Self> {
        let [kind @ ("context" | "memory"), gpu, pid, bytes, token] =
            name.split('-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            gpu: gpu.parse().ok()?,
            pid: pid.parse().ok()?,
            bytes: bytes.parse().ok()?,
            is_context: kind == "context",
            token: token.parse().ok()?,
        })
    }
}

/// The claims that are in use, on all GPUs. Removes the files of those that are not.
pub fn claims(settings: &Settings) -> io::Result<Vec<Claim>> {
    let mut claims = Vec::new();
    for entry in fs::read_dir(&settings.dir)? {
        let entry = entry?;
        if let Some(claim) = entry.file_name().to_str().and_then(Claim::from_file_name) {
            match File::open(entry.path()) {
                Ok(file) if is_locked(&file, IN_USE)? => claims.push(claim),
                Ok(_) => drop(fs::remove_file(entry.path())),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(claims)
}

/// The bytes that are taken on a GPU.
pub(crate) fn used(settings: &Settings, gpu: usize) -> io::Result<u64> {
    Ok(claims(settings)?.iter().filter(|claim| claim.gpu == gpu).map(|claim| claim.bytes).sum())
}

/// A GPU's UUID, which differs from one machine to the next. `None` gives that of the one card that
/// the GPUs are part of under MIG.
pub fn uuid(settings: &Settings, gpu: Option<usize>) -> [u8; 16] {
    // The folder's path may differ between mount namespaces, and its inode does not.
    let folder = fs::metadata(&settings.dir).map(|dir| (dir.dev(), dir.ino())).ok();
    let half = |which: u8| {
        let mut hasher = DefaultHasher::new();
        (folder, gpu, which).hash(&mut hasher);
        u128::from(hasher.finish())
    };
    (half(0) << 64 | half(1)).to_be_bytes()
}

/// A GPU's UUID as `CUDA_VISIBLE_DEVICES` takes it.
pub fn uuid_text(settings: &Settings, gpu: usize) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid(settings, Some(gpu))));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// A GPU's PCI bus. Its domain, device and function are 0.
pub(crate) fn pci_bus(gpu: usize) -> u32 {
    // The hexadecimal letters catch a caller that compares addresses in the wrong case.
    0xCA + gpu as u32
}

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// Keeps a claim counted.
#[derive(Debug)]
pub(crate) struct Hold {
    pub claim: Claim,
    pub file: File,
    path: PathBuf,
}

impl Hold {
    /// Claims memory, or returns `None` if the GPU has too little.
    pub fn take(
        settings: &Settings,
        gpu: usize,
        bytes: u64,
        is_context: bool,
    ) -> io::Result<Option<Self>> {
        for _ in 0..ATTEMPTS {
            if used(settings, gpu)?.saturating_add(bytes) > settings.memory {
                break;
            }
            let claim = Claim { gpu, pid: std::process::id(), bytes, is_context, token: random() };
            let hold = Self::create(settings, claim)?;
            // Of two processes that took the last bytes together, at least one sees the other here.
            if used(settings, gpu)? <= settings.memory {
                return Ok(Some(hold));
            }
            drop(hold);
            std::thread::sleep(Duration::from_micros(random() % 2000));
        }
        Ok(None)
    }

    fn create(settings: &Settings, claim: Claim) -> io::Result<Self> {
        // The file gets its real name once it is locked, or `claims` could take it for abandoned.
        let draft = settings.dir.join(format!("draft-{}", claim.token));
        let file = File::options().read(true).write(true).create_new(true).open(&draft)?;
        file.set_len(if claim.is_context { 0 } else { claim.bytes })?;
        lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, IN_USE, 1)?;
        let path = settings.dir.join(claim.file_name());
        fs::rename(draft, &path)?;
        Ok(Self { claim, file, path })
    }

    /// Joins another process's claim, or returns `None` unless it still exports `allocation`.
    pub fn join(settings: &Settings, claim: Claim, allocation: u64) -> io::Result<Option<Self>> {
        let path = settings.dir.join(claim.file_name());
        let file = match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, IN_USE, 1)?;
        let hold = Self { claim, file, path };
        Ok(is_locked(&hold.file, allocation)?.then_some(hold))
    }

    /// Says whether other processes may open the allocation with this id, which is never 0.
    pub fn export(&self, allocation: u64, exported: bool) -> io::Result<()> {
        let kind = if exported { libc::F_RDLCK } else { libc::F_UNLCK };
        lock(&self.file, libc::F_OFD_SETLK, kind, allocation, 1).map(drop)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Closing is not enough: a mapping, or a child between fork and exec, would keep the locks.
        let _ = lock(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0);
        if is_locked(&self.file, IN_USE).is_ok_and(|locked| !locked) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Whether a byte is locked through any other opening of the file.
fn is_locked(file: &File, byte: u64) -> io::Result<bool> {
    Ok(lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1)? != libc::F_UNLCK)
}

/// Runs a locking command on `len` bytes (0 means all), and returns the kind of lock that it found.
fn lock(file: &File, command: i32, kind: i32, start: u64, len: i64) -> io::Result<i32> {
    let mut range = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start as i64,
        l_len: len,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both commands take one `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(range.l_type.into()),
    }
}
