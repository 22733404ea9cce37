//! Keeps a copying thread on the NUMA node of the memory that it copies.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::storage::cpus_of;

/// Keeps a thread on the NUMA node of the memory that it works on, within the CPUs that it began with.
#[derive(Debug)]
pub struct NodeFollower {
    allowed: nix::Result<CpuSet>,
    node: Option<u32>,
}

impl NodeFollower {
    /// For the calling thread.
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self { allowed: sched_getaffinity(Pid::from_raw(0)), node: None }
    }

    /// The thread stays where it is if it may use none of the node's CPUs.
    pub fn follow(&mut self, node: u32) {
        if self.node.replace(node) != Some(node)
            && let (Ok(allowed), Some(mut cpus)) = (self.allowed, cpus_of(node))
        {
            let forbidden = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) != Ok(true));
            forbidden.for_each(|cpu| _ = cpus.unset(cpu));
            let _ = sched_setaffinity(Pid::from_raw(0), &cpus);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_gains_no_cpu_by_following_a_node() {
        let own = || sched_getaffinity(Pid::from_raw(0)).unwrap();
        let mut one = CpuSet::new();
        one.set((0..CpuSet::count()).find(|&cpu| own().is_set(cpu).unwrap()).unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one).unwrap();
        NodeFollower::new().follow(0);
        assert_eq!(own(), one);
    }
}
