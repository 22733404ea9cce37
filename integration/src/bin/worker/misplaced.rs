//! Pools whose memory is not where the worker says.
#![allow(unsafe_code)]

use std::sync::Arc;

use kvferry::{
    Client, DType, DeviceStorage, HostStorage, MemoryDescriptor, PinnedStorage, PoolOptions,
    Region, Result,
};
use kvferry_integration::script::Mistake;

const BYTES: usize = 2 << 20;

pub fn register(client: &Client, mistake: Mistake) -> Result<()> {
    let (storage, device, len): (Arc<dyn MemoryDescriptor>, _, _) = match mistake {
        Mistake::HostAsDevice => (Arc::new(HostStorage::new(BYTES)?), Some(0), BYTES),
        Mistake::PinnedAsDevice => (Arc::new(PinnedStorage::new(BYTES)?), Some(0), BYTES),
        Mistake::DeviceAsHost => (Arc::new(DeviceStorage::new(BYTES, 0)?), None, BYTES),
        Mistake::OtherDevice => (Arc::new(DeviceStorage::new(BYTES, 0)?), Some(1), BYTES),
        Mistake::AbsentDevice => (Arc::new(HostStorage::new(BYTES)?), Some(99), BYTES),
        Mistake::PastTheEnd => (Arc::new(DeviceStorage::new(BYTES, 0)?), Some(0), BYTES + 4096),
    };
    // SAFETY: it is not, on purpose. The pool is never offered or pulled, so nothing uses the memory.
    let region =
        unsafe { Region::from_raw_parts(storage.addr() as _, len, device, Arc::new(storage)) };
    let plane = region.plane(0, DType::U8, [len / 4096, 1, 16, 256])?;
    client.register_blocking([[plane]], PoolOptions::default()).map(drop)
}
