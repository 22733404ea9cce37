//! An agent's log, on a pipe whose reader can be stopped.

use kvferry_integration::{AgentCommand, Node, Process};

pub struct Log {
    node: Node,
    pipe: String,
    reader: Process,
}

impl Log {
    /// Makes the agent log much, to a new pipe.
    pub fn attach(agent: AgentCommand) -> (Self, AgentCommand) {
        let (node, pipe) = (agent.node.clone(), format!("{}/log", agent.identity));
        node.run(&format!("mkfifo {pipe}"));
        // It opens the pipe for writing too, so that it outlasts a restart of the agent.
        let reader = format!(r"stdbuf -o0 tr -d '\000' <>{pipe} >&2");
        let reader = Process::start(&node, &format!("the agent on {}", node.ip()), &reader);
        let agent = AgentCommand { wrapper: "env RUST_LOG=kvferry=debug".into(), ..agent };
        let agent = agent.args(&format!("2>{pipe}"));
        (Self { node, pipe, reader }, agent)
    }

    /// Leaves the pipe full, so that every write to it waits.
    pub fn block(&self) {
        self.reader.freeze();
        for size in [4096, 1] {
            self.node.output(&format!("dd if=/dev/zero of={} oflag=nonblock bs={size}", self.pipe));
        }
    }

    pub fn unblock(&self) {
        self.reader.thaw();
    }
}
