//! Registration with NIXL, and finding NIXL in the first place.

mod library;
mod load;
mod verbs_alias;

use std::any::Any;

use nixl_sys::{Agent, OptArgs, RegistrationHandle};

pub use load::load_nixl;

use super::{MemType, MemoryDescriptor, NixlCompatible, NixlDescriptor, StorageError, StorageKind};

/// Storage that is registered with a NIXL agent. Dropping it deregisters first, then frees.
///
/// NIXL cannot cancel a transfer, so keep this until every transfer that names it has ended.
#[derive(Debug)]
pub struct NixlRegistered<S> {
    // Declared first, so that it is dropped first.
    registration: RegistrationHandle,
    descriptor: NixlDescriptor,
    storage: S,
}

/// Registers storage with the agent's backends, or with those that `opt_args` names.
///
/// Call [`load_nixl`] before making the agent. The storage is dropped on failure; pass an `Arc` to
/// keep it.
pub fn register_with_nixl<S: NixlCompatible>(
    storage: S,
    agent: &Agent,
    opt_args: Option<&OptArgs>,
) -> Result<NixlRegistered<S>, StorageError> {
    let (start, size, mem_type, device_id) = storage.nixl_params();
    crate::fork::check_inherited(start.addr()..start.addr() + size)?;
    let descriptor = NixlDescriptor { addr: start as u64, size, mem_type, device_id };
    let registration = agent
        .register_memory(&Region(descriptor), opt_args)
        .map_err(|error| StorageError::Registration { len: size, source: Box::new(error) })?;
    Ok(NixlRegistered { registration, descriptor, storage })
}

impl<S> NixlRegistered<S> {
    /// The storage that is registered.
    pub fn storage(&self) -> &S {
        &self.storage
    }

    /// Deregisters the storage and gives it back.
    pub fn into_storage(self) -> S {
        drop(self.registration);
        self.storage
    }
}

impl<S: MemoryDescriptor + 'static> MemoryDescriptor for NixlRegistered<S> {
    fn addr(&self) -> usize {
        self.storage.addr()
    }

    fn size(&self) -> usize {
        self.storage.size()
    }

    fn storage_kind(&self) -> StorageKind {
        self.storage.storage_kind()
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        Some(self.descriptor)
    }
}

impl From<MemType> for nixl_sys::MemType {
    fn from(mem_type: MemType) -> Self {
        match mem_type {
            MemType::Dram => Self::Dram,
            MemType::Vram => Self::Vram,
        }
    }
}

/// A descriptor in the form that nixl-sys registers.
#[derive(Debug)]
struct Region(NixlDescriptor);

impl nixl_sys::MemoryRegion for Region {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.0.addr as *const u8
    }

    fn size(&self) -> usize {
        self.0.size
    }
}

impl nixl_sys::NixlDescriptor for Region {
    fn mem_type(&self) -> nixl_sys::MemType {
        self.0.mem_type.into()
    }

    fn device_id(&self) -> u64 {
        self.0.device_id
    }
}
