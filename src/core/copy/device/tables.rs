//! The entries of a transfer's block tables that one launch reads, where its kernel can reach them.

use std::ops::Range;

use super::{ChunkedPrefillPageMetadata, Stream};
use crate::copy::Tile;
use crate::error::Result;
use crate::storage::PinnedStorage;

/// 512 KiB, so that a worker's copy threads fit one 2 MiB block of GPU memory between them. A slot of
/// the default size has more only if its pages are under 48 bytes.
const DEVICE_ENTRIES: usize = 1 << 17;
const ENTRY: usize = size_of::<u32>();

/// One copier's room for table entries. On the GPU it never grows, however many transfers are open.
pub(super) struct Tables {
    device: u32,
    /// `None` if the GPU had no room even for this.
    on_device: Option<ChunkedPrefillPageMetadata>,
    /// For entries that do not fit there. The kernel then reads them across PCIe.
    pinned: PinnedStorage,
    /// The parts of the tables that are in use, in order, and where each starts in `entries`.
    windows: Vec<(usize, Range<usize>, usize)>,
    entries: Vec<u32>,
    /// The device's address of `entries`.
    base: usize,
}

impl Tables {
    pub fn new(device: u32) -> Result<Self> {
        Ok(Self {
            device,
            pinned: PinnedStorage::new_for_device(DEVICE_ENTRIES * ENTRY, Some(device))?,
            on_device: ChunkedPrefillPageMetadata::new(device, DEVICE_ENTRIES).ok(),
            windows: Vec::new(),
            entries: Vec::new(),
            base: 0,
        })
    }

    /// Makes the entries of `tiles` readable by the next kernel on `stream`, which must be idle. The
    /// slots of one transfer mostly share their entries, and those are not uploaded again.
    pub fn upload(&mut self, tiles: &[Tile], tables: &[Vec<u32>], stream: Stream) -> Result<()> {
        self.windows.clear();
        let tiles = tiles.iter().filter(|tile| tile.bytes() > 0);
        self.windows.extend(tiles.map(|tile| (tile.table, tile.blocks(), 0)));
        self.windows.sort_unstable_by_key(|(table, blocks, _)| (*table, blocks.start));
        self.windows.dedup_by(|(table, next, _), (same, window, _)| {
            let joins = table == same && next.start <= window.end;
            window.end = if joins { window.end.max(next.end) } else { window.end };
            joins
        });
        self.entries.clear();
        for (table, blocks, start) in &mut self.windows {
            *start = self.entries.len();
            self.entries.extend_from_slice(&tables[*table][blocks.clone()]);
        }

        if let Some(buffer) =
            self.on_device.as_mut().filter(|_| self.entries.len() <= DEVICE_ENTRIES)
        {
            buffer.upload_table(&self.entries, stream)?;
            self.base = crate::storage::MemoryDescriptor::addr(&buffer.block_table);
            return Ok(());
        }
        let bytes: Vec<_> = self.entries.iter().flat_map(|entry| entry.to_ne_bytes()).collect();
        if bytes.len() > self.pinned.len() {
            let len = bytes.len().next_power_of_two();
            self.pinned = PinnedStorage::new_for_device(len, Some(self.device))?;
        }
        self.pinned.write_at(0, &bytes)?;
        self.base = self.pinned.device_addr().expect("it was pinned for a GPU");
        Ok(())
    }

    /// The device's address of the first entry of a tile that was uploaded.
    pub fn first_entry(&self, tile: &Tile) -> usize {
        let place = (tile.table, tile.blocks().start);
        let after =
            self.windows.partition_point(|(table, blocks, _)| (*table, blocks.start) <= place);
        let (_, blocks, start) = &self.windows[after - 1];
        self.base + (start + place.1 - blocks.start) * ENTRY
    }
}
