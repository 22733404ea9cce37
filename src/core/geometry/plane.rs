//! A worker's memory, and strided views of it.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::copy::View;
use crate::error::{ErrorKind, Result, ensure};
use crate::storage::{MemType, NixlCompatible};

/// The type of a plane's elements. Both sides of a transfer must have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
    F8E4M3,
    F8E5M2,
    I8,
    U8,
    /// Any other type: `size` bytes (1 to 16), and a `code` that tells types of one size apart.
    Other {
        code: u16,
        size: u8,
    },
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Other { size, .. } => size.into(),
        }
    }
}

/// Host or device memory that planes point into. It stays allocated while any clone, plane, pool or
/// transfer uses it.
#[derive(Clone)]
pub struct Region {
    pub(crate) addr: usize,
    pub(crate) len: usize,
    pub(crate) device: Option<u32>,
    pub(crate) writable: bool,
    pub(crate) owner: Arc<dyn Any + Send + Sync>,
}

impl Region {
    /// All of one of kvferry's storages.
    pub fn new<S: NixlCompatible + Send + Sync + 'static>(storage: Arc<S>) -> Self {
        let (ptr, len, kind, device) = storage.nixl_params();
        let device = (kind == MemType::Vram).then_some(device as u32);
        Self { addr: ptr as usize, len, device, writable: true, owner: storage }
    }

    /// The caller's own memory, from any allocator: on the host, or on the CUDA device `device`.
    ///
    /// # Safety
    ///
    /// `len` bytes at `ptr` must stay readable, and writable unless the region is made
    /// [`read_only`](Self::read_only), for as long as `owner` lives. Device memory must be usable
    /// from the device's primary context. No Rust reference may cover blocks while a pull writes
    /// them, and no mutable one while an offer holds them.
    pub unsafe fn from_raw_parts(
        ptr: *mut u8,
        len: usize,
        device: Option<u32>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { addr: ptr as usize, len, device, writable: true, owner }
    }

    /// Lets a pool offer from this memory, but not pull into it.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { writable: false, ..self }
    }

    /// A dense plane of shape `[blocks, heads, tokens, dim]` that starts `offset` bytes in.
    pub fn plane(&self, offset: usize, dtype: DType, shape: [usize; 4]) -> Result<Plane> {
        let [_, heads, tokens, dim] = shape;
        let head = tokens.saturating_mul(dim);
        self.strided_plane(offset, dtype, shape, [heads.saturating_mul(head), head, dim, 1])
    }

    /// A plane of shape `[blocks, heads, tokens, dim]` that starts `offset` bytes in, with
    /// `strides` counted in elements. Every layout is such a view: a token-major cache, for one, has
    /// the strides `[tokens * heads * dim, dim, heads * dim, 1]`.
    pub fn strided_plane(
        &self,
        offset: usize,
        dtype: DType,
        shape: [usize; 4],
        strides: [usize; 4],
    ) -> Result<Plane> {
        let element = dtype.size();
        ensure!(
            (1..=16).contains(&element),
            InvalidLayout,
            "an element of {element} bytes is not supported: use 1 to 16"
        );
        ensure!(
            shape.iter().all(|&extent| (1..u32::MAX as usize).contains(&extent)),
            InvalidLayout,
            "a plane of shape {shape:?} has an empty or absurdly long axis"
        );
        // An axis with one index never moves, so its stride is whatever the caller's library left.
        let bytes: [usize; 4] = std::array::from_fn(|axis| match shape[axis] {
            1 => element,
            _ => strides[axis].saturating_mul(element),
        });
        let end = (0..4).fold(offset.saturating_add(element), |end, axis| {
            end.saturating_add(bytes[axis].saturating_mul(shape[axis] - 1))
        });
        if end > self.len {
            return Err(ErrorKind::InvalidLayout.because(format!(
                "shape {shape:?} with strides {strides:?} at offset {offset} runs outside its memory: \
                 it reaches byte {end} of {}",
                self.len
            )));
        }
        let view = View { addr: self.addr + offset, element, shape, strides: bytes };
        Ok(Plane { region: self.clone(), dtype, view })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("len", &self.len)
            .field("device", &self.device)
            .field("writable", &self.writable)
            .finish_non_exhaustive()
    }
}

/// One layer's keys, values or latents: a strided view `[blocks, heads, tokens, dim]` of a [`Region`].
#[derive(Clone, Debug)]
pub struct Plane {
    pub(crate) region: Region,
    pub(crate) dtype: DType,
    pub(crate) view: View,
}
