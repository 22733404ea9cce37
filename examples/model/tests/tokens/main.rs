//! SmolLM2 gives the same tokens whether its KV cache stays in one process or moves between two.

mod conversation;
mod runs;

use std::fs;

use kvferry::plan::{KvDtype, Model, Options};
use serde_json::{Value, json};

use runs::Prompt::{self, Capital, Long, Medium, Story};
use runs::{Workers, compare, model_dir, number, run_on_files, split, split_through};

/// Equal tokens could hide a few wrong values, so the two caches must be equal to the last bit too.
#[track_caller]
fn assert_all_was_pulled(prompt: Prompt, answer: &Value) {
    let reference = prompt.reference();
    assert_eq!(answer["tokens"], reference["tokens"]);
    assert_eq!(answer["kv_sha256"], reference["kv_sha256"]);
    assert_eq!(answer["computed_tokens"], 0);
    assert_eq!(answer["moved"]["tokens"], reference["prompt_tokens"]);
    assert_eq!([&answer["moved"]["path"], &answer["moved"]["transport"]], ["staged", "tcp"]);
}

fn planned_kv_bytes(tokens: u64) -> u64 {
    let mut options = Options::default();
    options.kv_dtype = KvDtype::F32;
    Model::load(model_dir()).unwrap().plan(tokens, &options).unwrap().kv.bytes
}

#[test]
fn one_process_answers_correctly_also_from_a_thousand_tokens_back() {
    assert_eq!(Capital.reference()["text"], "The capital of France is Paris.");
    let long = Long.reference();
    assert!(number(&long["prompt_tokens"]) > 1000, "{long}");
    assert_eq!(long["computed_tokens"], long["prompt_tokens"]);
    assert!(long["text"].as_str().unwrap().contains("Marlow"), "{long}");
}

#[test]
fn two_workers_give_the_tokens_of_one_process_and_move_the_planned_bytes() {
    let prompts = [Capital, Long, Story];
    for (prompt, answer) in prompts.into_iter().zip(split(&prompts, "", "")) {
        assert_all_was_pulled(prompt, &answer);
        assert!(compare(prompt, &answer).status.success());
        assert_eq!(answer["moved"]["bytes"], planned_kv_bytes(number(&answer["prompt_tokens"])));
    }
}

#[test]
fn the_comparison_fails_when_the_transfer_is_left_out() {
    let answer = &split(&[Capital], "", "--no-transfer")[0];
    assert_eq!(answer["moved"]["bytes"], 0);
    let comparison = compare(Capital, answer);
    assert_eq!(comparison.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&comparison.stderr).contains("the tokens differ"));
}

#[test]
fn blocks_of_16_tokens_become_blocks_of_128() {
    assert_all_was_pulled(Medium, &split(&[Medium], "--block-size 16", "--block-size 128")[0]);
}

#[test]
fn a_head_major_cache_becomes_token_major() {
    let answer = &split(&[Medium], "--layout head-major", "--layout token-major")[0];
    assert_all_was_pulled(Medium, answer);
}

#[test]
#[ignore = "needs a GPU"]
fn a_cache_in_gpu_memory_moves_through_device_rings_and_gives_the_same_tokens() {
    let prefill = "--memory device --block-size 16 --layout head-major";
    let decode = "--memory device --block-size 64 --layout token-major";
    assert_all_was_pulled(Medium, &split_through("device", &[Medium], prefill, decode)[0]);
}

#[test]
fn the_demo_names_the_rings_that_moved_bytes_and_the_cause_of_a_fallback() {
    let status = |device: u64, pinned_host: u64, fallback: Value| {
        json!({
            "moved_through": {"device": device, "pinned_host": pinned_host, "host": 0},
            "worker_details": [{"rings": [{"fallback": fallback}]}],
        })
    };
    let device = status(4096, 0, Value::Null);
    let pinned = status(0, 4096, json!({"cause": "why", "detail": "in full"}));
    let report = |decode| String::from_utf8(run_on_files("rings", &device, decode).stdout).unwrap();
    assert_eq!(report(&device), "Rings:    device rings carried the cache, in both agents\n");
    assert_eq!(
        report(&pinned),
        "Rings:    device rings carried the cache in prefill's agent, and pinned host rings in decode's\n\
         Fallback: decode's agent used host memory (why): in full\n"
    );
}

#[test]
fn a_prefix_hit_that_ends_inside_a_block_pulls_only_the_rest() {
    let answer = &split(&[Medium], "--block-size 16", "--block-size 32 --prefix-hit 100")[0];
    let reference = Medium.reference();
    assert_eq!(answer["tokens"], reference["tokens"]);
    assert_eq!(answer["kv_sha256"], reference["kv_sha256"]);
    assert_eq!(answer["computed_tokens"], 100);
    assert_eq!(answer["moved"]["bytes"], planned_kv_bytes(number(&answer["prompt_tokens"]) - 100));
}

#[test]
fn a_prefill_streamed_in_chunks_gives_the_same_tokens() {
    let answer = &split(&[Medium], "--stream", "--block-size 64 --layout token-major")[0];
    assert!(number(&answer["prompt_tokens"]) > 200, "the prompt must span three chunks");
    assert_all_was_pulled(Medium, answer);
}

#[test]
fn a_ticket_routed_with_another_prompt_is_refused_and_prefill_does_not_wait_for_its_lease() {
    let workers = Workers::start(&[Capital], "", "");
    let answers = workers.route(|message| {
        if let Some(prompt) = message.get_mut("prompt") {
            prompt[30] = (number(&prompt[30]) + 1).into();
        }
    });
    assert!(answers.is_empty(), "{answers:?}");
    for (worker, cause) in [(&workers.decode, "fingerprint"), (&workers.prefill, "Declined")] {
        assert_eq!(worker.wait_for_exit().code(), Some(1));
        assert!(worker.log().contains(cause));
    }
}

#[test]
fn the_planned_weights_are_within_one_percent_of_the_tensors() {
    // A safetensors file is the length of its header, the header, and then nothing but tensors.
    let file = fs::read(model_dir().join("model.safetensors")).unwrap();
    let (header, rest) = file.split_first_chunk().unwrap();
    let tensors = rest.len() as u64 - u64::from_le_bytes(*header);

    let plan = Model::load(model_dir()).unwrap().plan(1, &Options::default()).unwrap();
    assert!(
        plan.weight_bytes.abs_diff(tensors) <= tensors / 100,
        "{} of {tensors}",
        plan.weight_bytes
    );
}
