//! What the benchmark asks of its processes: one line of JSON on their input, answered by one line,
//! `{"Ok": ...}` or `{"Err": "why"}`, on their output. Pipes work alike through ssh and into Python.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::shape::{Job, Run, Shape};

/// For the one process at each site that starts its agents and watches its other processes.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToNode {
    /// The status of the agent on this socket, in JSON.
    Status(PathBuf),
    /// The process id.
    Pid,
    /// The name of the interface that has this address.
    Interface(IpAddr),
    /// Keeps these files as the agents' identity, and answers with their folder.
    Identity(Vec<(String, String)>),
    /// Starts an agent with these further flags, and answers with its socket and process id.
    StartAgent(Vec<String>),
    StopAgent(i32),
    /// The CPU seconds that these processes have used.
    Cpu(Vec<i32>),
    /// An agent's [`ThreadTimes`].
    Threads(i32),
    /// Makes two TUN devices with these names, and delays every packet between them.
    Relay {
        devices: [String; 2],
        one_way: Duration,
    },
}

/// For a worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// Answers with the process id, and the [path](super::memory::Memory::path) of the memory.
    Allocate {
        bytes: usize,
        device: bool,
        shareable: bool,
        seed: Option<u64>,
    },
    Attach {
        socket: PathBuf,
        direct: bool,
    },
    Dirty(Vec<Job>),
    /// Answers with the number of bytes compared.
    Check(Vec<Job>),
    /// Drops earlier offers. Answers with each job's ticket and the seconds that its call took.
    Offer {
        jobs: Vec<Job>,
        ready: bool,
    },
    /// Makes the first `layers` of the offer ready one by one, evenly over `seconds`. Answers with
    /// the time of the last call.
    Advance {
        layers: usize,
        seconds: f64,
    },
    /// Answers with a [`Pulled`] for each job.
    Pull {
        jobs: Vec<Job>,
        pace: Pace,
    },
    /// Starts a pull, and answers once its first layer has arrived.
    Start(Job),
    /// Answers with the address of this shape's pool.
    Address(Shape),
    /// Starts pulls whose offers the pool at `address` has yet to make.
    PullEarly {
        address: String,
        jobs: Vec<Job>,
    },
    /// Answers once each job's pull has come.
    AwaitPulls(Vec<Job>),
    /// Offers to such a pull, and answers with the time of the call.
    OfferLate(Job),
    /// Whether the last pull that was started is still running.
    IsRunning,
    /// Waits until that pull has its first `layers`.
    Reach {
        layers: usize,
        within: Duration,
    },
    /// Waits for that pull. Answers with the time, and the kind of its error if it failed.
    Finish {
        within: Option<Duration>,
    },
    /// Cancels that pull. Answers with the seconds that the call took.
    Cancel,
    /// Plans an offered job as both sides would, with no agent. Answers with [`Alone`].
    Alone {
        job: Job,
        copies: bool,
    },
    /// Serves bare QUIC, and answers with the address.
    Echo {
        identity: PathBuf,
        ip: IpAddr,
    },
    /// Answers with the seconds of each of `count` round trips.
    Ping {
        identity: PathBuf,
        ip: IpAddr,
        server: SocketAddr,
        count: usize,
    },
    /// Multiplies matrices on the GPU until [`StopMultiplying`](Self::StopMultiplying).
    Multiply,
    /// Answers with the time at which each product was complete.
    StopMultiplying,
    Mover(ToMover),
}

/// For another way to move bytes: NIXL alone in a worker, or a program given with `--peer`.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToMover {
    /// Answers with [`Abilities`].
    Hello,
    /// Registers the memory under one setting, and answers with whatever the other side needs.
    Open {
        setting: String,
        ip: IpAddr,
        memory: Option<String>,
    },
    Connect {
        setting: String,
        card: serde_json::Value,
    },
    /// Does all that can be done ahead of a transfer. The source writes, and the sink reads.
    Prepare {
        setting: String,
        write: bool,
        runs: Vec<Run>,
    },
    /// Tells the passive side that a transfer is about to start.
    Serve {
        setting: String,
    },
    /// Runs the prepared transfer, and answers with [`Moved`].
    Go,
    /// Tells the passive side that the transfer is over.
    Rest,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Abilities {
    /// The process whose CPU time counts.
    pub pid: i32,
    /// The settings to try.
    pub settings: Vec<String>,
    /// Whether it reads and writes the memory. If not, it only sends as many bytes, as iperf3 does.
    pub moves_pages: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Moved {
    pub seconds: f64,
    pub bytes: usize,
    /// CPU seconds used outside the two movers' own processes.
    pub other_cpu: f64,
}

/// When each of several pulls starts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Pace {
    Together,
    /// After the one before has ended, and at least this many seconds after it began.
    InTurn(f64),
}

/// Seconds that the two libraries took for a job, with no agent between them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Alone {
    /// From the `pull` and `offer` calls until both sides are done with the first slot.
    pub first_slot: f64,
    pub all_slots: f64,
    pub gather: f64,
    pub scatter: f64,
}

/// A pull that succeeded. Times are those of [`now`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pulled {
    pub began: f64,
    /// When the `pull` call returned.
    pub called: f64,
    pub ended: f64,
    pub bytes: usize,
    pub path: String,
    pub transport: String,
}

impl Pulled {
    pub fn seconds(&self) -> f64 {
        self.ended - self.began
    }

    /// Whether the workers moved the bytes themselves, with no agent and no ring between them.
    pub fn went_between_workers(&self) -> bool {
        matches!(&*self.transport, "tls" | "plain")
    }
}

/// Seconds on a clock that all processes of one machine share.
pub fn now() -> f64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Duration::from(time).as_secs_f64()
}

pub fn sleep_until(time: f64) {
    std::thread::sleep(Duration::from_secs_f64((time - now()).max(0.0)));
}

/// The CPU seconds that an agent's threads have used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ThreadTimes {
    pub front: f64,
    /// Those that move slots, together.
    pub cards: f64,
}
