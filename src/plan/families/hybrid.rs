//! Families with recurrent layers, whose state does not grow with the context.

use super::{Family, Heads, Index, Layers, Mlp, Recurrent, UNLISTED};

const KDA: &[&[&str]] = &[
    &["linear_head_dim", "linear_attn_config.head_dim"],
    &["linear_num_heads", "linear_attn_config.num_heads"],
    &["linear_conv_kernel_dim", "linear_attn_config.short_conv_kernel_size"],
];

const MAMBA2: &[&[&str]] = &[
    &["mamba_num_heads", "mamba_n_heads"],
    &["mamba_head_dim", "mamba_d_head"],
    &["ssm_state_size", "mamba_d_state"],
    &["n_groups", "mamba_n_groups"],
    &["conv_kernel", "mamba_d_conv"],
    &["head_dim", "attention_head_dim"],
    &["layer_types", "layers_block_type"],
];

const QWEN4: &[&[&str]] =
    &[&["index_head_dim", "indexer_head_dim"], &["index_n_heads", "indexer_n_heads"]];

pub(super) const FAMILIES: &[Family] = &[
    Family {
        names: &["bamba"],
        shape: Some([32, 4096, 32, 14336, 128000]),
        defaults: "num_key_value_heads: 8, mamba_num_heads: 128, mamba_head_dim: 'auto',
            mamba_expand: 2, ssm_state_size: 256, n_groups: 1, conv_kernel: 4",
        aliases: MAMBA2,
        layers: Layers::Bamba,
        recurrent: Some(Recurrent::Mamba2),
        ..UNLISTED
    },
    Family {
        names: &["falcon_h1"],
        shape: Some([32, 4096, 32, 14336, 128000]),
        defaults: "num_key_value_heads: 8, mamba_d_ssm: 1024, mamba_num_heads: 128,
            mamba_head_dim: 'auto', mamba_expand: 2, ssm_state_size: 256, n_groups: 1,
            conv_kernel: 4",
        aliases: MAMBA2,
        layers: Layers::Parallel,
        recurrent: Some(Recurrent::Mamba2),
        ..UNLISTED
    },
    Family {
        names: &["glm5_next_text"],
        shape: Some([45, 4096, 64, 12288, 154880]),
        defaults: "kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 0,
            qk_nope_head_dim: 256, v_head_dim: 256, num_experts: 288, num_experts_per_tok: 8,
            moe_intermediate_size: 2048, n_shared_experts: 1, first_k_dense_replace: 3,
            linear_head_dim: 128, linear_conv_kernel_dim: 4, linear_num_heads: 64,
            full_attention_interval: 4, index_head_dim: 128, index_n_heads: 32, index_kpool: 16",
        aliases: KDA,
        heads: Heads::Latent,
        layers: Layers::Interval,
        recurrent: Some(Recurrent::Kda),
        index: Some(Index::Pooled),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["granitemoehybrid"],
        shape: Some([32, 4096, 32, 11008, 32000]),
        defaults: "mamba_num_heads: 128, mamba_head_dim: 'auto', mamba_expand: 2,
            ssm_state_size: 256, n_groups: 1, conv_kernel: 4, num_experts: 8,
            num_experts_per_tok: 2, shared_expert_intermediate_size: 1024",
        aliases: MAMBA2,
        layers: Layers::Recurrent,
        recurrent: Some(Recurrent::Mamba2),
        mlp: Mlp::GraniteExperts,
        ..UNLISTED
    },
    Family {
        names: &["jamba"],
        shape: Some([32, 4096, 32, 14336, 65536]),
        defaults: "num_key_value_heads: 8, num_experts: 16, num_experts_per_tok: 2,
            attn_layer_period: 8, attn_layer_offset: 4, expert_layer_period: 2,
            expert_layer_offset: 1, mamba_d_state: 16, mamba_d_conv: 4, mamba_expand: 2",
        layers: Layers::Jamba,
        recurrent: Some(Recurrent::Mamba),
        mlp: Mlp::JambaExperts,
        ..UNLISTED
    },
    Family {
        names: &["kimi_linear"],
        shape: Some([27, 2304, 32, 9216, 163840]),
        defaults: "kv_lora_rank: 512, qk_rope_head_dim: 64, qk_nope_head_dim: 128,
            v_head_dim: 128, num_experts: 256, num_experts_per_tok: 8,
            moe_intermediate_size: 1024, n_shared_experts: 1, first_k_dense_replace: 1,
            linear_head_dim: 128, linear_conv_kernel_dim: 4, linear_num_heads: 32",
        aliases: KDA,
        heads: Heads::Latent,
        layers: Layers::Kimi,
        recurrent: Some(Recurrent::Kda),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["lfm2"],
        shape: Some([32, 2560, 32, 12288, 65536]),
        defaults: "num_key_value_heads: 8, conv_L_cache: 3, block_auto_adjust_ff_dim: true,
            block_multiple_of: 256, tie_word_embeddings: true",
        aliases: &[&["tie_word_embeddings", "tie_embedding"]],
        layers: Layers::Lfm2,
        recurrent: Some(Recurrent::Convolution),
        mlp: Mlp::Lfm2,
        ..UNLISTED
    },
    Family {
        names: &["lfm2_moe"],
        shape: Some([32, 2048, 32, 7168, 65536]),
        defaults: "num_key_value_heads: 8, conv_L_cache: 3, num_experts: 32,
            num_experts_per_tok: 4, moe_intermediate_size: 1792, first_k_dense_replace: 2,
            tie_word_embeddings: true",
        aliases: &[&["tie_word_embeddings", "tie_embedding"]],
        layers: Layers::Lfm2,
        recurrent: Some(Recurrent::Convolution),
        mlp: Mlp::DeepSeekExperts,
        ..UNLISTED
    },
    Family {
        names: &["mamba2"],
        shape: Some([64, 4096, 0, 0, 32768]),
        defaults: "mamba_num_heads: 128, mamba_head_dim: 64, ssm_state_size: 128, n_groups: 8,
            conv_kernel: 4",
        aliases: &[
            &["mamba_num_heads", "num_heads"],
            &["mamba_head_dim", "head_dim"],
            &["ssm_state_size", "state_size"],
        ],
        layers: Layers::Recurrent,
        recurrent: Some(Recurrent::Mamba2),
        mlp: Mlp::Absent,
        ..UNLISTED
    },
    Family {
        names: &["nemotron_h"],
        shape: Some([0, 4096, 32, 21504, 131072]),
        defaults: "num_key_value_heads: 8, head_dim: 128, mamba_num_heads: 128,
            mamba_head_dim: 64, ssm_state_size: 128, n_groups: 8, conv_kernel: 4, num_experts: 8,
            num_experts_per_tok: 2, moe_intermediate_size: 7688,
            shared_expert_intermediate_size: 7688",
        aliases: MAMBA2,
        layers: Layers::NemotronH,
        recurrent: Some(Recurrent::Mamba2),
        mlp: Mlp::NemotronH,
        ..UNLISTED
    },
    Family {
        names: &["olmo_hybrid"],
        shape: Some([32, 3840, 30, 11008, 100352]),
        defaults: "full_attention_interval: 4, linear_conv_kernel_dim: 4",
        layers: Layers::Interval,
        recurrent: Some(Recurrent::DeltaNet),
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
        heads: Heads::Gated,
        layers: Layers::Interval,
        recurrent: Some(Recurrent::DeltaNet),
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
        heads: Heads::Gated,
        layers: Layers::Interval,
        recurrent: Some(Recurrent::DeltaNet),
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
        heads: Heads::Gated,
        layers: Layers::Interval,
        recurrent: Some(Recurrent::DeltaNet),
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen4_exp_text"],
        shape: Some([40, 2048, 16, 0, 248320]),
        defaults: "num_key_value_heads: 2, head_dim: 256, full_attention_interval: 4,
            linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
            linear_num_key_heads: 16, linear_num_value_heads: 32, num_experts: 512,
            num_experts_per_tok: 10, moe_intermediate_size: 512,
            shared_expert_intermediate_size: 512, hc_count: 4, hc_lowrank: 320,
            ple_conv_kernel_size: 4, ngram_size: 3",
        aliases: QWEN4,
        heads: Heads::Gated,
        layers: Layers::Interval,
        recurrent: Some(Recurrent::DeltaNet),
        index: Some(Index::Qwen),
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen4_moe_text"],
        shape: Some([40, 2048, 16, 0, 248320]),
        defaults: "num_key_value_heads: 2, head_dim: 256, full_attention_interval: 4,
            linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
            linear_num_key_heads: 16, linear_num_value_heads: 32, hc_count: 4, hc_lowrank: 320,
            index_head_dim: 256, indexer_compress_ratio: 4, index_n_heads: 4, num_experts: 512,
            num_experts_per_tok: 10, moe_intermediate_size: 512,
            shared_expert_intermediate_size: 512, ple_conv_kernel_size: 4, ngram_size: 3",
        aliases: QWEN4,
        heads: Heads::Gated,
        layers: Layers::Interval,
        recurrent: Some(Recurrent::DeltaNet),
        index: Some(Index::Qwen),
        mlp: Mlp::QwenExperts,
        ..UNLISTED
    },
    Family {
        names: &["qwen4_text"],
        shape: Some([40, 2048, 16, 12288, 248320]),
        defaults: "num_key_value_heads: 2, head_dim: 256, full_attention_interval: 4,
            linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
            linear_num_key_heads: 16, linear_num_value_heads: 32, hc_count: 4, hc_lowrank: 320,
            index_head_dim: 256, indexer_compress_ratio: 4, index_n_heads: 16",
        aliases: QWEN4,
        heads: Heads::Gated,
        layers: Layers::Interval,
        recurrent: Some(Recurrent::DeltaNet),
        index: Some(Index::Qwen),
        ..UNLISTED
    },
];
