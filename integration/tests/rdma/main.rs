//! Claims about real agents and workers over RDMA verbs. `scripts/test-rdma` provides the two nodes.

mod direct;
mod fixture;
mod staged;
mod strict;
