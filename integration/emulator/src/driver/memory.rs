//! The memory that the driver knows in a process: allocated, opened by IPC, and pinned.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::addresses::{self, BLOCK, Mapping, first_fit};
use super::{ContextId, os_error};
use crate::code::{Code, Result, require};
use crate::machine::{self, Claim, Hold};
use crate::settings::{Settings, settings};

/// Allocations up to this size share blocks, at this alignment.
const SMALL: u64 = 1 << 20;
const ALIGN: u64 = 512;

/// This much at each end of a new allocation is filled with garbage. Filling all of a large one
/// would take the host's time and memory.
const DIRTY_BYTES: usize = 1 << 20;
const DIRT: u8 = 0xCD;

/// A range of addresses that the application was given, or has pinned.
#[derive(Clone, Debug)]
pub struct Region {
    pub range: Range<u64>,
    pub kind: Kind,
    pub context: ContextId,
    /// The machine's index of the GPU that has the memory, which for IPC need not be the context's.
    pub gpu: usize,
    /// Unique within the process, and never 0.
    pub id: u64,
    /// Whether every synchronous copy is complete on return.
    pub sync_memops: bool,
    /// Cleared when the region is freed, for the queued work that still has a copy of it.
    pub live: Arc<AtomicBool>,
    /// For device memory, the mapping of its block and its offset there.
    contents: Option<(Arc<Mapping>, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allocated,
    Imported { source: Exported, opens: usize },
    Pinned { portable: bool },
}

/// What an IPC handle says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exported {
    pub claim: Claim,
    /// Tells processes apart where their ids might not, as in different namespaces.
    pub process: u64,
    pub allocation: u64,
    pub offset: u64,
    pub len: u64,
}

impl Region {
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn is_device(&self) -> bool {
        self.contents.is_some()
    }

    /// Where the emulator finds the byte at `address`, for as long as this value lives.
    pub fn host_address(&self, address: u64) -> usize {
        match &self.contents {
            Some((mapping, offset)) => {
                mapping.address + offset + (address - self.range.start) as usize
            }
            None => address as usize,
        }
    }

    /// Sets bytes of device memory to one value.
    pub fn fill(&self, address: u64, len: usize, value: u8) {
        let (mapping, _) = self.contents.as_ref().expect("only device memory is filled");
        let start = self.host_address(address) - mapping.address;
        mapping.fill(start..start + len, value);
    }
}

/// One claim on a GPU's memory, at its device addresses.
struct Block {
    range: Range<u64>,
    hold: Hold,
    mapping: Arc<Mapping>,
    /// The context whose small allocations may go here.
    packs_for: Option<ContextId>,
}

pub struct Memory {
    device_addresses: Range<u64>,
    blocks: BTreeMap<u64, Block>,
    regions: BTreeMap<u64, Region>,
    last_id: u64,
    process: u64,
}

impl Memory {
    pub(super) fn new(settings: &Settings) -> Self {
        // Each GPU's context may map all of the machine's memory, and gaps take as much again.
        let len = 2 * settings.memory.max(BLOCK) * (settings.gpus as u64).pow(2);
        let device_addresses = addresses::reserve(len).unwrap_or_else(|error| {
            crate::fatal(format!("cannot reserve {len} bytes of device addresses: {error}"))
        });
        let (blocks, regions) = (BTreeMap::new(), BTreeMap::new());
        Self { device_addresses, blocks, regions, last_id: 0, process: machine::random() }
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.values()
    }

    /// The region that an address is in.
    pub fn find(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.range.contains(&address).then_some(region)
    }

    pub fn find_mut(&mut self, address: u64) -> Option<&mut Region> {
        let start = self.find(address)?.range.start;
        self.regions.get_mut(&start)
    }

    /// The region that holds all of a range, or `None` for ordinary host memory.
    pub fn holding(&self, address: u64, len: u64) -> Result<Option<&Region>> {
        match self.find(address) {
            Some(region) if len <= region.range.end - address => Ok(Some(region)),
            None if address != 0 && !self.device_addresses.contains(&address) => Ok(None),
            _ => Err(Code::INVALID_VALUE),
        }
    }

    pub fn allocate(&mut self, context: ContextId, len: u64) -> Result<u64> {
        require(len > 0, Code::INVALID_VALUE)?;
        require(len <= settings().memory, Code::OUT_OF_MEMORY)?;
        let packs_for = (len <= SMALL).then_some(context);
        let address = match packs_for.and_then(|context| self.room_in_a_block(context, len)) {
            Some(address) => address,
            None => {
                let hold = Hold::take(settings(), context.gpu, len.next_multiple_of(BLOCK), false);
                self.add_block(hold.map_err(os_error)?.ok_or(Code::OUT_OF_MEMORY)?, packs_for)?
            }
        };
        let region = self.add_region(address..address + len, Kind::Allocated, context);
        let dirty = DIRTY_BYTES.min(len as usize);
        region.fill(address, dirty, DIRT);
        region.fill(address + len - dirty as u64, dirty, DIRT);
        Ok(address)
    }

    pub fn export(&self, address: u64) -> Result<Exported> {
        let region = self.find(address).filter(|region| region.kind == Kind::Allocated);
        let region = region.ok_or(Code::INVALID_VALUE)?;
        let block = self.block_at(address).expect("device memory is in a block");
        block.hold.export(region.id, true).map_err(os_error)?;
        Ok(Exported {
            claim: block.hold.claim,
            process: self.process,
            allocation: region.id,
            offset: region.range.start - block.range.start,
            len: region.len(),
        })
    }

    pub fn import(&mut self, context: ContextId, source: Exported) -> Result<u64> {
        require(source.process != self.process, Code::INVALID_CONTEXT)?;
        let hold = Hold::join(settings(), source.claim, source.allocation).map_err(os_error)?;
        let hold = hold.ok_or(Code::INVALID_HANDLE)?;
        for region in self.regions.values_mut().filter(|region| region.context == context) {
            if let Kind::Imported { source: opened, opens } = &mut region.kind
                && *opened == source
            {
                *opens += 1;
                return Ok(region.range.start);
            }
        }
        let address = self.add_block(hold, None)? + source.offset;
        self.add_region(
            address..address + source.len,
            Kind::Imported { source, opens: 1 },
            context,
        );
        Ok(address)
    }

    pub fn pin(&mut self, context: ContextId, address: u64, len: u64, portable: bool) -> Result {
        let range = address..address.checked_add(len).ok_or(Code::INVALID_VALUE)?;
        let overlaps = |other: &Range<u64>| other.start < range.end && range.start < other.end;
        let is_host = !overlaps(&self.device_addresses) && addresses::is_mapped(&range);
        require(len > 0 && is_host, Code::INVALID_VALUE)?;
        let is_pinned = self.regions().any(|region| overlaps(&region.range));
        require(!is_pinned, Code::HOST_MEMORY_ALREADY_REGISTERED)?;
        self.add_region(range, Kind::Pinned { portable }, context);
        Ok(())
    }

    /// Removes the region that starts at `address`, and its block if nothing else is in that.
    pub fn remove(&mut self, address: u64) {
        let Some(region) = self.regions.remove(&address) else { return };
        region.live.store(false, Ordering::Release);
        let Some(block) = self.block_at(address) else { return };
        let range = block.range.clone();
        if self.regions.range(range.clone()).next().is_none() {
            self.blocks.remove(&range.start);
        } else if let Err(error) = block.hold.export(region.id, false) {
            os_error(error);
        }
    }

    pub(super) fn remove_all_of(&mut self, context: ContextId) {
        let own = self.regions().filter(|region| region.context == context);
        let addresses: Vec<_> = own.map(|region| region.range.start).collect();
        addresses.into_iter().for_each(|address| self.remove(address));
    }

    fn block_at(&self, address: u64) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        block.range.contains(&address).then_some(block)
    }

    fn room_in_a_block(&self, context: ContextId, len: u64) -> Option<u64> {
        self.blocks.values().filter(|block| block.packs_for == Some(context)).find_map(|block| {
            let taken = self.regions.range(block.range.clone()).map(|(_, r)| r.range.clone());
            first_fit(block.range.clone(), taken, len, ALIGN)
        })
    }

    fn add_block(&mut self, hold: Hold, packs_for: Option<ContextId>) -> Result<u64> {
        let (len, taken) = (hold.claim.bytes, self.blocks.values().map(|b| b.range.clone()));
        let start = first_fit(self.device_addresses.clone(), taken, len, BLOCK);
        let start = start.ok_or(Code::OUT_OF_MEMORY)?;
        let mapping = Arc::new(Mapping::new(&hold.file, len).map_err(os_error)?);
        self.blocks.insert(start, Block { range: start..start + len, hold, mapping, packs_for });
        Ok(start)
    }

    fn add_region(&mut self, range: Range<u64>, kind: Kind, context: ContextId) -> &Region {
        self.last_id += 1;
        let (start, block) = (range.start, self.block_at(range.start));
        let region = Region {
            range,
            kind,
            context,
            gpu: block.map_or(context.gpu, |block| block.hold.claim.gpu),
            id: self.last_id,
            sync_memops: false,
            live: Arc::new(AtomicBool::new(true)),
            contents: block
                .map(|block| (block.mapping.clone(), (start - block.range.start) as usize)),
        };
        self.regions.entry(start).or_insert(region)
    }
}
