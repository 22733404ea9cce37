//! Counts the language model's weights. A gap in the config makes the count an estimate.

mod matrix;
mod mixers;
mod mlp;
mod quantization;
mod reader;
mod rules;
mod storage;

use std::collections::BTreeSet;
use std::path::Path;

use super::cache::{Block, Cache, Layer};
use super::config::Config;
use super::families::{Heads, Mlp};
use kvferry_core::error::Result;
use matrix::{Matrix, Role, Split};
use reader::Reader;
use storage::Storage;

/// Fields that announce weights which are not counted.
const LEFT_OUT: [(&str, &str); 6] = [
    ("vision_config", "the encoder in `vision_config` is left out"),
    ("audio_config", "the encoder in `audio_config` is left out"),
    ("engram_layer_ids", "the n-gram tables of `engram_layer_ids` are left out"),
    ("ple_layer_ids", "the n-gram tables of `ple_layer_ids` are left out"),
    ("ngram_vocab_size_ratio", "the n-gram tables of `ngram_vocab_size_ratio` are left out"),
    ("adapter_rank", "the adapters of `adapter_rank` are left out"),
];

#[derive(Clone, Debug)]
pub(super) struct Weights {
    pub layers: Vec<LayerWeights>,
    /// The bytes of the token embeddings.
    pub embedding: u128,
    /// The bytes of the output head, where it does not share them.
    pub head: u128,
    pub tied: bool,
    /// The bytes of the position table and the last norm.
    pub extras: u128,
    pub hidden: u128,
    pub vocab: u128,
    /// The widest MLP that a token passes through, with all of its active experts.
    pub active_mlp: u128,
    /// Whether the checkpoint asks for an fp8 cache.
    pub fp8_cache: bool,
    /// Why the count is an estimate.
    pub doubts: BTreeSet<String>,
}

/// A layer's bytes, by how tensor parallelism divides them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LayerWeights {
    pub split: u128,
    /// The K and V projections, which shard as the cache does.
    pub with_kv: u128,
    pub replicated: u128,
}

impl Weights {
    /// `folder` may hold side files that describe a quantization. Fails only if one is unreadable.
    pub fn new(config: &Config, cache: &Cache, folder: Option<&Path>) -> Result<Self> {
        let reader = Reader::new(config);
        let mut storage = Storage::new(&reader, folder)?;
        let (hidden, vocab) = (reader.size("hidden_size"), reader.size("vocab_size"));
        let mut active_mlp = 0;
        let mut layers = Vec::new();
        // Zamba's attention layers take turns with a few sets of weights. Its first ones stand for them.
        let shares = config.family.heads == Heads::Zamba;
        let mut unshared = if shares { reader.size("num_mem_blocks") } else { u128::MAX };
        for (index, layer) in cache.layers.iter().enumerate() {
            let layer = match unshared {
                0 => &Layer { attention: None, block: Block::Absent, ..layer.clone() },
                _ => layer,
            };
            unshared -= u128::from(layer.attention.is_some());
            let mlp = mlp::Shape::new(&reader, layer, (index, cache.layers.len()), hidden);
            active_mlp = active_mlp.max(mlp.active_width());
            let blocks = [
                mixers::matrices(&reader, layer, hidden),
                mlp.matrices(&reader, hidden),
                around_blocks(&reader, hidden),
            ];
            let mut bytes = LayerWeights::default();
            for matrix in blocks.iter().flatten() {
                *match matrix.split {
                    Split::Evenly => &mut bytes.split,
                    Split::WithKv => &mut bytes.with_kv,
                    Split::Never => &mut bytes.replicated,
                } += storage.bytes(Some(index), matrix);
            }
            layers.push(bytes);
        }
        let positions = match config.family.mlp {
            Mlp::PlainWithPositions => reader.size("max_position_embeddings"),
            _ => 0,
        };
        let table = vocab * reader.optional("word_embed_proj_dim").unwrap_or(hidden);
        config.take_defaults().into_iter().for_each(|defaults| reader.doubt(defaults));
        // transformers leaves this out of the file whenever it has its usual value, so it is no gap.
        let tied = reader.flag("tie_word_embeddings");
        let mut table = |name| storage.bytes(None, &Matrix::new("", name, table).role(Role::Plain));
        let embedding = table("embed_tokens");
        let head = if tied { embedding } else { table("lm_head head") };

        storage.summary().into_iter().for_each(|summary| reader.doubt(summary));
        if !config.is_listed() {
            reader.doubt("the family's matrices are taken to be the usual ones");
        }
        for (field, doubt) in LEFT_OUT {
            if config.states(field) && !config.list(field).is_ok_and(|list| list == Some(&[])) {
                reader.doubt(doubt);
            }
        }
        Ok(Self {
            layers,
            embedding,
            head,
            tied,
            extras: storage.plain.bytes((positions + 1) * hidden),
            hidden,
            vocab,
            active_mlp,
            fp8_cache: storage.fp8_cache(),
            doubts: reader.into_doubts(),
        })
    }

    /// The bytes of one copy.
    pub fn total(&self) -> u128 {
        let layers = self.layers.iter().map(|layer| layer.split + layer.with_kv + layer.replicated);
        layers.sum::<u128>() + self.embedding + if self.tied { 0 } else { self.head } + self.extras
    }
}

/// What a layer has outside its two blocks: norms, Gemma's embeddings for each layer, and the
/// mixers of Qwen 4's residual streams.
fn around_blocks(reader: &Reader, hidden: u128) -> Vec<Matrix> {
    let plain = |name, parameters| Matrix::new("", name, parameters).role(Role::Plain);
    let mut matrices = vec![plain("norms", 2 * hidden).split(Split::Never)];
    if let Some(dim @ 1..) = reader.optional("hidden_size_per_layer_input") {
        matrices.push(plain("embeddings", dim * reader.size("vocab_size_per_layer_input")));
        matrices.push(plain("projections", 3 * dim * hidden).split(Split::Never));
    }
    if let Some(rank) = reader.optional("hc_lowrank") {
        let streams = 4 * rank * hidden * reader.size("hc_count");
        matrices.push(plain("streams", streams).split(Split::Never));
    }
    matrices
}
