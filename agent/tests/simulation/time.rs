//! True time, the steps that wait for it, and the processes that each see it in their own way.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::world::World;

pub type Micros = u64;
pub const MS: Micros = 1000;
pub const SECOND: Micros = 1000 * MS;

pub type Step = Box<dyn FnOnce(&mut World)>;

/// Who takes a step. Each index names one incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Who {
    Agent(usize),
    Worker(usize),
    /// The network, the cards and the operator, which never freeze or die.
    Nature,
}

/// Steps in order of time, and then of arrival.
#[derive(Default)]
pub struct Agenda {
    order: BinaryHeap<Reverse<(Micros, usize)>>,
    steps: Vec<Option<(Who, Step)>>,
}

impl Agenda {
    pub fn push(&mut self, at: Micros, who: Who, step: Step) {
        self.order.push(Reverse((at, self.steps.len())));
        self.steps.push(Some((who, step)));
    }

    pub fn pop(&mut self, until: Micros) -> Option<(Micros, Who, Step)> {
        let Reverse((at, index)) = *self.order.peek().filter(|Reverse((at, _))| *at <= until)?;
        self.order.pop();
        self.steps[index].take().map(|(who, step)| (at, who, step))
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }
}

pub enum Life {
    Running,
    /// Since when, and the steps that it has missed.
    Frozen(Micros, Vec<Step>),
    Dead,
}

/// Clocks are hours apart, and run up to a tenth fast or slow.
pub struct Process {
    pub life: Life,
    origin: Instant,
    nanos_per_micro: u64,
}

impl Process {
    pub fn new(rng: &mut Rng) -> Self {
        let origin = Instant::now() + Duration::from_secs(rng.u64(..36_000));
        Self { life: Life::Running, origin, nanos_per_micro: rng.u64(900..=1100) }
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.life, Life::Dead)
    }

    pub fn clock(&self, now: Micros) -> Instant {
        self.origin + Duration::from_nanos(now * self.nanos_per_micro)
    }

    /// When its clock reaches `instant`.
    pub fn when(&self, instant: Instant) -> Micros {
        ((instant - self.origin).as_nanos() as u64).div_ceil(self.nanos_per_micro)
    }
}
