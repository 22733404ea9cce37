//! Any geometry to any geometry: drawn requests against a naive reference, and what is refused.

mod agents;
mod bad_pools;
mod bad_ranges;
mod bad_requests;
mod case;
mod endings;
mod engines;
mod model;
mod rank;
mod readers;
mod reference;
mod relay;
mod rendezvous;
mod scene;
