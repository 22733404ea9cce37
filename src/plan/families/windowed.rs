//! Families in which some layers may keep only a window or a chunk of tokens.

use super::{Family, Heads, Layers, Mlp, UNLISTED};

pub(super) const FAMILIES: &[Family] = &[
    Family {
        names: &["afmoe"],
        shape: Some([32, 2048, 16, 6144, 200192]),
        defaults: "head_dim: 128, sliding_window: 1024, sliding_window_pattern: 4,
            attention_output_gate: true, num_experts: 64, num_experts_per_tok: 6,
            moe_intermediate_size: 1408, n_shared_experts: 2, first_k_dense_replace: 1",
        aliases: &[&["sliding_window_pattern", "global_attn_every_n_layers"]],
        layers: Layers::Pattern,
        mlp: Mlp::DeepSeekExperts,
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
        names: &["cohere2_moe"],
        shape: Some([40, 8192, 64, 22528, 256000]),
        defaults: "head_dim: 128, sliding_window: 4096, num_experts: 8, num_experts_per_tok: 2,
            tie_word_embeddings: true",
        aliases: &[&["intermediate_size_mlp", "prefix_dense_intermediate_size"]],
        layers: Layers::Listed,
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["exaone4"],
        shape: Some([32, 4096, 32, 16384, 102400]),
        defaults: "num_key_value_heads: 32, sliding_window: 4096, sliding_window_pattern: 4",
        layers: Layers::Pattern,
        ..UNLISTED
    },
    Family {
        names: &["exaone_moe"],
        shape: Some([32, 4096, 32, 16384, 102400]),
        defaults: "num_key_value_heads: 32, sliding_window: 4096, sliding_window_pattern: 4,
            num_experts: 64, num_experts_per_tok: 8, moe_intermediate_size: 1024,
            n_shared_experts: 1, first_k_dense_replace: 1",
        layers: Layers::Pattern,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["gemma2", "vaultgemma"],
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
        names: &["gemma3n_text"],
        shape: Some([35, 2048, 8, 16384, 262400]),
        defaults: "num_key_value_heads: 2, head_dim: 256, sliding_window: 512,
            num_kv_shared_layers: 15, hidden_size_per_layer_input: 256,
            vocab_size_per_layer_input: 262144, tie_word_embeddings: true",
        layers: Layers::Gemma3n,
        ..UNLISTED
    },
    Family {
        names: &["gemma4_text"],
        shape: Some([30, 2304, 8, 9216, 262144]),
        defaults: "num_key_value_heads: 4, head_dim: 256, global_head_dim: 512,
            sliding_window: 512, hidden_size_per_layer_input: 256,
            vocab_size_per_layer_input: 262144, tie_word_embeddings: true",
        heads: Heads::Gemma4,
        layers: Layers::Gemma4,
        mlp: Mlp::Gemma4,
        ..UNLISTED
    },
    Family {
        names: &["gemma4_unified_text"],
        shape: Some([30, 2304, 8, 9216, 262144]),
        defaults: "num_key_value_heads: 4, head_dim: 256, global_head_dim: 512,
            sliding_window: 1024, tie_word_embeddings: true",
        heads: Heads::Gemma4,
        layers: Layers::Gemma4,
        mlp: Mlp::Gemma4,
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
        names: &["granite_swa"],
        shape: Some([24, 2560, 20, 8192, 100352]),
        defaults: "num_key_value_heads: 4, sliding_window: 128, tie_word_embeddings: true",
        layers: Layers::Listed,
        ..UNLISTED
    },
    Family {
        names: &["granitemoe_swa"],
        shape: Some([32, 4096, 32, 11008, 32000]),
        defaults: "sliding_window: 128, num_experts: 8, num_experts_per_tok: 2",
        layers: Layers::Listed,
        mlp: Mlp::GraniteExperts,
        ..UNLISTED
    },
    Family {
        names: &["kolibri1"],
        shape: Some([50, 2560, 48, 0, 128000]),
        defaults: "num_key_value_heads: 4, head_dim: 128, sliding_window: 513, num_experts: 384,
            num_experts_per_tok: 6, moe_intermediate_size: 512,
            shared_expert_intermediate_size: 512",
        layers: Layers::Period(5),
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["laguna"],
        shape: Some([40, 2048, 48, 8192, 100352]),
        defaults: "num_key_value_heads: 8, head_dim: 128, sliding_window: 512, num_experts: 256,
            num_experts_per_tok: 8, moe_intermediate_size: 512,
            shared_expert_intermediate_size: 512, first_k_dense_replace: 1",
        heads: Heads::Laguna,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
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
        names: &["mellum"],
        shape: Some([28, 2304, 32, 7168, 98304]),
        defaults: "num_key_value_heads: 4, head_dim: 128, sliding_window: 1024, num_experts: 64,
            num_experts_per_tok: 8, moe_intermediate_size: 896",
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["mimo_v2_flash", "mimo_v2"],
        shape: Some([48, 4096, 64, 16384, 152576]),
        defaults: "num_key_value_heads: 4, head_dim: 192, v_head_dim: 128, sliding_window: 129,
            num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2048,
            first_k_dense_replace: 1",
        heads: Heads::MiMo,
        layers: Layers::MiMo,
        mlp: Mlp::DeepSeekExperts,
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
    Family {
        names: &["muse_glimmer_text"],
        shape: Some([52, 6656, 32, 19968, 202048]),
        defaults: "num_key_value_heads: 2, head_dim: 128, sliding_window: 2048",
        heads: Heads::Gated,
        layers: Layers::Listed,
        ..UNLISTED
    },
    Family {
        names: &["olmo3"],
        shape: Some([32, 4096, 32, 11008, 50304]),
        defaults: "sliding_window: 4096",
        layers: Layers::Period(4),
        ..UNLISTED
    },
    Family {
        names: &["phi3", "phi3_v"],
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
        names: &["qwen3_moe"],
        shape: Some([24, 2048, 32, 6144, 151936]),
        defaults: "num_key_value_heads: 4, sliding_window: 4096, num_experts: 128,
            num_experts_per_tok: 8, moe_intermediate_size: 768",
        layers: Layers::Qwen3Moe,
        mlp: Mlp::QwenExperts,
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
    Family {
        names: &["step3p5"],
        shape: Some([45, 4096, 64, 11264, 128815]),
        defaults: "num_key_value_heads: 8, head_dim: 128, num_experts: 288,
            num_experts_per_tok: 8, moe_intermediate_size: 1280, first_k_dense_replace: 3,
            shared_expert_intermediate_size: 1280",
        aliases: &[
            &["num_key_value_heads", "num_attention_groups"],
            &[
                "swa_num_attention_heads",
                "num_sliding_attention_heads",
                "attention_other_setting.num_attention_heads",
            ],
        ],
        heads: Heads::Step,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
];
