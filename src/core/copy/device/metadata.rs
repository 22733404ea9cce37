//! A sequence's block table and length, kept on the device from chunk to chunk.

use std::ops::Range;

use super::Stream;
use crate::cuda::{Gpu, driver};
use crate::error::Result;
use crate::error::ensure;
use crate::storage::{DeviceStorage, MemoryDescriptor};

const ENTRY: usize = size_of::<u32>();

/// One sequence's paged-attention metadata, kept on the device across the chunks of a prefill.
///
/// Allocate it once for the prompt and [`update`](Self::update) it for each chunk. The buffers keep
/// their addresses, and only the changed tail of the table is uploaded.
///
/// ```no_run
/// let mut metadata = kvferry::ChunkedPrefillPageMetadata::new(0, 64)?;
/// assert_eq!(metadata.update(&[7, 3], 32, None)?, 0..2);
/// assert_eq!(metadata.update(&[7, 3, 9], 40, None)?, 2..3);
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Debug)]
pub struct ChunkedPrefillPageMetadata {
    /// The block ids, as 32-bit entries.
    pub block_table: DeviceStorage,
    /// The running length in tokens, as one 32-bit entry.
    pub seq_len: DeviceStorage,
    /// The entries allocated for this prompt.
    pub block_capacity: usize,
    /// The entries already on the device. Lower it to have the rest uploaded again.
    pub uploaded_blocks: usize,
    device: u32,
    /// What was uploaded, to tell what has changed.
    mirror: Vec<u32>,
}

impl ChunkedPrefillPageMetadata {
    /// Allocates room for `block_capacity` entries on GPU `device`.
    ///
    /// # Errors
    /// If the capacity is zero or over `u32::MAX`, the device is absent, or its memory is full.
    pub fn new(device: u32, block_capacity: usize) -> Result<Self> {
        ensure!(
            (1..=u32::MAX as usize).contains(&block_capacity),
            InvalidArgument,
            "block_capacity is {block_capacity}, and must be from 1 to {}",
            u32::MAX
        );
        Ok(Self {
            block_table: DeviceStorage::packed(block_capacity * ENTRY, device)?,
            seq_len: DeviceStorage::packed(ENTRY, device)?,
            block_capacity,
            uploaded_blocks: 0,
            device,
            mirror: Vec::new(),
        })
    }

    /// Makes the device's table equal to `blocks`, the whole table so far, and its length `seq_len`.
    /// Returns the entries that it uploaded: all from the first one that is new or was replaced.
    ///
    /// With a `stream` the upload is queued on it. With none it has finished when this returns.
    ///
    /// # Errors
    /// [`InvalidBlocks`](crate::error::ErrorKind::InvalidBlocks), with nothing changed, for more blocks
    /// than `block_capacity`; [`Memory`](crate::error::ErrorKind::Memory) if CUDA fails.
    pub fn update(
        &mut self,
        blocks: &[u32],
        seq_len: u32,
        stream: Option<Stream>,
    ) -> Result<Range<usize>> {
        let gpu = Gpu::get(self.device)?;
        let _current = gpu.enter()?;
        let queue = stream.unwrap_or(Stream(0));
        let tail = self.upload_table(blocks, queue)?;
        upload(&self.seq_len, 0, &[seq_len], queue)?;
        if stream.is_none() {
            // SAFETY: the stream is live and its context is current.
            unsafe { driver::cuStreamSynchronize(queue.0) }?;
        }
        Ok(tail)
    }

    /// Queues the changed tail of the table. The device's context must be current.
    pub(super) fn upload_table(&mut self, blocks: &[u32], stream: Stream) -> Result<Range<usize>> {
        let tail = changed_tail(self.uploaded(), blocks, self.block_capacity)?;
        self.uploaded_blocks = tail.start;
        self.mirror.truncate(tail.start);
        self.mirror.extend_from_slice(&blocks[tail.clone()]);
        upload(&self.block_table, tail.start, &self.mirror[tail.clone()], stream)?;
        self.uploaded_blocks = tail.end;
        Ok(tail)
    }

    /// The entries known to be on the device.
    fn uploaded(&self) -> &[u32] {
        &self.mirror[..self.uploaded_blocks.min(self.mirror.len())]
    }
}

fn changed_tail(uploaded: &[u32], blocks: &[u32], capacity: usize) -> Result<Range<usize>> {
    ensure!(
        blocks.len() <= capacity,
        InvalidBlocks,
        "the table has {} blocks, but block_capacity is {capacity}: allocate for the whole prompt",
        blocks.len()
    );
    Ok(uploaded.iter().zip(blocks).take_while(|(old, new)| old == new).count()..blocks.len())
}

/// Queues a write of `entries`, which are not in pinned memory, from entry `first` of `buffer` on.
fn upload(buffer: &DeviceStorage, first: usize, entries: &[u32], stream: Stream) -> Result<()> {
    // The fields are public, so only the buffer itself can say how large it is.
    let (end, room) = (first + entries.len(), buffer.size() / ENTRY);
    ensure!(end <= room, InvalidBlocks, "{end} entries do not fit a device buffer of {room}");
    if entries.is_empty() {
        return Ok(());
    }
    let to = buffer.addr() + first * ENTRY;
    // SAFETY: the range is within the buffer, freeing which waits for the device. The driver has
    // staged pageable memory by the time it returns, so `entries` need not outlive the call.
    unsafe {
        driver::cuMemcpyHtoDAsync_v2(to, entries.as_ptr().cast(), size_of_val(entries), stream.0)
    }?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn only_appended_blocks_are_uploaded() {
        assert_eq!(changed_tail(&[], &[7, 3], 4), Ok(0..2));
        assert_eq!(changed_tail(&[7, 3], &[7, 3, 9, 1], 4), Ok(2..4));
        assert_eq!(changed_tail(&[7, 3], &[7, 3], 4), Ok(2..2));
    }

    #[test]
    fn a_replaced_entry_starts_the_tail() {
        assert_eq!(changed_tail(&[7, 3], &[7, 5], 4), Ok(1..2));
        assert_eq!(changed_tail(&[7, 3], &[7, 5, 9], 4), Ok(1..3));
        assert_eq!(changed_tail(&[7, 3, 9], &[8, 3, 9], 4), Ok(0..3));
    }

    #[test]
    fn a_table_that_shrank_uploads_nothing() {
        assert_eq!(changed_tail(&[7, 3, 9], &[7], 4), Ok(1..1));
    }

    #[test]
    fn more_blocks_than_the_capacity_are_refused_by_name() {
        let error = changed_tail(&[7], &[7, 3, 9], 2).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidBlocks);
        assert!(error.to_string().contains("3 blocks, but block_capacity is 2"), "{error}");
    }

    #[test]
    fn an_impossible_capacity_is_refused_before_any_gpu_is_sought() {
        for capacity in [0, usize::MAX] {
            let error = ChunkedPrefillPageMetadata::new(0, capacity).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        }
    }
}
