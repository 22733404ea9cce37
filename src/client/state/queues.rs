//! The queues to the threads of the agent's cards, which bring most requests for copies.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use kvferry_core::error::Result;
use kvferry_core::queue::Queue;
use kvferry_core::wire::local::{Slot, ToAgent, ToWorker};

#[derive(Default)]
pub struct Queues {
    queues: Vec<Queue>,
    closed: Vec<usize>,
    /// Which queue each unanswered request came by.
    origins: HashMap<Slot, usize>,
}

impl Queues {
    pub fn open(&mut self, bell: Option<OwnedFd>) -> Result<()> {
        self.queues.push(Queue::open(bell)?);
        Ok(())
    }

    /// The descriptor to sleep on, for each queue whose other end is open.
    pub fn bells(&self) -> Vec<(usize, Arc<UnixStream>)> {
        let open = self.queues.iter().enumerate().filter(|(index, _)| !self.closed.contains(index));
        open.map(|(index, queue)| (index, queue.bell().clone())).collect()
    }

    /// A bell that has been closed is only passed over, as the socket tells what became of the agent.
    pub fn silence_bell(&mut self, index: usize) {
        if self.queues[index].silence_bell() != Ok(true) {
            self.closed.push(index);
        }
    }

    /// Takes all that has arrived.
    pub fn receive(&mut self, messages: &mut Vec<ToWorker>) -> Result<()> {
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.fill()?;
            while let Some(message) = queue.pop()? {
                if let ToWorker::Fill { slot, .. } | ToWorker::Arrived { slot, .. } = message {
                    self.origins.insert(slot, index);
                }
                messages.push(message);
            }
        }
        Ok(())
    }

    /// Whether the request came by a queue. It may then be ahead of its segment, which comes by the socket.
    pub fn brought(&self, slot: Slot) -> bool {
        self.origins.contains_key(&slot)
    }

    /// Sends an answer the way that its request came, and says whether that was a queue.
    pub fn answer(&mut self, message: &ToAgent) -> bool {
        let (ToAgent::Filled { slot, .. } | ToAgent::Emptied { slot }) = message else {
            return false;
        };
        self.origins.remove(slot).map(|index| self.queues[index].push(message)).is_some()
    }

    /// A damaged queue shows when it is next read.
    pub fn flush(&mut self) {
        self.queues.iter_mut().for_each(|queue| drop(queue.flush()));
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        self.queues.iter_mut().all(Queue::prepare_to_sleep)
    }

    pub fn wake_up(&mut self) {
        self.queues.iter_mut().for_each(Queue::wake_up);
    }
}
