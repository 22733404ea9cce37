//! The device segments of agents on this machine, which are kept mapped for as long as they are lent.
//!
//! UCX would keep every such mapping for good, and with it a dead peer's GPU memory, so its cache is
//! off and it opens the segment for each write. That is cheap only because it is open here already.

use std::collections::HashMap;

use kvferry::{DeviceStorage, ErrorKind, Result};
use kvferry_core::cuda::can_reach;
use kvferry_core::wire::SegmentId;

use crate::planes::buffer::Buffer;
use crate::protocol::{LinkId, Reach};

#[derive(Debug, Default)]
pub(super) struct Neighbours(HashMap<(LinkId, SegmentId), DeviceStorage>);

impl Neighbours {
    /// `local` is the lent segment itself, if it is this agent's own.
    pub fn reach(&mut self, reach: &Reach, from: &Buffer, local: Option<&Buffer>) -> Result<()> {
        let here = from.gpu().expect("it is a device ring's");
        if let Some(there) = local.and_then(Buffer::gpu) {
            if !can_reach(here.ordinal, there.ordinal)? {
                let why = "CUDA has no peer access between them (`nvidia-smi topo -p2p w`)";
                return Err(ErrorKind::Memory.because(why));
            }
            return Ok(here.enable_access_to(there)?);
        }
        let mapped = DeviceStorage::import(reach.handle, reach.to.len as usize, here.ordinal)?;
        self.0.insert((reach.link, reach.to.id), mapped);
        Ok(())
    }

    /// Says whether the segment was mapped here.
    pub fn leave(&mut self, link: LinkId, segment: SegmentId) -> bool {
        self.0.remove(&(link, segment)).is_some()
    }

    /// Unmaps a lost link's segments, and says whether every copy to them has ended. A write that NIXL
    /// has failed can leave its copy running.
    pub fn leave_all(&mut self, link: LinkId) -> bool {
        let mapped: Vec<_> = self.0.extract_if(|(of, _), _| *of == link).collect();
        mapped.iter().all(|(_, segment)| segment.gpu().synchronize().is_ok())
    }
}
