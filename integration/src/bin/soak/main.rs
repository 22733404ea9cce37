//! Mixed load and random faults on real processes, with every successful pull compared byte for byte.

mod cluster;
mod faults;
mod lane;
mod tally;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use cluster::{Cluster, LANES};
use fastrand::Rng;
use kvferry_integration::Usage;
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

    /// Chooses the requests and the faults, though not how they interleave [default: random]
    #[arg(long)]
    seed: Option<u64>,

    /// How the agents move bytes
    #[arg(long, default_value = "tcp", value_parser = ["tcp", "quic"])]
    transport: String,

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
    let (cluster, tally) = (Cluster::start(args.nodes.into(), &args.transport), Tally::default());
    let mut random = Rng::with_seed(seed);
    let mut lanes: Vec<_> =
        (0..LANES).map(|index| Lane::new(index, &cluster, &tally, random.fork())).collect();

    // The first quarter brings caches and the allocator to their working size.
    let [warm, end] = [args.minutes / 4, args.minutes * 3 / 4].map(|time| {
        storm(&cluster, &tally, &mut lanes, &mut random, time, args.rate);
        calm(&cluster, &mut lanes)
    });

    tally.print();
    for ((name, warm), (_, end)) in warm.iter().zip(&end) {
        println!("{name}\n  after a quarter: {warm:?}\n  at the end:      {end:?}");
    }
    for ((name, warm), (_, end)) in warm.iter().zip(&end) {
        assert!(end.descriptors <= warm.descriptors, "{name} leaks descriptors");
        assert!(end.mappings <= warm.mappings + SLACK_MAPPINGS, "{name} leaks mappings");
        assert!(end.private_bytes <= warm.private_bytes + SLACK_BYTES, "{name} leaks memory");
        assert!(end.shared_bytes <= warm.shared_bytes + SLACK_BYTES, "{name} leaks rings");
    }
    assert!(tally.count("pull ok") > 0 && tally.total("fault") > 0, "too short to show anything");
    drop(lanes);
    drop(cluster);
    println!(
        "Passed: no wrong byte, no hang, no crash, nothing held, memory and descriptors flat."
    );
}

/// Stops every thread when one ends, as it does by a panic.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs requests and faults for `time`.
fn storm(
    cluster: &Cluster,
    tally: &Tally,
    lanes: &mut [Lane<'_>],
    random: &mut Rng,
    time: Duration,
    rate: u32,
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
                    tally.add(format!("fault {}", faults::inject(cluster, &mut random)));
                }
            });
        }
        for second in (1..).take_while(|_| start.elapsed() < time && !stop.load(Relaxed)) {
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

/// With the faults over, all must come back unaided. Returns the usage of what is never killed.
fn calm(cluster: &Cluster, lanes: &mut [Lane<'_>]) -> Vec<(String, Usage)> {
    // By then every process has noticed every fault.
    thread::sleep(kvferry::limits::SILENCE + Duration::from_secs(1));
    cluster.wait_idle();
    lanes.iter_mut().for_each(Lane::check_for_late_writes);
    lanes[0].request_between_all();
    cluster.wait_idle();
    cluster.survivors()
}
