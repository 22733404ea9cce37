//! Families that keep a latent or compressed cache, or an index for sparse attention.

use super::{Family, Heads, Index, Layers, Mlp, UNLISTED};

pub(super) const FAMILIES: &[Family] = &[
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
        names: &["deepseek_v3", "kimi_k2"],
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
        names: &["deepseek_v32"],
        shape: Some([61, 7168, 128, 18432, 129280]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64,
            qk_nope_head_dim: 128, v_head_dim: 128, num_experts: 256, num_experts_per_tok: 8,
            moe_intermediate_size: 2048, n_shared_experts: 1, first_k_dense_replace: 3,
            index_head_dim: 128, index_n_heads: 64",
        heads: Heads::Latent,
        index: Some(Index::DeepSeek),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["deepseek_v4", "deepseek_ref"],
        shape: Some([43, 4096, 64, 0, 129280]),
        defaults: "head_dim: 512, sliding_window: 128, q_lora_rank: 1024, o_lora_rank: 1024,
            o_groups: 8, index_head_dim: 128, index_n_heads: 64, num_experts: 256,
            num_experts_per_tok: 6, moe_intermediate_size: 2048, n_shared_experts: 1",
        heads: Heads::Single,
        layers: Layers::Compressed,
        index: Some(Index::Compressed),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["deepseek_v41_text"],
        heads: Heads::Single,
        layers: Layers::Compressed,
        index: Some(Index::SharedCompressed),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["glm4_moe_lite"],
        shape: Some([47, 2048, 20, 10240, 154880]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 768, qk_rope_head_dim: 64,
            qk_nope_head_dim: 192, v_head_dim: 256, num_experts: 64, num_experts_per_tok: 4,
            moe_intermediate_size: 1536, n_shared_experts: 1, first_k_dense_replace: 1",
        heads: Heads::Latent,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["glm_moe_dsa"],
        shape: Some([78, 6144, 64, 12288, 154880]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 2048, qk_rope_head_dim: 64,
            qk_nope_head_dim: 192, v_head_dim: 256, num_experts: 256, num_experts_per_tok: 8,
            moe_intermediate_size: 2048, n_shared_experts: 1, first_k_dense_replace: 3,
            index_head_dim: 128, index_n_heads: 32",
        heads: Heads::Latent,
        index: Some(Index::DeepSeek),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["hy_v4"],
        shape: Some([34, 2816, 32, 6912, 120832]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64,
            qk_nope_head_dim: 192, v_head_dim: 256, num_experts: 256, num_experts_per_tok: 8,
            moe_intermediate_size: 768, n_shared_experts: 1, first_k_dense_replace: 1,
            index_head_dim: 128, index_n_heads: 16, index_topk_freq: 4,
            attention_output_gate: true",
        heads: Heads::Latent,
        index: Some(Index::DeepSeek),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["hy_v4_flash"],
        shape: Some([34, 2816, 32, 6912, 120832]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64,
            qk_nope_head_dim: 192, v_head_dim: 256, num_experts: 256, num_experts_per_tok: 8,
            moe_intermediate_size: 768, n_shared_experts: 1, first_k_dense_replace: 1,
            index_head_dim: 128, index_n_heads: 16, compressed_indexer_compress_ratio: 4,
            sliding_window: 512, attention_output_gate: true",
        heads: Heads::Latent,
        index: Some(Index::Hunyuan),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["longcat_flash", "longcat_flash_ngram"],
        shape: Some([0, 6144, 64, 12288, 131072]),
        defaults: "num_layers: 28, kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64,
            qk_nope_head_dim: 128, v_head_dim: 128, num_experts: 512, num_experts_per_tok: 12,
            moe_intermediate_size: 2048",
        aliases: &[&["moe_intermediate_size", "expert_ffn_hidden_size"]],
        heads: Heads::Latent,
        layers: Layers::Doubled,
        mlp: Mlp::LongCat,
        ..UNLISTED
    },
    Family {
        names: &["minicpm3"],
        shape: Some([62, 2560, 40, 6400, 73448]),
        defaults: "kv_lora_rank: 256, q_lora_rank: 768, qk_rope_head_dim: 32,
            qk_nope_head_dim: 64, v_head_dim: 64, tie_word_embeddings: true",
        heads: Heads::Latent,
        ..UNLISTED
    },
    Family {
        names: &["minimax_m3_vl_text", "minimax_m3"],
        shape: Some([60, 6144, 64, 3072, 200064]),
        defaults: "num_key_value_heads: 4, head_dim: 128, num_experts: 128,
            num_experts_per_tok: 4, intermediate_size_mlp: 12288,
            shared_expert_intermediate_size: 3072, index_head_dim: 128, index_n_heads: 4",
        aliases: &[
            &["index_head_dim", "sparse_attention_config.sparse_index_dim"],
            &["index_n_heads", "sparse_attention_config.sparse_num_index_heads"],
        ],
        layers: Layers::MiniMax,
        index: Some(Index::MiniMax),
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["mistral4"],
        shape: Some([36, 4096, 32, 12288, 131072]),
        defaults: "kv_lora_rank: 256, q_lora_rank: 1024, qk_rope_head_dim: 64,
            qk_nope_head_dim: 64, v_head_dim: 128, num_experts: 128, num_experts_per_tok: 4,
            moe_intermediate_size: 2048, n_shared_experts: 1",
        heads: Heads::Latent,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    // Mistral's own `params.json`, which its largest models have in place of a `config.json`.
    Family {
        names: &["mistral_large_3"],
        aliases: &[
            &["num_hidden_layers", "n_layers"],
            &["hidden_size", "dim"],
            &["num_attention_heads", "n_heads"],
            &["intermediate_size", "hidden_dim"],
            &["tie_word_embeddings", "tied_embeddings"],
            &["num_experts", "moe.num_experts"],
            &["num_experts_per_tok", "moe.num_experts_per_tok"],
            &["n_shared_experts", "moe.num_shared_experts"],
            &["moe_intermediate_size", "moe.expert_hidden_dim"],
            &["first_k_dense_replace", "moe.first_k_dense_replace"],
            &["vision_config", "vision_encoder"],
            &["quantization_config", "quantization"],
        ],
        heads: Heads::Latent,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["sarvam_mla"],
        shape: Some([32, 4096, 64, 16384, 262144]),
        defaults: "kv_lora_rank: 512, qk_rope_head_dim: 64, qk_nope_head_dim: 128,
            v_head_dim: 128, num_experts: 128, num_experts_per_tok: 8,
            moe_intermediate_size: 2048, n_shared_experts: 1, first_k_dense_replace: 1",
        heads: Heads::Latent,
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
];
