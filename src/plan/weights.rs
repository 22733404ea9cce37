//! Counts the language model's weights. Nothing here fails: a gap makes the count an estimate.

use std::collections::BTreeSet;

use serde_json::Value;

use super::cache::{Cache, Layer};
use super::config::Config;
use super::families::{Layers, Mlp};
use kvferry_core::error::Result;

/// Far above any model, and low enough that a product of four stays well inside a `u128`.
const MAX_SIZE: u128 = 1 << 24;

#[derive(Clone, Debug)]
pub(super) struct Weights {
    pub layers: Vec<LayerWeights>,
    /// The bytes of the token embeddings, and so of the output head.
    pub embedding: u128,
    pub tied: bool,
    /// The bytes of the position table and the last norm.
    pub extras: u128,
    pub hidden: u128,
    pub vocab: u128,
    /// The widest MLP that a token passes through, with all of its active experts.
    pub active_mlp: u128,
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
    pub fn new(config: &Config, cache: &Cache) -> Self {
        let mut reader = Reader { config, doubts: BTreeSet::new() };
        let bits = reader.precision();
        let (hidden, vocab) = (reader.size("hidden_size"), reader.size("vocab_size"));
        let mut active_mlp = 0;
        let mut layers = Vec::new();
        for (index, layer) in (0..).zip(&cache.layers) {
            let mixer = match layer {
                Layer::Attention { .. } => reader.attention(cache, hidden),
                Layer::Recurrent(state) => LayerWeights {
                    split: reader.recurrent(hidden) + state.conv_values,
                    ..LayerWeights::default()
                },
            };
            let mlp = reader.mlp(index, hidden);
            active_mlp = active_mlp.max(mlp.dense + mlp.active * mlp.expert);
            let matrices = if reader.is_gated() { 3 } else { 2 };
            let dense = mixer.split + matrices * hidden * mlp.dense;
            let experts = 3 * hidden * mlp.expert * mlp.experts;
            let norms_and_router = hidden * (2 + mlp.experts);
            layers.push(LayerWeights {
                split: (dense * bits.linear + experts * bits.experts) / 8,
                with_kv: mixer.with_kv * bits.linear / 8,
                replicated: (mixer.replicated * bits.linear + norms_and_router * bits.plain) / 8,
            });
        }
        let positions = match config.family.mlp {
            Mlp::PlainWithPositions => reader.size("max_position_embeddings"),
            _ => 0,
        };
        let embedding = vocab * reader.optional("word_embed_proj_dim").unwrap_or(hidden);
        reader.doubts.extend(config.take_defaults());
        // transformers leaves this out of the file whenever it has its usual value, so it is no gap.
        let tied = reader.or_doubt(config.flag("tie_word_embeddings")).unwrap_or(false);
        if !config.is_listed() {
            reader.doubts.insert("the family's matrices are taken to be the usual ones".into());
        }
        if config.states("vision_config") {
            reader.doubts.insert("the encoder in `vision_config` is left out".into());
        }
        Self {
            layers,
            embedding: embedding * bits.plain / 8,
            tied,
            extras: (positions + 1) * hidden * bits.plain / 8,
            hidden,
            vocab,
            active_mlp,
            doubts: reader.doubts,
        }
    }

    /// The bytes of one copy.
    pub fn total(&self) -> u128 {
        let layers = self.layers.iter().map(|layer| layer.split + layer.with_kv + layer.replicated);
        layers.sum::<u128>() + self.embedding * if self.tied { 1 } else { 2 } + self.extras
    }
}

/// Bits for each parameter.
struct Precision {
    plain: u128,
    linear: u128,
    experts: u128,
}

/// A feed-forward block's widths. `dense` includes shared experts.
#[derive(Default)]
struct MlpShape {
    dense: u128,
    expert: u128,
    experts: u128,
    active: u128,
}

struct Reader<'a> {
    config: &'a Config,
    doubts: BTreeSet<String>,
}

impl Reader<'_> {
    fn precision(&mut self) -> Precision {
        let config = self.config;
        let plain = match self.or_doubt(config.get("dtype")).flatten().and_then(Value::as_str) {
            Some("float32") => 32,
            Some("bfloat16" | "float16") => 16,
            _ => {
                let field = config.name("dtype");
                self.doubts.insert(format!("{field} gives no float type, so 16 bits are assumed"));
                16
            }
        };
        let Some(scheme) = config.fields.get("quantization_config").filter(|v| !v.is_null()) else {
            return Precision { plain, linear: plain, experts: plain };
        };
        let method = scheme["quant_method"].as_str();
        let group = scheme["config_groups"].as_object().and_then(|groups| groups.values().next());
        let bits = match method {
            Some("fp8" | "fbgemm_fp8") => Some(8),
            Some("mxfp4") => Some(4),
            _ if scheme["load_in_4bit"] == true => Some(4),
            _ if scheme["load_in_8bit"] == true => Some(8),
            _ => group.map_or(&scheme["bits"], |group| &group["weights"]["num_bits"]).as_u64(),
        };
        let bits = bits.map(u128::from).filter(|bits| (1..=32).contains(bits));
        self.doubts.insert(match bits {
            Some(bits) => format!("`quantization_config` gives {bits} bits; scales are left out"),
            None => "`quantization_config` is not understood, and is ignored".into(),
        });
        let experts = bits.unwrap_or(plain);
        Precision { plain, linear: if method == Some("mxfp4") { plain } else { experts }, experts }
    }

    /// The parameters of an attention block.
    fn attention(&mut self, cache: &Cache, hidden: u128) -> LayerWeights {
        let heads = cache.attention_heads;
        if !cache.latent {
            // Beside delta nets, the query projection also makes a gate of the same size.
            let matrices = if self.config.family.layers == Layers::DeltaNet { 3 } else { 2 };
            return LayerWeights {
                split: matrices * hidden * heads * cache.head_values / 2,
                with_kv: hidden * cache.kv_heads * cache.head_values,
                replicated: 0,
            };
        }
        let (nope, value) = (self.size("qk_nope_head_dim"), self.size("v_head_dim"));
        let query = nope + self.size("qk_rope_head_dim");
        let (kv_rank, q_rank) = (self.size("kv_lora_rank"), self.optional("q_lora_rank"));
        let head = q_rank.unwrap_or(hidden) * query + kv_rank * (nope + value) + value * hidden;
        LayerWeights {
            split: heads * head,
            with_kv: hidden * cache.head_values,
            replicated: hidden * q_rank.unwrap_or(0),
        }
    }

    /// The parameters of a recurrent block, apart from its convolution.
    fn recurrent(&mut self, hidden: u128) -> u128 {
        if self.config.family.layers == Layers::Jamba {
            let step = self.config.stated_count("mamba_dt_rank").filter(|&rank| rank <= MAX_SIZE);
            let step = step.unwrap_or(hidden.div_ceil(16));
            let channels = self.size("mamba_expand") * hidden;
            return channels * (3 * hidden + 2 * step + 3 * self.size("mamba_d_state"));
        }
        let keys = self.size("linear_num_key_heads") * self.size("linear_key_head_dim");
        let value_heads = self.size("linear_num_value_heads");
        hidden * (2 * keys + value_heads * (3 * self.size("linear_value_head_dim") + 2))
    }

    fn mlp(&mut self, index: u128, hidden: u128) -> MlpShape {
        let config = self.config;
        let kind = match config.family.mlp {
            _ if config.is_listed() || !config.states("num_experts") => config.family.mlp,
            _ if config.states("first_k_dense_replace") => Mlp::DeepSeekExperts,
            _ if config.states("moe_intermediate_size") => Mlp::QwenExperts,
            _ => Mlp::Experts,
        };
        let sparse = match kind {
            Mlp::Gated | Mlp::Plain | Mlp::PlainWithPositions => false,
            Mlp::Experts => true,
            Mlp::QwenExperts => {
                self.lists("mlp_only_layers", index) != Some(true)
                    && self.ends_period("decoder_sparse_step", index)
            }
            Mlp::DeepSeekExperts => index >= self.optional("first_k_dense_replace").unwrap_or(0),
            Mlp::Llama4Experts => self
                .lists("moe_layers", index)
                .unwrap_or_else(|| self.ends_period("interleave_moe_layer_step", index)),
            Mlp::JambaExperts => {
                index % self.size("expert_layer_period").max(1) == self.size("expert_layer_offset")
            }
        };
        let experts = if sparse { self.size("num_experts") } else { 0 };
        if experts <= 1 {
            let dense = match kind {
                Mlp::Llama4Experts => self.size("intermediate_size_mlp"),
                _ if self.is_gated() => self.size("intermediate_size"),
                _ => self.optional("intermediate_size").unwrap_or(4 * hidden),
            };
            return MlpShape { dense, ..MlpShape::default() };
        }
        let expert = self.size(match kind {
            Mlp::QwenExperts | Mlp::DeepSeekExperts => "moe_intermediate_size",
            _ => "intermediate_size",
        });
        let dense = match kind {
            Mlp::QwenExperts => self.optional("shared_expert_intermediate_size").unwrap_or(0),
            Mlp::DeepSeekExperts => self.optional("n_shared_experts").unwrap_or(0) * expert,
            Mlp::Llama4Experts => expert,
            _ => 0,
        };
        let active = self.optional("num_experts_per_tok").unwrap_or(1);
        MlpShape { dense, expert, experts, active }
    }

    fn is_gated(&self) -> bool {
        !matches!(self.config.family.mlp, Mlp::Plain | Mlp::PlainWithPositions)
    }

    fn ends_period(&mut self, field: &str, index: u128) -> bool {
        (index + 1).is_multiple_of(self.optional(field).unwrap_or(1))
    }

    /// Whether a list of layers has this one, unless the list is null.
    fn lists(&mut self, field: &str, index: u128) -> Option<bool> {
        let list = self.or_doubt(self.config.list(field))??;
        Some(list.iter().any(|layer| *layer == index as u64))
    }

    /// A size that every model of the family has. Failing that, its default, and then nothing.
    fn size(&mut self, field: &str) -> u128 {
        let least = if field.ends_with("_size") { 1 } else { 0 };
        let size = self.or_doubt(self.config.required(field, least..=MAX_SIZE));
        size.or(self.config.default(field)).unwrap_or(0)
    }

    fn optional(&mut self, field: &str) -> Option<u128> {
        let size = self.or_doubt(self.config.optional(field, 0..=MAX_SIZE));
        size.unwrap_or(self.config.default(field))
    }

    fn or_doubt<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.doubts.insert(error.to_string())).ok()
    }
}
