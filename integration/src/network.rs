//! Network namespaces on one bridge. They have no names and no route out, and last only as long as
//! a process is in them, so any number of tests run at once and none can leave one behind.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::node::Shell;
use crate::{Node, Process, wait_until};

/// A switch with an MTU of 9000. Node `n` has `eth0`, with 10.77.0.`n`/24 and fd77::`n`/64.
#[derive(Clone)]
pub struct Network(Arc<Switch>);

struct Switch {
    namespace: Namespace,
    nodes: AtomicU8,
}

struct Namespace {
    holder: Process,
    /// The command that runs another inside.
    enter: String,
}

impl Namespace {
    /// A user who is not root becomes root of a user namespace, which the switch and its nodes share.
    fn create(switch: Option<&Self>) -> Self {
        let is_root = nix::unistd::geteuid().is_root();
        let unshare = match switch {
            Some(switch) => format!("{} unshare --net --mount", switch.enter),
            None if is_root => "unshare --net --mount".into(),
            None => "unshare --map-root-user --net --mount".into(),
        };
        let holder = Process::start_in(&Shell::local(&unshare), "a network namespace", "cat");
        let user = if is_root { "" } else { "--user --preserve-credentials" };
        Self { enter: format!("nsenter --target {} {user} --net --mount", holder.pid()), holder }
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        Shell::local(&self.enter).run(script, b"")
    }
}

impl Network {
    /// A switch with no nodes yet.
    pub fn create() -> Self {
        let namespace = Namespace::create(None);
        namespace.run("ip link add name switch mtu 9000 up type bridge");
        Self(Arc::new(Switch { namespace, nodes: AtomicU8::new(0) }))
    }

    /// A new node, whose link is up.
    pub fn add_node(&self) -> Node {
        let (switch, number) = (&self.0.namespace, self.0.nodes.fetch_add(1, Relaxed) + 1);
        let namespace = Namespace::create(Some(switch));
        switch.run(&format!(
            "ip link add name port{number} mtu 9000 master switch up \
             type veth peer name eth0 mtu 9000 netns {}",
            namespace.holder.pid()
        ));
        // UCX finds interfaces in /sys, which shows the namespace that mounted it.
        let ip = Ipv4Addr::new(10, 77, 0, number);
        namespace.run(&format!(
            "mount -t sysfs sysfs /sys && ip link set lo up && ip address add {ip}/24 dev eth0 \
             && ip link set eth0 up"
        ));
        let node =
            Node::new(Shell::local(&namespace.enter).0, ip.into(), None, (namespace, self.clone()));
        self.wait_for_carrier(&node);
        node
    }

    /// Gives a node its IPv6 address, and returns it.
    pub fn add_ipv6(&self, node: &Node) -> IpAddr {
        let ip = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, number(node).into());
        node.run(&format!("ip address add {ip}/64 dev eth0 nodad"));
        ip.into()
    }

    /// Pulls the node's cable.
    pub fn link_down(&self, node: &Node) {
        self.0.namespace.run(&format!("ip link set port{} down", number(node)));
    }

    /// Plugs the node's cable in again.
    pub fn link_up(&self, node: &Node) {
        self.0.namespace.run(&format!("ip link set port{} up", number(node)));
        self.wait_for_carrier(node);
    }

    /// Makes what goes to the node pass a token bucket, with these arguments of `tc-tbf`. It is in the
    /// switch, so no sender is told what it drops.
    pub fn narrow(&self, node: &Node, bucket: &str) {
        self.0.namespace.run(&format!("tc qdisc add dev port{} root tbf {bucket}", number(node)));
    }

    /// Takes the bucket away again, and returns how many packets it has dropped.
    pub fn widen(&self, node: &Node) -> u64 {
        let port = format!("dev port{}", number(node));
        let script = format!("tc -json -stats qdisc show {port} && tc qdisc del {port} root");
        let shown = serde_json::from_str::<serde_json::Value>(&self.0.namespace.run(&script));
        shown.ok().and_then(|shown| shown[0]["drops"].as_u64()).expect("tc counts drops")
    }

    fn wait_for_carrier(&self, node: &Node) {
        let port = format!("ip -details link show port{}", number(node));
        wait_until("a carrier", || node.run("ip link show eth0").contains("state UP"));
        wait_until("a bridge port", || self.0.namespace.run(&port).contains("state forwarding"));
    }
}

fn number(node: &Node) -> u8 {
    match node.ip() {
        IpAddr::V4(ip) if !ip.is_loopback() => ip.octets()[3],
        other => panic!("{other} is not on a test network"),
    }
}
