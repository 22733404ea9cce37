//! What each layer keeps for a sequence. Nothing here is guessed: a gap is an error.

mod attention;
mod convolution;
mod recurrent;
mod refusals;
mod schedule;
mod sparse;
mod store;

use std::ops::RangeInclusive;

use super::config::Config;
pub(super) use attention::Attention;
use kvferry_core::error::Result;
pub(super) use recurrent::State;
pub(super) use schedule::Block;
use schedule::Kind;
pub(super) use sparse::Sparse;
pub(super) use store::{Count, Store};

// Far above any model, and low enough that no sum of products in the planner overflows a `u128`.
const LAYERS: RangeInclusive<u128> = 1..=4096;
const LAYER_INDEX: RangeInclusive<u128> = 0..=4096;
const PASSES: RangeInclusive<u128> = 1..=64;
const SMALL: RangeInclusive<u128> = 1..=1 << 16;
const HIDDEN: RangeInclusive<u128> = 1..=1 << 20;
const TOKENS: RangeInclusive<u128> = 1..=u64::MAX as u128;

/// Families for which an engine keeps several times what the model needs.
const CAVEATS: [(&str, &str); 2] = [
    (
        "minicpm3",
        "the latent is counted, as SGLang keeps it; vLLM keeps every head, many times more",
    ),
    ("zaya", "the cache is split by KV head, as in SGLang; vLLM keeps all of it on every rank"),
];

#[derive(Clone, Debug)]
pub(super) struct Cache {
    pub layers: Vec<Layer>,
}

#[derive(Clone, Debug)]
pub(super) struct Layer {
    pub attention: Option<Attention>,
    pub sparse: Sparse,
    pub state: Option<State>,
    pub block: Block,
    /// Everything that the three parts above keep.
    pub stores: Vec<Store>,
}

impl Cache {
    pub fn new(config: &Config) -> Result<Self> {
        refusals::check(config)?;
        let kinds = schedule::kinds(config)?;
        let layer = |(index, kind)| Layer::new(config, kind, index, kinds.len());
        Ok(Self { layers: kinds.iter().enumerate().map(layer).collect::<Result<_>>()? })
    }

    pub fn notes(&self, config: &Config) -> Vec<String> {
        let mut notes = Vec::from_iter(config.take_defaults());
        if !config.is_listed() {
            let name = &config.model_type;
            notes.push(format!("{name:?} is not a known family: its fields are read as stated"));
        }
        let caveat = CAVEATS.iter().find(|(name, _)| *name == config.model_type);
        notes.extend(caveat.map(|(_, note)| note.to_string()));
        if self.layers.iter().flat_map(|layer| &layer.state).any(State::has_matrix) {
            notes.push("recurrent state is counted in f32; an engine may keep less".into());
        }
        if self.layers.iter().any(|layer| layer.sparse.index_dim.is_some()) {
            notes.push(
                "the sparse-attention cache and its index are counted in the KV type; an engine \
                 may pack them in types of its own"
                    .into(),
            );
        }
        notes
    }
}

impl Layer {
    fn new(config: &Config, kind: &Kind, index: usize, count: usize) -> Result<Self> {
        let passes = schedule::passes(config)?;
        let mut stores = convolution::after_ngrams(config, index, count)?;
        let (mut attention, mut sparse, mut state) = (None, Sparse::default(), None);
        if let Some(span) = kind.attention {
            let heads = Attention::new(config, span, index, count)?;
            stores.extend((0..passes).flat_map(|_| heads.store(span)));
            stores.extend(convolution::around_attention(config, &heads)?);
            sparse = Sparse::new(config, span, &heads, (index, count), &mut stores)?;
            attention = Some(heads);
        }
        if let Some(recurrent) = config.family.recurrent.filter(|_| kind.recurrent) {
            state = Some(State::new(config, recurrent, &mut stores)?);
        }
        Ok(Self { attention, sparse, state, block: kind.block, stores })
    }
}
