//! Claims about real agents and workers over RDMA verbs. `scripts/test-rdma` provides the two nodes.

mod cards;
mod direct;
mod fixture;
mod rails;
mod staged;
mod strict;
