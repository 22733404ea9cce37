//! The planner, against figures worked out by hand from each architecture.

mod bad_input;
mod caches;
mod families;
mod memory;
mod quantization;

use kvferry::plan::{Model, Options, Plan};
use serde_json::{Value, json};

fn llama_70b() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192,
        "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28672,
        "vocab_size": 128256, "max_position_embeddings": 131072, "torch_dtype": "bfloat16",
    })
}

/// A config that leaves everything to transformers' defaults.
fn bare(model_type: &str) -> Value {
    json!({"model_type": model_type})
}

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn try_plan(config: &Value, ctx: u64, set: impl FnOnce(&mut Options)) -> kvferry::Result<Plan> {
    let mut options = Options::default();
    set(&mut options);
    Model::from_json(&config.to_string())?.plan(ctx, &options)
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: kvferry::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

fn plan(config: &Value, ctx: u64) -> Plan {
    try_plan(config, ctx, |_| ()).unwrap()
}
