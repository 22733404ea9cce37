//! One leg of a remote pull, as the offering side sees it.

use std::time::Instant;

use super::asked::Asked;
use super::offer::Offer;
use super::terms;
use crate::engine::job::{self, Gather, Job, Purpose};
use crate::engine::{OfferId, Output};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::geometry::{self, Cursor, Part, Whereabouts};
use crate::limits;
use crate::wire::LegId;
use crate::wire::leg::{Acceptance, Contents, Payload, Reply, Seal};
use crate::wire::local::{Slot, ToAgent};
use crate::wire::transfer::{Outcome, Transfer};

#[derive(Debug)]
pub(super) struct Served {
    pub offer: OfferId,
    pub asked: Asked,
    pub gathering: u32,
    /// Whether the direct path's reads were confirmed.
    pub confirmed: bool,
    parts: Vec<Part>,
    /// What the agent was last told is ready.
    announced: u64,
    gathered: u64,
    /// Bytes that have been gathered in vain, and so count as ready twice.
    unsent: u64,
    /// Whether it still waits for a piece of the attachment.
    fetches: bool,
    cursor: Cursor,
    either_on_device: bool,
}

impl Served {
    /// Checks a request against the offer, and lists what it takes.
    pub fn check(offer: &Offer, asked: &mut Asked) -> Result<Vec<Part>> {
        ensure!(
            asked.request.fingerprint == offer.fingerprint,
            FingerprintMismatch,
            "the offer has another fingerprint: the ticket belongs to another prompt or model"
        );
        if !asked.takes_tokens() {
            return Ok(Vec::new());
        }
        let (passage, layout) = (terms::agree(offer, asked)?, &offer.sequence.layout);
        let spend = |bytes| asked.charge.add(bytes);
        let parts = geometry::parts(layout, &asked.request.wants, &passage, spend)?;
        offer.ready_bytes(&parts)?;
        Ok(parts)
    }

    pub fn new(id: OfferId, offer: &Offer, asked: Asked, parts: Vec<Part>) -> Self {
        Self {
            offer: id,
            cursor: Cursor::new(&parts),
            parts,
            announced: 0,
            gathered: 0,
            unsent: 0,
            gathering: 0,
            confirmed: false,
            fetches: !asked.takes_tokens(),
            either_on_device: offer.sequence.layout.device.is_some() || asked.request.on_device,
            asked,
        }
    }

    /// `None` for a leg whose only reply is a piece of the attachment.
    pub fn acceptance(&self, offer: &Offer) -> Option<Payload> {
        let layout = &offer.sequence.layout;
        let (offered_tokens, on_device) = (offer.tokens, layout.device.is_some());
        let reply = |direct| match self.asked.is_old {
            true => Payload::new(&Reply::Accept { offered_tokens, on_device, direct }),
            false => Payload::of_version_3(&Reply::Accepted(Acceptance {
                offered_tokens,
                on_device,
                direct,
                offer: self.offer.0,
                attachment: offer.seal().or((!self.awaits_last_step(offer)).then(Seal::default)),
                request_id: offer.label.request_id.clone(),
            })),
        };
        let direct = (self.asked.request.direct && offer.direct && offer.is_complete())
            .then(|| reply(Some(Whereabouts::new(layout, &self.parts, &offer.sequence.blocks))))
            .filter(|reply| reply.0.len() <= limits::PAYLOAD_BYTES);
        (!self.fetches).then(|| direct.unwrap_or_else(|| reply(None)))
    }

    /// A program of the first release may count on a pull of the first layers or tokens to end before
    /// its offer's last step. So such a pull does not wait for an attachment that this step may bring.
    fn awaits_last_step(&self, offer: &Offer) -> bool {
        let Asked { request, is_new, .. } = &self.asked;
        let last_layer = offer.sequence.layout.shard.layers.end - 1;
        request.tokens.is_none_or(|tokens| tokens == offer.tokens)
            && (*is_new || request.wants.last().is_some_and(|want| want.layer == last_layer))
    }

    /// Sends what is new since the last call. After an error the leg must be refused.
    pub fn announce(&mut self, leg: LegId, offer: &Offer, out: &mut Output) -> Result<()> {
        if self.asked.is_old && offer.has_attachment() {
            return Err(terms::too_old("an attachment"));
        }
        if let Some(fetch) = self.asked.rider.fetch.filter(|_| self.fetches)
            && let Some(piece) = offer.piece(fetch)
        {
            self.fetches = false;
            out.send(ToAgent::Reply { leg, reply: Payload::of_version_3(&piece) });
        }
        let bytes = offer.ready_bytes(&self.parts)? + self.unsent;
        if std::mem::replace(&mut self.announced, bytes) != bytes {
            out.send(ToAgent::Ready { leg, bytes });
        }
        Ok(())
    }

    /// Whether the last byte has been read, so that the offer's end no longer concerns the pull.
    pub fn is_read(&self) -> bool {
        !self.fetches && (self.confirmed || (self.cursor.is_finished() && self.gathering == 0))
    }

    pub fn put_back(&mut self, contents: &Payload) -> Result<()> {
        let Contents { spans, .. } = contents.read()?;
        self.unsent += self.cursor.put_back(&self.parts, spans)? as u64;
        Ok(())
    }

    /// Plans the next slot, inside the offer's gate.
    pub fn gather(
        &mut self,
        leg: LegId,
        offer: &mut Offer,
        slot: Slot,
        capacity: usize,
    ) -> Option<Job> {
        let spans = self.cursor.take(&self.parts, capacity, |part| offer.readable(part));
        let (mut tiles, len) = geometry::tiles(&self.parts, &spans).ok()?;
        if tiles.is_empty() || !offer.gate.enter() {
            return None;
        }
        let payload = tiles.iter().map(|tile| tile.bytes()).sum();
        self.gathering += 1;
        self.gathered += payload as u64;
        Some(Job {
            slot,
            len,
            sequence: offer.sequence.locate(&self.parts, &spans, &mut tiles),
            tiles,
            checksum: job::checksum(self.asked.request.seed, self.either_on_device, &spans),
            purpose: Purpose::Gather(Gather { offer: self.offer, leg, spans, len, payload }),
            epoch: 0,
        })
    }

    pub fn describe(&self, now: Instant, offer: &Offer) -> Transfer {
        let total = self.parts.iter().map(|part| part.tile.bytes() as u64).sum();
        let bytes = if self.confirmed { total } else { self.gathered.saturating_sub(self.unsent) };
        Transfer { bytes, total_bytes: Some(total), ..self.asked.describe(now, &offer.label) }
    }

    /// The leg has ended, with this refusal or else because its pull has.
    pub fn record(&self, offer: &Offer, refusal: Option<Error>, out: &mut Output) {
        let cut_short = || ErrorKind::Cancelled.because("the pull ended before it had every byte");
        let failure = refusal.or_else(|| (!self.is_read()).then(cut_short));
        if self.asked.takes_tokens() {
            let outcome = failure.map_or(Outcome::Done, Outcome::Failed);
            out.record(&self.asked.timeline, outcome, |now| self.describe(now, offer));
        }
    }
}
