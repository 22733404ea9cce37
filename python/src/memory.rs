//! Storage, regions, planes, streams and events.
#![allow(unsafe_code)]

use std::sync::Arc;

use kvferry::{
    DType, DeviceStorage, ErrorKind, Event, HostOptions, HostStorage, MemoryDescriptor, Memset,
    PinnedStorage, StorageError, Stream,
};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

pub fn stream(handle: usize) -> Stream {
    // SAFETY: the package documents `stream` as a live stream, as every Python CUDA library must.
    unsafe { Stream::from_raw(handle) }
}

pub fn event(handle: usize) -> Event {
    // SAFETY: `_streams.py` takes the handle from an event that the caller holds during the call.
    unsafe { Event::from_raw(handle) }
}

/// A mistake in the arguments is the caller's to fix, unlike a lack of memory.
fn raise(error: StorageError) -> PyErr {
    use StorageError::{InvalidLength, InvalidSetting, OutOfBounds};
    match error {
        InvalidLength { .. } | InvalidSetting { .. } | OutOfBounds { .. } => {
            crate::raise(ErrorKind::InvalidArgument.because(error.to_string()))
        }
        _ => crate::raise(error),
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Plane(pub kvferry::Plane);

#[pyclass(frozen, module = "kvferry._native")]
pub struct Region(kvferry::Region);

#[pymethods]
impl Region {
    /// Dropped without the GIL, `owner` joins PyO3's queue of references to release later.
    #[new]
    fn new(addr: usize, len: usize, device: Option<u32>, owner: Py<PyAny>) -> Self {
        // SAFETY: `_planes.py` passes the extent that an array reports, with that array or its DLPack
        // capsule as the owner, and marks it read-only if the array is. For a raw plane, its caller
        // vouches for the extent and the owner.
        Self(unsafe { kvferry::Region::from_raw_parts(addr as _, len, device, Arc::new(owner)) })
    }

    fn read_only(&self) -> Self {
        Self(self.0.clone().read_only())
    }

    /// `dtype` is a DLPack type code and a size in bytes.
    fn plane(
        &self,
        offset: usize,
        dtype: (u8, u8),
        shape: [usize; 4],
        strides: [usize; 4],
    ) -> PyResult<Plane> {
        let dtype = match dtype {
            (0, 1) => DType::I8,
            (1, 1) => DType::U8,
            (2, 2) => DType::F16,
            (2, 4) => DType::F32,
            (2, 8) => DType::F64,
            (4, 2) => DType::BF16,
            (10, 1) => DType::F8E4M3,
            (12, 1) => DType::F8E5M2,
            (code, size) => DType::Other { code: code.into(), size },
        };
        self.0.strided_plane(offset, dtype, shape, strides).map(Plane).map_err(crate::raise)
    }
}

enum Kind {
    Host(Arc<HostStorage>),
    Pinned(Arc<PinnedStorage>),
    Device(Arc<DeviceStorage>),
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Storage(Kind);

macro_rules! any_kind {
    ($self:ident, $storage:ident => $body:expr) => {
        match &$self.0 {
            Kind::Host($storage) => $body,
            Kind::Pinned($storage) => $body,
            Kind::Device($storage) => $body,
        }
    };
}

fn host(
    len: usize,
    pages: &str,
    node: Option<u32>,
    shared: bool,
) -> Result<HostStorage, StorageError> {
    let options = HostOptions::default().page_size(pages.parse()?);
    HostStorage::with_options(len, &options.numa_node(node).shareable(shared))
}

#[pymethods]
impl Storage {
    #[staticmethod]
    fn host(
        py: Python<'_>,
        len: usize,
        page_size: &str,
        numa_node: Option<u32>,
        shareable: bool,
    ) -> PyResult<Self> {
        let storage = py.detach(|| host(len, page_size, numa_node, shareable));
        Ok(Self(Kind::Host(Arc::new(storage.map_err(raise)?))))
    }

    #[staticmethod]
    fn pinned(
        py: Python<'_>,
        len: usize,
        device: Option<u32>,
        page_size: Option<&str>,
        numa_node: Option<u32>,
    ) -> PyResult<Self> {
        let storage = py.detach(|| match (page_size, numa_node) {
            (None, None) => PinnedStorage::new_for_device(len, device),
            _ => PinnedStorage::pin(
                host(len, page_size.unwrap_or("none"), numa_node, false)?,
                device,
            ),
        });
        Ok(Self(Kind::Pinned(Arc::new(storage.map_err(raise)?))))
    }

    #[staticmethod]
    fn device(py: Python<'_>, len: usize, device: u32) -> PyResult<Self> {
        let storage = py.detach(|| DeviceStorage::new(len, device));
        Ok(Self(Kind::Device(Arc::new(storage.map_err(raise)?))))
    }

    fn addr(&self) -> usize {
        any_kind!(self, storage => storage.addr())
    }

    fn size(&self) -> usize {
        any_kind!(self, storage => storage.size())
    }

    fn check_process(&self) -> PyResult<()> {
        kvferry_core::fork::check_inherited(self.addr()..self.addr() + self.size()).map_err(raise)
    }

    fn region(&self) -> Region {
        Region(any_kind!(self, storage => kvferry::Region::new(storage.clone())))
    }

    fn numa_node(&self) -> Option<u32> {
        match &self.0 {
            Kind::Host(storage) => storage.numa_node(),
            Kind::Pinned(storage) => storage.numa_node(),
            Kind::Device(_) => None,
        }
    }

    fn is_cuda_pinned(&self) -> bool {
        matches!(&self.0, Kind::Pinned(storage) if storage.is_cuda_pinned())
    }

    fn lock(&self, py: Python<'_>) -> PyResult<()> {
        let Kind::Host(storage) = &self.0 else { return Ok(()) };
        py.detach(|| storage.lock()).map_err(raise)
    }

    fn memset(&self, py: Python<'_>, value: u8, offset: usize, size: usize) -> PyResult<()> {
        py.detach(|| any_kind!(self, storage => storage.memset(value, offset, size))).map_err(raise)
    }

    fn read_at<'py>(
        &self,
        py: Python<'py>,
        offset: usize,
        size: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        if size > self.size() {
            return Err(raise(StorageError::OutOfBounds { offset, size, len: self.size() }));
        }
        PyBytes::new_with(py, size, |into| {
            py.detach(|| any_kind!(self, storage => storage.read_at(offset, into))).map_err(raise)
        })
    }

    fn write_at(&self, py: Python<'_>, offset: usize, from: &[u8]) -> PyResult<()> {
        py.detach(|| any_kind!(self, storage => storage.write_at(offset, from))).map_err(raise)
    }
}
