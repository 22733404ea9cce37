//! The plane that moves bytes on the agents' own link: every write of the `quic` transport, and the
//! small writes of the other transports between rings, which save a round trip that way.

mod pieces;
mod streams;

use std::collections::HashMap;
use std::rc::Rc;

use kvferry::Transport;
use tokio::task::spawn_local;

use self::pieces::Pieces;
use super::carry;
use super::plane::{Done, Front, Job, Plane};
use crate::control::LinkHandle;
use crate::protocol::LinkId;

#[derive(Default)]
pub(super) struct Quic {
    links: HashMap<LinkId, Rc<LinkHandle>>,
    pieces: Pieces,
}

impl Plane for Quic {
    fn takes(&self, job: &Job) -> bool {
        match job {
            Job::Write { write, from } => {
                write.transport == Some(Transport::Quic) || carry::fits(write, from)
            }
            Job::Store { .. } => true,
            Job::Read(_) | Job::Connect(_) => false,
        }
    }

    fn start(&mut self, job: Job, front: &Rc<dyn Front>) -> Option<Done> {
        match job {
            Job::Write { write, from } => {
                let link = self.links.get(&write.link)?;
                if carry::fits(&write, &from) {
                    let outcome = carry::message(&write, &from).map(|it| _ = link.push(&it));
                    return Some(Done::Written(write.link, write.from, outcome));
                }
                let (connection, pieces) = (link.connection()?.clone(), self.pieces.clone());
                spawn_local(streams::send(front.clone(), connection, pieces, from, write));
                None
            }
            Job::Store { link, slot, into, bytes } => {
                carry::store(&into, slot, &bytes).err().map(|error| Done::Broken(link, error))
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
