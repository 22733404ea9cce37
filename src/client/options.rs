//! The optional arguments of offers and pulls.

use std::time::Duration;

use crate::{Blocks, Event, Key, Stream};
use kvferry_core::copy::After;
use kvferry_core::engine::{NewOffer, NewPull, Step};

/// Options for [`Pool::offer`](crate::Pool::offer).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OfferOptions {
    pub(super) offer: NewOffer,
    pub(super) max_lease: Option<Duration>,
    pub(super) key: Option<Key>,
    pub(super) after: After,
}

impl OfferOptions {
    fn with(mut self, change: impl FnOnce(&mut NewOffer)) -> Self {
        change(&mut self.offer);
        self
    }

    /// A hash of all that decides the KV cache, such as the model and the tokens. A pull succeeds only
    /// with an equal one.
    pub fn fingerprint(self, fingerprint: impl Into<Vec<u8>>) -> Self {
        self.with(|offer| offer.fingerprint = fingerprint.into())
    }

    /// How long the offer holds its blocks unless renewed. The default is 30 s.
    pub fn lease(self, lease: Duration) -> Self {
        self.with(|offer| offer.lease = lease)
    }

    /// How long after the offer renewals stop. The default is 900 s, or the lease if that is longer.
    pub fn max_lease(self, max_lease: Duration) -> Self {
        Self { max_lease: Some(max_lease), ..self }
    }

    /// With `false`, nothing is read until [`Offer::advance`](crate::Offer::advance) says so, and the
    /// block table may be incomplete.
    pub fn ready(self, ready: bool) -> Self {
        self.with(|offer| offer.complete = ready)
    }

    /// The offer's key, in place of a random one.
    pub fn key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
    }

    /// The offer ends when this many [readers](PullOptions::reader) are done with it. The default is 1.
    /// With `None` it serves any number, until it is revoked or expires.
    pub fn readers(self, readers: impl Into<Option<usize>>) -> Self {
        self.with(|offer| offer.readers = readers.into())
    }

    /// Offers only the tokens from this one on. The block table still counts from the sequence's
    /// start, and may have holes before.
    pub fn first_token(self, first_token: usize) -> Self {
        self.with(|offer| offer.first_token = first_token)
    }

    /// Up to 1 MiB for [`PullStats::attachment`](crate::PullStats::attachment), such as the first token.
    pub fn attachment(self, bytes: impl Into<Vec<u8>>) -> Self {
        self.with(|offer| offer.attachment = bytes.into())
    }

    /// What the agents call the request in their logs, status and spans: up to 256 bytes.
    pub fn request_id(self, id: impl Into<String>) -> Self {
        self.with(|offer| offer.label.request_id = Some(id.into()))
    }

    /// A W3C `traceparent` header, under which the agents put their spans. A malformed one is ignored.
    pub fn traceparent(self, header: impl Into<String>) -> Self {
        self.with(|offer| offer.label.traceparent = Some(header.into()))
    }

    /// The CUDA stream that fills the blocks. Without one, the offer waits for all work queued in the
    /// device's context, which CUDA does not allow while a graph is being captured.
    pub fn stream(self, stream: Stream) -> Self {
        Self { after: After::Stream(stream), ..self }
    }

    /// An event recorded after the work that fills the blocks, in place of a stream. Later work on the
    /// same stream then does not delay the offer.
    pub fn event(self, event: Event) -> Self {
        Self { after: After::Event(event), ..self }
    }
}

/// One step of a prefill, for [`Offer::advance`](crate::Offer::advance). The default is the last:
/// all tokens in all layers.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Advance {
    pub(super) step: Step,
    pub(super) after: After,
}

impl Advance {
    /// The layers hold at least the sequence's first `tokens`.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { step: Step { tokens: Some(tokens), ..self.step }, ..self }
    }

    /// The step is about the pool's first `layers` only.
    pub fn layers(self, layers: usize) -> Self {
        Self { step: Step { layers: Some(layers), ..self.step }, ..self }
    }

    /// Blocks to append to the offer's tables.
    pub fn blocks(self, tail: impl Into<Blocks>) -> Self {
        Self { step: Step { tail: Some(tail.into()), ..self.step }, ..self }
    }

    /// As [`OfferOptions::attachment`], for what is known only at the end. Only the last step takes one.
    pub fn attachment(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { step: Step { attachment: bytes.into(), ..self.step }, ..self }
    }

    /// As [`OfferOptions::stream`].
    pub fn stream(self, stream: Stream) -> Self {
        Self { after: After::Stream(stream), ..self }
    }

    /// As [`OfferOptions::event`].
    pub fn event(self, event: Event) -> Self {
        Self { after: After::Event(event), ..self }
    }
}

/// Options for [`Pool::pull`](crate::Pool::pull).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PullOptions {
    pub(super) pull: NewPull,
    pub(super) timeout: Option<Duration>,
    pub(super) after: After,
}

impl PullOptions {
    fn with(mut self, change: impl FnOnce(&mut NewPull)) -> Self {
        change(&mut self.pull);
        self
    }

    /// Takes only the sequence's first `tokens`, and refuses a shorter offer. The default is all.
    pub fn tokens(self, tokens: usize) -> Self {
        self.with(|pull| pull.tokens = Some(tokens))
    }

    /// Must equal the offer's [`fingerprint`](OfferOptions::fingerprint).
    pub fn fingerprint(self, fingerprint: impl Into<Vec<u8>>) -> Self {
        self.fingerprints([fingerprint])
    }

    /// For a sequence that is put together from offers with fingerprints of their own: one for each
    /// [`first_token`](OfferOptions::first_token) among the tickets, in order.
    pub fn fingerprints<F: Into<Vec<u8>>>(self, all: impl IntoIterator<Item = F>) -> Self {
        let mut all = all.into_iter().map(Into::into);
        let first = all.next().unwrap_or_default();
        self.with(|pull| (pull.fingerprint, pull.later_fingerprints) = (first, all.collect()))
    }

    /// Leaves the first `skip_tokens` as they are. The block table still includes them.
    pub fn skip_tokens(self, skip_tokens: usize) -> Self {
        self.with(|pull| pull.skip_tokens = skip_tokens)
    }

    /// When the pull fails if it has not finished, its wait for the offer included. The default is
    /// 30 s, plus any [`offer_wait`](Self::offer_wait) beyond 2 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long the pull waits for an offer that has not been made yet. The default is 2 s.
    pub fn offer_wait(self, offer_wait: Duration) -> Self {
        self.with(|pull| pull.offer_wait = offer_wait)
    }

    /// A source sends to pulls of a higher priority first, and to equal ones in order of arrival,
    /// except that a much shorter pull passes a long one. The default is 0.
    pub fn priority(self, priority: i8) -> Self {
        self.with(|pull| pull.priority = priority)
    }

    /// Names the engine that this rank belongs to. All its ranks give the same name, and an offer counts
    /// their releases apart from those of any other. Pulls that give none are one reader together.
    pub fn reader(self, name: impl Into<String>) -> Self {
        self.with(|pull| pull.reader = Some(name.into()))
    }

    /// Layers, numbered as in the model, that no rank of this reader will ever want: a draft model's,
    /// say. They are not pulled, the offer does not wait for them, and either side may lack them.
    pub fn skip_layers(self, layers: impl IntoIterator<Item = u32>) -> Self {
        self.with(|pull| pull.skip_layers = layers.into_iter().collect())
    }

    /// Groups of this pool that are not pulled. Their block tables may be empty.
    pub fn skip_groups(self, groups: impl IntoIterator<Item = usize>) -> Self {
        self.with(|pull| pull.skip_groups = groups.into_iter().collect())
    }

    /// As [`OfferOptions::request_id`].
    pub fn request_id(self, id: impl Into<String>) -> Self {
        self.with(|pull| pull.label.request_id = Some(id.into()))
    }

    /// As [`OfferOptions::traceparent`].
    pub fn traceparent(self, header: impl Into<String>) -> Self {
        self.with(|pull| pull.label.traceparent = Some(header.into()))
    }

    /// The CUDA stream that last used the blocks. Without one, the pull waits for all work queued in
    /// the device's context, which CUDA does not allow while a graph is being captured.
    pub fn stream(self, stream: Stream) -> Self {
        Self { after: After::Stream(stream), ..self }
    }

    /// An event recorded after the last work that can touch the blocks, in place of a stream.
    pub fn event(self, event: Event) -> Self {
        Self { after: After::Event(event), ..self }
    }
}
