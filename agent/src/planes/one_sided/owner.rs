//! Starts the threads of one card, and hands them their work.

use std::sync::{Arc, mpsc};
use std::thread::Builder;

use anyhow::{Context, Result};
use nix::sys::eventfd::EventFd;
use tokio::sync::mpsc::UnboundedSender;

use super::keeper::{Chore, Keeper};
use super::mover::{Mover, Task};
use super::nixl::Nixl;
use super::rings::Rings;
use super::scout;
use super::transfers::Transfers;
use crate::planes::buffer::Buffers;
use crate::planes::plane::Done;
use crate::protocol::Trial;
use crate::protocol::peer::CardInfo;
use crate::topology::Placement;

/// The protocol's slots and limits bound these queues.
#[derive(Clone, Debug)]
pub(super) struct Owner {
    /// `None` for an agent with no NIXL, whose threads only allocate and copy.
    pub card: Option<CardInfo>,
    tasks: mpsc::Sender<Task>,
    wake: Arc<EventFd>,
    chores: mpsc::Sender<Chore>,
    trials: mpsc::Sender<Trial>,
}

/// What all of an agent's cards share.
#[derive(Clone, Debug)]
pub(super) struct Common {
    pub rings: Arc<Rings>,
    pub buffers: Buffers,
    pub done: UnboundedSender<Done>,
    pub several_cards: bool,
}

impl Owner {
    /// Returns once NIXL has started on `device`.
    pub fn spawn(
        index: usize,
        device: Option<String>,
        placement: Option<Placement>,
        common: Common,
    ) -> Result<Self> {
        let ((tasks, inbox), (report, started)) = (mpsc::channel(), mpsc::channel());
        let run = move || {
            // The card's other threads, and NIXL's, inherit the binding.
            if let Some(Err(error)) = placement.map(|placement| placement.bind_current_thread()) {
                tracing::warn!(%error, "a card's thread could not be bound to its CPUs");
            }
            match Self::start(index, device, tasks, common) {
                Ok((owner, mover)) => {
                    let _ = report.send(Ok(owner));
                    mover.run(&inbox)
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        Builder::new().name(format!("kvferry-move{index}")).spawn(run)?;
        started.recv().context("the transport's thread has ended")?
    }

    fn start(
        index: usize,
        device: Option<String>,
        tasks: mpsc::Sender<Task>,
        common: Common,
    ) -> Result<(Self, Mover)> {
        let Common { rings, buffers, done, several_cards } = common;
        let transport = rings.transport;
        let nixl = device.as_deref().map(|device| Nixl::start(device, transport)).transpose()?;
        let target = nixl.as_ref().map(scout::target).transpose()?;
        let card = device.clone().zip(target).map(|(name, (target, memory))| {
            // Peers may write to it for as long as the agent runs.
            std::mem::forget(memory);
            CardInfo { name, target }
        });

        let ((chores, to_do), (trials, to_try)) = (mpsc::channel(), mpsc::channel());
        let keeper = Keeper {
            card: index,
            nixl: nixl.as_ref().map(Nixl::share),
            rings: rings.clone(),
            done: done.clone(),
        };
        Builder::new().name(format!("kvferry-keep{index}")).spawn(move || keeper.run(&to_do))?;
        if let Some(device) = device {
            let done = done.clone();
            let scout = move || scout::run(&device, transport, several_cards, &to_try, &done);
            Builder::new().name(format!("kvferry-try{index}")).spawn(scout)?;
        }
        let (mover, wake) = Mover::new(Transfers::new(nixl, rings), buffers, done)?;
        Ok((Self { card, tasks, wake, chores, trials }, mover))
    }

    pub fn device(&self) -> Option<&str> {
        self.card.as_ref().map(|card| card.name.as_str())
    }

    pub fn send(&self, task: Task) {
        self.tasks.send(task).expect("the thread runs until the agent exits");
        self.wake();
    }

    pub fn wake(&self) {
        // It fails only if the thread has been woken very often already.
        let _ = self.wake.write(1);
    }

    pub fn keep(&self, chore: Chore) {
        self.chores.send(chore).expect("the thread runs for as long as it has an owner");
    }

    pub fn try_out(&self, trial: Trial) {
        self.trials.send(trial).expect("a card's thread runs for as long as it has an owner");
    }
}
