//! What sparse attention keeps beside its tokens: an index, and a compressed cache.
//!
//! An entry that stands for several tokens is written only once all of them are there. Until then
//! they wait in a *tail*, which is part of the cache too. Every rank holds all of these whole.

use std::ops::Range;

use serde_json::Value;

use super::attention::Attention;
use super::schedule::Span;
use super::store::{Entries, Store, Width};
use super::{LAYER_INDEX, LAYERS, SMALL};
use crate::plan::config::Config;
use crate::plan::families::Index;
use crate::plan::json::show;
use kvferry_core::error::Result;

/// DeepSeek V4's lighter compression. Its runs of tokens overlap, and only it has an index.
const OVERLAPPING_RATIO: u128 = 4;
/// The rows of vLLM's tail for DeepSeek V4.1.
const SHARED_TAIL_ROWS: u128 = 8;

/// The parts that a layer has, for counting their weights.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::plan) struct Sparse {
    /// The size of a key of the index.
    pub index_dim: Option<u128>,
    /// The values that the compressors make from a token.
    pub compressor_values: u128,
}

impl Sparse {
    /// Adds what the layer keeps to `stores`.
    pub(super) fn new(
        config: &Config,
        span: Span,
        attention: &Attention,
        (layer, count): (usize, usize),
        stores: &mut Vec<Store>,
    ) -> Result<Self> {
        let mut sparse = Self::default();
        let Some(index) = config.family.index else { return Ok(sparse) };
        let field =
            if index == Index::Kimi { "dsa_config.index_head_dim" } else { "index_head_dim" };
        let index_dim = || config.required(field, SMALL);
        let mut keep = |entries, values, width| stores.push(Store::whole(entries, values, width));
        let tokens_per_key = match (index, span) {
            (Index::DeepSeek | Index::Pooled, _) if reuses_index(config, layer, count)? => None,
            (Index::DeepSeek, _) => Some(1),
            (Index::Pooled, _) => {
                let pool = config.required("index_kpool", SMALL)?;
                keep(Entries::Fixed(pool), 2 * index_dim()?, Width::Compute);
                Some(pool)
            }
            (Index::MiniMax, Span::Indexed) => {
                check_keys_only(config, layer, count)?;
                Some(1)
            }
            (Index::Kimi, _) if config.states("dsa_config") => {
                config.optional("dsa_config.index_topk_freq", 1..=1)?;
                is_listed(config, "dsa_config.dsa_layers", layer + 1, 1..count + 1)?.then_some(1)
            }
            (Index::Hunyuan, Span::All | Span::Indexed) => {
                let ratio = config.required("compressed_indexer_compress_ratio", SMALL)?;
                // A token waits with its three rotary positions.
                keep(Entries::Fixed(ratio), index_dim()? + 3, Width::F32);
                Some(ratio)
            }
            (Index::Qwen, _) if config.get("index_head_dim")?.is_some() => {
                config.optional("indexer_kv_heads", 1..=1)?;
                let ratio = config.required("indexer_compress_ratio", SMALL)?;
                keep(Entries::Fixed(ratio), index_dim()?, Width::Compute);
                Some(ratio)
            }
            (Index::Compressed, Span::Compressed { ratio, .. }) => {
                let overlaps = ratio == OVERLAPPING_RATIO;
                let (runs, key) = if overlaps { (2, index_dim()?) } else { (1, 0) };
                // A token waits as a value and a score, for each run that it is part of.
                sparse.compressor_values = 2 * runs * (attention.key_dim + key);
                keep(Entries::Every(ratio), attention.key_dim, Width::Kv);
                keep(Entries::Latest(runs * ratio), sparse.compressor_values, Width::F32);
                overlaps.then_some(ratio)
            }
            (Index::SharedCompressed, Span::Compressed { ratio, .. })
                if is_listed(config, "kv_source_layer_ids", layer, 0..count)? =>
            {
                sparse.compressor_values = attention.key_dim * ratio.min(2);
                keep(Entries::Every(ratio), attention.key_dim, Width::Kv);
                if ratio > 1 {
                    keep(Entries::Fixed(SHARED_TAIL_ROWS), sparse.compressor_values, Width::F32);
                }
                is_listed(config, "index_source_layer_ids", layer, 0..count)?.then_some(ratio)
            }
            _ => None,
        };
        if let Some(tokens) = tokens_per_key {
            sparse.index_dim = Some(index_dim()?);
            keep(Entries::Every(tokens), index_dim()?, Width::Kv);
        }
        Ok(sparse)
    }
}

/// Whether a layer reads the tokens that an earlier one chose, and so needs no index.
fn reuses_index(config: &Config, layer: usize, count: usize) -> Result<bool> {
    const PATTERN: &str = "index_topk_pattern";
    let (field, entry) = match (config.per_layer("indexer_types", count)?, config.get(PATTERN)?) {
        (Some(types), _) => ("indexer_types", types[layer].clone()),
        (None, Some(Value::String(letters))) => {
            (PATTERN, letters.get(layer..=layer).map(Value::from).unwrap_or_default())
        }
        (None, Some(list)) => (PATTERN, list[layer].clone()),
        (None, None) => {
            let period = config.optional("index_topk_freq", LAYERS)?.unwrap_or(1);
            let offset = config.optional("index_skip_topk_offset", LAYER_INDEX)?.unwrap_or(2);
            return Ok(!(layer as u128 + 1).saturating_sub(offset).is_multiple_of(period));
        }
    };
    match entry.as_str() {
        Some("full" | "F") => Ok(false),
        Some("shared" | "S") => Ok(true),
        _ => Err(config.refusal(field, &format!("has {} for layer {layer}", show(&entry)))),
    }
}

/// MiniMax's config can describe an index with values too, which no engine builds.
fn check_keys_only(config: &Config, layer: usize, count: usize) -> Result<()> {
    let field = "sparse_attention_config.sparse_disable_index_value";
    match config.marks(field, layer, count)? {
        Some(false) => Err(config.refusal(field, &format!("gives layer {layer}'s index values"))),
        _ => Ok(()),
    }
}

fn is_listed(config: &Config, field: &str, layer: usize, all: Range<usize>) -> Result<bool> {
    let layers = config.layer_list(field, all)?.filter(|layers| !layers.is_empty());
    Ok(layers.ok_or_else(|| config.refusal(field, "names no layer"))?.contains(&layer))
}
