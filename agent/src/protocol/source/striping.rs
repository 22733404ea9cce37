//! Shares each leg out among the cards that send it, and again whenever their rails change.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kvferry::{Error, Result, Transport};
use kvferry_core::wire::LegId;

use super::rails::{Rails, State};
use crate::protocol::action::Pair;
use crate::protocol::card::{Ending, Flow, Share};
use crate::protocol::context::Context;
use crate::protocol::ids::{CardId, LinkId, RailId, RingId};
use crate::protocol::limits;
use crate::protocol::peer::{CardInfo, Claim, Lane, LaneId, Nearness, Verdict};
use crate::protocol::refusal::{require, violation};

#[derive(Debug, Default)]
pub(crate) struct Striping {
    stripes: BTreeMap<LegId, Stripe>,
    /// How many legs each of a link's lanes has. None is zero.
    lanes: BTreeMap<LinkId, BTreeMap<Lane, usize>>,
    /// Of the links whose sinks have described their cards, and can make rails' connections.
    pub rails: BTreeMap<LinkId, Rails>,
    /// Links whose legs must be shared out anew.
    changed: BTreeSet<LinkId>,
}

/// What a leg has to send, and which cards are at it.
#[derive(Debug)]
pub(crate) struct Stripe {
    /// By its link.
    pub lane: LaneId,
    pub ring: RingId,
    /// The sink's name for the leg.
    pub theirs: LegId,
    pub began: Instant,
    pub priority: i8,
    pub started: bool,
    pub repeatable: bool,
    pub ready: Option<u64>,
    pub our_cards: Nearness,
    /// `None` if its slots must go by way of the link.
    pub their_cards: Option<Nearness>,
    pub flows: BTreeMap<CardId, RailId>,
}

impl Striping {
    /// Whether a leg of the lane would take its link past [`limits::LANES_PER_PEER`].
    pub fn is_crowded(&self, (link, lane): &LaneId) -> bool {
        let lanes = self.lanes.get(link).filter(|lanes| lanes.len() >= limits::LANES_PER_PEER);
        lanes.is_some_and(|lanes| !lanes.contains_key(lane))
    }

    /// After an error the caller fails the leg.
    pub fn add(&mut self, leg: LegId, stripe: Stripe, cx: &mut Context) -> Result<()> {
        *self.lanes.entry(stripe.lane.0).or_default().entry(stripe.lane.1).or_default() += 1;
        self.stripes.insert(leg, stripe);
        self.share_out(leg, cx)
    }

    pub fn remove(&mut self, leg: LegId, cx: &mut Context) {
        let Some(Stripe { lane: (link, lane), flows, .. }) = self.stripes.remove(&leg) else {
            return;
        };
        flows.into_keys().for_each(|card| cx.card(card, |card| card.remove_flow(leg)));
        let last = |_: &Lane, legs: &mut usize| {
            *legs -= 1;
            *legs == 0
        };
        self.lanes
            .entry(link)
            .and_modify(|lanes| lanes.extract_if(lane..=lane, last).for_each(drop));
    }

    /// Changes whether a leg has started or what it has ready, and tells its cards.
    pub fn update(&mut self, leg: LegId, change: impl FnOnce(&mut Stripe), cx: &mut Context) {
        let Some(stripe) = self.stripes.get_mut(&leg) else { return };
        change(stripe);
        for &card in stripe.flows.keys() {
            cx.card(card, |card| card.change_flow(leg, |flow| stripe.copy_to(flow)));
        }
    }

    fn share_out(&mut self, leg: LegId, cx: &mut Context) -> Result<()> {
        let stripe = self.stripes.get_mut(&leg).expect("it was just seen");
        let link = stripe.lane.0;
        let wanted = match stripe.their_cards.as_ref().zip(self.rails.get_mut(&link)) {
            None => vec![(stripe.our_cards.cards[0], link)],
            Some((theirs, rails)) => {
                match rails.plan([&stripe.our_cards, theirs], stripe.began, cx) {
                    Ok(wanted) => wanted,
                    Err(error) if rails.any_works() => return Err(error),
                    // Closing the link lets the sink step down.
                    Err(error) => {
                        cx.doomed.push_back((link, error));
                        Vec::new()
                    }
                }
            }
        };
        let unwanted = stripe.flows.extract_if(.., |card, rail| !wanted.contains(&(*card, *rail)));
        unwanted.for_each(|(card, _)| cx.card(card, |card| card.remove_flow(leg)));

        // A rail that has not been measured is taken to be as fast as the fastest.
        let rate = |(card, rail)| (cx.peek(card, |card| card.rate(rail)), card, rail);
        let mut rated: Vec<_> = wanted.into_iter().map(rate).collect();
        let fastest = rated.iter().filter_map(|it| it.0).fold(f64::MIN_POSITIVE, f64::max);
        let weight = |rate: Option<f64>| rate.map_or(1.0, |rate| rate / fastest);
        rated.sort_by(|a, b| weight(b.0).total_cmp(&weight(a.0)));
        for (rank, &(rate, card, rail)) in (0..).zip(&rated) {
            let share = Share { rank, rails: rated.len() as u64, weight: weight(rate) };
            let is_new = stripe.flows.insert(card, rail).is_none();
            cx.card(card, |card| {
                if is_new {
                    card.add_flow(
                        leg,
                        Flow::new(
                            (rail, stripe.lane.1),
                            stripe.ring,
                            stripe.theirs,
                            stripe.priority,
                        ),
                    );
                }
                card.change_flow(leg, |flow| {
                    flow.share = share;
                    stripe.copy_to(flow);
                });
            });
        }
        Ok(())
    }

    /// Shares out the legs of the links that have changed, and returns those that can have no rail.
    pub fn catch_up(&mut self, cx: &mut Context) -> Vec<(LegId, Error)> {
        if self.changed.is_empty() {
            return Vec::new();
        }
        let changed = std::mem::take(&mut self.changed);
        let legs = self.stripes.iter().filter(|(_, stripe)| changed.contains(&stripe.lane.0));
        let legs: Vec<_> = legs.map(|(leg, _)| *leg).collect();
        legs.into_iter().filter_map(|leg| Some((leg, self.share_out(leg, cx).err()?))).collect()
    }

    pub fn tick(&mut self, cx: &mut Context) {
        for (link, rails) in &mut self.rails {
            let in_use = self.lanes.get(link).is_some_and(|lanes| !lanes.is_empty());
            if rails.give_up_stalled(cx) | (in_use && rails.tick(cx)) {
                self.changed.insert(*link);
            }
        }
    }

    /// A link that is seldom in use at a tick must still get its failed cards back, and most legs are
    /// over before a tick could notice a slow one.
    pub fn look_again(&mut self, link: LinkId, cx: &mut Context) {
        if self.rails.get_mut(&link).is_some_and(|rails| rails.tick(cx)) {
            self.changed.insert(link);
        }
    }

    /// The link's legs must have been removed.
    pub fn link_down(&mut self, link: LinkId, cx: &mut Context) {
        self.lanes.remove(&link);
        for (card, rail) in self.rails.remove(&link).iter().flat_map(Rails::open_rails) {
            cx.rail_closed(card, rail);
        }
    }
}

impl Stripe {
    fn copy_to(&self, flow: &mut Flow) {
        (flow.started, flow.repeatable) = (self.started, self.repeatable);
        flow.set_ready(self.ready);
    }
}

// The life of a rail.
impl Striping {
    pub fn described(&mut self, link: LinkId, cards: Vec<CardInfo>, cx: &Context) -> Result<()> {
        let sound = (1..=limits::CARDS).contains(&cards.len())
            && cards.iter().all(|card| card.name.len() <= limits::CARD_NAME_BYTES);
        require(
            sound && !self.rails.contains_key(&link),
            "cards were described twice, or wrongly",
        )?;
        let over_nixl = matches!(cx.ring_transport(link), Some(Transport::Rdma | Transport::Tcp));
        if over_nixl && cx.hardware.is_some() {
            self.rails.insert(link, Rails::new(link, cards));
        }
        Ok(())
    }

    /// Checks what a sink says of a ring's cards. `None` if the link has no rails to use them on.
    pub fn accept_nearness(&self, link: LinkId, near: Nearness) -> Result<Option<Nearness>> {
        let Some(rails) = self.rails.get(&link) else {
            return Ok(None);
        };
        let known = near.cards.iter().all(|card| card.0 < rails.theirs.len() as u64);
        require(
            known && (1..=limits::CARDS).contains(&near.cards.len()),
            "a leg names unknown cards",
        )?;
        Ok(Some(near))
    }

    /// The sink cannot make rails' connections for now, so the open legs go by way of the link. The rails
    /// that it has made finish their writes.
    pub fn forsake_rails(&mut self, link: LinkId) {
        let stripes = self.stripes.values_mut().filter(|stripe| stripe.lane.0 == link);
        stripes.for_each(|stripe| stripe.their_cards = None);
        self.changed.insert(link);
    }

    pub fn tried(&mut self, link: LinkId, pair: Pair, outcome: Result<()>, cx: &Context) {
        if let Some(rails) = self.rails.get_mut(&link) {
            rails.tried(pair, outcome, cx.now);
            self.changed.insert(link);
        }
    }

    /// The rail that a connection claims, if its sink has been asked for it.
    fn claimed(&self, claim: &Claim, cx: &Context) -> Result<(Pair, RailId), Verdict> {
        let is_its_link =
            cx.links.get(&claim.link).and_then(|link| link.secret) == Some(claim.secret);
        let rails =
            self.rails.get(&claim.link).filter(|_| is_its_link).ok_or(Verdict::UnknownLink)?;
        let wanted =
            claim.rail.filter(|_| claim.transport == Transport::Tls && claim.channel.is_none());
        let asked = wanted.and_then(|wanted| {
            let pair = rails.pair_of(wanted.id).filter(|pair| pair.sink == wanted.card)?;
            (rails.pairs[&pair] == State::Opening(wanted.id)).then_some((pair, wanted.id))
        });
        asked
            .ok_or_else(|| Verdict::Refused(violation("a rail was claimed that was not asked for")))
    }

    pub fn judge(&self, claim: &Claim, cx: &Context) -> Verdict {
        self.claimed(claim, cx).err().unwrap_or(Verdict::Accepted { version: 2 })
    }

    pub fn admit(&mut self, claim: &Claim, cx: &mut Context) -> Option<(CardId, RailId)> {
        let (pair, rail) = self.claimed(claim, cx).ok()?;
        self.rails.get_mut(&claim.link)?.pairs.insert(pair, State::Open(rail, None));
        self.changed.insert(claim.link);
        cx.rail_opened(pair.source, rail, claim.link, None);
        Some((pair.source, rail))
    }

    /// A card has taken a rail down. Says whether it was one of those that this agent writes on.
    pub fn rail_down(&mut self, rail: RailId, ending: &Ending, cx: &mut Context) -> bool {
        let found = self
            .rails
            .iter_mut()
            .find_map(|(link, rails)| Some((*link, rails.pair_of(rail)?, rails)));
        let Some((link, pair, rails)) = found else { return false };
        cx.rail_closed(pair.source, rail);
        if let Ending::Failed(error) = ending {
            cx.card_failed(pair.source, link, error);
            rails.failed(pair, error.clone(), cx.now);
        } else {
            // The sink is dead, or is about to close the link.
            rails.pairs.remove(&pair);
        }
        self.changed.insert(link);
        true
    }
}
