//! The memory formulas, on Llama 3.1 70B.

use kvferry::plan::KvDtype;
use kvferry::{MemoryRequirements, plan::parse_tokens};
use serde_json::json;

use crate::{bare, llama_70b, try_plan, with};

// As released, and written out so that a change to the agent's rings cannot change a plan unseen.
const GPU_RINGS: u64 = 1280 << 20;
const HOST_RINGS: u64 = 288 << 20;
const TABLE: u64 = 128_256 * 8192 * 2;

#[test]
fn a_rank_holds_its_share_of_weights_and_kv_with_rings_and_activations_on_top() {
    let plan = try_plan(&llama_70b(), 32_768, |o| (o.tp, o.batch) = (16, 4)).unwrap();
    // Q, O and the MLP split 16 ways, K and V only 8, and the two norms not at all.
    let layer = 8192 * ((2 * 8192 + 3 * 28672) / 16 + 2 * 128 + 2) * 2;
    let kv_cache_memory = 40_960 * 32_768 * 4;
    let gpu_memory = kv_cache_memory + 80 * layer + 2 * TABLE / 16 + 8192 * 2 + GPU_RINGS;
    let activations = 8192 * (2 * 8192 + (4 * 8192 + 3 * 28672) / 16) * 2 + 4 * 128_256 * 4;
    let (cpu_memory, peak_memory) = (HOST_RINGS + TABLE, gpu_memory + activations);
    assert_eq!(
        plan.memory,
        MemoryRequirements { gpu_memory, cpu_memory, kv_cache_memory, peak_memory }
    );
    assert_eq!((plan.weights_estimated, plan.notes), (false, vec![]));
}

#[test]
fn each_gpu_keeps_free_what_one_worker_and_the_agents_context_take_whatever_the_deployment() {
    for (tp, pp, batch) in [(1, 1, 1), (8, 2, 64)] {
        let plan = try_plan(&llama_70b(), 4096, |o| (o.tp, o.pp, o.batch) = (tp, pp, batch));
        assert_eq!(json!(plan.unwrap())["gpu_reserve_bytes"], (128 + 640) << 20);
    }
}

#[test]
fn a_pipeline_is_sized_by_its_fullest_stage() {
    let plan = try_plan(&llama_70b(), 1, |options| options.pp = 3).unwrap();
    assert_eq!((plan.kv.bytes, plan.kv.per_chip_bytes), (327_680, 27 * 4096));
    let layer = 8192 * (2 * 8192 + 3 * 28672 + 2 * 1024 + 2) * 2;
    assert_eq!(plan.memory.gpu_memory, 27 * (layer + 4096) + TABLE + 8192 * 2 + GPU_RINGS);

    // The second stage has two full layers, and the first only windows of 128.
    let types = ["sliding_attention", "sliding_attention", "full_attention", "full_attention"];
    let uneven = with(bare("gpt_oss"), json!({"num_hidden_layers": 4, "layer_types": types}));
    let kv = try_plan(&uneven, 1000, |options| options.pp = 2).unwrap().kv;
    assert_eq!(kv.per_chip_bytes, 2 * 1000 * 2048);
}

#[test]
fn the_sequences_that_fit_are_the_largest_batch_within_the_gpu() {
    let at = |tp, batch| try_plan(&llama_70b(), 32_768, |o| (o.tp, o.batch) = (tp, batch)).unwrap();
    let fit = at(8, 1).sequences_that_fit;
    assert!(at(8, fit).memory.peak_memory <= 80_000_000_000);
    assert!(at(8, fit + 1).memory.peak_memory > 80_000_000_000);
    assert_eq!(at(1, 1).sequences_that_fit, 0);
}

#[test]
fn a_transfer_takes_the_fullest_ranks_bytes_over_its_link() {
    let plan = try_plan(&llama_70b(), 1000, |o| (o.tp, o.link_gbps) = (8, 100.0)).unwrap();
    assert!((plan.transfer_seconds - 40_960_000.0 / 12.5e9).abs() < 1e-12);
}

#[test]
fn the_kv_type_scales_the_cache() {
    for (name, bytes) in [("fp8_e4m3", 163_840), ("FP16", 327_680), ("float32", 655_360)] {
        let plan = try_plan(&llama_70b(), 1, |o| o.kv_dtype = name.parse().unwrap()).unwrap();
        assert_eq!(plan.kv.bytes, bytes);
    }
    assert!("int3".parse::<KvDtype>().unwrap_err().to_string().contains("f32, bf16, f16 or fp8"));
}

#[test]
fn context_lengths_take_binary_suffixes() {
    for (text, tokens) in [("4096", 4096), ("32k", 32_768), (" 128 K", 131_072), ("1M", 1 << 20)] {
        assert_eq!(parse_tokens(text), Ok(tokens));
    }
    for text in ["", "k", "0", "-1", "1.5k", "32,768", "32kb", "18014398509481984k"] {
        assert!(parse_tokens(text).is_err(), "{text}");
    }
}
