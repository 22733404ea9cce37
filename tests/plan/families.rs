//! KV sizes and weights, family by family. A factor of `KV` is K and V at two bytes each.

use kvferry::KvAtCtx;
use kvferry::plan::{KvDtype, Model, Options};
use serde_json::{Value, json};

use crate::{assert_says, bare, llama_70b, plan, try_plan, with};

const KV: u64 = 2 * 2;
const CTX: u64 = 32_768;

#[track_caller]
fn assert_bytes(model_type: &str, fields: Value, expected: u64) {
    let config = with(bare(model_type), fields);
    assert_eq!(plan(&config, CTX).kv.bytes, expected, "{config}");
}

#[test]
fn llama_70b_shards_over_its_eight_kv_heads_and_never_wider() {
    for (tp, kv_shards, replication, per_chip_bytes) in
        [(1, 1, 1, 327_680), (4, 4, 1, 81_920), (16, 8, 2, 40_960), (64, 8, 8, 40_960)]
    {
        let kv = try_plan(&llama_70b(), 1, |options| options.tp = tp).unwrap().kv;
        assert_eq!(kv, KvAtCtx { ctx: 1, bytes: 327_680, kv_shards, replication, per_chip_bytes });
    }
}

#[test]
fn deepseek_keeps_one_latent_that_every_rank_holds() {
    let kv = try_plan(&bare("deepseek_v3"), 1, |options| options.tp = 8).unwrap().kv;
    let bytes = 70_272;
    assert_eq!(kv, KvAtCtx { ctx: 1, bytes, kv_shards: 1, replication: 8, per_chip_bytes: bytes });
    assert_bytes("deepseek_v2", json!({"num_hidden_layers": 27}), 27 * (512 + 64) * 2 * CTX);
}

#[test]
fn multi_head_families_are_read_under_their_own_field_names() {
    assert_bytes(
        "gpt2",
        json!({"n_layer": 48, "n_embd": 1600, "n_head": 25}),
        48 * 1600 * KV * CTX,
    );
    assert_bytes("bloom", json!({"n_layer": 70, "n_embed": 14336}), 70 * 14336 * KV * CTX);
    assert_bytes("gpt_neox", json!({"num_key_value_heads": 8}), 44 * 6144 * KV * CTX);
    assert_bytes("opt", json!({}), 12 * 768 * KV * CTX);
    assert_bytes("phi", json!({"num_key_value_heads": null}), 24 * 2048 * KV * CTX);
    assert_bytes("olmo2", json!({}), 32 * 4096 * KV * CTX);
}

#[test]
fn multi_query_switches_decide_the_kv_heads_of_falcon_and_bigcode() {
    assert_bytes("falcon", json!({"num_kv_heads": 71}), 32 * 64 * KV * CTX);
    assert_bytes("falcon", json!({"multi_query": false}), 32 * 71 * 64 * KV * CTX);
    let falcon_40b = json!({
        "num_hidden_layers": 60, "hidden_size": 8192, "num_attention_heads": 128,
        "num_kv_heads": 8, "new_decoder_architecture": true,
    });
    assert_bytes("falcon", falcon_40b, 60 * 8 * 64 * KV * CTX);
    assert_bytes("gpt_bigcode", json!({}), 12 * 64 * KV * CTX);
    assert_bytes("gpt_bigcode", json!({"multi_query": false}), 12 * 768 * KV * CTX);
}

#[test]
fn a_familys_head_size_wins_over_the_quotient() {
    assert_bytes("gemma", json!({}), 28 * 16 * 256 * KV * CTX);
    let small = json!({"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8});
    assert_bytes("qwen3", small.clone(), 32 * 8 * 128 * KV * CTX);
    assert_bytes("qwen3_moe", small, 24 * 8 * 64 * KV * CTX);
    assert_bytes("glm4", json!({}), 40 * 2 * 128 * KV * CTX);
    assert_bytes("mixtral", json!({"head_dim": null}), 32 * 8 * 128 * KV * CTX);
}

#[test]
fn an_absent_window_is_the_default_and_a_null_one_is_no_window() {
    let token = 32 * 8 * 128 * KV;
    assert_bytes("mistral", json!({}), token * 4096);
    assert_bytes("mistral", json!({"sliding_window": null}), token * CTX);
    assert_eq!(plan(&bare("mistral"), 100).kv.bytes, token * 100);
    assert_bytes("phi3", json!({"sliding_window": 2047}), 32 * 3072 * KV * 2047);
    assert_bytes("starcoder2", json!({"sliding_window": 4096}), 30 * 2 * 128 * KV * 4096);
}

#[test]
fn qwen_slides_only_when_switched_on_and_each_family_in_its_own_layers() {
    let on = json!({"use_sliding_window": true, "sliding_window": 1000, "max_window_layers": 21});
    assert_bytes("qwen2", json!({"sliding_window": 1000}), 32 * CTX * 4096 * KV);
    assert_bytes("qwen2", on.clone(), (21 * CTX + 11 * 1000) * 4096 * KV);
    assert_bytes("qwen2_moe", on.clone(), (13 * CTX + 11 * 1000) * 2048 * KV);
    assert_bytes("qwen3_moe", on, 24 * 1000 * 4 * 64 * KV);
}

#[test]
fn interleaved_layers_follow_the_familys_period_unless_they_are_listed() {
    assert_bytes("gemma2", json!({}), (13 * CTX + 13 * 4096) * 4 * 256 * KV);
    assert_bytes("cohere2", json!({}), (10 * CTX + 30 * 4096) * 8192 * KV);
    assert_bytes("gpt_oss", json!({}), (18 * CTX + 18 * 128) * 8 * 64 * KV);
    let types = ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"];
    let listed = json!({"num_hidden_layers": 4, "layer_types": types});
    assert_bytes("gpt_oss", listed, (CTX + 3 * 128) * 8 * 64 * KV);
}

#[test]
fn a_nested_text_config_takes_the_text_models_defaults() {
    let gemma_4b = json!({"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024});
    assert_bytes("gemma3", json!({"text_config": gemma_4b}), (5 * CTX + 29 * 1024) * 4 * 256 * KV);
    let scout = json!({"text_config": {"model_type": "llama4_text", "no_rope_layers": []}});
    assert_bytes("llama4", scout, (12 * CTX + 36 * 8192) * 8 * 128 * KV);
    assert_bytes("any_vision_model", json!({"text_config": llama_70b()}), 327_680 * CTX);
}

#[test]
fn a_language_model_is_found_under_each_name_or_at_the_top() {
    assert_bytes("internvl_chat", json!({"llm_config": llama_70b()}), 327_680 * CTX);
    assert_bytes("deepseek_vl_v2", json!({"language_config": llama_70b()}), 327_680 * CTX);
    assert_eq!(plan(&with(llama_70b(), bare("llava")), 1).kv.bytes, 327_680);
}

#[test]
fn families_outside_transformers_are_read_under_their_own_field_names() {
    let glm = json!({
        "num_layers": 28, "num_attention_heads": 32, "kv_channels": 128,
        "multi_query_attention": true, "multi_query_group_num": 2,
    });
    assert_bytes("chatglm", glm, 28 * 2 * 128 * KV * CTX);
    let dbrx =
        json!({"n_layers": 40, "d_model": 6144, "n_heads": 48, "attn_config": {"kv_n_heads": 8}});
    assert_bytes("dbrx", dbrx, 40 * 8 * 128 * KV * CTX);
    let plain = json!({"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32});
    assert_bytes("baichuan", plain, 32 * 4096 * KV * CTX);
}

#[test]
fn a_folder_with_only_mistrals_params_is_read_from_them() {
    let params = json!({
        "dim": 64, "hidden_dim": 256, "n_layers": 3, "n_heads": 4, "vocab_size": 1000,
        "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16,
        "moe": {"num_experts": 8, "expert_hidden_dim": 32, "first_k_dense_replace": 1},
    });
    let folder = tempfile::tempdir().unwrap();
    let load = || Model::load(folder.path()).unwrap().plan(1, &Options::default()).unwrap();
    std::fs::write(folder.path().join("params.json"), params.to_string()).unwrap();
    let attention = 64 * 4 * 24 + 64 * 40 + 32 * 4 * 32 + 4 * 16 * 64 + 2 * 64;
    let mlps = 3 * 64 * 256 + 2 * (8 * 3 * 64 * 32 + 64 * 8);
    let weights = 3 * attention + mlps + 2 * 1000 * 64 + 64;
    assert_eq!((load().kv.bytes, load().weight_bytes), (3 * 40 * 2, weights * 2));
    assert_says(try_plan(&with(params, json!({"dsa": {"topk": 8}})), 1, |_| ()), "`dsa` is set");

    std::fs::write(folder.path().join("config.json"), llama_70b().to_string()).unwrap();
    assert_eq!(load().model_type, "llama");
}

#[test]
fn experts_follow_the_dense_layers_and_may_be_listed_layer_by_layer() {
    let weights = |fields| {
        let sizes = json!({"num_hidden_layers": 2, "intermediate_size": 100, "num_experts": 8});
        plan(&with(with(bare("hunyuan_v1_moe"), sizes), fields), 1).weight_bytes
    };
    let expert = 3 * 4096 * 100 * 2;
    let usual = weights(json!({}));
    assert_eq!(
        weights(json!({"num_shared_expert": [1, 2], "moe_topk": [2, 2]})),
        usual + 3 * expert
    );
    assert_eq!(weights(json!({"moe_intermediate_size": [100, 200]})), usual + 8 * expert);
    assert_eq!(weights(json!({"first_k_dense_replace": 1})), usual - 7 * expert - 4096 * 8 * 2);
}

#[test]
fn recurrent_layers_keep_a_fixed_state_that_is_split_over_all_ranks() {
    let mamba = 8192 * (4 * 2 + 16 * 4);
    assert_bytes("jamba", json!({}), 4 * 8 * 128 * KV * CTX + 28 * mamba);

    let delta_net = (2 * 16 * 128 + 32 * 128) * 4 * 2 + 32 * 128 * 128 * 4;
    let attention = 12 * 2 * 256 * KV * CTX;
    let kv = try_plan(&bare("qwen3_next"), CTX, |options| options.tp = 4).unwrap().kv;
    assert_eq!(kv.bytes, attention + 36 * delta_net);
    assert_eq!(kv.per_chip_bytes, attention / 2 + 36 * delta_net / 4);
}

#[test]
fn an_unlisted_family_that_states_everything_is_planned_with_a_note() {
    let plan = plan(&with(llama_70b(), bare("internlm2")), 1);
    assert_eq!(plan.kv.bytes, 327_680);
    assert!(plan.weights_estimated && plan.notes[0].contains("not a known family"));
}

#[test]
fn weights_are_within_one_percent_of_published_parameter_counts() {
    let qwen3_30b = json!({"num_hidden_layers": 48, "head_dim": 128});
    let nemotron_h_8b = json!({"hybrid_override_pattern": "M-".repeat(24) + "****"});
    let v2_lite = json!({
        "num_hidden_layers": 27, "hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": null,
        "intermediate_size": 10944, "moe_intermediate_size": 1408, "first_k_dense_replace": 1,
    });
    for (config, billions) in [
        (llama_70b(), 70.6),
        (bare("llama"), 6.74),
        (bare("mixtral"), 46.7),
        (bare("gemma2"), 2.61),
        (bare("gpt2"), 0.124),
        (bare("opt"), 0.125),
        (bare("gpt_neox"), 20.6),
        (bare("starcoder2"), 3.03),
        (bare("phi3"), 3.82),
        (bare("qwen2_moe"), 14.3),
        (bare("qwen3_next"), 80.0),
        (bare("deepseek_v3"), 671.0),
        (bare("gpt_oss"), 116.8),
        (bare("jamba"), 51.6),
        (bare("deepseek_v32"), 671.9),
        (bare("mimo_v2_flash"), 309.0),
        (bare("glm4_moe_lite"), 30.0),
        (bare("longcat_flash"), 560.0),
        (bare("kolibri1"), 78.1),
        (bare("mellum"), 12.15),
        (bare("sarvam_mla"), 106.0),
        (bare("sarvam_moe"), 32.15),
        (bare("zaya"), 8.84),
        (with(bare("nemotron_h"), nemotron_h_8b), 8.1),
        (with(bare("qwen3_moe"), qwen3_30b), 30.5),
        (with(bare("deepseek_v2"), v2_lite), 15.7),
    ] {
        let planned = plan(&config, 1).weight_bytes as f64 / 2e9;
        assert!((planned / billions - 1.0).abs() < 0.01, "{config}: {planned} billion");
    }
}

#[test]
#[ignore = "needs SmolLM2 in .cache/models"]
fn smollm2_is_planned_within_one_percent_of_its_tensors() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/.cache/models/SmolLM2-135M-Instruct");
    let mut options = Options::default();
    options.kv_dtype = KvDtype::F32;
    let plan = Model::load(folder).unwrap().plan(100, &options).unwrap();
    assert_eq!(plan.kv.bytes, 30 * 2 * 3 * 64 * 4 * 100);

    // A safetensors file is the length of its header, the header, and the tensors.
    let file = std::fs::read(format!("{folder}/model.safetensors")).unwrap();
    let tensors = file.len() as u64 - 8 - u64::from_le_bytes(*file.first_chunk().unwrap());
    assert!(plan.weight_bytes.abs_diff(tensors) * 100 < tensors, "{plan:?} against {tensors}");
    assert!(!plan.weights_estimated);
}
