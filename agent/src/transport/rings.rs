//! Makes the memory that the protocol orders, in the best place that works.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvferry::limits::{
    DEVICE_SEND_SLOTS, DEVICE_SLOT_BYTES, HOST_SEND_SLOTS, HOST_SLOT_BYTES, SEGMENT_SLOTS,
};
use kvferry::wire::SegmentId;
use kvferry::wire::local::Memory;
use kvferry::{
    DeviceStorage, ErrorKind, HostOptions, HostStorage, PageSize, Result, Transport, cuda,
};

use super::buffer::{Buffer, Storage};
use super::devices;
use super::nixl::Nixl;
use crate::config::{Config, DeviceRingChoice};
use crate::protocol::peer::Remote;
use crate::protocol::{Order, Place, Purpose, Segment};

/// A GPU's slot in host memory: large enough to hide a kernel's launch, and small enough that a slow
/// network passes it in a few milliseconds.
const PINNED_SLOT_BYTES: usize = 4 << 20;

/// QUIC pays for each packet, so larger slots gain nothing, and a small pull would wait behind them.
const QUIC_SLOT_BYTES: usize = 512 << 10;

/// Once lost peers have stranded this much GPU memory, new rings are made in host memory.
const STRANDED_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub(super) struct Rings {
    pub transport: Transport,
    slot_len: Option<usize>,
    device_slot_len: Option<usize>,
    device_ring: DeviceRingChoice,
    pages: PageSize,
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
            device_ring: config.device_ring,
            pages: config.ring_pages,
            stranded_bytes: AtomicU64::new(0),
        }
    }

    pub fn fill(&self, order: &Order, files: Vec<OwnedFd>, maker: Maker) -> Result<Vec<Made>> {
        let (place, segments) = (&order.place, order.segments.iter());
        if let Some((_, Purpose::Import(..))) = order.segments.first() {
            let mut files = files.into_iter();
            return segments
                .map(|(id, what)| import(*id, what, place, &mut files, maker))
                .collect();
        }
        let on_host = |why: Option<&str>| {
            let made = segments.clone().map(|(id, what)| self.on_host(*id, what, why, maker));
            made.collect()
        };
        if place.gpu.is_none() {
            return on_host(None);
        }
        let on_device = self.device_for(place).and_then(|device| {
            segments.clone().map(|(id, what)| self.on_device(*id, what, device, maker)).collect()
        });
        match (on_device, self.device_ring) {
            (Err(why), DeviceRingChoice::Device) => Err(ErrorKind::Memory.because(format!(
                "the agent cannot make a ring on the GPU: {why}; with --device-ring auto it would use host memory"
            ))),
            (Err(why), choice) => {
                let why = why.to_string();
                if choice == DeviceRingChoice::Auto && self.transport != Transport::Quic {
                    tracing::warn!(pid = place.pid, ?why, "a GPU pool gets slots in pinned host memory");
                }
                on_host(Some(&why))
            }
            (made, _) => made,
        }
    }

    /// The GPU to put the ring on, or why there is none.
    fn device_for(&self, place: &Place) -> Result<u32> {
        let stranded = self.stranded_bytes.load(Ordering::Relaxed) >= STRANDED_BYTES;
        let why = match &place.host_ring {
            _ if self.device_ring == DeviceRingChoice::Host => "--device-ring is host",
            _ if self.transport == Transport::Quic => "the quic transport sends from host memory",
            Some(why) => why,
            None if stranded => "lost peers have stranded too much GPU memory; restart the agent",
            None => match gpu_of(place)? {
                device if self.transport == Transport::Rdma && !devices::has_gpudirect(device) => {
                    "the RDMA card cannot reach GPU memory: load nvidia_peermem"
                }
                device => return Ok(device),
            },
        };
        Err(ErrorKind::Memory.because(why))
    }

    fn on_device(&self, id: SegmentId, what: &Purpose, device: u32, maker: Maker) -> Result<Made> {
        let slots = if matches!(what, Purpose::Send) { DEVICE_SEND_SLOTS } else { SEGMENT_SLOTS };
        let slot_len = self.device_slot_len.unwrap_or(DEVICE_SLOT_BYTES);
        let storage = DeviceStorage::new(slots * slot_len, device)?;
        let memory = Memory::Device(storage.ipc_handle()?);
        maker.finish(
            (id, what),
            Storage::Device(storage.into()),
            (slots, slot_len),
            memory,
            "device".into(),
        )
    }

    /// `for_gpu` says why a GPU's ring is here. Its worker pins it, as the kernels that use it are there.
    fn on_host(
        &self,
        id: SegmentId,
        what: &Purpose,
        for_gpu: Option<&str>,
        maker: Maker,
    ) -> Result<Made> {
        let slots = if matches!(what, Purpose::Send) { HOST_SEND_SLOTS } else { SEGMENT_SLOTS };
        let slot_len = match for_gpu {
            Some(_) => self.device_slot_len.unwrap_or(PINNED_SLOT_BYTES),
            None if self.transport == Transport::Quic => self.slot_len.unwrap_or(QUIC_SLOT_BYTES),
            None => self.slot_len.unwrap_or(HOST_SLOT_BYTES),
        };
        let options = HostOptions::default().page_size(self.pages).numa_node(maker.numa_node);
        let storage = HostStorage::with_options(slots * slot_len, &options.shareable(true))?;
        let mut backing = match for_gpu {
            Some(why) => format!("pinned host ({why})"),
            // Registering with a card pins the pages, or fails.
            None if self.transport == Transport::Rdma || storage.lock().is_ok() => {
                "host, locked".into()
            }
            None => "host, unlocked (raise `ulimit -l` to keep it out of swap)".into(),
        };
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

fn gpu_of(place: &Place) -> Result<u32> {
    let ordinal = place.gpu.as_ref().and_then(|gpu| cuda::ordinal_of(gpu.uuid));
    ordinal.ok_or_else(|| ErrorKind::Memory.because("the agent cannot see the worker's GPU"))
}

fn import(
    id: SegmentId,
    what: &Purpose,
    place: &Place,
    files: &mut impl Iterator<Item = OwnedFd>,
    maker: Maker,
) -> Result<Made> {
    let missing = || ErrorKind::Protocol.because("a shared region came without its memory");
    let Purpose::Import(memory, len) = what else { return Err(missing()) };
    let len = *len as usize;
    let storage = match memory {
        Memory::Host => {
            Storage::Host(HostStorage::import(files.next().ok_or_else(missing)?, len)?.into())
        }
        Memory::Device(handle) => {
            Storage::Device(DeviceStorage::import(*handle, len, gpu_of(place)?)?.into())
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
        let exposed = !matches!(what, Purpose::Send);
        let agent = self.nixl.map(|nixl| nixl.agent(exposed));
        let buffer = Buffer::new(storage, slot_len, self.owner, agent)?;
        let nixl = self.nixl.filter(|_| exposed).map(|nixl| nixl.access(&buffer)).transpose()?;
        backing.extend(self.nixl.map(|nixl| format!(", through {}", nixl.device)));
        let remote = Remote { id, len: buffer.size() as u64, nixl };
        Ok((Segment { remote, slots: slots as u32, slot_len, memory, backing }, buffer.into()))
    }
}
