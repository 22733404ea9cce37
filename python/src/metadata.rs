//! A sequence's block table on the device.

use std::sync::Mutex;

use kvferry::{ChunkedPrefillPageMetadata, MemoryDescriptor};
use pyo3::prelude::*;

use crate::memory::stream;
use crate::{lock, raise};

#[pyclass(frozen, module = "kvferry._native")]
pub struct PageMetadata(Mutex<ChunkedPrefillPageMetadata>);

#[pymethods]
impl PageMetadata {
    #[new]
    fn new(py: Python<'_>, device: u32, block_capacity: usize) -> PyResult<Self> {
        let metadata = py.detach(|| ChunkedPrefillPageMetadata::new(device, block_capacity));
        Ok(Self(Mutex::new(metadata.map_err(raise)?)))
    }

    /// Of the block table, and of the length.
    fn addresses(&self) -> (usize, usize) {
        let metadata = lock(&self.0);
        (metadata.block_table.addr(), metadata.seq_len.addr())
    }

    fn uploaded_blocks(&self) -> usize {
        lock(&self.0).uploaded_blocks
    }

    fn update(
        &self,
        py: Python<'_>,
        blocks: Vec<u32>,
        seq_len: u32,
        handle: Option<usize>,
    ) -> PyResult<(usize, usize)> {
        let tail = py.detach(|| lock(&self.0).update(&blocks, seq_len, handle.map(stream)));
        tail.map(|tail| (tail.start, tail.end)).map_err(raise)
    }
}
