//! The memory that holds a KV cache: the host's, or a GPU's.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use kvferry::{DeviceStorage, HostStorage, Region, StorageError};

#[derive(Clone, Copy, ValueEnum)]
pub enum Memory {
    /// Host memory
    Host,
    /// The memory of GPU 0. The model still computes on the CPU, from copies of what it needs
    Device,
}

pub enum Storage {
    Host(Arc<HostStorage>),
    Device(Arc<DeviceStorage>),
}

impl Storage {
    pub fn new(memory: Memory, len: usize) -> Result<Self> {
        let storage = match memory {
            Memory::Host => HostStorage::new(len).map(Arc::new).map(Self::Host),
            Memory::Device => DeviceStorage::new(len, 0).map(Arc::new).map(Self::Device),
        };
        if let Err(error @ StorageError::NoDevice { .. }) = storage {
            bail!("{error}. Without a GPU, use --memory host or run under scripts/emulate-gpu");
        }
        storage.context("cannot allocate the KV cache: lower --context or --block-size")
    }

    pub fn region(&self) -> Region {
        match self {
            Self::Host(storage) => Region::new(storage.clone()),
            Self::Device(storage) => Region::new(storage.clone()),
        }
    }

    pub fn read_at(&self, offset: usize, into: &mut [f32]) -> Result<(), StorageError> {
        let into = bytemuck::cast_slice_mut(into);
        match self {
            Self::Host(storage) => storage.read_at(offset, into),
            Self::Device(storage) => storage.read_at(offset, into),
        }
    }

    pub fn write_at(&self, offset: usize, from: &[f32]) -> Result<(), StorageError> {
        let from = bytemuck::cast_slice(from);
        match self {
            Self::Host(storage) => storage.write_at(offset, from),
            Self::Device(storage) => storage.write_at(offset, from),
        }
    }
}
