//! What `kvferry-test-worker SOCKET` reads and writes, one JSON value a line.
//!
//! A request is `[number, command]`, and its answer `[number, {"Ok": value}]` or
//! `[number, {"Err": error}]`. A pool, offer or pull is known by the number of the request that made
//! it. Waits run beside later commands; all else runs in order. Answer 0 is the outcome of connecting.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Geometry, Sequence};

/// One call of the library, or of the worker's own code. Each says what it answers, if anything.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Command {
    /// Allocates a pool full of canaries, and registers it.
    Register(Geometry),
    /// The pool's address.
    Address {
        pool: u64,
    },
    /// Writes the sequence, and padding that is no canary in the rest of its blocks.
    Fill {
        pool: u64,
        sequence: Sequence,
    },
    /// Fills the blocks with canaries.
    Canary {
        pool: u64,
        blocks: Vec<u32>,
    },
    /// The first byte that is not the sequence's or, in the rest of its blocks, a canary; or null.
    Verify {
        pool: u64,
        sequence: Sequence,
    },
    /// The ticket.
    Offer {
        pool: u64,
        blocks: Vec<u32>,
        tokens: usize,
        args: OfferArgs,
    },
    Advance {
        offer: u64,
        tokens: Option<usize>,
        layers: Option<usize>,
        blocks: Option<Vec<u32>>,
    },
    Renew {
        offer: u64,
        lease: Duration,
    },
    Revoke {
        offer: u64,
    },
    /// Why the offer ended, such as `released`.
    WaitOffer {
        offer: u64,
        timeout: Duration,
    },
    Pull {
        pool: u64,
        tickets: Vec<String>,
        blocks: Vec<u32>,
        args: PullArgs,
    },
    Cancel {
        pull: u64,
    },
    /// A [`Pulled`].
    WaitPull {
        pull: u64,
        layers: Option<usize>,
        timeout: Duration,
    },
    Decline {
        tickets: Vec<String>,
    },
    RenewTickets {
        tickets: Vec<String>,
        lease: Duration,
    },
    /// Drops the handle of a pool, offer or pull.
    Drop {
        handle: u64,
    },
    /// Starts this many threads for all later waits, which then need no new address space.
    KeepThreads(usize),
    /// Queues GPU work on the worker's stream that runs for `time`, and then leaves the whole pool as
    /// `Fill` would leave a new one.
    FillSlowly {
        pool: u64,
        sequence: Sequence,
        time: Duration,
    },
    /// Queues work on the worker's stream that ends only at the matching `Resume`.
    Stall,
    Resume,
    /// Records the worker's one event on its stream.
    RecordEvent,
    /// Starts to capture a graph on a new stream, which the default stream may wait for or not.
    BeginCapture {
        blocking: bool,
    },
    /// Whether the graph came out whole.
    EndCapture,
    /// Runs a kernel that faults.
    Fault,
    RegisterWrongly(Mistake),
    /// Waits for the worker's stream.
    Synchronize,
    /// Forks a child that tries an offer, and then lives until standard input closes. The answer is
    /// the offer's.
    Fork {
        pool: u64,
    },
}

/// A way to describe a pool's memory wrongly.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Mistake {
    HostAsDevice,
    PinnedAsDevice,
    DeviceAsHost,
    OtherDevice,
    AbsentDevice,
    PastTheEnd,
}

/// The options of an offer. What is left out keeps the library's default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct OfferArgs {
    pub fingerprint: String,
    pub lease: Option<Duration>,
    pub max_lease: Option<Duration>,
    /// The opposite of `ready`.
    pub streamed: bool,
    /// The secret of the key.
    pub key: Option<String>,
    pub readers: Option<usize>,
    pub first_token: usize,
    pub attachment: String,
    pub request_id: Option<String>,
    /// Whether to pass the worker's CUDA stream.
    pub on_stream: bool,
    /// Whether to pass the worker's CUDA event.
    pub on_event: bool,
}

/// The options of a pull. What is left out keeps the library's default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct PullArgs {
    pub fingerprint: String,
    pub tokens: Option<usize>,
    pub skip_tokens: usize,
    pub timeout: Option<Duration>,
    pub priority: i8,
    pub reader: Option<String>,
    pub offer_wait: Option<Duration>,
    pub request_id: Option<String>,
    /// Whether to pass the worker's CUDA stream.
    pub on_stream: bool,
    /// Whether to pass the worker's CUDA event.
    pub on_event: bool,
}

/// A pull's [`kvferry::PullStats`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Pulled {
    pub bytes: u64,
    pub tokens: usize,
    pub layers: usize,
    pub sources: usize,
    pub elapsed: Duration,
    pub path: String,
    pub transport: String,
    #[serde(default)]
    pub attachment: String,
}
