//! The optional arguments of offers and pulls.

use std::time::Duration;

use crate::{Blocks, Event, Key, Stream};
use kvferry_core::copy::After;

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
pub(super) const DEFAULT_MAX_LEASE: Duration = Duration::from_secs(900);

/// Options for [`Pool::offer`](crate::Pool::offer).
#[derive(Clone, Debug)]
#[must_use]
pub struct OfferOptions {
    pub(super) fingerprint: Vec<u8>,
    pub(super) lease: Duration,
    pub(super) max_lease: Option<Duration>,
    pub(super) ready: bool,
    pub(super) key: Option<Key>,
    pub(super) after: After,
}

impl Default for OfferOptions {
    fn default() -> Self {
        Self {
            fingerprint: Vec::new(),
            lease: DEFAULT_WAIT,
            max_lease: None,
            ready: true,
            key: None,
            after: After::Context,
        }
    }
}

impl OfferOptions {
    /// A hash of all that decides the KV cache, such as the model and the tokens. A pull succeeds only
    /// with an equal one.
    pub fn fingerprint(self, fingerprint: impl Into<Vec<u8>>) -> Self {
        Self { fingerprint: fingerprint.into(), ..self }
    }

    /// How long the offer holds its blocks unless renewed. The default is 30 s.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How long after the offer renewals stop. The default is 900 s, or the lease if that is longer.
    pub fn max_lease(self, max_lease: Duration) -> Self {
        Self { max_lease: Some(max_lease), ..self }
    }

    /// With `false`, nothing is read until [`Offer::advance`](crate::Offer::advance) says so, and the
    /// block table may be incomplete.
    pub fn ready(self, ready: bool) -> Self {
        Self { ready, ..self }
    }

    /// The offer's key, in place of a random one.
    pub fn key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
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
    pub(super) tokens: Option<usize>,
    pub(super) layers: Option<usize>,
    pub(super) blocks: Option<Blocks>,
    pub(super) after: After,
}

impl Advance {
    /// The layers hold at least the sequence's first `tokens`.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// The step is about the pool's first `layers` only.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers: Some(layers), ..self }
    }

    /// Blocks to append to the offer's tables.
    pub fn blocks(self, tail: impl Into<Blocks>) -> Self {
        Self { blocks: Some(tail.into()), ..self }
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
#[derive(Clone, Debug)]
#[must_use]
pub struct PullOptions {
    pub(super) tokens: Option<usize>,
    pub(super) fingerprint: Vec<u8>,
    pub(super) skip_tokens: usize,
    pub(super) timeout: Duration,
    pub(super) priority: i8,
    pub(super) after: After,
}

impl Default for PullOptions {
    fn default() -> Self {
        Self {
            tokens: None,
            fingerprint: Vec::new(),
            skip_tokens: 0,
            timeout: DEFAULT_WAIT,
            priority: 0,
            after: After::Context,
        }
    }
}

impl PullOptions {
    /// Takes only the sequence's first `tokens`, and refuses a shorter offer. The default is all.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Must equal the offer's [`fingerprint`](OfferOptions::fingerprint).
    pub fn fingerprint(self, fingerprint: impl Into<Vec<u8>>) -> Self {
        Self { fingerprint: fingerprint.into(), ..self }
    }

    /// Leaves the first `skip_tokens` as they are. The block table still includes them.
    pub fn skip_tokens(self, skip_tokens: usize) -> Self {
        Self { skip_tokens, ..self }
    }

    /// When the pull fails if it has not finished. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// A source sends to pulls of a higher priority first, and to equal ones in order of arrival,
    /// except that a much shorter pull passes a long one. The default is 0.
    pub fn priority(self, priority: i8) -> Self {
        Self { priority, ..self }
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
