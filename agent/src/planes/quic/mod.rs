//! The plane that moves bytes on the agents' own link: every write of the `quic` transport, and the
//! small writes of the other transports between rings, which save a round trip that way.

mod pieces;
mod streams;

use std::collections::HashMap;
use std::rc::Rc;

use kvferry::{ErrorKind, Result, Transport};
use kvferry_core::wire::local::Slot;
use tokio::task::spawn_local;

use self::pieces::Pieces;
use super::buffer::Buffer;
use super::plane::{Done, Front, Job, Plane};
use crate::control::LinkHandle;
use crate::protocol::peer::ToSink;
use crate::protocol::{LinkId, Write, limits};

#[derive(Default)]
pub(super) struct Quic {
    links: HashMap<LinkId, Rc<LinkHandle>>,
    pieces: Pieces,
}

impl Plane for Quic {
    fn takes(&self, job: &Job) -> bool {
        match job {
            Job::Write { write, from } => {
                write.transport == Some(Transport::Quic) || can_carry(write, from)
            }
            Job::Store { .. } => true,
            Job::Read(_) | Job::Connect(_) => false,
        }
    }

    fn start(&mut self, job: Job, front: &Rc<dyn Front>) -> Option<Done> {
        match job {
            Job::Write { write, from } => {
                let link = self.links.get(&write.link)?;
                if can_carry(&write, &from) {
                    return Some(Done::Written(write.link, write.from, carry(link, &write, &from)));
                }
                let (connection, pieces) = (link.connection()?.clone(), self.pieces.clone());
                spawn_local(streams::send(front.clone(), connection, pieces, from, write));
                None
            }
            Job::Store { link, slot, into, bytes } => {
                let misfit = |_| ErrorKind::Protocol.because("carried bytes fit no host slot");
                let stored = into.write(slot.index, 0, &bytes).map_err(misfit);
                stored.err().map(|error| Done::Broken(link, error))
            }
            Job::Read(_) | Job::Connect(_) => unreachable!("it does not take them"),
        }
    }

    fn link_up(&mut self, id: LinkId, link: &Rc<LinkHandle>, front: &Rc<dyn Front>) {
        self.links.insert(id, link.clone());
        // The agent that has dialled is the sink.
        if let Some(connection) = link.connection().filter(|it| it.side().is_client()) {
            spawn_local(streams::receive_all(front.clone(), id, connection.clone()));
        }
    }

    fn link_down(&mut self, id: LinkId) {
        self.links.remove(&id);
    }
}

/// Whether the write is small enough to go among the link's messages, and is between host rings.
fn can_carry(write: &Write, from: &Buffer) -> bool {
    let to_host = write.to.nixl.as_ref().is_none_or(|access| access.device.is_none());
    write.link != LinkId::LOCAL
        && write.len <= limits::CARRIED_BYTES
        && to_host
        && from.is_on_host()
}

/// Messages keep their order, so the write is as good as done for whatever is sent after it.
fn carry(link: &LinkHandle, write: &Write, from: &Buffer) -> Result<()> {
    let mut bytes = vec![0; write.len];
    from.read(write.from.index, 0, &mut bytes)?;
    link.push(&ToSink::Carry { slot: Slot { segment: write.to.id, index: write.index }, bytes });
    Ok(())
}
