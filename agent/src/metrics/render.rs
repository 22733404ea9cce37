//! The metrics' names and meanings. docs/operating.md and the dashboard are tested against them.

use kvferry::ErrorKind;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::{Snapshot, Tally};
use crate::protocol::{CardState, Location, Status};

/// The encoder escapes the values, of which only a card's name is not ours.
type Labels = Vec<(&'static str, String)>;

pub(super) fn render(Snapshot { status, tally }: &Snapshot) -> String {
    let mut registry = Registry::with_prefix("kvferry");
    gauges(&mut registry, status);
    queue(&mut registry, status);
    rings(&mut registry, status);
    counters(&mut registry, tally);
    transports(&mut registry, status, tally);
    cards(&mut registry, status);
    rails(&mut registry, status, tally);
    let help = "Time from the call of a successful pull to its end";
    registry.register("pull_seconds", help, tally.pull_seconds.clone());
    let help = "Time that a slot spent in gather, wire or scatter, or that a pull's leg was open";
    registry.register("stage_seconds", help, tally.stages.clone());
    let dropped = ConstCounter::new(kvferry_core::log::dropped());
    registry.register("log_dropped_lines", "Lines of the log that could not be written", dropped);
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any write");
    text
}

fn gauges(registry: &mut Registry, status: &Status) {
    let info = vec![
        ("version", status.version.clone()),
        ("transport", status.transport.to_string()),
        ("address", status.address.to_string()),
    ];
    registry.register("agent", "The release, the transport and the address", Info::new(info));
    for (name, value, help) in [
        ("draining", status.draining.into(), "1 once the agent has been told to stop"),
        ("workers", status.workers, "Attached workers"),
        ("peers", status.peers, "Connected agents"),
        ("open_offers", status.offers, "Offers that hold blocks"),
        ("open_pulls", status.pulls, "Pulls that hold blocks"),
        ("held_blocks", status.held_blocks, "Blocks that open offers and pulls hold"),
        ("queued_legs", status.queued_legs, "Legs that wait for their first turn to be sent"),
        ("ring_bytes", status.ring_bytes, "Memory in rings"),
        ("device_bytes", status.device_bytes, "The part of that memory which is on GPUs"),
        ("slots_in_use", status.slots_in_use, "Slots being gathered, sent or scattered"),
        ("lent_segments", status.lent_segments, "Receive segments that peers may write to"),
        ("quarantined_segments", status.quarantined_segments, "Segments kept from a lost peer"),
        ("stranded_bytes", status.stranded_bytes, "GPU memory that lost peers may still write"),
        ("pending_notices", status.notices, "Releases, declines and renewals not yet confirmed"),
        (
            "certificate_expiry_timestamp_seconds",
            status.certificate_expires,
            "When the certificate in use, or its authority, expires",
        ),
    ] {
        // Workers report some of these, so they can be absurd.
        registry.register(name, help, ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)));
    }
}

fn queue(registry: &mut Registry, status: &Status) {
    let help = "How long the first of the queued legs has waited";
    registry.register("longest_wait_seconds", help, ConstGauge::new(status.longest_wait_seconds));
    let help = "Time that legs have waited for their first turn to be sent";
    registry.register("waited_seconds", help, ConstCounter::new(status.waited_seconds));
}

fn rings(registry: &mut Registry, status: &Status) {
    let rings = Family::<Labels, Gauge>::default();
    for ring in status.worker_details.iter().flat_map(|worker| &worker.rings) {
        let cause = ring.fallback.as_ref().map_or("none", |why| why.cause.name()).into();
        rings
            .get_or_create(&vec![("location", ring.location.name().into()), ("fallback", cause)])
            .inc();
    }
    registry.register("rings", "Rings, by where they are and why they are not on their GPU", rings);

    let (moved, mut traffic) = (Family::<Labels, Counter>::default(), status.moved_through);
    for location in Location::ALL {
        let labels = vec![("location", location.name().into())];
        moved.get_or_create(&labels).inc_by(*traffic.through(location));
    }
    registry.register("ring_moved_bytes", "KV cache sent or received, by where its ring is", moved);
}

/// Each of the agent's transports starts at zero, since a rate misses the step with which a series appears.
fn transports(registry: &mut Registry, status: &Status, tally: &Tally) {
    let moved = Family::<Labels, Counter>::default();
    for transport in status.transports.iter().copied().map(Some).chain([None]) {
        let name = transport.map_or("local".into(), |transport| transport.to_string());
        let bytes = tally.transports.get(&transport).cloned().unwrap_or_default();
        for (direction, count) in [("sent", bytes.sent), ("received", bytes.received)] {
            let labels = vec![("transport", name.clone()), ("direction", direction.into())];
            moved.get_or_create(&labels).inc_by(count);
        }
    }
    registry.register("transport_bytes", "KV cache sent or received, by what carried it", moved);

    let steps = Family::<Labels, Counter>::default();
    let listed = status.transports.iter().map(|&from| (from, 0));
    let at_start = status.stepped_down.iter().map(|step| (step.from, 1));
    for (from, count) in listed.chain(at_start).chain(tally.step_downs.clone()) {
        steps.get_or_create(&vec![("from", from.to_string())]).inc_by(count);
    }
    let help = "Times that a transport did not work, so that the next in the list was used";
    registry.register("step_downs", help, steps);
}

fn cards(registry: &mut Registry, status: &Status) {
    let up = Family::<Labels, Gauge>::default();
    let [moved, errors] = [(); 2].map(|()| Family::<Labels, Counter>::default());
    for card in &status.cards {
        let label = ("card", card.name.clone());
        up.get_or_create(&vec![label.clone()]).set((card.state == CardState::Up).into());
        errors.get_or_create(&vec![label.clone()]).inc_by(card.errors);
        for (direction, count) in [("sent", card.bytes_sent), ("received", card.bytes_received)] {
            moved
                .get_or_create(&vec![label.clone(), ("direction", direction.into())])
                .inc_by(count);
        }
    }
    registry.register("card_up", "0 while a card has failed or reaches no peer, and else 1", up);
    registry.register("card_bytes", "KV cache that a card has sent or received in slots", moved);
    registry.register("card_errors", "Rails of a card that have failed", errors);
}

/// The peer's card is no label, as a peer could then make any number of series.
fn rails(registry: &mut Registry, status: &Status, tally: &Tally) {
    let rails = Family::<Labels, Gauge>::default();
    for peer in &status.peer_details {
        let is_named = tally.peers.contains_key(&peer.address);
        let name = if is_named { peer.address.to_string() } else { "other".into() };
        for rail in &peer.rails {
            let (card, state) = (rail.card.clone(), rail.state.name().into());
            rails
                .get_or_create(&vec![("card", card), ("peer", name.clone()), ("state", state)])
                .inc();
        }
    }
    registry.register("rails", "Pairs of a card here and a card of a peer, by state", rails);
}

fn counters(registry: &mut Registry, tally: &Tally) {
    let mut family = |name: &str, help: &str| {
        let family = Family::<Labels, Counter>::default();
        registry.register(name, help, family.clone());
        move |labels: Labels, count: u64| _ = family.get_or_create(&labels).inc_by(count)
    };
    let sent = family("sent_bytes", "KV cache sent, by peer");
    let received = family("received_bytes", "KV cache received, by peer");
    let errors = family("errors", "Parts of pulls that the agent saw fail, as source or as sink");
    let pulls = family("pulls", "Pulls that have ended: ok, or the kind of error");
    let offers = family("offers", "Offers that have ended, by why");

    let named = tally.peers.iter().map(|(address, peer)| (address.to_string(), peer));
    for (name, peer) in named.chain([("other".into(), &tally.other)]) {
        let label = ("peer", name);
        sent(vec![label.clone()], peer.moved.sent);
        received(vec![label.clone()], peer.moved.received);
        for (kind, &count) in &peer.errors {
            errors(vec![label.clone(), ("kind", kind.name().into())], count);
        }
    }
    for (failure, &count) in &tally.pulls {
        pulls(vec![("outcome", failure.map_or("ok", ErrorKind::name).into())], count);
    }
    for (end, &count) in &tally.offers {
        offers(vec![("outcome", end.to_string())], count);
    }
}
