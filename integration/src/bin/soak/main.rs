//! Mixed load and random faults on real processes, with every successful pull compared byte for byte.

mod cluster;
mod faults;
mod lane;
mod logs;
mod tally;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use cluster::{Cluster, LANES};
use fastrand::Rng;
use kvferry_integration::{Memory, Usage, wait_for};
use lane::Lane;
use tally::Tally;

/// Two, so that faults overlap.
const FAULT_THREADS: usize = 2;

/// What may be gained without a leak: the allocator's slack, and each pool's record of ended keys.
const SLACK_BYTES: u64 = 8 << 20;
const SLACK_MAPPINGS: u64 = 32;

/// Load and faults on agents and workers in network namespaces. Fails on a wrong byte, a hang, a
/// crash, anything left held, or a leak.
#[derive(Parser)]
#[command(name = "scripts/soak")]
struct Args {
    /// How long to run
    #[arg(long, default_value = "20", value_parser = minutes)]
    minutes: Duration,

    /// Go on past that time until this many successful pulls have been checked
    #[arg(long, default_value_t = 1)]
    pulls: u64,

    /// And until this many faults have been injected
    #[arg(long, default_value_t = 1)]
    faults: u64,

    /// Chooses the requests and the faults, though not how they interleave [default: random]
    #[arg(long)]
    seed: Option<u64>,

    /// How the agents move bytes
    #[arg(long, default_value = "tcp", value_parser = ["tls", "plain", "tcp", "quic"])]
    transport: String,

    /// Where the pools lie. Without a GPU, `device` needs scripts/emulate-gpu
    #[arg(long, default_value = "host", value_parser = ["host", "device"])]
    memory: String,

    /// How many nodes
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(3..=16))]
    nodes: u8,

    /// Successful pulls to aim for in a second
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
}

fn minutes(text: &str) -> Result<Duration, &'static str> {
    let minutes = text.parse().ok().filter(|minutes| (0.1..=10_080.0).contains(minutes));
    minutes.map(|minutes: f64| Duration::from_secs_f64(60.0 * minutes)).ok_or("give 0.1 to 10080")
}

fn main() {
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1 << 32));
    println!(
        "{} nodes over {} for {:?}, with --seed {seed}",
        args.nodes, args.transport, args.minutes
    );
    let memory = if args.memory == "device" { Memory::Device } else { Memory::Host };
    let cluster = Cluster::start(args.nodes.into(), &args.transport, memory);
    let tally = Tally::default();
    let mut random = Rng::with_seed(seed);
    let mut lanes: Vec<_> =
        (0..LANES).map(|index| Lane::new(index, &cluster, &tally, random.fork())).collect();

    // The first quarter brings caches and the allocator to their working size.
    let start = Instant::now();
    let mut phase = |over: &dyn Fn(Duration) -> bool| {
        storm(&cluster, &tally, &mut lanes, &mut random, args.rate, over);
        calm(&cluster, &mut lanes);
    };
    phase(&|time| time >= args.minutes / 4);
    let warm = cluster.survivors();
    phase(&|time| {
        time >= args.minutes * 3 / 4
            && tally.count("pull ok") >= args.pulls
            && tally.total("fault") >= args.faults
    });

    tally.print();
    println!("{:>14}  seconds", start.elapsed().as_secs());
    // The kernel takes a while to give up the connections of a peer that vanished behind a cut link.
    let end = wait_for("memory and descriptors coming back to where they were", || {
        let end = cluster.survivors();
        let leak = warm.iter().zip(&end).find(|((_, warm), (_, end))| !is_flat(warm, end));
        leak.map(|leak| format!("{leak:?}")).map_or(Ok(end), Err)
    });
    for ((name, warm), (_, end)) in warm.iter().zip(&end) {
        println!("{name}\n  after a quarter: {warm:?}\n  at the end:      {end:?}");
    }
    drop(lanes);
    drop(cluster);
    println!(
        "Passed: no wrong byte, no hang, no crash, nothing held, memory and descriptors flat."
    );
}

fn is_flat(warm: &Usage, end: &Usage) -> bool {
    // How many receive segments a ring has depends on what last overlapped. Each is a descriptor, and
    // counts here by its bytes.
    end.descriptors - end.memory_files <= warm.descriptors - warm.memory_files
        && end.mappings <= warm.mappings + SLACK_MAPPINGS
        && end.private_bytes <= warm.private_bytes + SLACK_BYTES
        && end.shared_bytes <= warm.shared_bytes + SLACK_BYTES
}

/// Stops every thread when one ends, as it does by a panic.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs requests and faults until `over` says that they have run long enough.
fn storm(
    cluster: &Cluster,
    tally: &Tally,
    lanes: &mut [Lane<'_>],
    random: &mut Rng,
    rate: u32,
    over: &dyn Fn(Duration) -> bool,
) {
    let (start, before, stop) = (Instant::now(), tally.count("pull ok"), &AtomicBool::new(false));
    // Lanes catch up after a fault has held them, which makes bursts.
    let behind = || {
        (tally.count("pull ok") - before) as f64 <= start.elapsed().as_secs_f64() * f64::from(rate)
    };
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        for lane in lanes {
            scope.spawn(move || {
                let _stop = StopOnDrop(stop);
                while !stop.load(Relaxed) {
                    if lane.join_surge() {
                        continue;
                    }
                    if behind() {
                        lane.random_request()
                    } else {
                        thread::sleep(Duration::from_millis(200))
                    }
                }
            });
        }
        for mut random in (0..FAULT_THREADS).map(|_| random.fork()) {
            scope.spawn(move || {
                let _stop = StopOnDrop(stop);
                while !stop.load(Relaxed) {
                    faults::inject(cluster, tally, &mut random);
                }
            });
        }
        for second in (1..).take_while(|_| !over(start.elapsed()) && !stop.load(Relaxed)) {
            thread::sleep(Duration::from_secs(1));
            if second % 30 == 0 {
                eprintln!(
                    "{} pulls checked, {} faults",
                    tally.count("pull ok"),
                    tally.total("fault")
                );
            }
        }
    });
}

/// With the faults over, all must come back unaided.
fn calm(cluster: &Cluster, lanes: &mut [Lane<'_>]) {
    // By then every process has noticed every fault.
    thread::sleep(kvferry_core::limits::SILENCE + Duration::from_secs(1));
    cluster.wait_idle();
    lanes.iter_mut().for_each(Lane::check_for_late_writes);
    lanes[0].request_between_all();
    cluster.wait_idle();
}
