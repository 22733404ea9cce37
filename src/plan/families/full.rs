//! Families whose attention layers all keep every token.

use super::{Family, Heads, Layers, Mlp, UNLISTED};

pub(super) const FAMILIES: &[Family] = &[
    Family {
        names: &["apertus"],
        shape: Some([32, 4096, 32, 14336, 131072]),
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["arcee"],
        shape: Some([32, 2560, 32, 18432, 32000]),
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family { names: &["baichuan", "xverse"], heads: Heads::Multi, ..UNLISTED },
    Family {
        names: &["bloom"],
        shape: Some([2, 64, 8, 0, 250880]),
        defaults: "tie_word_embeddings: true",
        heads: Heads::Multi,
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["chatglm"],
        aliases: &[&["num_hidden_layers", "num_layers"], &["vocab_size", "padded_vocab_size"]],
        heads: Heads::ChatGlm,
        ..UNLISTED
    },
    Family {
        names: &["cohere"],
        shape: Some([40, 8192, 64, 22528, 256000]),
        defaults: "tie_word_embeddings: true",
        ..UNLISTED
    },
    Family {
        names: &["dbrx"],
        aliases: &[
            &["num_hidden_layers", "n_layers"],
            &["hidden_size", "d_model"],
            &["num_attention_heads", "n_heads"],
            &["num_key_value_heads", "attn_config.kv_n_heads"],
            &["intermediate_size", "ffn_config.ffn_hidden_size"],
            &["num_experts", "ffn_config.moe_num_experts"],
            &["num_experts_per_tok", "ffn_config.moe_top_k"],
        ],
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["ernie4_5_moe"],
        shape: Some([28, 2560, 20, 12288, 103424]),
        defaults: "num_key_value_heads: 4, num_experts: 64, num_experts_per_tok: 6,
            moe_intermediate_size: 1536, n_shared_experts: 2, first_k_dense_replace: 1,
            tie_word_embeddings: true",
        aliases: &[&["first_k_dense_replace", "moe_layer_start_index"]],
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family { names: &["exaone"], aliases: &[&["num_hidden_layers", "num_layers"]], ..UNLISTED },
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
        names: &["gptj"],
        shape: Some([28, 4096, 16, 0, 50400]),
        heads: Heads::Multi,
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["hunyuan_v1_dense", "hunyuan_v1_moe"],
        shape: Some([32, 4096, 32, 11008, 290943]),
        defaults: "num_experts: 1",
        aliases: &[&["head_dim", "attention_head_dim"], &["n_shared_experts", "num_shared_expert"]],
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family {
        names: &["hy_v3"],
        shape: Some([80, 4096, 64, 13312, 120832]),
        defaults: "num_key_value_heads: 8, head_dim: 128, num_experts: 192,
            num_experts_per_tok: 8, moe_intermediate_size: 1536, n_shared_experts: 1,
            first_k_dense_replace: 1",
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family { names: &["llama", "granite"], shape: Some([32, 4096, 32, 11008, 32000]), ..UNLISTED },
    Family {
        names: &["minimax_m2"],
        shape: Some([62, 3072, 48, 1536, 200064]),
        defaults: "num_key_value_heads: 8, head_dim: 128, num_experts: 256,
            num_experts_per_tok: 8",
        mlp: Mlp::Experts,
        ..UNLISTED
    },
    Family { names: &["nanbeige"], layers: Layers::Looped, ..UNLISTED },
    Family {
        names: &["nemotron"],
        shape: Some([32, 6144, 48, 24576, 256000]),
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["nemotron-nas"],
        heads: Heads::Nas,
        layers: Layers::Nas,
        mlp: Mlp::Nas,
        ..UNLISTED
    },
    Family { names: &["olmo2"], shape: Some([32, 4096, 32, 11008, 50304]), ..UNLISTED },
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
        names: &["ouro"],
        aliases: &[&["num_loops", "total_ut_steps"]],
        layers: Layers::Looped,
        ..UNLISTED
    },
    Family {
        names: &["phi"],
        shape: Some([24, 2048, 32, 8192, 51200]),
        mlp: Mlp::Plain,
        ..UNLISTED
    },
    Family {
        names: &["phi3small"],
        defaults: "tie_word_embeddings: true",
        aliases: &[&["intermediate_size", "ff_intermediate_size"]],
        ..UNLISTED
    },
    Family { names: &["qwen"], heads: Heads::Multi, mlp: Mlp::Halved, ..UNLISTED },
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
        names: &["sarvam_moe"],
        shape: Some([19, 4096, 64, 8192, 262144]),
        defaults: "num_key_value_heads: 4, head_dim: 64, num_experts: 128, num_experts_per_tok: 6,
            moe_intermediate_size: 1024, n_shared_experts: 1, first_k_dense_replace: 1",
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["seed_oss"],
        shape: Some([64, 4096, 80, 27648, 155136]),
        defaults: "num_key_value_heads: 8, head_dim: 128",
        ..UNLISTED
    },
];
