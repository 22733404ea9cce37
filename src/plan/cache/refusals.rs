//! Refuses a config whose fields describe a cache that its family's rules would misread.

use serde_json::Value;

use crate::plan::config::Config;
use crate::plan::families::{Heads, Index, Layers};
use kvferry_core::error::Result;

/// In an unlisted family, a field with one of these in its name may change the cache...
const CACHE_WORDS: &str = "attention attn block cache chunk compress conv global head hybrid index \
    key kv latent layer linear local loop mamba query recurrent ssm state swa ut_steps window";
/// ...unless it is one of these, which are understood or harmless.
const UNDERSTOOD: &str = "num_hidden_layers n_layer num_attention_heads n_head num_key_value_heads \
    head_dim kv_lora_rank qk_rope_head_dim qk_nope_head_dim qk_head_dim layer_types use_cache \
    num_local_experts moe_layer_freq mlp_only_layers mlp_layer_types num_nextn_predict_layers \
    max_window_layers attn_implementation _attn_implementation _attn_implementation_autoset \
    compression_config num_dense_layers";
const HARMLESS_ENDINGS: [&str; 6] =
    ["_bias", "_dropout", "_eps", "_epsilon", "_norm", "_multiplier"];

pub(super) fn check(config: &Config) -> Result<()> {
    if config.fields.get("is_causal") == Some(&Value::Bool(false)) {
        return Err(config.refusal("is_causal", "is false, and a bidirectional model keeps none"));
    }
    for (field, value) in config.fields.iter().filter(|(_, value)| is_set(value)) {
        let unknown = !config.is_listed() && may_change_the_cache(config, field);
        let why = unsupported(config, field, value)
            .or(unknown.then_some("what it means for this `model_type` is not known"));
        if let Some(why) = why {
            return Err(config.refusal(field, &format!("is set, and {why}")));
        }
    }
    Ok(())
}

/// Why this field describes a cache of another shape than the family has, if it does.
fn unsupported(config: &Config, field: &str, value: &Value) -> Option<&'static str> {
    const INDEX: &str = "sparse attention keeps an index too";
    let family = config.family;
    let (why, handled) = match field {
        "is_encoder_decoder" | "add_cross_attention" | "cross_attention_layers" => {
            ("cross-attention depends on the encoder's input", false)
        }
        "use_bidirectional_attention" => ("a bidirectional model keeps none", value == "vision"),
        "per_layer_config" => {
            ("layers differ in shape", matches!(family.heads, Heads::Gemma4 | Heads::Step))
        }
        "block_configs" => ("layers differ in shape", family.heads == Heads::Nas),
        "num_kv_shared_layers" => {
            ("layers share a cache", matches!(family.layers, Layers::Gemma3n | Layers::Gemma4))
        }
        "kv_source_layer_ids" => {
            ("layers share a cache", family.index == Some(Index::SharedCompressed))
        }
        "kv_sharing_modes" | "kv_source_layers" | "use_cla" => ("layers share a cache", false),
        "compress_ratios" => ("the cache is compressed", family.layers == Layers::Compressed),
        "index_topk" => (INDEX, family.index.is_some_and(|index| index != Index::Kimi)),
        "dsa_config" => (INDEX, family.index == Some(Index::Kimi)),
        "rswa_window" => ("the cache depends on where the prompt ends", false),
        "dsa" => (INDEX, false),
        "use_mla" => {
            let described = !config.is_listed() && config.states("kv_lora_rank");
            ("the cache is a latent", family.heads == Heads::Latent || described)
        }
        "num_loops" | "total_ut_steps" => {
            ("layers run more than once", family.layers == Layers::Looped || value == 1)
        }
        "sliding_window" => {
            let differ = matches!(family.layers, Layers::NemotronH | Layers::Lightning)
                || config.model_type == "mistral_large_3";
            ("engines differ in what they keep", !differ)
        }
        "index_kpool" => ("the index is pooled", family.index == Some(Index::Pooled)),
        _ => return None,
    };
    (!handled).then_some(why)
}

fn may_change_the_cache(config: &Config, field: &str) -> bool {
    let understood = UNDERSTOOD.split(' ').any(|name| name == field)
        || HARMLESS_ENDINGS.iter().any(|ending| field.ends_with(ending))
        || field == "v_head_dim" && config.states("kv_lora_rank")
        || field.ends_with("sliding_window") && config.states("layer_types")
        || field == "sliding_window"
            && config.fields.get("use_sliding_window") == Some(&Value::Bool(false));
    !understood && CACHE_WORDS.split(' ').any(|word| field.contains(word))
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(set) => *set,
        Value::Number(_) => *value != 0,
        Value::String(_) => true,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}
