//! Work that can take long, and waits for the thread that does it.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use super::segment::{Announced, Mapping};
use kvferry_core::wire::PoolId;

pub enum Chore {
    /// Gets a pool's GPU ready, and then registers the pool with the agent.
    Prepare(PoolId, u32),
    Map(Announced, Arc<Mapping>),
}

#[derive(Default)]
pub struct Chores {
    pub queue: VecDeque<Chore>,
    /// Memory that is no longer wanted. It is kept here until nobody else holds it, so that the last
    /// to let go is this thread.
    retired: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Chores {
    pub fn retire(&mut self, memory: Arc<dyn Any + Send + Sync>) {
        self.retired.push(memory);
    }

    pub fn are_due(&self) -> bool {
        !self.queue.is_empty() || self.retired.iter().any(is_last)
    }

    pub fn take_unused(&mut self) -> Vec<Arc<dyn Any + Send + Sync>> {
        self.retired.extract_if(.., |it| is_last(it)).collect()
    }
}

fn is_last(memory: &Arc<dyn Any + Send + Sync>) -> bool {
    Arc::strong_count(memory) == 1
}
