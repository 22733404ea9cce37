//! What threads borrow to copy on a GPU.

use std::ops::{Deref, DerefMut};

use super::lock::{Condvar, Mutex};

use crate::PinnedStorage;
use kvferry_core::copy::DeviceCopier;
use kvferry_core::error::Result;
use kvferry_core::limits::DATA_BUFFER_BYTES;

pub struct Kit {
    pub copier: DeviceCopier,
    /// Where a channel's frame stands between the socket and the GPU.
    pub frame: PinnedStorage,
}

/// For each GPU that has had a pool, one kit for each copy thread.
#[derive(Default)]
pub struct Copiers {
    idle: Mutex<Vec<Kit>>,
    returned: Condvar,
    devices: Mutex<Vec<u32>>,
}

impl Copiers {
    /// Makes the GPU's kits, unless it has them.
    pub fn add(&self, device: u32, threads: usize) -> Result<()> {
        let mut devices = self.devices.lock();
        if !devices.contains(&device) {
            let make = |_| {
                let copier = DeviceCopier::new(device)?;
                Ok(Kit {
                    copier,
                    frame: PinnedStorage::new_for_device(DATA_BUFFER_BYTES, Some(device))?,
                })
            };
            let made = (0..threads).map(make).collect::<Result<Vec<_>>>()?;
            self.idle.lock().extend(made);
            devices.push(device);
        }
        Ok(())
    }

    /// Frees them, once the threads have ended.
    pub fn clear(&self) {
        self.idle.lock().clear();
    }

    /// May wait for another thread's copy, so the client's lock must not be held.
    pub fn lend(&self, device: u32) -> Loan<'_> {
        let mut idle = self.idle.lock();
        loop {
            if let Some(kit) = idle.extract_if(.., |kit| kit.copier.gpu().ordinal == device).next()
            {
                return Loan { kit: Some(Box::new(kit)), copiers: self };
            }
            self.returned.wait(&mut idle);
        }
    }
}

pub struct Loan<'a> {
    kit: Option<Box<Kit>>,
    copiers: &'a Copiers,
}

impl Deref for Loan<'_> {
    type Target = Kit;

    fn deref(&self) -> &Kit {
        self.kit.as_ref().expect("it is taken only on drop")
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut Kit {
        self.kit.as_mut().expect("it is taken only on drop")
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.copiers.idle.lock().extend(self.kit.take().map(|kit| *kit));
        self.copiers.returned.notify_all();
    }
}
