//! What each `model_type` means by its fields, and what it takes for an absent one.
//!
//! The facts are those of transformers 5.27's `configuration_*.py` and `modeling_*.py`, and of vLLM
//! and SGLang for the families that transformers lacks. Each submodule lists the families with one
//! kind of cache.

mod full;
mod hybrid;
mod latent;
mod windowed;

use super::json::Object;

/// A model family.
#[derive(Debug)]
pub(super) struct Family {
    pub names: &'static [&'static str],
    /// Layers, hidden size, attention heads, MLP size and vocabulary, in the order of [`SHAPE`].
    /// A 0 stands for null. `None` means that the family's defaults are not known.
    pub shape: Option<[u64; 5]>,
    /// The other defaults, as the inside of a JSON5 object. A field left out defaults to null.
    pub defaults: &'static str,
    /// Spellings that only this family has, beyond [`ALIASES`]. A dot leads into an object.
    pub aliases: &'static [&'static [&'static str]],
    pub heads: Heads,
    pub layers: Layers,
    pub recurrent: Option<Recurrent>,
    pub index: Option<Index>,
    pub mlp: Mlp,
}

pub(super) const SHAPE: [&str; 5] =
    ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size"];

/// How the KV heads are counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Heads {
    /// `num_key_value_heads`, or one for each attention head if that is null.
    Grouped,
    /// Grouped, and the query projection also makes a gate of the same size.
    Gated,
    /// One for each attention head.
    Multi,
    /// One in all if `multi_query`.
    BigCode,
    /// `num_kv_heads`, unless `multi_query` holds without `new_decoder_architecture`.
    Falcon,
    /// MLA: one latent for all heads.
    Latent,
    /// One in all, whose key is also its value.
    Single,
    /// `multi_query_group_num` if `multi_query_attention`.
    ChatGlm,
    /// Grouped, but full layers have `global_head_dim` and `num_global_key_value_heads`.
    Gemma4,
    /// Grouped, with values of `v_head_dim`. Sliding layers have their own `swa_` fields.
    MiMo,
    /// Grouped, but sliding layers have their own number of query heads.
    Step,
    /// Grouped, with the query heads in `num_attention_heads_per_layer`.
    Laguna,
    /// Each layer has its own, in `block_configs`.
    Nas,
    /// Grouped, with short convolutions. Sliding layers have their own `swa_` fields.
    Inkling,
    /// Grouped, over an input of twice the hidden size. Layers share their weights, not their cache.
    Zamba,
    /// Grouped, with queries and keys that pass through two short convolutions.
    Zaya,
}

/// Which layers keep less than every token, where `layer_types` does not say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layers {
    Full,
    /// Full, and a token passes through them all `num_loops` times, with a cache for each pass.
    Looped,
    /// Full, and each of `num_layers` has two attention blocks.
    Doubled,
    /// `layer_types` must say.
    Listed,
    /// All slide, unless `sliding_window` is null.
    Sliding,
    /// All slide but the last of each run of this many.
    Period(u128),
    /// The same, with `sliding_window_pattern` as the period.
    Pattern,
    /// With `use_sliding_window`, those from `max_window_layers` on.
    Qwen,
    /// With `use_sliding_window`, the even ones below `max_window_layers`.
    Qwen2Moe,
    /// With `use_sliding_window`, all.
    Qwen3Moe,
    /// With `use_sliding_window`, those without rotary positions.
    SmolLm3,
    /// Those with rotary positions attend within chunks.
    Llama4,
    /// A period of 5. The last `num_kv_shared_layers` read the caches of earlier layers.
    Gemma3n,
    /// The same with a period of 6, and the very last layer never slides.
    Gemma4,
    /// Those that `hybrid_layer_pattern` marks slide.
    MiMo,
    /// Those in `local_layer_ids` slide, with a period of 6 if it is null.
    Inkling,
    /// Those that `sparse_attention_freq` marks have an index.
    MiniMax,
    /// All slide, and those with an entry in `compress_ratios` also keep a compressed cache.
    Compressed,
    /// Those that `block_configs` marks have no attention.
    Nas,
    /// All are recurrent.
    Recurrent,
    /// All are recurrent but the last of each `full_attention_interval`.
    Interval,
    /// The same, with `layer_group_size` as the period.
    Ling,
    /// All are recurrent but those that `attn_type_list` marks.
    Lightning,
    /// All are recurrent but those in `gqa_layers`.
    Solar,
    /// All are recurrent but one in each `attn_layer_period`.
    Jamba,
    /// All are recurrent but those in `attn_layer_indices`.
    Bamba,
    /// All are recurrent but those in `full_attn_idxs`, which is every layer if it is null.
    Lfm2,
    /// `linear_attn_config` lists the layers of each kind, counting from 1.
    Kimi,
    /// Each is just one of recurrent, attention or MLP, as `hybrid_override_pattern` spells out.
    NemotronH,
    /// Each has attention and a recurrent block side by side.
    Parallel,
}

/// The kind of the recurrent layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Recurrent {
    Mamba,
    Mamba2,
    /// Qwen's gated delta net.
    DeltaNet,
    /// Kimi delta attention.
    Kda,
    /// Lightning attention: a square matrix for each attention head, and no convolution.
    Lightning,
    /// Kimi delta attention over the attention heads from Ling 3 on, and lightning before it.
    Ling,
    /// A short convolution, with no other state.
    Convolution,
}

/// The index by which sparse attention chooses the tokens to read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Index {
    /// A key for each token, except in layers that reuse an earlier layer's choice.
    DeepSeek,
    /// The same, with a key for each `index_kpool` tokens.
    Pooled,
    /// A key for each token, in the layers that are marked.
    MiniMax,
    /// A key for each token, in the layers that `dsa_config` lists, counting from 1.
    Kimi,
    /// A key for each `compressed_indexer_compress_ratio` tokens, in the layers that do not slide.
    Hunyuan,
    /// A key for each `indexer_compress_ratio` tokens.
    Qwen,
    /// A key for each entry of the caches that are compressed 4 to 1.
    Compressed,
    /// A key for each compressed entry. Only `kv_source_layer_ids` keep either.
    SharedCompressed,
}

/// The feed-forward blocks. They are gated unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mlp {
    /// Gate, up and down matrices.
    Gated,
    /// Up and down matrices.
    Plain,
    /// The same, in a model that also learns a table of positions.
    PlainWithPositions,
    /// Experts of `intermediate_size`, unless `moe_intermediate_size` is stated.
    Experts,
    QwenExperts,
    DeepSeekExperts,
    Llama4Experts,
    JambaExperts,
    /// Experts of `intermediate_size`, if there are any, beside a shared MLP.
    GraniteExperts,
    /// A dense MLP in every layer, with experts beside it if `enable_moe_block`.
    Gemma4,
    /// Two dense MLPs in every layer, and experts beside them.
    LongCat,
    /// Layers of their own, with no gate. Experts may work at a narrower `moe_latent_size`.
    NemotronH,
    /// Each layer has its own width, in `block_configs`.
    Nas,
    /// Two thirds of the stated width, rounded up.
    Lfm2,
    /// `intermediate_size` counts the gate and the up matrix together.
    Halved,
    Absent,
}

/// Other spellings of a field, after the one that this module uses.
pub(super) const ALIASES: &[&[&str]] = &[
    &["num_hidden_layers", "n_layer"],
    &["hidden_size", "n_embd", "n_embed"],
    &["num_attention_heads", "n_head"],
    &["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"],
    &["max_position_embeddings", "n_positions"],
    &["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"],
    &[
        "num_experts_per_tok",
        "num_experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ],
    &["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"],
    &[
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
        "share_expert_dims",
    ],
    &["intermediate_size_mlp", "dense_intermediate_size"],
    &["first_k_dense_replace", "num_dense_layers"],
    &["moe_latent_size", "routed_expert_hidden_size"],
    &["attention_output_gate", "mla_use_output_gate", "gated_mla", "use_gqa_gate"],
    &["dsa_config.dsa_layers", "dsa_config.layers"],
    &["quantization_config", "compression_config"],
    &["dtype", "torch_dtype"],
];

/// Multimodal types, and the type that their `text_config` has if it names none.
pub(super) const WRAPPERS: &[(&str, &str)] = &[
    ("deepseek_v41", "deepseek_v41_text"),
    ("gemma3", "gemma3_text"),
    ("gemma3n", "gemma3n_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
    ("glm5_next", "glm5_next_text"),
    ("hy_v4_flash_vl", "hy_v4_flash"),
    ("hy_v4_vl", "hy_v4"),
    ("inkling_mm_model", "inkling_text"),
    ("llama4", "llama4_text"),
    ("llava", "llama"),
    ("minimax_m3_vl", "minimax_m3_vl_text"),
    ("mistral3", "mistral"),
    ("muse_glimmer", "muse_glimmer_text"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("qwen3_vl", "qwen3_vl_text"),
    ("qwen3_vl_moe", "qwen3_vl_moe_text"),
    ("qwen4", "qwen4_text"),
    ("qwen4_exp", "qwen4_exp_text"),
    ("qwen4_moe", "qwen4_moe_text"),
    ("step3p7", "step3p5"),
];

/// The family of a file with no `model_type`, for the publishers that leave it out.
pub(super) fn recognize(fields: &Object) -> Option<&'static str> {
    match fields.get("architectures").and_then(|names| names[0].as_str()) {
        Some("LongcatFlashForCausalLM") => Some("longcat_flash"),
        Some("LongcatFlashNgramForCausalLM") => Some("longcat_flash_ngram"),
        Some(_) => None,
        // DeepSeek's own format has most of these names, and other caches.
        None => ["dim", "hidden_dim", "n_layers", "kv_lora_rank", "moe"]
            .iter()
            .all(|field| fields.contains_key(*field))
            .then_some("mistral_large_3"),
    }
}

pub(super) fn find(model_type: &str) -> Option<&'static Family> {
    let tables = [full::FAMILIES, windowed::FAMILIES, latent::FAMILIES, hybrid::FAMILIES];
    tables.into_iter().flatten().find(|family| family.names.contains(&model_type))
}

/// A family that is not listed: it has no defaults, so its config must state everything.
pub(super) const UNLISTED: Family = Family {
    names: &[],
    shape: None,
    defaults: "",
    aliases: &[],
    heads: Heads::Grouped,
    layers: Layers::Full,
    recurrent: None,
    index: None,
    mlp: Mlp::Gated,
};
