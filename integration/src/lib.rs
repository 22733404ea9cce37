//! Runs real agents and workers as separate processes, on loopback, in network namespaces or on
//! other machines, and does to them what production does.
//!
//! ```no_run
//! use kvferry_integration::{Agent, Geometry, Identity, Network, Sequence, Worker};
//!
//! let (network, identity) = (Network::create(), Identity::create());
//! let [prefill, decode] = [(); 2].map(|()| Agent::start(&network.add_node(), &identity, "tcp"));
//! let source = Worker::start(&prefill).register(&Geometry::default());
//! let sink = Worker::start(&decode).register(&Geometry::default());
//!
//! let (sent, received) = (Sequence::new(7, [4, 2], 20), Sequence::new(7, [0, 9], 20));
//! let offer = source.fill_and_offer(&sent);
//! sink.pull([&offer.ticket], &received).wait().unwrap();
//! sink.assert_holds_only(&received);
//! prefill.wait_idle();
//! ```
//!
//! Whatever goes wrong in the harness panics, and a panic prints the log of each process. A process
//! is killed when its last handle is dropped, or by the kernel if the test dies first.

mod agent;
mod emulated;
mod geometry;
mod network;
mod node;
mod process;
pub mod script;
mod shortage;
mod wait;
mod worker;

pub use agent::{Agent, AgentCommand, Identity, Status};
pub use emulated::{Call, GpuUse, Machine, emulated_shared_bytes};
pub use geometry::{Geometry, Layout, Memory, Sequence};
pub use network::Network;
pub use node::{Node, Program, quote};
pub use process::{Process, Usage};
pub use script::{OfferArgs, PullArgs, Pulled};
pub use shortage::Shortage;
pub use wait::{PATIENCE, wait_for, wait_until};
pub use worker::{Gone, Offer, Pool, Pull, Worker};
