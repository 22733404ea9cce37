//! The queues between a worker and its agent's cards. Each keeps its own order, and none keeps pace
//! with the socket or another.

use kvferry_core::wire::local::{ToAgent, ToWorker};

use crate::cards::{Task, Thread};
use crate::network::Socket;
use crate::scale;
use crate::time::{Micros, Who};
use crate::world::World;

#[derive(Default)]
pub struct Queue {
    /// What the card's thread has yet to read.
    pub answers: Vec<ToAgent>,
    /// What has arrived before the worker has heard of the queue, until it has.
    early: Option<Vec<ToWorker>>,
    /// When the last message reaches the worker.
    last: Micros,
}

impl World {
    pub fn open_queues(&mut self, socket: usize) {
        let Socket { agent, id, .. } = self.sockets[socket];
        for thread in self.threads(agent) {
            self.sockets[socket].queues.push(Queue { early: Some(Vec::new()), ..Queue::default() });
            self.assign(thread, Task::Queue(id.unwrap(), socket));
            self.tell_worker(socket, Some(ToWorker::Queue));
        }
    }

    /// The worker has heard of the socket's next queue.
    pub fn take_queue(&mut self, socket: usize) {
        let mut queues = self.sockets[socket].queues.iter_mut().enumerate();
        let (card, early) = queues.find_map(|(card, it)| Some((card, it.early.take()?))).unwrap();
        early.into_iter().for_each(|message| self.worker_reads_queue(socket, card, message));
    }

    pub fn queue_to_worker(&mut self, socket: usize, card: usize, message: ToWorker) {
        if let ToWorker::Unsent { .. } = message {
            self.note("slot gathered again");
        }
        let Socket { agent, worker, .. } = self.sockets[socket];
        let at = self.now + self.latency(self.agents[agent].node);
        let last = &mut self.sockets[socket].queues[card].last;
        *last = at.max(*last);
        let (at, message) = (*last, scale::down(message));
        self.at(at, Who::Worker(worker), move |world| {
            match &mut world.sockets[socket].queues[card].early {
                Some(early) => early.push(message),
                None => world.worker_reads_queue(socket, card, message),
            }
        });
    }

    pub fn queue_to_card(&mut self, socket: usize, card: usize, message: ToAgent) {
        self.sockets[socket].queues[card].answers.push(scale::up(message));
        self.wake_card(Thread { agent: self.sockets[socket].agent, card });
    }
}
