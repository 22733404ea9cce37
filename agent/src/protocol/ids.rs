//! The agent's names for what it keeps.

kvferry_core::ids! {
    /// A connection on the Unix socket.
    WorkerId;
    /// A connection to another agent.
    LinkId;
    RingId;
    OrderId;
    ReadId;
}

impl LinkId {
    /// Joins the agent to itself. Its messages never leave the agent's protocol; its writes are copies.
    pub const LOCAL: Self = Self(0);
}
