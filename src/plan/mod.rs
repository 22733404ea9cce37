//! Sizes a deployment from a model's Hugging Face `config.json`.
//!
//! ```
//! use kvferry::plan::{Model, Options};
//!
//! let model = Model::from_json(
//!     r#"{"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192,
//!         "num_attention_heads": 64, "num_key_value_heads": 8}"#,
//! )?;
//! let mut options = Options::default();
//! options.tp = 16;
//! let kv = model.plan(1, &options)?.kv;
//! assert_eq!((kv.bytes, kv.kv_shards, kv.replication), (327_680, 8, 2));
//! # Ok::<(), kvferry::Error>(())
//! ```

mod cache;
mod config;
mod families;
mod json;
mod options;
mod ranks;
mod weights;

use std::path::Path;

use serde::Serialize;

use cache::Cache;
use config::Config;
use kvferry_core::error::{Result, ensure};
pub use options::{KvDtype, Options, parse_tokens};
use ranks::Ranks;
use weights::Weights;

/// What a checkpoint calls its config: transformers' name, and then Mistral's.
const CONFIG_FILES: [&str; 2] = ["config.json", "params.json"];

/// What a `config.json` says about a model's KV cache and weights.
#[derive(Clone, Debug)]
pub struct Model {
    model_type: String,
    cache: Cache,
    weights: Weights,
    max_positions: Option<u128>,
    notes: Vec<String>,
}

/// The KV cache of one sequence at a context length.
///
/// It shards over KV heads and never wider. A hybrid model's recurrent state is counted in `bytes`
/// and `per_chip_bytes`, and is split over all tensor-parallel ranks. A sparse-attention index is
/// counted too, and every rank holds all of it. Where layers differ in their KV heads, `kv_shards`
/// and `replication` describe those with the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct KvAtCtx {
    /// The sequence's length in tokens.
    pub ctx: u64,
    /// One copy of the cache, over all layers and heads.
    pub bytes: u64,
    /// How many different pieces the tensor-parallel ranks hold.
    pub kv_shards: u32,
    /// How many chips hold each piece: above 1 once there are more ranks than KV heads.
    pub replication: u32,
    /// What the fullest chip holds.
    pub per_chip_bytes: u64,
}

/// The memory of the fullest rank, in bytes. Each figure is the largest of any pipeline stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct MemoryRequirements {
    /// `kv_cache_memory`, the rank's weights, and 1,280 MiB that covers [`Plan::gpu_reserve_bytes`].
    pub gpu_memory: u64,
    /// An estimate: host rings at their largest, and the embedding table on its way to the GPU.
    pub cpu_memory: u64,
    /// [`KvAtCtx::per_chip_bytes`] times the batch.
    pub kv_cache_memory: u64,
    /// An estimate: `gpu_memory`, one layer's activations for a prefill step, and the logits.
    pub peak_memory: u64,
}

/// A deployment's needs at one context length.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The `model_type` of the language model.
    pub model_type: String,
    /// The deployment that was planned.
    pub options: Options,
    /// The KV cache of one sequence.
    pub kv: KvAtCtx,
    /// The memory of the fullest rank.
    pub memory: MemoryRequirements,
    /// One copy of the language model's weights.
    pub weight_bytes: u64,
    /// Whether `weight_bytes`, and so `gpu_memory`, is an estimate. `notes` says why.
    pub weights_estimated: bool,
    /// An estimate: the largest batch whose `peak_memory` is within [`Options::gpu_capacity`].
    pub sequences_that_fit: u64,
    /// The least time to move one sequence, with every rank on a link of its own.
    pub transfer_seconds: f64,
    /// What to leave free for kvferry on each GPU that has one worker: the worker's rings, and an
    /// allowance for the agent's CUDA context. [`MemoryRequirements::gpu_memory`] already covers it.
    pub gpu_reserve_bytes: u64,
    /// Defaults that were taken, and what makes a figure uncertain.
    pub notes: Vec<String>,
}

impl Model {
    /// Reads a `config.json`, or the one in a folder, and a file beside it that says how the weights
    /// are quantized, such as `hf_quant_config.json`. A folder may have Mistral's `params.json` instead.
    ///
    /// Fails as [`Model::from_json`] does, or if such a file is needed and cannot be read.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let [usual, mistral] = CONFIG_FILES.map(|name| path.join(name));
        let file = match () {
            _ if !path.is_dir() => path.to_owned(),
            _ if usual.symlink_metadata().is_err() && mistral.exists() => mistral,
            _ => usual,
        };
        // A config saved under another name has left its checkpoint, and its neighbours are strangers.
        let folder = file.parent().filter(|_| CONFIG_FILES.iter().any(|name| file.ends_with(name)));
        let remedy = if file.exists() { "" } else { ": give a config.json or a folder with one" };
        json::read(&file)
            .and_then(|text| Self::new(&text, folder))
            .map_err(|error| error.kind().because(format!("{file:?}: {error}{remedy}")))
    }

    /// Reads the text of a `config.json`.
    ///
    /// Fails, naming the field, if the KV cache cannot be derived. A gap that touches only the
    /// weights sets [`Plan::weights_estimated`] instead.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::new(text, None)
    }

    fn new(text: &str, folder: Option<&Path>) -> Result<Self> {
        let config = Config::new(json::parse(text)?)?;
        let cache = Cache::new(&config)?;
        let mut notes = cache.notes(&config);
        let weights = Weights::new(&config, &cache, folder)?;
        notes
            .extend(weights.doubts.iter().map(|why| format!("the weights are an estimate: {why}")));
        let max_positions = config.stated_count("max_position_embeddings");
        Ok(Self { model_type: config.model_type, cache, weights, max_positions, notes })
    }

    /// Plans for sequences of `ctx` tokens.
    ///
    /// Fails if an option is zero or does not fit the model, or if a size overflows 64 bits.
    pub fn plan(&self, ctx: u64, options: &Options) -> Result<Plan> {
        ensure!(ctx > 0, InvalidArgument, "ctx is 0: it must be at least 1 token");
        options.check()?;
        let ranks = Ranks::new(self, ctx, options)?;
        let mut notes = self.notes.clone();
        if let Some(most) = self.max_positions.filter(|&most| u128::from(ctx) > most) {
            notes.push(format!("ctx {ctx} is beyond `max_position_embeddings`, {most}"));
        }
        if self.weights.fp8_cache && options.kv_dtype != KvDtype::Fp8 {
            let planned = options.kv_dtype;
            notes.push(format!(
                "the checkpoint asks for an fp8 cache, and this plan is for {planned}"
            ));
        }
        Ok(Plan {
            model_type: self.model_type.clone(),
            options: options.clone(),
            kv: ranks.kv,
            memory: ranks.memory(options.batch)?,
            weight_bytes: ranks::narrow(self.weights.total(), "the weights that the config gives")?,
            weights_estimated: !self.weights.doubts.is_empty(),
            sequences_that_fit: ranks.largest_batch(options.gpu_capacity),
            transfer_seconds: ranks.kv.per_chip_bytes as f64 * 8.0 / (options.link_gbps * 1e9),
            gpu_reserve_bytes: ranks::GPU_RESERVE,
            notes,
        })
    }
}

fn invalid(message: impl Into<String>) -> crate::Error {
    crate::ErrorKind::InvalidArgument.because(message)
}
