//! Configs and options that are wrong, incomplete, or saved in another way.

use kvferry::plan::{Model, Options};
use serde_json::{Value, json};

use crate::{assert_says, bare, llama_70b, plan, try_plan, with};

#[test]
fn an_absurd_field_that_the_cache_needs_is_named() {
    let values =
        [json!(0), json!(-8), json!(8.5), json!("8"), json!([8]), json!(1e30), json!(true)];
    for field in ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"]
    {
        for value in &values {
            assert_says(try_plan(&with(llama_70b(), json!({field: value})), 1, |_| ()), field);
        }
    }
}

#[test]
fn a_cache_that_cannot_be_derived_is_refused_by_field() {
    let unlisted = |fields| with(with(llama_70b(), bare("novel")), fields);
    let family = |name, fields| with(bare(name), fields);
    for (config, words) in [
        (json!({"hidden_size": 8}), "`model_type` is missing"),
        (bare("novel"), "`num_hidden_layers` is missing"),
        (bare("gemma3"), "`text_config` is missing"),
        (unlisted(json!({"num_key_value_heads": null})), "`num_key_value_heads` is null"),
        (unlisted(json!({"sliding_window": 512})), "`sliding_window` is set"),
        (unlisted(json!({"mamba_d_state": 16})), "`mamba_d_state` is set"),
        (family("t5", json!({"is_encoder_decoder": true})), "`is_encoder_decoder`"),
        (family("llama", json!({"num_key_value_heads": 5})), "`num_key_value_heads` is 5"),
        (family("llama", json!({"hidden_size": 4097})), "`hidden_size` is 4097"),
        (family("gemma", json!({"head_dim": null})), "`head_dim` is null"),
        (family("gemma2", json!({"sliding_window": null})), "`sliding_window` is null"),
        (family("gemma2", json!({"layer_types": ["full_attention"]})), "has 1 entries"),
        (family("qwen3", json!({"layer_types": vec!["conv"; 32]})), "`layer_types` has \"conv\""),
        (family("gpt2", json!({"n_layer": 2, "num_hidden_layers": 3})), "`n_layer`"),
        (family("gemma3", json!({"text_config": {"head_dim": 0}})), "`text_config.head_dim`"),
    ] {
        assert_says(try_plan(&config, 1, |_| ()), words);
    }
}

#[test]
fn a_gap_in_the_weights_makes_them_an_estimate_and_leaves_the_cache_exact() {
    for field in ["intermediate_size", "vocab_size", "torch_dtype"] {
        let mut absent = llama_70b();
        absent.as_object_mut().unwrap().remove(field);
        let spoilt = |value| with(llama_70b(), json!({field: value}));
        for config in [absent, spoilt(Value::Null), spoilt(json!(0)), spoilt(json!("big"))] {
            let plan = plan(&config, 1);
            assert_eq!((plan.kv.bytes, plan.weights_estimated), (327_680, true));
            assert!(plan.notes[0].contains(field.trim_start_matches("torch_")), "{:?}", plan.notes);
        }
    }
}

#[test]
fn defaults_and_contexts_beyond_the_model_are_noted() {
    assert!(plan(&bare("mistral"), 1).notes[0].contains("`sliding_window` = 4096"));
    assert!(plan(&llama_70b(), 131_073).notes[0].contains("`max_position_embeddings`"));
}

#[test]
fn options_that_do_not_fit_or_overflow_are_refused() {
    let llama = llama_70b();
    assert_says(try_plan(&llama, 1, |o| o.tp = 3), "[1, 2, 4, 8, 16, 32, 64]");
    assert_says(try_plan(&llama, 1, |o| o.tp = 128), "`num_attention_heads`, 64");
    assert_says(try_plan(&bare("starcoder2"), 1, |o| o.tp = 3), "`num_key_value_heads`");
    assert_says(try_plan(&llama, 1, |o| o.tp = 0), "tp is 0");
    assert_says(try_plan(&llama, 1, |o| o.pp = 81), "`num_hidden_layers`, 80");
    assert_says(try_plan(&llama, 0, |_| ()), "ctx is 0");
    assert_says(try_plan(&llama, 1, |o| o.link_gbps = f64::NAN), "link speed");
    assert_says(try_plan(&llama, u64::MAX, |_| ()), "ctx 18446744073709551615 overflows");
    assert_says(try_plan(&llama, 1, |o| o.batch = u64::MAX), "batch");
}

#[test]
fn a_config_as_python_or_windows_saves_it_reads_the_same() {
    let clean = serde_json::to_string_pretty(&llama_70b()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    for text in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace("8192", "8192.0"),
        clean.replace("llama", "LLaMA"),
        clean.replacen('{', r#"{"time_step_limit": [-Infinity, Infinity, NaN],"#, 1),
    ] {
        std::fs::write(folder.path().join("config.json"), text).unwrap();
        let read = Model::load(folder.path()).unwrap().plan(9, &Options::default());
        assert_eq!(read, Ok(plan(&llama_70b(), 9)));
    }
    assert_says(Model::from_json(r#"{"model_type": "llama", "head_dim": NaN}"#), "`head_dim`");
}

#[test]
fn a_quantizations_numbers_may_be_written_as_text() {
    let weights =
        |scheme| plan(&with(llama_70b(), json!({"quantization_config": scheme})), 1).weight_bytes;
    let numbers = weights(json!({"bits": 4, "group_size": 128}));
    assert_eq!(weights(json!({"bits": "4", "group_size": "128"})), numbers);
    assert!(numbers < plan(&llama_70b(), 1).weight_bytes / 3);
}

#[test]
fn a_file_that_is_no_config_is_refused() {
    assert_says(Model::load(tempfile::tempdir().unwrap().path()), "config.json");
    assert_says(Model::from_json("{\n\"model_type\" \"llama\"}"), "line 2");
    assert_says(Model::from_json("[]"), "not a JSON object");
    assert_says(Model::from_json(&"[".repeat(1 << 20)), "nested");
    assert_says(Model::from_json(&" ".repeat(17 << 20)), "too large");
}

#[test]
fn no_mixture_of_extreme_fields_panics() {
    let families = "llama gpt2 falcon gemma3_text deepseek_v3 jamba qwen3_next llama4_text novel \
        deepseek_v32 gemma4_text gemma3n_text mimo_v2_flash falcon_h1 mamba2 lfm2 glm5_next_text \
        qwen4_exp_text step3p5 granitemoehybrid bailing_hybrid inkling_text zaya longcat_flash mamba \
        hy_v4_flash hunyuan_v1_moe";
    let fields = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim \
        intermediate_size vocab_size num_experts num_experts_per_tok n_shared_experts q_lora_rank \
        moe_intermediate_size kv_lora_rank sliding_window sliding_window_pattern mamba_expand \
        mamba_d_state attn_layer_period expert_layer_period decoder_sparse_step no_rope_layers \
        linear_num_value_heads linear_value_head_dim interleave_moe_layer_step quantization_config \
        index_head_dim index_n_heads index_topk_freq index_kpool indexer_compress_ratio n_groups \
        num_kv_shared_layers global_head_dim v_head_dim mamba_num_heads mamba_head_dim hc_count \
        ssm_state_size moe_latent_size block_multiple_of hidden_size_per_layer_input hc_lowrank \
        linear_num_heads linear_head_dim per_layer_config indexer_types index_topk_pattern \
        layer_group_size short_conv_kernel_size cca_time0 num_layers swa_num_key_value_heads";
    let [families, fields] = [families, fields].map(|text| Vec::from_iter(text.split(' ')));
    let sizes = [0, 1, 2, 64, 1 << 16, 1 << 24, u64::MAX];
    let mut random = fastrand::Rng::with_seed(1);
    let mut planned = 0;
    for _ in 0..1500 {
        let mut config = bare(random.choice(&families).unwrap());
        for _ in 0..random.usize(..8) {
            config[random.choice(&fields).unwrap()] = random.choice(sizes).into();
        }
        let [ctx, batch] = [(); 2].map(|()| *random.choice(&sizes[1..]).unwrap());
        let (tp, pp) = (random.u32(1..3), random.u32(1..4));
        if let Ok(plan) = try_plan(&config, ctx, |o| (o.batch, o.tp, o.pp) = (batch, tp, pp)) {
            assert!(plan.kv.per_chip_bytes <= plan.kv.bytes, "{config}");
            planned += 1;
        }
    }
    assert!(planned > 150, "only {planned} configs reached the arithmetic");
}
