//! A peer's request, and the room where it waits for its offer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::budget::{Budget, Charge};
use crate::engine::journal::Timeline;
use crate::error::{Result, ensure};
use crate::limits::WAITING_LEGS;
use crate::wire::leg::Request;
use crate::wire::local::Open;
use crate::wire::rider::Rider;
use crate::wire::ticket::Key;
use crate::wire::transfer::{Label, Side, Transfer, Transport};
use crate::wire::{LegId, PoolId};

/// A pull that has reached a pool, as the offering worker sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaitingPull {
    /// The first token that it needs. An offer may start there, or earlier.
    pub skip_tokens: usize,
    /// Where it stops, if it has said.
    pub tokens: Option<usize>,
    /// The name of its reader.
    pub reader: Option<String>,
    /// What the pulling worker calls the request.
    pub request_id: Option<String>,
}

#[derive(Debug)]
pub(super) struct Asked {
    pub pool: PoolId,
    pub request: Request,
    pub rider: Rider,
    /// Whether the pulling library is older than riders, so that this one has only the defaults.
    pub is_old: bool,
    /// Whether the pull uses anything that such a library lacks.
    pub is_new: bool,
    pub timeline: Timeline,
    pub charge: Charge,
    transport: Option<Transport>,
}

impl Asked {
    pub fn read(
        now: Instant,
        open: &Open,
        transport: Option<Transport>,
        budget: &Budget,
    ) -> Result<Self> {
        let mut request: Request = open.request.read()?;
        let charge = budget.charge(&request)?;
        request.direct &= open.direct;
        let rider = Rider::take_from(&mut request)?;
        Ok(Self {
            pool: open.source,
            request,
            is_old: rider.is_none(),
            is_new: open.request.is_of_version_3(),
            rider: rider.unwrap_or_default(),
            timeline: Timeline::new(now),
            charge,
            transport,
        })
    }

    pub fn name(&self) -> (PoolId, Key) {
        (self.pool, self.request.key)
    }

    pub fn deadline(&self) -> Instant {
        self.timeline.began + self.rider.offer_wait
    }

    /// Whether it is for the cache, and not only for an attachment.
    pub fn takes_tokens(&self) -> bool {
        self.rider.fetch.is_none()
    }

    pub fn as_waiting(&self) -> WaitingPull {
        WaitingPull {
            skip_tokens: self.request.skip_tokens,
            tokens: self.request.tokens,
            reader: self.rider.reader.clone(),
            request_id: self.rider.label.request_id.clone(),
        }
    }

    /// As it stands before any byte has moved. `own` is the offer's label.
    pub fn describe(&self, now: Instant, own: &Label) -> Transfer {
        let (label, peer_request_id) = own.beside(&self.rider.label);
        Transfer {
            side: Side::Send,
            key: self.request.key.request(),
            label,
            peer_request_id,
            reader: self.rider.reader.clone(),
            peer: self.rider.agent,
            transport: self.transport,
            bytes: 0,
            total_bytes: None,
            times: self.timeline.times(now),
        }
    }
}

/// The legs that came before their offers. Nothing here looks at more than the legs of one key.
#[derive(Debug, Default)]
pub(super) struct Early {
    legs: BTreeMap<LegId, Asked>,
    by_name: BTreeSet<((PoolId, Key), LegId)>,
    by_deadline: BTreeSet<(Instant, LegId)>,
}

impl Early {
    pub fn check_room(&self) -> Result<()> {
        ensure!(
            self.legs.len() < WAITING_LEGS,
            Limit,
            "{WAITING_LEGS} pulls wait for their offers at the offering worker, which is its limit; \
             retry when some have ended"
        );
        Ok(())
    }

    pub fn insert(&mut self, leg: LegId, asked: Asked) {
        self.by_name.insert((asked.name(), leg));
        self.by_deadline.insert((asked.deadline(), leg));
        self.legs.insert(leg, asked);
    }

    pub fn remove(&mut self, leg: LegId) -> Option<Asked> {
        let asked = self.legs.remove(&leg)?;
        self.by_name.remove(&(asked.name(), leg));
        self.by_deadline.remove(&(asked.deadline(), leg));
        Some(asked)
    }

    pub fn get(&self, leg: LegId) -> Option<&Asked> {
        self.legs.get(&leg)
    }

    pub fn all(&self) -> impl Iterator<Item = (LegId, &Asked)> {
        self.legs.iter().map(|(leg, asked)| (*leg, asked))
    }

    pub fn named(&self, name: (PoolId, Key)) -> impl Iterator<Item = LegId> {
        self.by_name.range((name, LegId(0))..=(name, LegId(u64::MAX))).map(|(_, leg)| *leg)
    }

    pub fn first_deadline(&self) -> Option<(Instant, LegId)> {
        self.by_deadline.first().copied()
    }
}
