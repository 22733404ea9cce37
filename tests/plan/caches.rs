//! Caches that are more than one key and value for each token. A last factor of 2 or 4 is a value's
//! bytes.

use serde_json::{Value, json};

use crate::{assert_says, bare, plan, try_plan, with};

const CTX: u64 = 1003;

fn family(model_type: &str, layers: u64, fields: Value) -> Value {
    with(json!({"model_type": model_type, "num_hidden_layers": layers}), fields)
}

fn bytes(config: &Value) -> u64 {
    plan(config, CTX).kv.bytes
}

fn per_rank(config: &Value, tp: u32) -> u64 {
    try_plan(config, CTX, |options| options.tp = tp).unwrap().kv.per_chip_bytes
}

#[test]
fn an_index_sits_beside_the_latent_on_every_rank() {
    let config = family("deepseek_v32", 2, json!({"index_topk": 2048}));
    assert_eq!(bytes(&config), 2 * CTX * (512 + 64 + 128) * 2);
    assert_eq!(per_rank(&config, 8), bytes(&config));
    assert!(plan(&config, 1).notes.iter().any(|note| note.contains("index")));
}

#[test]
fn layers_that_reuse_an_index_keep_none_however_they_are_listed() {
    for fields in [
        json!({"indexer_types": ["full", "full", "full", "shared", "shared", "shared", "full"]}),
        json!({"index_topk_pattern": "FFFSSSF"}),
        json!({"index_topk_freq": 4, "index_skip_topk_offset": 3}),
    ] {
        assert_eq!(bytes(&family("glm_moe_dsa", 7, fields)), CTX * (7 * 576 + 4 * 128) * 2);
    }
    assert_eq!(bytes(&family("hy_v4", 7, json!({}))), CTX * (7 * 576 + 3 * 128) * 2);
}

#[test]
fn minimax_splits_its_heads_and_copies_its_index() {
    let sparse = json!({"sparse_attention_freq": [0, 1, 1], "sparse_index_dim": 64});
    let text = json!({"num_hidden_layers": 3, "sparse_attention_config": sparse});
    let config = with(bare("minimax_m3_vl"), json!({"text_config": text}));
    let (heads, index) = (3 * CTX * 4 * 256 * 2, 2 * CTX * 64 * 2);
    assert_eq!((bytes(&config), per_rank(&config, 4)), (heads + index, heads / 4 + index));
}

#[test]
fn deepseek_v4_keeps_a_window_whole_runs_and_their_unfinished_tails() {
    let window = 128 * 512 * 2;
    let by_4 = 250 * (512 + 128) * 2 + 8 * 4 * (512 + 128) * 4;
    let by_128 = 7 * 512 * 2 + 128 * 2 * 512 * 4;
    let types =
        ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"];
    // The last ratio is the draft layer's.
    for fields in [json!({"compress_ratios": [0, 4, 128, 4]}), json!({"layer_types": types})] {
        let config = family("deepseek_v4", 3, fields);
        assert_eq!(bytes(&config), 3 * window + by_4 + by_128);
        assert_eq!(per_rank(&config, 8), bytes(&config));
    }
}

#[test]
fn deepseek_v41_keeps_compressed_caches_only_in_their_source_layers() {
    let fields = json!({
        "num_attention_heads": 64, "head_dim": 512, "sliding_window": 128, "index_head_dim": 128,
        "compress_ratios": [0, 2, 2, 1, 1], "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4],
    });
    let expected = 5 * 128 * 512 * 2 + (501 + CTX) * (512 + 128) * 2 + 8 * 2 * 512 * 4;
    assert_eq!(bytes(&family("deepseek_v41_text", 5, fields)), expected);
}

#[test]
fn gemma_4s_full_layers_have_their_own_heads_and_run_out_of_them_first() {
    let types = json!({"layer_types": ["sliding_attention", "full_attention"]});
    let (sliding, full) = (512 * 4 * 2 * 256 * 2, CTX * 2 * 384 * 2);
    for fields in [
        json!({"global_head_dim": 384, "num_global_key_value_heads": 1, "attention_k_eq_v": true}),
        json!({"per_layer_config": {"01": {"head_dim": 384, "num_key_value_heads": 1}}}),
    ] {
        let config = with(family("gemma4_text", 2, fields), types.clone());
        let kv = try_plan(&config, CTX, |options| options.tp = 8).unwrap().kv;
        assert_eq!((kv.bytes, kv.per_chip_bytes), (sliding + full, sliding / 4 + full));
        assert_eq!((kv.kv_shards, kv.replication), (4, 2));
    }
    // Without `attention_k_eq_v` the model ignores its global head count.
    let config = family("gemma4_text", 2, json!({"num_global_key_value_heads": 1}));
    assert_eq!(bytes(&config), sliding + CTX * 4 * 2 * 512 * 2);
}

#[test]
fn layers_that_read_an_earlier_cache_keep_none() {
    assert_eq!(bytes(&bare("gemma3n_text")), (16 * 512 + 4 * CTX) * 2 * 2 * 256 * 2);
    let shared = family("gemma4_text", 12, json!({"num_kv_shared_layers": 6}));
    assert_eq!(bytes(&shared), bytes(&family("gemma4_text", 6, json!({}))));
}

#[test]
fn mimo_has_smaller_values_than_keys_and_other_heads_where_it_slides() {
    let fields = json!({
        "hybrid_layer_pattern": [0, 1, 1], "swa_num_key_value_heads": 16, "swa_v_head_dim": 64,
        "sliding_window_size": 100, "attention_chunk_size": 128,
    });
    let expected = (CTX * 4 * (192 + 128) + 2 * 100 * 16 * (192 + 64)) * 2;
    assert_eq!(bytes(&family("mimo_v2_flash", 3, fields)), expected);
    assert_eq!(bytes(&family("mimo_v2_flash", 2, json!({}))), (CTX * 4 + 129 * 8) * 320 * 2);
}

#[test]
fn step_lists_its_draft_layers_and_has_more_query_heads_where_it_slides() {
    let fields = json!({
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_nextn_predict_layers": 1, "sliding_window": 512, "num_attention_groups": 4,
        "attention_other_setting": {"num_attention_heads": 96},
    });
    let config = family("step3p5", 2, fields);
    assert_eq!(bytes(&config), (CTX + 512) * 4 * 256 * 2);
    assert_says(try_plan(&config, 1, |o| o.tp = 64), "num_attention_heads`, 96");
}

#[test]
fn laguna_lists_its_query_heads_layer_by_layer() {
    let config = family("laguna", 2, json!({"num_attention_heads_per_layer": [48, 64]}));
    assert_eq!(bytes(&config), 2 * CTX * 8 * 256 * 2);
    assert_says(try_plan(&config, 1, |o| o.tp = 24), "`num_attention_heads_per_layer.1`, 64");
}

#[test]
fn a_searched_architecture_has_its_own_heads_in_each_layer_or_none() {
    let blocks =
        [json!({"n_heads_in_group": 8}), json!({"no_op": true}), json!({"n_heads_in_group": 32})];
    let blocks = blocks.map(|attention| json!({"attention": attention, "ffn": {"ffn_mult": 1.5}}));
    let fields = json!({"hidden_size": 8192, "num_attention_heads": 64, "block_configs": blocks});
    assert_eq!(bytes(&family("nemotron-nas", 3, fields)), CTX * (8 + 2) * 256 * 2);
}

#[test]
fn mamba_2_splits_its_heads_and_copies_its_groups_once_they_run_out() {
    let sizes = json!({"mamba_num_heads": 8, "n_groups": 2, "num_key_value_heads": 4});
    let (attention, heads, group) =
        (CTX * 4 * 256 * 2, 8 * 64 * (128 * 4 + 4 * 2), 2 * 128 * 4 * 2);
    for layers in [
        json!({"hybrid_override_pattern": "M-*E"}),
        json!({"layers_block_type": ["mamba", "mlp", "attention", "moe"]}),
    ] {
        let config = with(with(bare("nemotron_h"), sizes.clone()), layers);
        assert_eq!(bytes(&config), attention + heads + 2 * group);
        assert_eq!(per_rank(&config, 4), (attention + heads) / 4 + group);
        assert_says(try_plan(&config, 1, |o| o.tp = 16), "[1, 2, 4, 8]");
    }
}

#[test]
fn each_mamba_2_family_places_its_attention_in_its_own_way() {
    let state = |inner: u64| inner * 256 * 4 + (inner + 2 * 256) * 4 * 2;
    let attention = |heads: u64| CTX * heads * 256 * 2;
    let granite = json!({"layer_types": ["mamba", "attention"], "mamba_d_head": 64});
    assert_eq!(bytes(&family("granitemoehybrid", 2, granite)), state(8192) + attention(32));
    let bamba = json!({"attn_layer_indices": [2]});
    assert_eq!(bytes(&family("bamba", 3, bamba)), 2 * state(8192) + attention(8));
    assert_eq!(bytes(&family("falcon_h1", 2, json!({}))), 2 * (state(1024) + attention(8)));

    let kv = try_plan(&bare("mamba2"), CTX, |options| options.tp = 4).unwrap().kv;
    let bytes = 64 * (8192 * 128 * 4 + (8192 + 2 * 8 * 128) * 4 * 2);
    assert_eq!((kv.bytes, kv.per_chip_bytes, kv.kv_shards), (bytes, bytes / 4, 4));
}

#[test]
fn a_short_convolution_keeps_only_its_last_inputs() {
    let config = family("lfm2", 3, json!({"full_attn_idxs": [1]}));
    assert_eq!(bytes(&config), (2 * 3 * 2560 + CTX * 8 * 2 * 80) * 2);
}

#[test]
fn kimi_splits_its_state_and_copies_its_latent() {
    let linear = json!({"kda_layers": [1, 2], "full_attn_layers": [3], "num_heads": 16});
    let config = family("kimi_linear", 3, json!({"linear_attn_config": linear}));
    let (latent, state) = (CTX * 576 * 2, 2 * 16 * 128 * (128 * 4 + 3 * 4 * 2));
    assert_eq!((bytes(&config), per_rank(&config, 8)), (latent + state, latent + state / 8));
}

#[test]
fn hybrids_with_a_pooled_index_keep_a_key_for_each_run_and_a_tail() {
    let kda = 64 * 128 * (128 * 4 + 3 * 4 * 2);
    let glm = family("glm5_next_text", 4, json!({"index_kpool": 4}));
    assert_eq!(bytes(&glm), 3 * kda + (CTX * 512 + 250 * 128 + 4 * 2 * 128) * 2);

    let delta_net = (2 * 16 * 128 + 32 * 128) * 4 * 2 + 32 * 128 * 128 * 4;
    let fields =
        json!({"indexer_head_dim": 128, "indexer_compress_ratio": 4, "ple_layer_ids": [2]});
    let values = CTX * 2 * 2 * 256 + (250 + 4) * 128 + 9 * 4 * 2048;
    assert_eq!(bytes(&family("qwen4_exp_text", 4, fields)), 3 * delta_net + values * 2);
}

#[test]
fn kimi_has_an_index_in_the_layers_that_it_lists() {
    let linear = json!({"linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2, 3]}});
    let dense = family("kimi_linear", 3, linear);
    for (dsa, dim) in
        [(json!({"dsa_layers": [3]}), 64), (json!({"layers": [3], "index_head_dim": 128}), 128)]
    {
        let sparse = with(dense.clone(), json!({"dsa_config": dsa}));
        assert_eq!(per_rank(&sparse, 8), per_rank(&dense, 8) + CTX * dim * 2);
    }
    let unlisted = with(dense, json!({"dsa_config": {"index_topk": 2048}}));
    assert_says(try_plan(&unlisted, 1, |_| ()), "`dsa_config.dsa_layers` names no layer");
}

#[test]
fn hunyuan_flash_pools_an_index_only_where_it_does_not_slide() {
    let config = family("hy_v4_flash", 2, json!({"layer_types": ["sliding_attention", "sparse"]}));
    let expected = (512 + CTX) * 576 * 2 + 250 * 128 * 2 + 4 * 131 * 4;
    assert_eq!((bytes(&config), per_rank(&config, 8)), (expected, expected));
}

#[test]
fn ling_has_a_convolution_only_from_its_third_generation() {
    let (latent, matrices) = (CTX * 576 * 2, 5 * 32 * 128 * 128 * 4);
    let second = family("bailing_hybrid", 6, json!({}));
    assert_eq!((bytes(&second), per_rank(&second, 8)), (latent + matrices, latent + matrices / 8));
    let third = with(second, json!({"short_conv_kernel_size": 4}));
    assert_eq!(bytes(&third), latent + matrices + 5 * 3 * 32 * 128 * 4 * 2);
    let saved_again = with(third.clone(), json!({"head_dim": 64, "linear_head_dim": 128}));
    assert_eq!(bytes(&saved_again), bytes(&third));
}

#[test]
fn minimax_and_solar_list_the_layers_that_attend() {
    let heads = json!({"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64});
    let hybrid = |name, fields| bytes(&with(family(name, 3, fields), heads.clone()));
    let attention = CTX * 2 * 128 * 2;
    let minimax = json!({"attn_type_list": [0, 0, 1]});
    assert_eq!(hybrid("minimax_m1", minimax), attention + 2 * 16 * 64 * 64 * 4);
    let linear = json!({"num_heads": 8, "head_dim": 32, "short_conv_kernel_size": 4});
    let solar = json!({"gqa_layers": [0], "linear_attn_config": linear});
    assert_eq!(hybrid("solar_open2", solar), attention + 2 * 8 * 32 * (32 * 4 + 3 * 4 * 2));
}

#[test]
fn mamba_keeps_only_state_and_zamba_attends_with_heads_of_twice_the_size() {
    let mamba = family("falcon_mamba", 2, json!({"hidden_size": 64, "state_size": 8}));
    assert_eq!(bytes(&mamba), 2 * 128 * (8 * 4 + 4 * 2));
    let zamba = family("zamba2", 2, json!({"layers_block_type": ["mamba", "hybrid"]}));
    let state = 5120 * 64 * 4 + (5120 + 2 * 64) * 4 * 2;
    assert_eq!(bytes(&zamba), 2 * state + CTX * 32 * 2 * 160 * 2);
}

#[test]
fn each_pass_through_a_layer_has_a_cache_of_its_own() {
    let heads = json!({"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64});
    for (name, field) in [("ouro", "total_ut_steps"), ("nanbeige", "num_loops")] {
        let config = with(family(name, 5, heads.clone()), json!({field: 3}));
        assert_eq!(bytes(&config), 3 * 5 * CTX * 2 * 128 * 2);
    }
    // LongCat names no `model_type`, and transformers adds a layer count that is already doubled.
    let published = json!({"architectures": ["LongcatFlashForCausalLM"], "num_layers": 3});
    for config in [published, family("longcat_flash", 6, json!({"num_layers": 3}))] {
        assert_eq!(bytes(&config), 2 * 3 * CTX * 576 * 2);
    }
}

#[test]
fn convolutions_around_attention_keep_their_last_inputs() {
    let layer = |tokens: u64, heads: u64| (tokens * heads * 256 + 4 * (heads * 256 + 2 * 6144)) * 2;
    let types = json!({"layer_types": ["hybrid_sliding", "hybrid"]});
    for fields in [json!({"local_layer_ids": [0]}), types] {
        let config = family("inkling_text", 2, fields);
        assert_eq!(bytes(&config), layer(512, 16) + layer(CTX, 8));
        assert_eq!(per_rank(&config, 8), bytes(&config) / 8);
    }
    let zaya = family("zaya", 1, json!({"layer_types": ["hybrid"]}));
    assert_eq!(bytes(&zaya), (CTX * 2 * 256 + 2 * (8 + 2) * 128 + 128) * 2);
    assert!(plan(&zaya, 1).notes.iter().any(|note| note.contains("vLLM keeps all of it")));
}

#[test]
fn a_cache_that_is_only_partly_described_is_refused_by_field() {
    let windowed = json!([{"attention": {"n_heads_in_group": 8, "window_length": 64}}]);
    let index_values = json!({"sparse_attention_freq": [1], "sparse_disable_index_value": [0]});
    for (model_type, fields, words) in [
        ("llama", json!({"index_topk": 2048}), "`index_topk` is set"),
        ("llama", json!({"num_kv_shared_layers": 1}), "`num_kv_shared_layers` is set"),
        ("llama", json!({"per_layer_config": {"0": {}}}), "`per_layer_config` is set"),
        ("llama", json!({"layer_types": ["indexed_attention"]}), "\"indexed_attention\""),
        ("deepseek_v32", json!({"index_head_dim": null}), "`index_head_dim` is null"),
        ("deepseek_v32", json!({"index_topk_pattern": ""}), "`index_topk_pattern` has null"),
        ("deepseek_v4", json!({}), "`compress_ratios.0` is missing"),
        ("deepseek_v4", json!({"compress_ratios": [8]}), "`compress_ratios.0` is 8"),
        ("deepseek_v4", json!({"layer_types": ["full_attention"]}), "\"full_attention\""),
        ("gemma4_text", json!({"num_kv_shared_layers": 1}), "`num_kv_shared_layers` is 1"),
        ("gemma4_text", json!({"use_bidirectional_attention": "all"}), "bidirectional"),
        ("gemma4_text", json!({"per_layer_config": {"0": {"skip": 1}}}), "0.skip` is set"),
        ("gemma4_text", json!({"per_layer_config": {"7": {}}}), "`per_layer_config.7`"),
        ("mimo_v2_flash", json!({"hybrid_layer_pattern": ["1"]}), "`hybrid_layer_pattern` has"),
        ("minimax_m3", json!({"sparse_attention_config": index_values}), "index_value`"),
        ("nemotron_h", json!({"sliding_window": 64}), "`sliding_window` is set"),
        ("nemotron_h", json!({}), "`hybrid_override_pattern` is missing"),
        ("nemotron_h", json!({"hybrid_override_pattern": "X"}), "has \"X\""),
        ("nemotron_h", json!({"hybrid_override_pattern": "M*"}), "has 2 layers"),
        ("nemotron-nas", json!({"block_configs": windowed}), "window_length` is set"),
        ("bamba", json!({"attn_layer_indices": [1]}), "`attn_layer_indices` has 1"),
        ("granite_swa", json!({}), "`layer_types` is missing"),
        ("kimi_linear", json!({}), "kda_layers`"),
        ("kimi_linear", json!({"index_topk": 2048}), "`index_topk` is set"),
        ("deepseek_v3", json!({"dsa_config": {"dsa_layers": [1]}}), "`dsa_config` is set"),
        ("deepseek_v2", json!({"rswa_window": 128}), "`rswa_window` is set"),
        ("qwen3", json!({"is_causal": false}), "`is_causal` is false"),
        ("llama", json!({"num_loops": 2}), "`num_loops` is set"),
        ("ouro", json!({"total_ut_steps": 1000}), "`total_ut_steps` is 1000"),
        ("hunyuan_v1_moe", json!({"use_mla": true}), "`use_mla` is set"),
        ("bailing_hybrid", json!({}), "`layer_group_size` does not divide"),
        ("minimax_m1", json!({}), "`attn_type_list` is missing"),
        ("solar_open2", json!({}), "`gqa_layers` is missing"),
    ] {
        assert_says(try_plan(&family(model_type, 1, fields), 1, |_| ()), words);
    }
}
