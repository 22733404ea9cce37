//! The rails that sources have asked this agent for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kvferry::{ErrorKind, Result, Transport};

use crate::protocol::action::{Action, Connect};
use crate::protocol::card::Ending;
use crate::protocol::context::Context;
use crate::protocol::ids::{CardId, LinkId, RailId};
use crate::protocol::limits;
use crate::protocol::peer::{Claim, RailClaim, ToSource, Verdict};
use crate::protocol::refusal::require;

#[derive(Debug, Default)]
pub(crate) struct PullingRails {
    /// By their links, and the sources' names for them.
    rails: BTreeMap<(LinkId, RailId), PullingRail>,
    /// Links whose sources have been told of this agent's cards.
    described: BTreeSet<LinkId>,
    /// Links for which a rail's connection could not be made, and none has been since.
    forsaken: BTreeSet<LinkId>,
    /// Those rails, and when each is dialled again.
    redials: BTreeMap<(LinkId, RailId), Instant>,
    /// Links that have lost a rail's connection, and when.
    broken: BTreeMap<LinkId, Instant>,
}

#[derive(Debug)]
pub(crate) struct PullingRail {
    pub card: CardId,
    /// The name of the source's card.
    pub from: String,
    /// This agent's name for it, once it is open.
    pub id: Option<RailId>,
}

impl PullingRails {
    /// Says whether the link's legs can be striped. Before the first, it describes the cards.
    pub fn offer(&mut self, id: LinkId, cx: &mut Context) -> bool {
        let (link, Some(hardware)) = (&cx.links[&id], &cx.hardware) else { return false };
        let possible = matches!(cx.ring_transport(id), Some(Transport::Rdma | Transport::Tcp))
            && link.source.is_some()
            && link.without_tcp.is_none()
            && !self.forsaken.contains(&id);
        if possible && self.described.insert(id) {
            cx.tell_source(id, ToSource::Cards(hardware.cards.clone()));
        }
        possible
    }

    pub fn of(&self, link: LinkId) -> impl Iterator<Item = &PullingRail> {
        self.rails
            .range((link, RailId::LOCAL)..)
            .take_while(move |(id, _)| id.0 == link)
            .map(|it| it.1)
    }

    pub fn dial(
        &mut self,
        id: LinkId,
        rail: RailClaim,
        from: String,
        cx: &mut Context,
    ) -> Result<()> {
        let sound = self.described.contains(&id)
            && rail.card.0 < cx.cards.len() as u64
            && from.len() <= limits::CARD_NAME_BYTES
            && !self.rails.contains_key(&(id, rail.id));
        require(sound, "an impossible rail was asked for")?;
        require(self.of(id).count() < limits::RAILS_PER_LINK, "too many rails were asked for")?;
        self.rails.insert((id, rail.id), PullingRail { card: rail.card, from, id: None });
        connect(id, rail, cx);
        Ok(())
    }

    pub fn dialled(
        &mut self,
        (link, theirs): (LinkId, RailId),
        outcome: Result<Verdict, String>,
        cx: &mut Context,
    ) -> Option<(CardId, RailId)> {
        let rail = self.rails.get_mut(&(link, theirs)).filter(|rail| rail.id.is_none())?;
        self.redials.remove(&(link, theirs));
        let outcome = outcome.and_then(|verdict| match verdict {
            Verdict::UnknownLink => Err("another agent answers there".into()),
            verdict => Ok(verdict),
        });
        if outcome.is_ok() && self.forsaken.remove(&link) {
            let peer = cx.links[&link].address;
            tracing::info!(%peer, "the peer's TCP port can be reached again");
        }
        let why = match outcome {
            Ok(Verdict::Accepted { .. }) => {
                let id = *rail.id.insert(cx.last_link.fresh());
                cx.rail_opened(rail.card, id, link, Some(theirs));
                return Some((rail.card, id));
            }
            // The source no longer wants it.
            Ok(_) => return self.rails.remove(&(link, theirs)).and(None),
            Err(why) => why,
        };
        self.redials.insert((link, theirs), cx.now + limits::RAIL_REDIAL);
        if self.forsaken.insert(link) {
            tracing::warn!(
                peer = %cx.links[&link].address,
                ?why,
                "TCP does not reach the peer's --listen port, so each pull uses one card, with no \
                 failover; let that port through the firewall"
            );
            cx.tell_source(link, ToSource::NoRails);
        }
        None
    }

    /// A card has taken a rail down, and has quarantined what it had lent on it.
    pub fn rail_down(&mut self, id: RailId, ending: &Ending, cx: &mut Context) {
        let found = self.rails.extract_if(.., |_, rail| rail.id == Some(id)).next();
        let Some(((link, _), PullingRail { card, .. })) = found else { return };
        cx.rail_closed(card, id);
        if let Ending::Retired = ending {
            cx.card_failed(
                card,
                link,
                &ErrorKind::Transport.because("the peer's writes have failed"),
            );
            cx.card(card, |card| card.ask_to_settle(link));
        } else {
            self.broken.entry(link).or_insert(cx.now);
        }
    }

    /// A lost connection may have taken reports of slots with it, so the link's pulls cannot finish.
    /// Most often the peer has died, and the link is given time to find that out.
    pub fn tick(&mut self, cx: &mut Context) {
        let now = cx.now;
        for ((link, id), _) in self.redials.extract_if(.., |_, due| now >= *due) {
            connect(link, RailClaim { id, card: self.rails[&(link, id)].card }, cx);
        }
        for (link, _) in
            self.broken.extract_if(.., |_, since| now >= *since + limits::LAST_CONNECT_WAIT)
        {
            let why = "a TCP connection to the offering agent has ended; retry";
            cx.doomed.push_back((link, ErrorKind::PeerUnavailable.because(why)));
        }
    }

    pub fn link_down(&mut self, link: LinkId, cx: &mut Context) {
        for (_, rail) in self.rails.extract_if(.., |id, _| id.0 == link) {
            rail.id.into_iter().for_each(|id| cx.rail_closed(rail.card, id));
        }
        self.redials.retain(|rail, _| rail.0 != link);
        self.described.remove(&link);
        self.forsaken.remove(&link);
        self.broken.remove(&link);
    }
}

fn connect(id: LinkId, rail: RailClaim, cx: &mut Context) {
    let link = &cx.links[&id];
    let (address, source) = (link.address, link.source.as_ref().expect("it knows the cards"));
    let (transport, channel, rail) = (Transport::Tls, None, Some(rail));
    let claim = Claim { link: source.link, secret: source.secret, transport, channel, rail };
    // With several cards much is lost by doing without, so a slow answer is waited for.
    let (connections, last_resort) = (1, cx.cards.len() > 1);
    cx.act(Action::Connect(Connect { link: id, address, claim, connections, last_resort }));
}
