//! Quantized weights, as each tool describes them, in a config or beside it.

use std::fs;

use kvferry::plan::{KvDtype, Model, Options, Plan};
use serde_json::{Value, json};

use crate::{assert_says, bare, llama_70b, plan, with};

// The parameters of Llama 3.1 70B.
const LAYER_ATTENTION: u64 = 8192 * (2 * 8192 + 2 * 1024);
const PROJECTION: u64 = 8192 * 28672;
const ATTENTION: u64 = 80 * LAYER_ATTENTION;
const MLP: u64 = 80 * 3 * PROJECTION;
const HEAD: u64 = 128_256 * 8192;

// The bytes that each format saves on some 16-bit parameters.
const fn fp8(parameters: u64) -> u64 {
    parameters
}
const fn int4(parameters: u64) -> u64 {
    parameters * 3 / 2
}
const fn nvfp4(parameters: u64) -> u64 {
    int4(parameters) - parameters / 16
}
const fn mxfp4(parameters: u64) -> u64 {
    int4(parameters) - parameters / 32
}

fn saved(config: &Value, scheme: &Value) -> u64 {
    let quantized = plan(&with(config.clone(), json!({"quantization_config": scheme})), 1);
    assert!(quantized.weights_estimated);
    plan(config, 1).weight_bytes - quantized.weight_bytes
}

fn load(config: &Value, name: &str, side_file: &str) -> kvferry::Result<Plan> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join(name), side_file).unwrap();
    Model::load(folder.path())?.plan(1, &Options::default())
}

fn group(targets: &[&str], bits: u64) -> Value {
    json!({"targets": targets, "weights": {"num_bits": bits}})
}

#[test]
fn one_format_covers_every_linear_layer_with_its_scales() {
    let all = ATTENTION + MLP;
    let float = json!({"weights": {"num_bits": 4, "type": "float", "group_size": 16}});
    for (scheme, expected) in [
        (json!({"quant_method": "fp8"}), fp8(all)),
        (json!({"quant_method": "awq", "bits": 4}), int4(all)),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": -1}), int4(all)),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": 128}), int4(all) - all / 64),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), nvfp4(all)),
        (json!({"quant_method": "modelopt_fp4"}), nvfp4(all)),
        (json!({"config_groups": {"group_0": float}}), nvfp4(all)),
        (json!({"global_quant_config": {"weight": {"dtype": "fp4"}}}), mxfp4(all)),
        (json!({"load_in_8bit": true}), fp8(all)),
    ] {
        assert_eq!(saved(&llama_70b(), &scheme), expected, "{scheme}");
    }
}

#[test]
fn a_mixture_gives_each_module_its_own_format() {
    let by_regex = json!({"a": group(&["re:.*self_attn.*"], 8), "b": group(&["re:.*mlp.*"], 4)});
    let by_class = json!({"a": group(&["Linear"], 8), "b": group(&["re:.*mlp.*", "lm_head"], 4)});
    let by_module = json!({
        "model.layers.1.self_attn": {"quant_algo": "FP8"},
        "model.layers.1.mlp.up_proj": {"quant_algo": "W4A16_NVFP4"},
    });
    let exceptions = json!({"-:.*attn.*": {}, "+:.*down_proj": {"bits": 8}});
    for (scheme, expected) in [
        (json!({"config_groups": by_regex}), fp8(ATTENTION) + int4(MLP)),
        (json!({"config_groups": by_class}), fp8(ATTENTION) + int4(MLP + HEAD)),
        (json!({"quantized_layers": by_module}), fp8(LAYER_ATTENTION) + nvfp4(PROJECTION)),
        (json!({"bits": 4, "dynamic": exceptions}), fp8(MLP / 3) + int4(MLP / 3 * 2)),
    ] {
        assert_eq!(saved(&llama_70b(), &scheme), expected, "{scheme}");
    }
}

#[test]
fn a_skipped_module_is_matched_by_whole_parts_of_its_path() {
    let layer = LAYER_ATTENTION + 3 * PROJECTION;
    for (name, skipped) in [
        ("self_attn", ATTENTION),
        ("model.layers.*.self_attn", ATTENTION),
        ("model.layers.1", layer),
        ("model.layers.1.*", layer),
        ("model.layers.1*", 11 * layer),
        ("model.language_model.layers.7.self_attn*", LAYER_ATTENTION),
        ("language_model.model.layers.7.mlp.down_proj", PROJECTION),
        (r"re:.*mlp\.(gate|up)_proj$", MLP / 3 * 2),
        ("model.layers.0.mlp.gate", 0),
        ("mtp.layers.0*", 0),
        ("vision_tower.encoder.layers.0.self_attn.q_proj", 0),
    ] {
        let scheme = json!({"quant_method": "fp8", "modules_to_not_convert": [name]});
        assert_eq!(saved(&llama_70b(), &scheme), fp8(ATTENTION + MLP - skipped), "{name}");
    }
}

#[test]
fn experts_are_told_from_the_mlps_around_them() {
    let gpt_oss = json!({"quant_method": "mxfp4"});
    assert_eq!(saved(&bare("gpt_oss"), &gpt_oss), mxfp4(36 * 128 * 3 * 2880 * 2880));

    let ignore = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"];
    let kimi = json!({"config_groups": {"a": group(&["Linear"], 4)}, "ignore": ignore});
    assert_eq!(saved(&bare("deepseek_v3"), &kimi), int4(58 * 256 * 3 * 7168 * 2048));

    let experts = json!({"enable_moe_block": true, "num_experts": 8, "moe_intermediate_size": 64});
    let gemma = json!({"quant_algo": "NVFP4", "ignore": ["*.mlp*", "*.self_attn*"]});
    assert_eq!(saved(&with(bare("gemma4_text"), experts), &gemma), nvfp4(30 * 8 * 3 * 2304 * 64));
}

#[test]
fn deepseek_v4s_experts_are_narrower_than_its_fp8() {
    let config = with(bare("deepseek_v4"), json!({"num_hidden_layers": 1, "compress_ratios": [0]}));
    let experts = 256 * 3 * 4096 * 2048;
    let rest = saved(&config, &json!({"quant_method": "fp8"})) - fp8(experts);
    let own = with(config.clone(), json!({"expert_dtype": "fp4"}));
    assert_eq!(saved(&own, &json!({"quant_method": "fp8"})), rest + mxfp4(experts));
    let requantized = json!({
        "quant_method": "fp8", "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head"],
        "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}},
    });
    assert_eq!(saved(&own, &requantized), rest + nvfp4(experts));
}

#[test]
fn a_scheme_that_is_not_understood_is_ignored_with_a_note_that_says_why() {
    for (scheme, why) in [
        (json!("unheard of"), "no format"),
        (json!({"quant_method": "awq", "bits": "four"}), "no format"),
        (json!({"quant_method": "fp8", "ignore": "lm_head"}), "`ignore` is not a list"),
        (json!({"quant_method": "fp8", "ignore": ["re:(?!x)"]}), "re:(?!x)"),
        (json!({"quantized_layers": {"mlp": {"quant_algo": "NEW"}}}), "NEW"),
    ] {
        assert_eq!(saved(&llama_70b(), &scheme), 0);
        let notes = plan(&with(llama_70b(), json!({"quantization_config": scheme})), 1).notes;
        assert!(notes[0].contains("is ignored") && notes[0].contains(why), "{notes:?}");
    }
}

#[test]
fn a_side_file_serves_where_the_config_gives_no_format() {
    let whole = plan(&llama_70b(), 1).weight_bytes;
    let modelopt = r#"{"quantization": {"quant_algo": "FP8", "exclude_modules": ["self_attn"]}}"#;
    let stating =
        |method| with(llama_70b(), json!({"quantization_config": {"quant_method": method}}));
    for (config, name, text, expected) in [
        (llama_70b(), "hf_quant_config.json", modelopt, fp8(MLP)),
        (stating("modelopt"), "hf_quant_config.json", modelopt, fp8(MLP)),
        (stating("fp8"), "hf_quant_config.json", modelopt, fp8(ATTENTION + MLP)),
        (llama_70b(), "quantize_config.json", "\u{feff}{\"bits\": 4}\r\n", int4(ATTENTION + MLP)),
        (llama_70b(), "quant_config.json", r#"{"w_bit": 4}"#, int4(ATTENTION + MLP)),
    ] {
        let plan = load(&config, name, text).unwrap();
        assert_eq!((whole - plan.weight_bytes, plan.weights_estimated), (expected, true), "{name}");
    }
}

#[test]
fn a_side_file_belongs_only_to_the_config_json_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("quantize_config.json"), r#"{"bits": 4}"#).unwrap();
    for (name, quantized) in [("config.json", true), ("llama.json", false)] {
        fs::write(folder.path().join(name), llama_70b().to_string()).unwrap();
        let plan = Model::load(folder.path().join(name)).unwrap().plan(1, &Options::default());
        assert_eq!(plan.unwrap().weights_estimated, quantized);
    }
}

#[test]
fn a_side_file_that_cannot_be_read_is_an_error_that_names_it() {
    for text in ["", r#"{"quantization": {"#, "[]"] {
        assert_says(load(&llama_70b(), "hf_quant_config.json", text), "hf_quant_config.json");
    }
}

#[test]
fn a_checkpoints_wish_for_an_fp8_cache_is_noted_and_not_assumed() {
    let scheme = json!({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"});
    let config = with(llama_70b(), json!({"quantization_config": scheme}));
    for (kv_dtype, bytes, noted) in [(KvDtype::Bf16, 327_680, true), (KvDtype::Fp8, 163_840, false)]
    {
        let plan = crate::try_plan(&config, 1, |options| options.kv_dtype = kv_dtype).unwrap();
        let has_note = plan.notes.iter().any(|note| note.contains("asks for an fp8 cache"));
        assert_eq!((plan.kv.bytes, has_note), (bytes, noted));
    }
}
