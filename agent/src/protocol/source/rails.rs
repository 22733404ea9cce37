//! Which of this agent's cards reach which of one sink's, found out by trying, and which of those
//! pairs carry a leg.
//!
//! On most fabrics every card reaches every other, so only the pairs that a leg would like are tried.
//! Once one of those fails or is slow to answer, all are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result};

use crate::protocol::action::{Action, Pair, Trial};
use crate::protocol::context::Context;
use crate::protocol::ids::{CardId, LinkId, RailId};
use crate::protocol::limits;
use crate::protocol::peer::{CardInfo, Nearness, RailClaim, ToSink};

/// A rail's rate must change by this factor before the legs are shared out anew.
const NOTABLE_CHANGE: f64 = 1.25;

#[derive(Debug)]
pub(crate) struct Rails {
    link: LinkId,
    pub theirs: Vec<CardInfo>,
    /// A pair that is not here has not been tried.
    pub pairs: BTreeMap<Pair, State>,
    /// Set once some pair has failed, or has been slow to answer.
    patchy: bool,
    /// Set if the sink cannot make the connections.
    pub forsaken: bool,
    last_error: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum State {
    /// With `again`, its last trial failed, so nothing waits for this one.
    Trying {
        since: Instant,
        again: bool,
    },
    Reachable,
    /// The sink has been asked for the rail's connection.
    Opening(RailId),
    /// With its rate when the legs were last shared out.
    Open(RailId, Option<f64>),
    Failed {
        since: Instant,
    },
}

impl State {
    fn works(&self) -> bool {
        matches!(self, Self::Reachable | Self::Opening(_) | Self::Open(..))
    }
}

impl Rails {
    pub fn new(link: LinkId, theirs: Vec<CardInfo>) -> Self {
        Self {
            link,
            theirs,
            pairs: BTreeMap::new(),
            patchy: false,
            forsaken: false,
            last_error: None,
        }
    }

    fn all_pairs(&self, cx: &Context) -> impl Iterator<Item = Pair> + use<> {
        let (ours, theirs) = (cx.cards.len() as u64, self.theirs.len() as u64);
        let pair = |source, sink| Pair { source: CardId(source), sink: CardId(sink) };
        (0..ours).flat_map(move |source| (0..theirs).map(move |sink| pair(source, sink)))
    }

    /// With one card at each end there is nothing to choose, and the first slot is the trial.
    fn is_single(&self, cx: &Context) -> bool {
        cx.cards.len() * self.theirs.len() == 1
    }

    pub fn works(&self, pair: Pair, cx: &Context) -> bool {
        self.is_single(cx) || self.pairs.get(&pair).is_some_and(State::works)
    }

    pub fn pair_of(&self, rail: RailId) -> Option<Pair> {
        let is_it =
            |state: &State| matches!(state, State::Opening(id) | State::Open(id, _) if *id == rail);
        self.pairs.iter().find(|(_, state)| is_it(state)).map(|(pair, _)| *pair)
    }

    pub fn open_rails(&self) -> impl Iterator<Item = (CardId, RailId)> {
        self.pairs.iter().filter_map(|(pair, state)| match state {
            State::Open(rail, _) => Some((pair.source, *rail)),
            _ => None,
        })
    }

    /// The open rails for a leg between these two rings. Others that it should have are tried or
    /// opened. An error if it can have none.
    pub fn plan(
        &mut self,
        near: [&Nearness; 2],
        cx: &mut Context,
    ) -> Result<Vec<(CardId, RailId)>> {
        if self.patchy {
            for pair in self.all_pairs(cx) {
                if !self.pairs.contains_key(&pair) {
                    self.try_pair(pair, false, cx);
                }
            }
        }
        let usable = |pair: &Pair| !self.patchy || self.pairs[pair].works();
        let chosen = choose(self.all_pairs(cx).filter(usable), near, self.theirs.len() as u64);
        let awaited = |state: &State| matches!(state, State::Trying { again: false, .. });
        if chosen.is_empty() && !self.pairs.values().any(awaited) {
            let cause = self.last_error.as_ref().map(|error| format!(" ({error})"));
            return Err(ErrorKind::Transport.because(format!(
                "no network card of the offering node reaches one of the pulling node's{}; check the \
                 cards with `kvferry status` and `kvferry doctor --peer`",
                cause.unwrap_or_default()
            )));
        }
        let mut open = Vec::new();
        for pair in chosen {
            match self.pairs.get(&pair) {
                None if !self.is_single(cx) => self.try_pair(pair, false, cx),
                None | Some(State::Reachable) => self.ask_for_rail(pair, cx),
                Some(State::Open(rail, _)) => open.push((pair.source, *rail)),
                Some(_) => {}
            }
        }
        Ok(open)
    }

    pub fn any_works(&self) -> bool {
        self.pairs.values().any(State::works)
    }

    fn try_pair(&mut self, pair: Pair, again: bool, cx: &mut Context) {
        self.pairs.insert(pair, State::Trying { since: cx.now, again });
        let to = self.theirs[pair.sink.0 as usize].target.clone();
        cx.act(Action::Try(Trial { link: self.link, pair, to }));
    }

    fn ask_for_rail(&mut self, pair: Pair, cx: &mut Context) {
        let id = cx.last_link.fresh();
        self.pairs.insert(pair, State::Opening(id));
        let (rail, from) = (RailClaim { id, card: pair.sink }, cx.card_name(pair.source).into());
        cx.tell_sink(self.link, ToSink::OpenRail { rail, from });
    }

    pub fn tried(&mut self, pair: Pair, outcome: Result<()>, now: Instant) {
        let Some(state @ State::Trying { .. }) = self.pairs.get_mut(&pair) else { return };
        match outcome {
            Ok(()) => *state = State::Reachable,
            Err(error) => {
                (*state, self.patchy) = (State::Failed { since: now }, true);
                self.last_error.get_or_insert(error);
            }
        }
    }

    /// Either card may be the cause, so what else is known of the two is tried again before it is used.
    pub fn failed(&mut self, pair: Pair, error: Error, now: Instant) {
        let shares_a_card = |other: &Pair| other.source == pair.source || other.sink == pair.sink;
        self.pairs.retain(|other, state| *state != State::Reachable || !shares_a_card(other));
        self.pairs.insert(pair, State::Failed { since: now });
        (self.patchy, self.last_error) = (true, Some(error));
    }

    /// Call this while the link has legs. Says whether they should be shared out anew.
    pub fn tick(&mut self, cx: &mut Context) -> bool {
        let working = self.pairs.iter().filter(|(_, state)| state.works());
        let (sources, sinks): (BTreeSet<_>, BTreeSet<_>) =
            working.map(|(pair, _)| (pair.source, pair.sink)).unzip();
        let mut changed = false;
        for (pair, state) in self.pairs.clone() {
            let both_work = sources.contains(&pair.source) && sinks.contains(&pair.sink);
            let pause = if both_work { limits::PAIR_RETRY } else { limits::CARD_RETRY };
            match state {
                State::Trying { since, .. } if cx.now >= since + limits::TRIAL_PATIENCE => {
                    changed |= !std::mem::replace(&mut self.patchy, true);
                }
                State::Failed { since } if cx.now >= since + pause => self.try_pair(pair, true, cx),
                State::Open(rail, before) => {
                    let rate = cx.peek(pair.source, |card| card.rate(rail));
                    let ratio = rate.zip(before).map(|(a, b)| a.max(b) / a.min(b));
                    if ratio.map_or(rate != before, |ratio| ratio > NOTABLE_CHANGE) {
                        self.pairs.insert(pair, State::Open(rail, rate));
                        changed = true;
                    }
                }
                _ => {}
            }
        }
        changed
    }

    /// Gives up the rails whose writes have stopped, if the peer is still reached over another.
    pub fn give_up_stalled(&self, cx: &mut Context) {
        let has_stalled = |(card, rail): &(CardId, RailId)| {
            cx.peek(*card, |card| card.stalled_for(*rail)) >= limits::RAIL_STALL
        };
        let stalled: Vec<_> = self.open_rails().filter(has_stalled).collect();
        if stalled.len() < self.open_rails().count() {
            for (card, rail) in stalled {
                let why = format!("no write has finished for {:?}", limits::RAIL_STALL);
                cx.card(card, |card| card.fail_rail(rail, ErrorKind::Transport.because(why)));
            }
        }
    }
}

/// As many pairs as the side with fewer near cards has, with no card twice. Those whose cards are
/// near go first, and then those whose cards have the same number, which are likely to share a switch.
fn choose(
    pairs: impl Iterator<Item = Pair>,
    [ours, theirs]: [&Nearness; 2],
    sinks: u64,
) -> Vec<Pair> {
    let distance = |near: &Nearness, card| match near.cards.contains(&card) {
        true => Some(0),
        false => near.others.then_some(1),
    };
    let ranked = pairs.filter_map(|pair| {
        let far_ends = distance(ours, pair.source)? + distance(theirs, pair.sink)?;
        let homes = [ours.cards[0] == pair.source, theirs.cards[0] == pair.sink];
        let offset = (pair.sink.0 + sinks - pair.source.0 % sinks) % sinks;
        // A single rail had better use the cards that the rings were made on.
        let single = ours.cards.len().min(theirs.cards.len()) == 1;
        let away = homes.iter().filter(|at_home| single && !**at_home).count();
        Some((far_ends, away, offset, pair))
    });
    let mut chosen: Vec<Pair> = Vec::new();
    for (.., pair) in ranked.collect::<BTreeSet<_>>() {
        let free = chosen.iter().all(|it| it.source != pair.source && it.sink != pair.sink);
        if free && chosen.len() < ours.cards.len().min(theirs.cards.len()) {
            chosen.push(pair);
        }
    }
    chosen
}
