//! What each `model_type` means by its fields, and what it takes for an absent one.
//!
//! The facts are those of transformers 5.27's `configuration_*.py` and `modeling_*.py`.

/// A model family.
#[derive(Debug)]
pub(super) struct Family {
    pub names: &'static [&'static str],
    /// Layers, hidden size, attention heads, MLP size and vocabulary, in the order of [`SHAPE`].
    pub shape: Option<[u64; 5]>,
    /// The other defaults, as the inside of a JSON5 object. A field left out defaults to null.
    pub defaults: &'static str,
    pub heads: Heads,
    pub layers: Layers,
    pub mlp: Mlp,
}

pub(super) const SHAPE: [&str; 5] =
    ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size"];

/// How the KV heads are counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Heads {
    /// `num_key_value_heads`, or one for each attention head if that is null.
    Grouped,
    /// One for each attention head.
    Multi,
    /// One in all if `multi_query`.
    BigCode,
    /// `num_kv_heads`, unless `multi_query` holds without `new_decoder_architecture`.
    Falcon,
    /// MLA: one latent for all heads.
    Latent,
}

/// Which layers keep less than every token, where `layer_types` does not say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layers {
    Full,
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
    /// All are gated delta nets but the last of each `full_attention_interval`.
    DeltaNet,
    /// All are Mamba but one in each `attn_layer_period`.
    Jamba,
}

/// The feed-forward blocks. Experts are always gated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mlp {
    /// Gate, up and down matrices.
    Gated,
    /// Up and down matrices.
    Plain,
    /// The same, in a model that also learns a table of positions.
    PlainWithPositions,
    /// Experts of `intermediate_size` in every layer.
    Experts,
    QwenExperts,
    DeepSeekExperts,
    Llama4Experts,
    JambaExperts,
}

/// Other spellings of a field, after the one that this module uses.
pub(super) const ALIASES: &[&[&str]] = &[
    &["num_hidden_layers", "n_layer"],
    &["hidden_size", "n_embd", "n_embed"],
    &["num_attention_heads", "n_head"],
    &["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"],
    &["max_position_embeddings", "n_positions"],
    &["num_experts", "num_local_experts", "n_routed_experts"],
    &["dtype", "torch_dtype"],
];

/// Multimodal types, and the type that their `text_config` has if it names none.
pub(super) const WRAPPERS: &[(&str, &str)] = &[
    ("gemma3", "gemma3_text"),
    ("llama4", "llama4_text"),
    ("llava", "llama"),
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("qwen3_vl", "qwen3_vl_text"),
    ("qwen3_vl_moe", "qwen3_vl_moe_text"),
];

pub(super) fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.names.contains(&model_type))
}

/// A family that is not listed: it has no defaults, so its config must state everything.
pub(super) const UNLISTED: Family = Family {
    names: &[],
    shape: None,
    defaults: "",
    heads: Heads::Grouped,
    layers: Layers::Full,
    mlp: Mlp::Gated,
};

// An MLP size of 0 stands for null: four times the hidden size.
const FAMILIES: &[Family] = &[
    Family {
        names: &["bloom"],
        shape: Some([2, 64, 8, 0, 250880]),
        defaults: "tie_word_embeddings: true",
        heads: Heads::Multi,
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["cohere"],
        shape: Some([40, 8192, 64, 22528, 256000]),
        defaults: "tie_word_embeddings: true",
        ..UNLISTED
    },
    Family {
        names: &["cohere2"],
        shape: Some([40, 8192, 64, 22528, 256000]),
        defaults: "sliding_window: 4096, sliding_window_pattern: 4, tie_word_embeddings: true",
        layers: Layers::Pattern,
        ..UNLISTED
    },
    Family {
        names: &["deepseek_v2"],
        shape: Some([32, 4096, 32, 11008, 102400]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64,
            qk_nope_head_dim: 128, v_head_dim: 128, num_experts: 64,
            moe_intermediate_size: 1407, n_shared_experts: 2",
        heads: Heads::Latent,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["deepseek_v3"],
        shape: Some([61, 7168, 128, 18432, 129280]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64,
            qk_nope_head_dim: 128, v_head_dim: 128, num_experts: 256,
            num_experts_per_tok: 8, moe_intermediate_size: 2048, n_shared_experts: 1,
            first_k_dense_replace: 3",
        heads: Heads::Latent,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["falcon"],
        shape: Some([32, 4544, 71, 0, 65024]),
        defaults: "multi_query: true, tie_word_embeddings: true",
        heads: Heads::Falcon,
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["gemma"],
        shape: Some([28, 3072, 16, 24576, 256000]),
        defaults: "num_key_value_heads: 16, head_dim: 256, tie_word_embeddings: true",
        ..UNLISTED
    },
    Family {
        names: &["gemma2"],
        shape: Some([26, 2304, 8, 9216, 256000]),
        defaults: "num_key_value_heads: 4, head_dim: 256, sliding_window: 4096,
            tie_word_embeddings: true",
        layers: Layers::Period(2),
        ..UNLISTED
    },
    Family {
        names: &["gemma3_text"],
        shape: Some([26, 2304, 8, 9216, 262208]),
        defaults: "num_key_value_heads: 4, head_dim: 256, sliding_window: 4096,
            sliding_window_pattern: 6, tie_word_embeddings: true",
        layers: Layers::Pattern,
        ..UNLISTED
    },
    Family {
        names: &["glm4"],
        shape: Some([40, 4096, 32, 13696, 151552]),
        defaults: "num_key_value_heads: 2, head_dim: 128",
        ..UNLISTED
    },
    Family {
        names: &["glm4_moe"],
        shape: Some([46, 4096, 96, 10944, 151552]),
        defaults: "num_key_value_heads: 8, num_experts: 128, num_experts_per_tok: 8,
            moe_intermediate_size: 1408, n_shared_experts: 1, first_k_dense_replace: 1",
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["gpt2"],
        shape: Some([12, 768, 12, 0, 50257]),
        defaults: "max_position_embeddings: 1024, tie_word_embeddings: true",
        heads: Heads::Multi,
        mlp: Mlp::PlainWithPositions,
        ..UNLISTED
    },
    Family {
        names: &["gpt_bigcode"],
        shape: Some([12, 768, 12, 0, 50257]),
        defaults: "multi_query: true, max_position_embeddings: 1024, tie_word_embeddings: true",
        heads: Heads::BigCode,
        mlp: Mlp::PlainWithPositions,
        ..UNLISTED
    },
    Family {
        names: &["gpt_neox"],
        shape: Some([44, 6144, 64, 24576, 50432]),
        heads: Heads::Multi,
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["gpt_oss"],
        shape: Some([36, 2880, 64, 2880, 201088]),
        defaults: "num_key_value_heads: 8, head_dim: 64, sliding_window: 128, num_experts: 128,
            num_experts_per_tok: 4",
        layers: Layers::Period(2),
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["gptj"],
        shape: Some([28, 4096, 16, 0, 50400]),
        heads: Heads::Multi,
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["jamba"],
        shape: Some([32, 4096, 32, 14336, 65536]),
        defaults: "num_key_value_heads: 8, num_experts: 16, num_experts_per_tok: 2,
            attn_layer_period: 8, attn_layer_offset: 4, expert_layer_period: 2,
            expert_layer_offset: 1, mamba_d_state: 16, mamba_d_conv: 4, mamba_expand: 2",
        layers: Layers::Jamba,
        mlp: Mlp::JambaExperts,
        ..UNLISTED
    },
    Family { names: &["llama", "granite"], shape: Some([32, 4096, 32, 11008, 32000]), ..UNLISTED },
    Family {
        names: &["llama4_text"],
        shape: Some([48, 5120, 40, 8192, 202048]),
        defaults: "num_key_value_heads: 8, head_dim: 128, num_experts: 16,
            num_experts_per_tok: 1, intermediate_size_mlp: 16384,
            no_rope_layer_interval: 4, attention_chunk_size: 8192",
        layers: Layers::Llama4,
        mlp: Mlp::Llama4Experts,
        ..UNLISTED
    },
    Family {
        names: &["minimax_m2"],
        shape: Some([62, 3072, 48, 1536, 200064]),
        defaults: "num_key_value_heads: 8, head_dim: 128, num_experts: 256,
            num_experts_per_tok: 8",
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["ministral3"],
        shape: Some([34, 4096, 32, 14336, 131072]),
        defaults: "num_key_value_heads: 8, head_dim: 128",
        layers: Layers::Sliding,
        ..UNLISTED
    },
    Family {
        names: &["mistral", "ministral"],
        shape: Some([32, 4096, 32, 14336, 32000]),
        defaults: "num_key_value_heads: 8, sliding_window: 4096",
        layers: Layers::Sliding,
        ..UNLISTED
    },
    Family {
        names: &["mixtral"],
        shape: Some([32, 4096, 32, 14336, 32000]),
        defaults: "num_key_value_heads: 8, num_experts: 8, num_experts_per_tok: 2",
        layers: Layers::Sliding,
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family { names: &["olmo2"], shape: Some([32, 4096, 32, 11008, 50304]), ..UNLISTED },
    Family {
        names: &["olmo3"],
        shape: Some([32, 4096, 32, 11008, 50304]),
        defaults: "sliding_window: 4096",
        layers: Layers::Period(4),
        ..UNLISTED
    },
    Family {
        names: &["olmoe"],
        shape: Some([16, 2048, 16, 2048, 50304]),
        defaults: "num_experts: 64, num_experts_per_tok: 8",
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["opt"],
        shape: Some([12, 768, 12, 3072, 50272]),
        defaults: "max_position_embeddings: 2048, tie_word_embeddings: true",
        heads: Heads::Multi,
        mlp: Mlp::PlainWithPositions,
        ..UNLISTED
    },
    Family {
        names: &["phi"],
        shape: Some([24, 2048, 32, 8192, 51200]),
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["phi3"],
        shape: Some([32, 3072, 32, 8192, 32064]),
        layers: Layers::Sliding,
        ..UNLISTED
    },
    Family {
        names: &["phimoe"],
        shape: Some([32, 4096, 32, 6400, 32064]),
        defaults: "num_key_value_heads: 8, num_experts: 16, num_experts_per_tok: 2",
        layers: Layers::Sliding,
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["qwen2"],
        shape: Some([32, 4096, 32, 22016, 151936]),
        defaults: "num_key_value_heads: 32, sliding_window: 4096, max_window_layers: 28",
        layers: Layers::Qwen,
        ..UNLISTED
    },
    Family {
        names: &["qwen2_moe"],
        shape: Some([24, 2048, 16, 5632, 151936]),
        defaults: "num_key_value_heads: 16, sliding_window: 4096, max_window_layers: 28,
            num_experts: 60, num_experts_per_tok: 4, moe_intermediate_size: 1408,
            shared_expert_intermediate_size: 5632",
        layers: Layers::Qwen2Moe,
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"],
        shape: Some([80, 8192, 64, 29568, 152064]),
        defaults: "num_key_value_heads: 8, sliding_window: 4096, max_window_layers: 80",
        layers: Layers::Qwen,
        ..UNLISTED
    },
    Family {
        names: &["qwen3"],
        shape: Some([32, 4096, 32, 22016, 151936]),
        defaults: "num_key_value_heads: 32, head_dim: 128, sliding_window: 4096,
            max_window_layers: 28",
        layers: Layers::Qwen,
        ..UNLISTED
    },
    Family {
        names: &["qwen3_5_moe_text"],
        shape: Some([40, 2048, 16, 0, 248320]),
        defaults: "num_key_value_heads: 2, head_dim: 256, full_attention_interval: 4,
            linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
            linear_value_head_dim: 128, linear_num_key_heads: 16,
            linear_num_value_heads: 32, num_experts: 256, num_experts_per_tok: 8,
            moe_intermediate_size: 512, shared_expert_intermediate_size: 512",
        layers: Layers::DeltaNet,
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen3_5_text"],
        shape: Some([32, 4096, 16, 12288, 248320]),
        defaults: "num_key_value_heads: 4, head_dim: 256, full_attention_interval: 4,
            linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
            linear_value_head_dim: 128, linear_num_key_heads: 16,
            linear_num_value_heads: 32",
        layers: Layers::DeltaNet,
        ..UNLISTED
    },
    Family {
        names: &["qwen3_moe"],
        shape: Some([24, 2048, 32, 6144, 151936]),
        defaults: "num_key_value_heads: 4, sliding_window: 4096, num_experts: 128,
            num_experts_per_tok: 8, moe_intermediate_size: 768",
        layers: Layers::Qwen3Moe,
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen3_next"],
        shape: Some([48, 2048, 16, 5632, 151936]),
        defaults: "num_key_value_heads: 2, head_dim: 256, full_attention_interval: 4,
            linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
            linear_value_head_dim: 128, linear_num_key_heads: 16,
            linear_num_value_heads: 32, num_experts: 512, num_experts_per_tok: 10,
            moe_intermediate_size: 512, shared_expert_intermediate_size: 512",
        layers: Layers::DeltaNet,
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen3_vl_moe_text"],
        shape: Some([24, 2048, 16, 5632, 151936]),
        defaults: "num_key_value_heads: 16, num_experts: 60, num_experts_per_tok: 4,
            moe_intermediate_size: 1408, tie_word_embeddings: true",
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen3_vl_text"],
        shape: Some([32, 4096, 32, 22016, 151936]),
        defaults: "num_key_value_heads: 32, head_dim: 128",
        ..UNLISTED
    },
    Family {
        names: &["smollm3"],
        shape: Some([36, 2048, 16, 11008, 128256]),
        defaults: "num_key_value_heads: 4, no_rope_layer_interval: 4, tie_word_embeddings: true",
        layers: Layers::SmolLm3,
        ..UNLISTED
    },
    Family {
        names: &["starcoder2"],
        shape: Some([30, 3072, 24, 12288, 49152]),
        defaults: "num_key_value_heads: 2, tie_word_embeddings: true",
        layers: Layers::Sliding,
        mlp: Mlp::Plain,
        ..UNLISTED
    },
];
