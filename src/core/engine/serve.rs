//! One leg of a remote pull, as the offering side sees it.

use super::OfferId;
use super::budget::Charge;
use super::job::{self, Gather, Job, Purpose};
use super::offer::Offer;
use crate::error::{Result, ensure};
use crate::geometry::{self, Cursor, Kind, Part, Whereabouts};
use crate::limits;
use crate::wire::LegId;
use crate::wire::leg::{Contents, Payload, Reply, Request};
use crate::wire::local::Slot;

#[derive(Debug)]
pub(super) struct Served {
    pub offer: OfferId,
    pub parts: Vec<Part>,
    /// What the agent was last told is ready.
    pub announced: u64,
    /// Bytes that have been gathered in vain, and so count as ready twice.
    pub unsent: u64,
    pub gathering: u32,
    /// Whether the direct path's reads were confirmed.
    pub confirmed: bool,
    cursor: Cursor,
    seed: u64,
    either_on_device: bool,
    _charge: Charge,
}

impl Served {
    /// Checks a request against the offer, and words the acceptance.
    pub fn accept(
        id: OfferId,
        offer: &Offer,
        request: &Request,
        charge: Charge,
    ) -> Result<(Self, Payload)> {
        let layout = &offer.sequence.layout;
        ensure!(
            request.fingerprint == offer.fingerprint,
            FingerprintMismatch,
            "the offer has another fingerprint: the ticket belongs to another prompt or model"
        );
        let tokens = request.tokens.unwrap_or(offer.tokens);
        ensure!(
            tokens <= offer.tokens && request.skip_tokens <= tokens,
            TokenMismatch,
            "the offer has {} tokens, fewer than the {} that the pull takes or skips",
            offer.tokens,
            tokens.max(request.skip_tokens)
        );
        for want in &request.wants {
            let layer =
                layout.layers.get(want.layer.wrapping_sub(layout.shard.layers.start) as usize);
            let (Some(layer), Some(wanted)) = (layer, request.specs.get(want.group)) else {
                let why = format!("layer {} was asked of a pool that does not hold it", want.layer);
                return Err(crate::error::ErrorKind::Protocol.because(why));
            };
            layout.groups[layer.group].spec.check_equal(wanted, want.layer)?;
            ensure!(
                tokens == offer.tokens || !matches!(wanted.kind, Kind::Opaque { .. }),
                TokenMismatch,
                "layer {} holds the opaque state after {} tokens, so a pull cannot stop at {tokens}",
                want.layer,
                offer.tokens
            );
        }
        let parts = geometry::parts(layout, &request.wants, request.skip_tokens..tokens)?;
        offer.ready_bytes(&parts)?;

        let on_device = layout.device.is_some();
        let reply = |direct| {
            Payload::new(&Reply::Accept { offered_tokens: offer.tokens, on_device, direct })
        };
        let reply = (request.direct && offer.direct && offer.is_complete())
            .then(|| reply(Some(Whereabouts::new(layout, &parts, &offer.sequence.blocks))))
            .filter(|reply| reply.0.len() <= limits::PAYLOAD_BYTES)
            .unwrap_or_else(|| reply(None));
        let served = Self {
            offer: id,
            cursor: Cursor::new(&parts),
            parts,
            announced: 0,
            unsent: 0,
            gathering: 0,
            confirmed: false,
            seed: request.seed,
            either_on_device: on_device || request.on_device,
            _charge: charge,
        };
        Ok((served, reply))
    }

    /// Whether the last byte has been read, so that the offer's end no longer concerns the pull.
    pub fn is_read(&self) -> bool {
        self.confirmed || (self.cursor.is_finished() && self.gathering == 0)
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
        let (tiles, len) = geometry::tiles(&self.parts, &spans).ok()?;
        if tiles.is_empty() || !offer.gate.enter() {
            return None;
        }
        self.gathering += 1;
        let payload = tiles.iter().map(|tile| tile.bytes()).sum();
        Some(Job {
            slot,
            len,
            sequence: offer.sequence.clone(),
            tiles,
            checksum: job::checksum(self.seed, self.either_on_device, &spans),
            purpose: Purpose::Gather(Gather { offer: self.offer, leg, spans, len, payload }),
            epoch: 0,
        })
    }
}
