//! One offer: its lease, and how much of it may be read.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::releases::Releases;
use crate::engine::job::Sequence;
use crate::engine::journal::Timeline;
use crate::engine::{Gate, Pool, check_duration};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::geometry::{Blocks, Kind, Layout, Part, Stretch};
use crate::limits;
use crate::wire::leg::{ReaderId, Reply, Seal};
use crate::wire::rider::Fetch;
use crate::wire::ticket::Key;
use crate::wire::transfer::{Label, Side, Transfer};
use crate::wire::{LegId, OfferEnd, PoolId};

#[derive(Clone, Debug)]
pub struct NewOffer {
    pub key: Key,
    pub blocks: Blocks,
    pub first_token: usize,
    pub tokens: usize,
    pub fingerprint: Vec<u8>,
    pub lease: Duration,
    pub max_lease: Duration,
    /// Whether the tables must already cover all tokens.
    pub complete: bool,
    /// `None` for any number.
    pub readers: Option<usize>,
    pub attachment: Vec<u8>,
    pub label: Label,
}

impl Default for NewOffer {
    fn default() -> Self {
        Self {
            key: Key::new([]),
            blocks: Blocks::from([]),
            first_token: 0,
            tokens: 0,
            fingerprint: Vec::new(),
            lease: limits::DEFAULT_WAIT,
            max_lease: limits::DEFAULT_MAX_LEASE,
            complete: true,
            readers: Some(1),
            attachment: Vec::new(),
            label: Label::default(),
        }
    }
}

impl NewOffer {
    fn check(&self, layout: &Layout) -> Result<()> {
        let Self { first_token, tokens, lease, max_lease, .. } = *self;
        check_duration("lease", lease)?;
        check_duration("max_lease", max_lease)?;
        ensure!(
            lease <= max_lease,
            InvalidArgument,
            "the lease, {lease:?}, is longer than max_lease, {max_lease:?}"
        );
        let readers = self.readers.unwrap_or(1);
        ensure!(
            (1..=limits::READERS).contains(&readers),
            InvalidArgument,
            "readers is {readers}; give 1 to {}, or none for any number",
            limits::READERS
        );
        ensure!(
            !self.key.split().1 || !self.fingerprint.is_empty(),
            InvalidArgument,
            "an offer under a derived key needs a fingerprint, since another prompt may come with the \
             same id; give a hash of the model and the tokens"
        );
        ensure!(
            first_token <= tokens,
            InvalidArgument,
            "first_token is {first_token}, past the {tokens} tokens of the sequence"
        );
        if first_token < tokens {
            let mut groups = layout.used_groups();
            groups.try_for_each(|(_, group)| group.check_start("first_token", first_token))?;
        }
        check_attachment(&self.attachment)?;
        self.label.check()?;
        self.blocks.check(layout)
    }
}

/// One step of a prefill. `None` stands for all.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub tokens: Option<usize>,
    pub layers: Option<usize>,
    /// Blocks to append to the tables.
    pub tail: Option<Blocks>,
    pub attachment: Vec<u8>,
}

/// The pool's first `layers` hold at least `tokens`, and the block tables cover them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub tokens: usize,
    pub layers: usize,
}

#[derive(Debug)]
pub(super) struct Offer {
    pub pool: PoolId,
    pub direct: bool,
    pub key: Key,
    /// Whether a later offer may have the key too.
    pub reusable: bool,
    pub sequence: Sequence,
    pub first_token: usize,
    pub tokens: usize,
    pub fingerprint: Vec<u8>,
    pub lease: Duration,
    pub deadline: Instant,
    /// No renewal reaches past this.
    pub last_deadline: Instant,
    pub readers: Option<usize>,
    pub releases: Releases,
    pub legs: BTreeSet<LegId>,
    pub gate: Gate<OfferEnd>,
    pub label: Label,
    pub timeline: Timeline,
    /// `None` while the last step may yet bring one.
    attachment: Option<(Seal, Vec<u8>)>,
    /// The tokens that may be read in each layer.
    marks: Vec<usize>,
}

impl Offer {
    pub fn new(now: Instant, id: PoolId, pool: Pool, new: NewOffer) -> Result<Self> {
        new.check(&pool.layout)?;
        let NewOffer { blocks, tokens, lease, complete, attachment, .. } = new;
        let (layers, (key, reusable)) = (pool.layout.layers.len(), new.key.split());
        let known = complete || !attachment.is_empty();
        let offer = Self {
            pool: id,
            direct: pool.direct,
            key,
            reusable,
            sequence: Sequence::new(pool.layout, blocks),
            first_token: new.first_token,
            tokens,
            fingerprint: new.fingerprint,
            lease,
            deadline: now + lease,
            last_deadline: now + new.max_lease,
            readers: new.readers,
            releases: Releases::default(),
            legs: BTreeSet::new(),
            gate: Gate::new(),
            label: new.label,
            timeline: Timeline::new(now),
            attachment: known.then(|| (Seal::of(&attachment), attachment)),
            marks: vec![0; layers],
        };
        if complete {
            offer.check_covers(&offer.sequence.blocks, Mark { tokens, layers })?;
        }
        Ok(offer)
    }

    /// Takes a step of the prefill, or changes nothing.
    pub fn extend(&mut self, Step { tokens, layers, tail, attachment }: Step) -> Result<Mark> {
        let last = Mark { tokens: self.tokens, layers: self.marks.len() };
        let mark =
            Mark { tokens: tokens.unwrap_or(last.tokens), layers: layers.unwrap_or(last.layers) };
        ensure!(
            mark.tokens <= last.tokens && mark.layers <= last.layers,
            InvalidArgument,
            "advance to {} tokens in {} layers is past the end: the offer has {} tokens in {} layers",
            mark.tokens,
            mark.layers,
            last.tokens,
            last.layers
        );
        check_attachment(&attachment)?;
        ensure!(
            attachment.is_empty() || (mark == last && self.attachment.is_none()),
            InvalidArgument,
            "an offer takes one attachment, when it is made or with the step that first completes all \
             its tokens in all layers"
        );
        let blocks = match tail {
            Some(tail) => Arc::new(self.sequence.blocks.extended(&tail, &self.sequence.layout)?),
            None => self.sequence.blocks.clone(),
        };
        self.check_covers(&blocks, mark)?;
        self.sequence.blocks = blocks;
        if mark == last {
            self.attachment.get_or_insert_with(|| (Seal::of(&attachment), attachment));
        }
        Ok(mark)
    }

    fn check_covers(&self, blocks: &Blocks, mark: Mark) -> Result<()> {
        let layout = &self.sequence.layout;
        let (stretch, seat) =
            (Stretch::last(self.first_token..mark.tokens), layout.seat(self.tokens));
        for (table, group) in layout.used_groups() {
            let reached = group.layers.iter().any(|&layer| layer < mark.layers);
            if reached && (group.spec.kind == Kind::Full || mark.tokens == self.tokens) {
                blocks.check_holds(table, group.places(&stretch, seat)?.unwrap_or_default())?;
            }
        }
        Ok(())
    }

    /// Makes room for a reader's releases, if they count.
    pub fn admit(&mut self, reader: ReaderId) -> Result<()> {
        self.readers.map_or(Ok(()), |_| self.releases.admit(reader))
    }

    /// Why nobody will pull again, if so.
    pub fn verdict(&self) -> Option<OfferEnd> {
        self.releases.verdict(self.readers?)
    }

    pub fn seal(&self) -> Option<Seal> {
        self.attachment.as_ref().map(|(seal, _)| *seal)
    }

    pub fn has_attachment(&self) -> bool {
        self.seal().is_some_and(|seal| seal.len > 0)
    }

    /// The answer to a peer's fetch, once there is one.
    pub fn piece(&self, Fetch { offset, len, .. }: Fetch) -> Option<Reply> {
        let (seal, all) = self.attachment.as_ref()?;
        let rest = all.get(offset..).unwrap_or_default();
        let bytes = rest[..rest.len().min(len).min(limits::ATTACHMENT_PIECE_BYTES)].to_vec();
        Some(Reply::Piece { attachment: *seal, bytes })
    }

    pub fn describe(&self, now: Instant) -> Transfer {
        Transfer {
            side: Side::Offer,
            key: self.key.request(),
            label: self.label.clone(),
            peer_request_id: None,
            reader: None,
            peer: None,
            transport: None,
            bytes: 0,
            total_bytes: None,
            times: self.timeline.times(now),
        }
    }

    pub fn mark_ready(&mut self, mark: Mark) {
        for tokens in self.marks.iter_mut().take(mark.layers) {
            *tokens = mark.tokens.max(*tokens);
        }
    }

    pub fn is_complete(&self) -> bool {
        self.marks.iter().all(|&tokens| tokens == self.tokens)
    }

    /// The token up to which `part` may be read.
    pub fn readable(&self, part: &Part) -> usize {
        let (mark, wanted) = (self.marks[part.layer], &part.tile.tokens);
        match (mark == self.tokens, part.streams) {
            (true, _) => wanted.end,
            (false, true) => part.reached_by(mark),
            (false, false) => wanted.start,
        }
    }

    /// The bytes of `parts` that may be read. Which windows and pages are wanted is up to the pull, so
    /// the tables are checked for them here.
    pub fn ready_bytes(&self, parts: &[Part]) -> Result<u64> {
        let mut bytes = 0;
        let mut checked = None;
        for part in parts {
            let tokens = self.readable(part) - part.tile.tokens.start;
            bytes += (tokens * part.token_bytes()) as u64;
            let need = Some((part.tile.table, part.entries()));
            if tokens > 0 && !part.streams && need != checked {
                self.sequence.blocks.check_holds(part.tile.table, part.entries()).map_err(
                    |cause| {
                        let why =
                            format!("the offer lacks the window or pages asked for: its {cause}");
                        ErrorKind::TokenMismatch.because(why)
                    },
                )?;
                checked = need;
            }
        }
        Ok(bytes)
    }
}

fn check_attachment(bytes: &[u8]) -> Result<()> {
    ensure!(
        bytes.len() <= limits::ATTACHMENT_BYTES,
        InvalidArgument,
        "an attachment of {} bytes is past the limit of {}; put larger data in a pool of their own",
        bytes.len(),
        limits::ATTACHMENT_BYTES
    );
    Ok(())
}

/// What a pull or a renewal is told of an offer that has ended in this way.
pub fn refusal(end: OfferEnd) -> Error {
    end.refusal()
}
