//! Two network namespaces, joined by one link and by nothing else. They have no names, so they
//! vanish with their processes however the benchmark ends.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::choices::Congestion;
use crate::door::{Door, strings};
use crate::process::Process;
use crate::protocol::ToNode;

/// More packets than TCP ever has in flight here, so that the link drops none.
const QUEUE: usize = 30_000;

/// What joins the namespaces. Its interface is called `kv` in both, and has an MTU of 9,000.
#[derive(Clone, Copy, Debug)]
pub enum Link {
    /// A veth pair.
    Direct,
    /// A veth pair with netem, or on a kernel that has no netem, a relay between two TUN devices.
    Delayed { round_trip: Duration },
}

pub struct Namespace {
    /// The process that keeps it alive.
    pub node: Process,
    pub door: Door,
    pub ip: IpAddr,
    pid: i32,
}

pub fn create(link: Link, congestion: Congestion) -> Result<[Namespace; 2]> {
    let both = start().context(
        "cannot make two network namespaces, which takes iproute2, util-linux, and either root or \
         unprivileged user namespaces",
    )?;
    let [first, second] = &both;
    let peer = second.pid;
    first.door.run(&format!("ip link add kv type veth peer name kv netns {peer}"))?;
    if let Link::Delayed { round_trip } = link {
        delay(&both, round_trip / 2)?;
    }
    for Namespace { door, ip, .. } in &both {
        // UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
        door.run("mount -t sysfs sysfs /sys")?;
        door.run(&format!("ip address add {ip}/24 dev kv"))?;
        door.run("ip link set lo up")?;
        door.run("ip link set kv mtu 9000 up")?;
        door.run(&format!("ip route replace 10.74.70.0/24 dev kv congctl {congestion}"))?;
    }
    // UCX skips an interface whose carrier is not up yet. A TUN device may call its state unknown.
    let is_up = |link: String| link.contains("state UP") || link.contains("POINTOPOINT");
    let deadline = Instant::now() + Duration::from_secs(10);
    for Namespace { door, .. } in &both {
        while !is_up(door.run("ip link show kv")?) {
            ensure!(Instant::now() < deadline, "the veth pair did not come up");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(both)
}

fn start() -> Result<[Namespace; 2]> {
    let root = nix::unistd::geteuid().is_root();
    let enter = |pid: i32, which: &[&str]| {
        let user = if root { &[][..] } else { &["--user", "--preserve-credentials"] };
        let words = [&["nsenter", "--target", &pid.to_string()], user, which].concat().join(" ");
        words.split(' ').map(String::from).collect::<Vec<_>>()
    };
    let start = |outer: Vec<String>, flags: Vec<String>, host: u8| {
        let unshare = [outer, strings(["unshare", "--net", "--mount"]), flags].concat();
        let node = Door::Prefix(unshare).child("node", "node", &[])?;
        let pid: i32 = node.call(ToNode::Pid)?;
        let door = Door::Prefix(enter(pid, &["--net", "--mount", "--wd"]));
        anyhow::Ok(Namespace { node, door, ip: [10, 74, 70, host].into(), pid })
    };
    let first = start(Vec::new(), if root { Vec::new() } else { strings(["--map-root-user"]) }, 1)?;
    let second = start(if root { Vec::new() } else { enter(first.pid, &[]) }, Vec::new(), 2)?;
    Ok([first, second])
}

/// Delays the veth pair in each direction, or puts a relay in its place.
fn delay(both: &[Namespace; 2], one_way: Duration) -> Result<()> {
    let micros = one_way.as_micros();
    let netem = format!("tc qdisc add dev kv root netem delay {micros}us limit {QUEUE}");
    if both.iter().all(|side| side.door.run(&netem).is_ok()) {
        return Ok(());
    }
    let [first, second] = both;
    first.door.run("ip link delete kv")?;
    let relay = ToNode::Relay { devices: ["kv".into(), "kv-far".into()], one_way };
    first.node.tell(relay).context("a delayed link takes either netem or /dev/net/tun")?;
    first.door.run(&format!("ip link set kv-far netns {}", second.pid))?;
    second.door.run("ip link set kv-far name kv")?;
    for side in both {
        side.door.run(&format!("ip link set kv txqueuelen {QUEUE}"))?;
    }
    Ok(())
}
