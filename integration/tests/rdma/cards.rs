//! The guests' Soft-RoCE cards, and what can go wrong with them. Each fault is mended when it is dropped.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use kvferry_integration::wait_until;

use crate::fixture::SHELLS;

/// A card of prefill's and the one card of decode's that it reaches. Control messages use neither.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub name: &'static str,
    link: &'static str,
}

pub const CARDS: [Card; 2] =
    [Card { name: "rxe0", link: "eth1" }, Card { name: "rxe1", link: "eth2" }];

/// The largest payload of an RDMA packet.
pub const VERBS_MTU: u64 = 4096;

/// Indexes of the nodes.
pub const PREFILL: usize = 0;
pub const DECODE: usize = 1;

impl Card {
    /// The packets that decode's card has taken so far.
    pub fn packets_received(self) -> u64 {
        number(
            DECODE,
            &format!("/sys/class/infiniband/{}/ports/1/hw_counters/rcvd_pkts", self.name),
        )
    }

    /// Pulls the cable: the ports at both ends go down, and packets on their way are lost.
    pub fn cut(self) -> Cut {
        self.set_carrier("off", "DOWN");
        Cut(self)
    }

    /// QEMU takes the carrier away. Setting the interface down would also remove its route, and
    /// Soft-RoCE, unlike a card, then breaks UCX's datagram queue, on which UCX aborts.
    fn set_carrier(self, carrier: &str, state: &str) {
        let config = std::env::var_os("KVFERRY_RDMA_SSH_CONFIG").expect("the guests run");
        let _open_until_obeyed = ["monitor1", "monitor2"].map(|name| {
            let monitor = UnixStream::connect(PathBuf::from(&config).with_file_name(name));
            let mut monitor = monitor.expect("QEMU has a monitor");
            writeln!(monitor, "set_link {} {carrier}", self.link).expect("QEMU listens");
            monitor
        });
        let shows = format!("grep {state} /sys/class/infiniband/{}/ports/1/state", self.name);
        wait_until("the ports' new state", || SHELLS.iter().all(|it| it.try_run(&shows).is_ok()));
    }

    /// Holds back all that prefill sends. Both ports stay active, as when a switch stalls.
    pub fn hold(self) -> Held {
        SHELLS[PREFILL].run(&format!("tc qdisc add dev {} root plug limit 100000000", self.link));
        Held(self)
    }

    /// Leaves the card in a node's sysfs but takes away its file, as a container's runtime does.
    pub fn make_unopenable(self, node: usize) -> Unopenable {
        let listed = format!("grep -lx {} /sys/class/infiniband_verbs/*/ibdev", self.name);
        let file = SHELLS[node].run(&format!("basename $(dirname $({listed}))"));
        SHELLS[node].run(&format!("mv /dev/infiniband/{file} /dev/hidden-{file}"));
        Unopenable { node, file }
    }

    /// The link's counter, since a card counts nothing after the first packet that it refuses.
    fn bytes_arrived(self) -> u64 {
        number(DECODE, &format!("/sys/class/net/{}/statistics/rx_bytes", self.link))
    }
}

fn number(node: usize, file: &str) -> u64 {
    SHELLS[node].run(&format!("cat {file}")).parse().expect("the file holds a number")
}

/// The packets that each of decode's cards takes during `work`.
pub fn packets_during<T>(work: impl FnOnce() -> T) -> (T, [u64; 2]) {
    let before = CARDS.map(Card::packets_received);
    let outcome = work();
    (outcome, [0, 1].map(|card| CARDS[card].packets_received() - before[card]))
}

/// Dropping it returns once both ports are active again.
#[must_use]
pub struct Cut(Card);

impl Drop for Cut {
    fn drop(&mut self) {
        self.0.set_carrier("on", "ACTIVE");
    }
}

/// Dropping it loses the packets.
#[must_use]
pub struct Held(Card);

impl Held {
    /// The bytes that are held back now.
    pub fn bytes(&self) -> u64 {
        let shown = SHELLS[PREFILL].run(&format!("tc -json -s qdisc show dev {}", self.0.link));
        let (_, rest) = shown.split_once(r#""backlog":"#).expect("tc shows the backlog");
        rest.split(',').next().and_then(|bytes| bytes.parse().ok()).expect("it is a number")
    }

    /// Lets the packets go, and returns how many bytes were held once they have reached decode.
    pub fn release(self) -> u64 {
        let (card, held) = (self.0, self.bytes());
        let goal = card.bytes_arrived() + held;
        let release = format!("tc qdisc change dev {} root plug release_indefinite", card.link);
        SHELLS[PREFILL].run(&release);
        wait_until("the held packets arriving", || card.bytes_arrived() >= goal);
        held
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        SHELLS[PREFILL].run(&format!("tc qdisc del dev {} root", self.0.link));
    }
}

#[must_use]
pub struct Unopenable {
    node: usize,
    file: String,
}

impl Drop for Unopenable {
    fn drop(&mut self) {
        SHELLS[self.node].run(&format!("mv /dev/hidden-{0} /dev/infiniband/{0}", self.file));
    }
}
