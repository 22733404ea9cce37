//! The thread that makes, registers and frees one card's memory. Pinning takes milliseconds, which the
//! thread that polls cannot spare.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use kvferry::Result;
use kvferry_core::cuda::Gpu;
use kvferry_core::wire::SegmentId;
use tokio::sync::mpsc::UnboundedSender;

use super::nixl::Nixl;
use super::rings::{Maker, Rings};
use crate::planes::buffer::Buffer;
use crate::planes::plane::Done;
use crate::protocol::Order;
use crate::protocol::peer::Remote;

pub(super) enum Chore {
    /// With the files of its imports, and the NUMA node.
    Allocate(Order, Vec<OwnedFd>, Option<u32>),
    AllocateOn(Arc<Gpu>, Order),
    Free(Arc<Buffer>),
    Rekey(SegmentId, Arc<Buffer>),
}

pub(super) struct Keeper {
    pub card: usize,
    pub nixl: Option<Nixl>,
    pub rings: Arc<Rings>,
    pub done: UnboundedSender<Done>,
}

impl Keeper {
    pub fn run(self, chores: &mpsc::Receiver<Chore>) {
        for done in chores.iter().filter_map(|chore| self.perform(chore)) {
            // Nobody listens once the agent is exiting.
            let _ = self.done.send(done);
        }
        // Destroying a NIXL agent can abort its peers, and the process is about to exit.
        std::mem::forget(self);
    }

    fn perform(&self, chore: Chore) -> Option<Done> {
        let maker = |numa_node| Maker { owner: self.card, nixl: self.nixl.as_ref(), numa_node };
        Some(match chore {
            Chore::Allocate(order, files, numa_node) => {
                Done::Allocated(order.id, self.rings.fill(&order, files, maker(numa_node)))
            }
            // The context has closed by the time that anybody hears of a failure.
            Chore::AllocateOn(gpu, order) => match self.rings.fill_on(&gpu, &order, maker(None)) {
                Ok(made) => Done::Allocated(order.id, Ok(made)),
                Err(why) => Done::NoDeviceRing(order.id, why),
            },
            Chore::Rekey(id, buffer) => Done::Rekeyed(id, self.rekey(id, &buffer)),
            Chore::Free(buffer) => {
                drop(buffer);
                return None;
            }
        })
    }

    fn rekey(&self, id: SegmentId, buffer: &Buffer) -> Result<Remote> {
        let nixl = self.nixl.as_ref().expect("only RDMA has keys");
        buffer.register(nixl.agent(true))?;
        Ok(Remote { id, len: buffer.size() as u64, nixl: Some(nixl.access(buffer)?) })
    }
}
