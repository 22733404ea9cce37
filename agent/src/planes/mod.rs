//! The data planes: the ways in which bytes get from one worker to another.
//!
//! | Plane | Transports | Who moves the bytes |
//! |---|---|---|
//! | [`one_sided`] | `rdma`, `tcp`, and copies within an agent | NIXL, between rings |
//! | [`quic`] | `quic`, and small writes of any transport between rings | The agents, on their link |
//! | [`sockets`] | `tls`, `plain` | The workers, on connections that the agents make |

mod buffer;
mod carry;
pub mod one_sided;
mod plane;
mod quic;
pub mod sockets;

use std::rc::Rc;

pub use self::buffer::Buffer;
use self::one_sided::OneSided;
use self::plane::Plane;
pub use self::plane::{Done, Front, Job, Socket};
use self::quic::Quic;
use self::sockets::Sockets;
use crate::control::LinkHandle;
use crate::protocol::LinkId;

/// All of an agent's planes.
pub struct Planes {
    /// It also makes and keeps the memory of rings, whichever plane writes between them.
    pub one_sided: OneSided,
    quic: Quic,
    sockets: Sockets,
}

impl Planes {
    pub fn new(one_sided: OneSided, sockets: Sockets) -> Self {
        Self { one_sided, quic: Quic::default(), sockets }
    }

    /// In the order in which they are offered a job.
    fn all(&mut self) -> [&mut dyn Plane; 3] {
        [&mut self.quic, &mut self.sockets, &mut self.one_sided]
    }

    pub fn serve(&mut self, front: &Rc<dyn Front>) {
        self.all().into_iter().for_each(|plane| plane.serve(front));
    }

    /// Gives the job to the first plane that takes it. See [`Plane::start`].
    pub fn start(&mut self, job: Job, front: &Rc<dyn Front>) -> Option<Done> {
        let plane = self.all().into_iter().find(|plane| plane.takes(&job));
        plane.expect("every job has a plane").start(job, front)
    }

    pub fn link_up(&mut self, id: LinkId, link: &Rc<LinkHandle>, front: &Rc<dyn Front>) {
        self.all().into_iter().for_each(|plane| plane.link_up(id, link, front));
    }

    pub fn link_down(&mut self, id: LinkId) {
        self.all().into_iter().for_each(|plane| plane.link_down(id));
    }
}
