//! The options of pools, offers and pulls, read from the dictionaries that the package has checked.

use std::time::Duration;

use kvferry::{CpDivides, ErrorKind, Group, OfferOptions, PoolOptions, PullOptions};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::keys::AnyKey;
use crate::maybe::Maybe;
use crate::{memory, raise};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct PoolFields {
    kv_heads: Option<u32>,
    tp_rank: u32,
    tp_size: u32,
    cp_rank: u32,
    cp_size: u32,
    /// `None` for ranks that split the sequence.
    cp_interleave: Option<u32>,
    first_layer: u32,
    total_layers: Option<u32>,
    groups: Option<Vec<GroupFields>>,
    direct: bool,
}

impl PoolFields {
    pub fn options(self) -> PyResult<PoolOptions> {
        let groups = self.groups.map(|all| all.into_iter().map(GroupFields::group).collect());
        let groups: Option<Vec<_>> = Option::<PyResult<_>>::transpose(groups)?;
        let options = match self.cp_interleave {
            Some(turn) => PoolOptions::default().cp_interleaved(self.cp_rank, self.cp_size, turn),
            None => PoolOptions::default().cp_split(self.cp_rank, self.cp_size),
        };
        Ok(options
            .tp_rank(self.tp_rank)
            .tp_size(self.tp_size)
            .first_layer(self.first_layer)
            .direct(self.direct)
            .maybe(self.kv_heads, PoolOptions::kv_heads)
            .maybe(self.total_layers, PoolOptions::total_layers)
            .maybe(groups, PoolOptions::groups))
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct GroupFields {
    layers: Vec<usize>,
    kv_heads: Option<u32>,
    window: Option<u32>,
    opaque: Option<String>,
    tokens_per_entry: u32,
    circular: Option<u32>,
    state: bool,
    replicated: bool,
    cp_divides: Option<String>,
}

impl GroupFields {
    fn group(self) -> PyResult<Group> {
        let cp_divides = self.cp_divides.map(|what| match what.as_str() {
            "tokens" => Ok(CpDivides::Tokens),
            "heads" => Ok(CpDivides::Heads),
            "nothing" => Ok(CpDivides::Nothing),
            other => Err(raise(ErrorKind::InvalidLayout.because(format!(
                r#"cp_divides is {other:.32?}; give "tokens", "heads" or "nothing""#
            )))),
        });
        Ok(Group::new(self.layers)
            .tokens_per_entry(self.tokens_per_entry)
            .state(self.state)
            .replicated(self.replicated)
            .maybe(self.kv_heads, Group::kv_heads)
            .maybe(self.window, Group::window)
            .maybe(self.opaque, Group::opaque)
            .maybe(self.circular, Group::circular)
            .maybe(cp_divides.transpose()?, Group::cp_divides))
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct OfferFields {
    fingerprint: PyBackedBytes,
    lease: Duration,
    max_lease: Option<Duration>,
    ready: bool,
    key: Option<AnyKey>,
    readers: Option<usize>,
    first_token: usize,
    attachment: PyBackedBytes,
    request_id: Option<String>,
    traceparent: Option<String>,
    /// A stream or an event.
    after: (Option<usize>, Option<usize>),
}

impl OfferFields {
    pub fn options(self) -> PyResult<OfferOptions> {
        Ok(OfferOptions::default()
            .fingerprint(&*self.fingerprint)
            .lease(self.lease)
            .ready(self.ready)
            .readers(self.readers)
            .first_token(self.first_token)
            .attachment(&*self.attachment)
            .maybe(self.max_lease, OfferOptions::max_lease)
            .maybe(self.key.as_ref().map(AnyKey::key).transpose()?, OfferOptions::key)
            .maybe(self.request_id, OfferOptions::request_id)
            .maybe(self.traceparent, OfferOptions::traceparent)
            .maybe(self.after.0.map(memory::stream), OfferOptions::stream)
            .maybe(self.after.1.map(memory::event), OfferOptions::event))
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct PullFields {
    tokens: Option<usize>,
    fingerprints: Vec<PyBackedBytes>,
    skip_tokens: usize,
    timeout: Option<Duration>,
    offer_wait: Duration,
    priority: i8,
    reader: Option<String>,
    skip_layers: Vec<u32>,
    skip_groups: Vec<usize>,
    request_id: Option<String>,
    traceparent: Option<String>,
    after: (Option<usize>, Option<usize>),
}

impl PullFields {
    pub fn options(self) -> PullOptions {
        PullOptions::default()
            .fingerprints(self.fingerprints.iter().map(|bytes| &**bytes))
            .skip_tokens(self.skip_tokens)
            .offer_wait(self.offer_wait)
            .priority(self.priority)
            .skip_layers(self.skip_layers)
            .skip_groups(self.skip_groups)
            .maybe(self.tokens, PullOptions::tokens)
            .maybe(self.timeout, PullOptions::timeout)
            .maybe(self.reader, PullOptions::reader)
            .maybe(self.request_id, PullOptions::request_id)
            .maybe(self.traceparent, PullOptions::traceparent)
            .maybe(self.after.0.map(memory::stream), PullOptions::stream)
            .maybe(self.after.1.map(memory::event), PullOptions::event)
    }
}
