//! Makes the memory that the protocol orders.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use kvferry::{DeviceStorage, ErrorKind, HostOptions, HostStorage, PageSize, Result, Transport};
use kvferry_core::cuda::Gpu;
use kvferry_core::limits::{
    DEVICE_SEND_SLOTS, DEVICE_SLOT_BYTES, HOST_SEND_SLOTS, HOST_SLOT_BYTES, SEGMENT_SLOTS,
};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Memory;

use super::gpus;
use super::nixl::Nixl;
use super::obstacle::obstacle;
use crate::config::Config;
use crate::planes::buffer::{Buffer, Storage};
use crate::protocol::peer::Remote;
use crate::protocol::{Cause, Fallback, Order, Place, Purpose, Segment};

/// A GPU's slot in host memory: large enough to hide a kernel's launch, and small enough that a slow
/// network passes it in a few milliseconds.
const PINNED_SLOT_BYTES: usize = 4 << 20;

/// QUIC pays for each packet, so larger slots gain nothing, and a small pull would wait behind them.
const QUIC_SLOT_BYTES: usize = 512 << 10;

#[derive(Debug)]
pub(super) struct Rings {
    pub transport: Transport,
    slot_len: Option<usize>,
    device_slot_len: Option<usize>,
    pages: PageSize,
    /// Device send slots that a write which never ended may still read.
    pub stranded_bytes: AtomicU64,
}

/// The thread that fills an order.
#[derive(Clone, Copy)]
pub(super) struct Maker<'a> {
    pub owner: usize,
    pub nixl: Option<&'a Nixl>,
    pub numa_node: Option<u32>,
}

type Made = (Segment, Arc<Buffer>);

impl Rings {
    pub fn new(config: &Config, transport: Transport) -> Self {
        Self {
            transport,
            slot_len: config.slot_size,
            device_slot_len: config.device_slot_size,
            pages: config.ring_pages,
            stranded_bytes: AtomicU64::new(0),
        }
    }

    /// Fills any order but a device ring's.
    pub fn fill(&self, order: &Order, files: Vec<OwnedFd>, maker: Maker) -> Result<Vec<Made>> {
        let (place, mut files) = (&order.place, files.into_iter());
        let make = |(id, what): &(SegmentId, Purpose)| match what {
            Purpose::Import(..) => import(*id, what, place, &mut files, maker),
            _ => self.on_host(*id, what, place.gpu.is_some(), maker),
        };
        order.segments.iter().map(make).collect()
    }

    pub fn fill_on(&self, gpu: &Gpu, order: &Order, maker: Maker) -> Result<Vec<Made>, Fallback> {
        let slot_len = self.device_slot_len.unwrap_or(DEVICE_SLOT_BYTES);
        let slots = |what: &Purpose| match what {
            Purpose::DeviceSend => DEVICE_SEND_SLOTS,
            _ => SEGMENT_SLOTS,
        };
        let allocate =
            |(_, what): &(_, Purpose)| DeviceStorage::new(slots(what) * slot_len, gpu.ordinal);
        let memory: Vec<_> =
            order.segments.iter().map(allocate).collect::<Result<_, _>>().map_err(obstacle)?;
        let finish = |((id, what), storage): (&(_, Purpose), DeviceStorage)| {
            let handle = storage.ipc_handle().map_err(|error| {
                Cause::NoIpc.because(format!("the agent cannot share GPU memory: {error}"))
            })?;
            let (storage, shape) = (Storage::Device(storage.into()), (slots(what), slot_len));
            let made =
                maker.finish((*id, what), storage, shape, Memory::Device(handle), "device".into());
            made.map_err(|error| Cause::Failed.because(error.to_string()))
        };
        order.segments.iter().zip(memory).map(finish).collect()
    }

    /// A GPU's worker pins the memory itself, as the kernels that use it are there.
    fn on_host(&self, id: SegmentId, what: &Purpose, for_gpu: bool, maker: Maker) -> Result<Made> {
        let slots = if matches!(what, Purpose::Send) { HOST_SEND_SLOTS } else { SEGMENT_SLOTS };
        let slot_len = match self.transport {
            _ if for_gpu => self.device_slot_len.unwrap_or(PINNED_SLOT_BYTES),
            Transport::Quic => self.slot_len.unwrap_or(QUIC_SLOT_BYTES),
            _ => self.slot_len.unwrap_or(HOST_SLOT_BYTES),
        };
        let options = HostOptions::default().page_size(self.pages).numa_node(maker.numa_node);
        let storage = HostStorage::with_options(slots * slot_len, &options.shareable(true))?;
        let mut backing = String::from(match self.transport {
            _ if for_gpu => "pinned host",
            // Registering with a card pins the pages, or fails.
            transport if transport == Transport::Rdma || storage.lock().is_ok() => "host, locked",
            _ => "host, unlocked (raise `ulimit -l` to keep it out of swap)",
        });
        backing.extend(storage.numa_node().map(|node| format!(", NUMA node {node}")));
        maker.finish(
            (id, what),
            Storage::Host(storage.into()),
            (slots, slot_len),
            Memory::Host,
            backing,
        )
    }
}

fn import(
    id: SegmentId,
    what: &Purpose,
    place: &Place,
    files: &mut impl Iterator<Item = OwnedFd>,
    maker: Maker,
) -> Result<Made> {
    let missing = || {
        let why = "a shared region came without its memory, as when the agent has no descriptor \
                   free; retry, or raise its `ulimit -n`";
        ErrorKind::Protocol.because(why)
    };
    let Purpose::Import(memory, len) = what else { return Err(missing()) };
    let len = *len as usize;
    let storage = match memory {
        Memory::Host => {
            Storage::Host(HostStorage::import(files.next().ok_or_else(missing)?, len)?.into())
        }
        Memory::Device(handle) => {
            let gpu = gpus::find(place.gpu.as_ref().ok_or_else(missing)?);
            let gpu = Gpu::lease(gpu.map_err(|why| ErrorKind::Memory.because(why.detail))?)?;
            Storage::Device(DeviceStorage::import(*handle, len, gpu.ordinal)?.into())
        }
    };
    maker.finish((id, what), storage, (1, len), memory.clone(), String::new())
}

impl Maker<'_> {
    fn finish(
        self,
        (id, what): (SegmentId, &Purpose),
        storage: Storage,
        (slots, slot_len): (usize, usize),
        memory: Memory,
        mut backing: String,
    ) -> Result<Made> {
        let exposed = !matches!(what, Purpose::Send | Purpose::DeviceSend);
        let agent = self.nixl.map(|nixl| nixl.agent(exposed));
        let buffer = Buffer::new(storage, slot_len, self.owner, agent)?;
        let nixl = self.nixl.filter(|_| exposed).map(|nixl| nixl.access(&buffer)).transpose()?;
        backing.extend(self.nixl.map(|nixl| format!(", through {}", nixl.device)));
        let remote = Remote { id, len: buffer.size() as u64, nixl };
        Ok((Segment { remote, slots: slots as u32, slot_len, memory, backing }, buffer.into()))
    }
}
