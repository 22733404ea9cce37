//! Which of this agent's cards reach which of one sink's, found out by trying, and which of those
//! pairs carry a leg.
//!
//! On most fabrics every card reaches every other, so only the pairs that a leg would like are tried.
//! Once one of those fails or is slow to answer, all are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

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
    /// When each pair that does not work last failed.
    failures: BTreeMap<Pair, Instant>,
    /// Pairs that have worked, and so are not on different networks.
    proven: BTreeSet<Pair>,
    /// Pairs whose last trial may have failed only because a card was down that is now back.
    excused: BTreeSet<Pair>,
    /// Set once some pair has failed, or has been slow to answer.
    patchy: bool,
    last_error: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum State {
    /// With `again`, its last trial failed.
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
            failures: BTreeMap::new(),
            proven: BTreeSet::new(),
            excused: BTreeSet::new(),
            patchy: false,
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

    /// The rails that the sink has been asked for, and whose connections have not been admitted.
    pub fn opening(&self) -> impl Iterator<Item = RailId> {
        self.pairs.values().filter_map(|state| match state {
            State::Opening(rail) => Some(*rail),
            _ => None,
        })
    }

    /// The open rails for a leg between these two rings. Others that it should have are tried or
    /// opened. An error if every pair that it could use has failed since it `began`.
    pub fn plan(
        &mut self,
        near: [&Nearness; 2],
        began: Instant,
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
        if chosen.is_empty() && !self.try_for_leg(near, began, cx) {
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

    /// Tries again the leg's pairs that have failed only before its time, and says whether it has any.
    fn try_for_leg(&mut self, near: [&Nearness; 2], began: Instant, cx: &mut Context) -> bool {
        let hopeful = |pair: &Pair| {
            far_ends(*pair, near).is_some() && self.failures.get(pair).is_none_or(|at| *at < began)
        };
        let hopeful: Vec<_> = self.all_pairs(cx).filter(hopeful).collect();
        for &pair in &hopeful {
            if let Some(State::Failed { .. }) = self.pairs.get(&pair) {
                self.try_pair(pair, true, cx);
            }
        }
        !hopeful.is_empty()
    }

    pub fn any_works(&self) -> bool {
        self.pairs.values().any(State::works)
    }

    fn try_pair(&mut self, pair: Pair, again: bool, cx: &mut Context) {
        self.pairs.insert(pair, State::Trying { since: cx.now, again });
        self.excused.remove(&pair);
        let to = self.theirs[pair.sink.0 as usize].target.clone();
        cx.act(Action::Try(Trial { link: self.link, pair, to }));
    }

    fn ask_for_rail(&mut self, pair: Pair, cx: &mut Context) {
        let id = cx.last_link.fresh();
        self.pairs.insert(pair, State::Opening(id));
        self.proven.insert(pair);
        let (rail, from) = (RailClaim { id, card: pair.sink }, cx.card_name(pair.source).into());
        cx.tell_sink(self.link, ToSink::OpenRail { rail, from });
    }

    pub fn tried(&mut self, pair: Pair, outcome: Result<()>, now: Instant) {
        let Some(&State::Trying { again, .. }) = self.pairs.get(&pair) else { return };
        match outcome {
            Ok(()) => {
                if again {
                    self.excuse(|other| other.source == pair.source);
                    self.excuse(|other| other.sink == pair.sink);
                }
                self.pairs.insert(pair, State::Reachable);
                self.failures.remove(&pair);
                self.proven.insert(pair);
            }
            Err(error) => {
                self.pairs.insert(pair, State::Failed { since: now });
                self.failures.insert(pair, now);
                self.patchy = true;
                self.last_error.get_or_insert(error);
            }
        }
    }

    /// A card is about to be found working. If none of its pairs did, it has just come back.
    fn excuse(&mut self, of_card: impl Fn(&Pair) -> bool) {
        if !self.pairs.iter().any(|(pair, state)| of_card(pair) && state.works()) {
            self.excused.extend(self.pairs.keys().copied().filter(of_card));
        }
    }

    /// Either card may be the cause, so what else is known of the two is tried again before it is used.
    pub fn failed(&mut self, pair: Pair, error: Error, now: Instant) {
        let shares_a_card = |other: &Pair| other.source == pair.source || other.sink == pair.sink;
        self.pairs.retain(|other, state| *state != State::Reachable || !shares_a_card(other));
        self.pairs.insert(pair, State::Failed { since: now });
        self.failures.insert(pair, now);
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
            let apart = both_work && !self.proven.contains(&pair) && !self.excused.contains(&pair);
            let pause = if apart { limits::PAIR_RETRY } else { limits::CARD_RETRY };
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

    /// Gives up the rails whose writes have stopped, if the peer is still reached another way. Says
    /// whether the legs should be shared out anew.
    pub fn give_up_stalled(&mut self, cx: &mut Context) -> bool {
        let stalled_for = |time: Duration| -> Vec<_> {
            let has_stalled = |(card, rail): &(CardId, RailId)| {
                cx.peek(*card, |card| card.stalled_for(*rail)) >= time
            };
            self.open_rails().filter(has_stalled).collect()
        };
        let (slowed, stalled) =
            (stalled_for(limits::RAIL_STALL / 2), stalled_for(limits::RAIL_STALL));
        if stalled.len() < self.pairs.values().filter(|state| state.works()).count() {
            for (card, rail) in stalled {
                let why = format!("no write has finished for {:?}", limits::RAIL_STALL);
                cx.card(card, |card| card.fail_rail(rail, ErrorKind::Transport.because(why)));
            }
        }
        // Every pair is then tried, so that another way is known by the time that it is needed.
        !slowed.is_empty() && !self.is_single(cx) && !std::mem::replace(&mut self.patchy, true)
    }
}

/// How many of the pair's cards are far from their rings. `None` if a ring cannot use its card.
fn far_ends(pair: Pair, [ours, theirs]: [&Nearness; 2]) -> Option<u32> {
    let distance = |near: &Nearness, card| match near.cards.contains(&card) {
        true => Some(0),
        false => near.others.then_some(1),
    };
    Some(distance(ours, pair.source)? + distance(theirs, pair.sink)?)
}

/// As many pairs as the side with fewer near cards has, with no card twice. Those whose cards are
/// near go first, and then those whose cards have the same number, which are likely to share a switch.
fn choose(
    pairs: impl Iterator<Item = Pair>,
    [ours, theirs]: [&Nearness; 2],
    sinks: u64,
) -> Vec<Pair> {
    let ranked = pairs.filter_map(|pair| {
        let far_ends = far_ends(pair, [ours, theirs])?;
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
