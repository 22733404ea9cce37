//! Checks of the running agent's network cards, and of their rails to a peer.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use kvferry::Transport;

use super::Finding;
use super::Level::{Note, Warning};
use crate::planes::one_sided::devices::{self, Port};
use crate::protocol::{CardState, CardStatus, RailDirection, RailStatus, Status, limits};

/// A rail opens only while a pull runs, and only after its trial.
const RAILS_WAIT: Duration = limits::TRIAL_WAIT.saturating_add(Duration::from_secs(2));

/// `None` for an agent that uses no cards.
pub(super) fn finding(status: &Status) -> Option<Finding> {
    let over_rdma = status.all_transports().contains(&Transport::Rdma);
    let singly = !status.cards.iter().any(|card| devices::is_fabric(&card.name));
    let ports = if over_rdma && singly { devices::rdma_ports() } else { Vec::new() };
    (!status.cards.is_empty()).then(|| judge(&status.cards, &ports))
}

/// The agent learns of a fault only from its traffic, so the kernel's `ports` are looked at too.
fn judge(cards: &[CardStatus], ports: &[Port]) -> Finding {
    let fault = |card: &CardStatus| {
        let down = ports.iter().find(|port| port.name == card.name && port.state != "ACTIVE");
        let state = (card.state != CardState::Up).then(|| card.state.name().to_owned());
        down.map(|port| port.state.clone()).or(state)
    };
    let each = cards.iter().map(|card| {
        let [sent, received] =
            [card.bytes_sent, card.bytes_received].map(|bytes| ByteSize(bytes).display().si());
        let (CardStatus { name, errors, .. }, state) = (card, fault(card).unwrap_or("up".into()));
        format!("{name}: {state}, sent {sent}, received {received}, errors {errors}")
    });
    let in_use = |port: &&Port| {
        cards.iter().any(|card| devices::card(&card.name) == devices::card(&port.name))
    };
    let unused: Vec<_> = ports.iter().filter(|port| !in_use(port)).collect();
    let left_out = unused.iter().map(|port| format!("{}: {}, not in use", port.name, port.state));
    let detail = each.chain(left_out).collect::<Vec<_>>().join("; ");
    if cards.iter().any(|card| fault(card).is_some()) {
        let remedy = "check the card's cable and switch port, and the card that it talks to on the \
                      other node; once they work, transfers use them again without a restart";
        Finding::new(Warning, "cards", detail, remedy)
    } else if !unused.is_empty() {
        let remedy = "a card is unused if --rdma-devices leaves it out, or for a reason given in the \
                      agent's log; to use one that came up after the agent started, restart the agent";
        Finding::new(Note, "cards", detail, remedy)
    } else {
        Finding::ok("cards", detail)
    }
}

/// Finds out which rails bring a peer's probes. One that is open but carries nothing proves nothing.
pub(super) struct Survey {
    peer: SocketAddr,
    before: Vec<RailStatus>,
    pub reaching: Vec<RailStatus>,
    /// This agent's cards that are on none of those.
    idle: Vec<String>,
    /// When the first probe ended.
    began: Option<Instant>,
}

impl Survey {
    pub fn new(peer: SocketAddr, status: &Status) -> Self {
        let before = receiving(status, peer).cloned().collect();
        Self { peer, before, reaching: Vec::new(), idle: Vec::new(), began: None }
    }

    /// Takes the status after a probe, and says whether another could find more.
    pub fn look(&mut self, status: &Status) -> bool {
        let key = |rail: &RailStatus| (rail.card.clone(), rail.bytes_received);
        let has_carried = |rail: &&RailStatus| {
            rail.bytes_received > 0 && !self.before.iter().any(|old| key(old) == key(rail))
        };
        self.reaching = receiving(status, self.peer).filter(has_carried).cloned().collect();
        self.reaching.sort_by(|a, b| a.card.cmp(&b.card));
        let cards = status.cards.iter().map(|card| card.name.clone());
        self.idle = cards.filter(|name| self.reaching.iter().all(|it| it.card != *name)).collect();
        let in_time = self.began.get_or_insert_with(Instant::now).elapsed() < RAILS_WAIT;
        in_time && !self.reaching.is_empty() && !self.idle.is_empty()
    }

    pub fn finding(&self) -> Finding {
        let Self { peer, reaching, idle, .. } = self;
        if reaching.is_empty() {
            let detail = format!(
                "no rail (a connection between two network cards) carried data from {peer}, so \
                 each transfer uses one card, with no failover"
            );
            let remedy = "open the peer's --listen port for TCP, and upgrade the peer if it runs \
                          kvferry's first release";
            return Finding::new(
                if idle.len() > 1 { Warning } else { Note },
                "rails",
                detail,
                remedy,
            );
        }
        let pairs: Vec<_> =
            reaching.iter().map(|rail| format!("{} <- {}", rail.card, rail.peer_card)).collect();
        let detail = format!(
            "pairs of cards (local <- remote) that carried data from {peer}: {}",
            pairs.join(", ")
        );
        if idle.is_empty() {
            return Finding::ok("rails", detail);
        }
        let detail = format!("{detail}; nothing arrived on {}", idle.join(", "));
        let remedy = "run `kvferry status` on the peer to see which pairs of cards cannot reach each \
                      other. If it shows none, the peer has fewer cards than this node, or its agent \
                      or this command is bound to one NUMA node";
        Finding::new(Warning, "rails", detail, remedy)
    }
}

fn receiving(status: &Status, peer: SocketAddr) -> impl Iterator<Item = &RailStatus> {
    let peer = status.peer_details.iter().filter(move |it| it.address == peer);
    peer.flat_map(|peer| &peer.rails).filter(|rail| rail.direction == RailDirection::Receiving)
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    fn judged(ports: &[(&str, &str)]) -> (Level, String) {
        let (name, state) = ("mlx5_0:1".into(), CardState::Up);
        let card = CardStatus { name, state, bytes_sent: 0, bytes_received: 0, errors: 0 };
        let port = |&(name, state): &(&str, &str)| Port { name: name.into(), state: state.into() };
        let finding = judge(&[card], &ports.iter().map(port).collect::<Vec<_>>());
        (finding.level, finding.detail)
    }

    #[test]
    fn a_port_that_went_down_while_its_card_was_idle_is_a_warning() {
        let (level, detail) = judged(&[("mlx5_0:1", "DOWN")]);
        assert!(level == Warning && detail.starts_with("mlx5_0:1: DOWN"), "{detail}");
    }

    #[test]
    fn a_card_that_the_agent_leaves_out_is_named_but_a_second_port_is_not() {
        assert_eq!(judged(&[("mlx5_0:1", "ACTIVE"), ("mlx5_0:2", "DOWN")]).0, Level::Ok);
        let (level, detail) = judged(&[("mlx5_0:1", "ACTIVE"), ("mlx5_1:1", "ACTIVE")]);
        assert!(level == Note && detail.ends_with("mlx5_1:1: ACTIVE, not in use"), "{detail}");
    }
}
