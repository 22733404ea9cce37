//! A running process that lacks a resource for a while.

use crate::Node;

/// Lowers one of a process's soft limits until it is dropped.
pub struct Shortage<'a> {
    node: &'a Node,
    command: String,
    before: String,
}

impl<'a> Shortage<'a> {
    /// `resource` is a long option of `prlimit`, such as `nofile`.
    pub fn of(node: &'a Node, pid: u32, resource: &str, limit: u64) -> Self {
        let command = format!("prlimit --pid {pid} --{resource}");
        let before = node.run(&format!("{command} --raw --noheadings --output SOFT"));
        node.run(&format!("{command}={limit}:"));
        Self { node, command, before }
    }

    /// The process can open nothing more.
    pub fn of_descriptors(node: &'a Node, pid: u32) -> Self {
        Self::of(node, pid, "nofile", 3)
    }

    /// The process can map only `spare` bytes more.
    pub fn of_address_space(node: &'a Node, pid: u32, spare: u64) -> Self {
        let kib = node.run(&format!("grep VmSize /proc/{pid}/status | tr -dc 0-9"));
        Self::of(node, pid, "as", kib.parse::<u64>().expect("the process runs") * 1024 + spare)
    }
}

impl Drop for Shortage<'_> {
    fn drop(&mut self) {
        self.node.output(&format!("{}={}:", self.command, self.before));
    }
}
