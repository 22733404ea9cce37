//! What version 3 adds to a [`Request`].
//!
//! A pull cannot tell which release an offering library is of, and asking would cost a round trip. So
//! the additions ride in a place that older libraries never look at: one more [`Spec`] than the pool
//! has groups. If the pull cannot do without them, it also says so in its payload's version.

use std::net::SocketAddr;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};

use super::codec;
use super::leg::Request;
use super::transfer::{Label, check_name};
use crate::error::{ErrorKind, Result, ensure};
use crate::geometry::{Context, Form, Kind, Spec};
use crate::limits;

/// The default is what a request without a rider means.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rider {
    /// The pulling worker's agent, for the log.
    pub agent: Option<SocketAddr>,
    pub label: Label,
    pub reader: Option<String>,
    pub offer_wait: Duration,
    /// One for each of the request's specs.
    pub forms: Vec<Form>,
    /// How the pulling pool's ranks divide tokens, and which of them it is.
    pub context: (Context, u32),
    /// How the ticket says that the offering pool's do.
    pub source_context: Context,
    /// Set if a later offer goes on where this one must end: the sequence's length, as far as known.
    pub continues_to: Option<usize>,
    pub fetch: Option<Fetch>,
}

/// Makes the leg one that only brings a piece of an offer's attachment, in its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fetch {
    /// As in the [`Acceptance`](super::leg::Acceptance).
    pub offer: u64,
    pub offset: usize,
    /// The most that the piece may have.
    pub len: usize,
}

impl Default for Rider {
    fn default() -> Self {
        Self {
            agent: None,
            label: Label::default(),
            reader: None,
            offer_wait: limits::OFFER_WAIT,
            forms: Vec::new(),
            context: Default::default(),
            source_context: Context::default(),
            continues_to: None,
            fetch: None,
        }
    }
}

impl Rider {
    /// No real group has 0 heads.
    pub fn to_spec(&self) -> Spec {
        let tag = STANDARD_NO_PAD.encode(codec::encode(self));
        let kind = Kind::Opaque { tag, tp_size: 0, pages: Vec::new() };
        Spec { kv_heads: 0, planes: Vec::new(), kind }
    }

    /// Takes the rider off a peer's request, and checks it.
    pub fn take_from(request: &mut Request) -> Result<Option<Self>> {
        let last = request.specs.pop_if(|spec| spec.kv_heads == 0);
        let Some(Spec { kind: Kind::Opaque { tag, .. }, .. }) = last else { return Ok(None) };
        let malformed = |_| ErrorKind::Protocol.because("a request's rider is malformed");
        let rider: Self = codec::decode(&STANDARD_NO_PAD.decode(tag).map_err(malformed)?)?;
        rider.label.check()?;
        check_name("reader", rider.reader.as_deref())?;
        let (context, rank) = rider.context;
        ensure!(
            context.fits(context.size)
                && (rank < context.size && context.size <= limits::TP_SIZE)
                && rider.offer_wait <= limits::LONGEST_WAIT
                && rider.forms.len() == request.specs.len()
                && rider.continues_to.is_none_or(|end| {
                    end <= limits::TOKENS && request.tokens.is_some_and(|tokens| tokens <= end)
                }),
            Protocol,
            "a request's rider is out of range"
        );
        Ok(Some(rider))
    }
}
