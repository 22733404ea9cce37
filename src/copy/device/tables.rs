//! One transfer's block tables on the device.

use std::collections::BTreeMap;

use parking_lot::{Mutex, RwLock};

use super::context::cuda;
use super::{ChunkedPrefillPageMetadata, Stream};
use crate::Result;

/// The smallest buffer, of 4 KiB. Capacities are powers of two, so that buffers suit many transfers.
const MIN_CAPACITY: usize = 1024;

/// Idle buffers by device and capacity. Freeing one would wait for the whole device, so the process
/// keeps as many as it has ever needed at once.
static SPARE: Mutex<BTreeMap<(u32, usize), Vec<ChunkedPrefillPageMetadata>>> =
    Mutex::new(BTreeMap::new());

/// The device's copy of a transfer's block tables. Making and dropping one never call CUDA.
#[derive(Debug, Default)]
pub(crate) struct DeviceTables(RwLock<Vec<ChunkedPrefillPageMetadata>>);

impl DeviceTables {
    /// Brings the device's copy up to `tables`, lets `queue` add work that reads it to `stream`, and
    /// waits for the stream whether or not anything failed. The device's context must be current.
    ///
    /// The lock is held until then, so no other thread's kernel meets a table that is still being
    /// written, or a buffer that has been outgrown.
    pub(super) fn with<T>(
        &self,
        device: u32,
        tables: &[Vec<u32>],
        stream: Stream,
        queue: impl FnOnce(&[ChunkedPrefillPageMetadata]) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the stream is live and its context is current.
        let wait =
            |queued: Result<T>| unsafe { cuda!(cuStreamSynchronize(stream.raw())) }.and(queued);
        {
            let held = self.0.read();
            if held.len() >= tables.len()
                && held.iter().zip(tables).all(|(held, table)| holds(held, device, table))
            {
                return wait(queue(&held));
            }
        }
        let mut held = self.0.write();
        wait(upload(&mut held, device, tables, stream).and_then(|()| queue(&held)))
    }
}

impl Drop for DeviceTables {
    fn drop(&mut self) {
        self.0.get_mut().drain(..).for_each(put_back);
    }
}

/// A thread may come with an earlier, shorter state of the table than the one already uploaded.
fn holds(held: &ChunkedPrefillPageMetadata, device: u32, table: &[u32]) -> bool {
    held.device() == device && held.uploaded().starts_with(table)
}

fn upload(
    held: &mut Vec<ChunkedPrefillPageMetadata>,
    device: u32,
    tables: &[Vec<u32>],
    stream: Stream,
) -> Result<()> {
    for (index, table) in tables.iter().enumerate() {
        match held.get_mut(index) {
            None => held.push(take(device, table.len())?),
            Some(old) if holds(old, device, table) => continue,
            Some(old) if old.device() != device || old.block_capacity < table.len() => {
                put_back(std::mem::replace(old, take(device, table.len())?));
            }
            Some(_) => {}
        }
        held[index].upload_table(table, stream)?;
    }
    Ok(())
}

fn take(device: u32, blocks: usize) -> Result<ChunkedPrefillPageMetadata> {
    let capacity = blocks.next_power_of_two().max(MIN_CAPACITY);
    let spare = SPARE.lock().get_mut(&(device, capacity)).and_then(Vec::pop);
    spare.map_or_else(|| ChunkedPrefillPageMetadata::new(device, capacity), Ok)
}

fn put_back(mut metadata: ChunkedPrefillPageMetadata) {
    metadata.uploaded_blocks = 0;
    SPARE.lock().entry((metadata.device(), metadata.block_capacity)).or_default().push(metadata);
}
