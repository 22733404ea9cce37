//! What each layer keeps for a sequence. Nothing here is guessed: a gap is an error.

use std::ops::RangeInclusive;

use serde_json::Value;

use super::config::Config;
use super::families::{Heads, Layers};
use super::invalid;
use super::json::show;
use kvferry_core::error::{Result, ensure};

// Far above any model, and low enough that no sum of products in the planner overflows a `u128`.
const LAYERS: RangeInclusive<u128> = 1..=4096;
const LAYER_INDEX: RangeInclusive<u128> = 0..=4096;
const SMALL: RangeInclusive<u128> = 1..=1 << 16;
const HIDDEN: RangeInclusive<u128> = 1..=1 << 20;
const TOKENS: RangeInclusive<u128> = 1..=u64::MAX as u128;

/// Fields that, in any family, describe a cache of another shape.
const UNSUPPORTED: [(&str, &str); 7] = [
    ("is_encoder_decoder", "cross-attention depends on the encoder's input"),
    ("add_cross_attention", "cross-attention depends on the encoder's input"),
    ("use_bidirectional_attention", "a bidirectional model keeps none"),
    ("per_layer_config", "layers differ in shape"),
    ("num_kv_shared_layers", "layers share a cache"),
    ("kv_sharing_modes", "layers share a cache"),
    ("index_topk", "sparse attention keeps an index too"),
];

/// In an unlisted family, a field with one of these in its name may change the cache...
const CACHE_WORDS: &str = "attention attn block cache chunk compress conv global head hybrid index \
    key kv latent layer linear local loop mamba query recurrent ssm state swa ut_steps window";
/// ...unless it is one of these, which are understood or harmless.
const UNDERSTOOD: &str = "num_hidden_layers n_layer num_attention_heads n_head num_key_value_heads \
    head_dim kv_lora_rank qk_rope_head_dim qk_nope_head_dim qk_head_dim layer_types use_cache \
    num_local_experts moe_layer_freq mlp_only_layers mlp_layer_types num_nextn_predict_layers \
    max_window_layers attn_implementation _attn_implementation_autoset";
const HARMLESS_ENDINGS: [&str; 6] =
    ["_bias", "_dropout", "_eps", "_epsilon", "_norm", "_multiplier"];

#[derive(Clone, Debug)]
pub(super) struct Cache {
    pub attention_heads: u128,
    pub kv_heads: u128,
    /// The values that one KV head keeps for a token: K and V, or the latent.
    pub head_values: u128,
    pub latent: bool,
    pub layers: Vec<Layer>,
    /// The fields behind `attention_heads` and `kv_heads`, for messages.
    pub head_fields: (String, String),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Layer {
    /// Keeps this many of the latest tokens.
    Attention {
        window: u128,
    },
    Recurrent(State),
}

/// A state whose size does not depend on the context.
#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    pub conv_values: u128,
    pub recurrent_values: u128,
    /// The heads or channels that ranks divide, and the field that gives them.
    pub split: (u128, &'static str),
}

const FULL: Layer = Layer::Attention { window: u128::MAX };

impl Cache {
    pub fn new(config: &Config) -> Result<Self> {
        let latent = config.family.heads == Heads::Latent
            || !config.is_listed() && config.states("kv_lora_rank");
        refuse_other_caches(config, latent)?;
        let layers = layers(config)?;
        let attention_heads = config.required("num_attention_heads", SMALL)?;
        let (kv_heads, kv_field, head_values) = if latent {
            let rank = config.required("kv_lora_rank", SMALL)?;
            (1, "kv_lora_rank", rank + config.required("qk_rope_head_dim", 0..=*SMALL.end())?)
        } else {
            let (kv_heads, field) = kv_heads(config, attention_heads)?;
            (kv_heads, field, 2 * head_dim(config, attention_heads)?)
        };
        let head_fields = (config.name("num_attention_heads"), config.name(kv_field));
        ensure!(
            attention_heads.is_multiple_of(kv_heads),
            InvalidArgument,
            "{} is {kv_heads}: it must divide {}, {attention_heads}",
            head_fields.1,
            head_fields.0
        );
        Ok(Self { attention_heads, kv_heads, head_values, latent, layers, head_fields })
    }

    pub fn notes(&self, config: &Config) -> Vec<String> {
        let mut notes = Vec::from_iter(config.take_defaults());
        if !config.is_listed() {
            let name = &config.model_type;
            notes.push(format!("{name:?} is not a known family: its fields are read as stated"));
        }
        if self.layers.iter().any(|layer| matches!(layer, Layer::Recurrent(_))) {
            notes.push("recurrent state is counted in f32; an engine may keep less".into());
        }
        notes
    }
}

fn refuse_other_caches(config: &Config, latent: bool) -> Result<()> {
    let refusal = |field: &str, why: &str| {
        let (name, field) = (&config.model_type, config.name(field));
        Err(invalid(format!("cannot derive the KV cache of {name:?}: {field} is set, and {why}")))
    };
    for (field, _) in config.fields.iter().filter(|(_, value)| is_set(value)) {
        if let Some((_, why)) = UNSUPPORTED.iter().find(|(name, _)| name == field) {
            return refusal(field, why);
        }
        let understood = config.is_listed()
            || UNDERSTOOD.split(' ').any(|name| name == field)
            || HARMLESS_ENDINGS.iter().any(|ending| field.ends_with(ending))
            || field == "v_head_dim" && latent
            || field.ends_with("sliding_window") && config.states("layer_types")
            || field == "sliding_window"
                && config.fields.get("use_sliding_window") == Some(&Value::Bool(false));
        if !understood && CACHE_WORDS.split(' ').any(|word| field.contains(word)) {
            return refusal(field, "what it means for this `model_type` is not known");
        }
    }
    Ok(())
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

fn kv_heads(config: &Config, heads: u128) -> Result<(u128, &'static str)> {
    let field = match config.family.heads {
        Heads::BigCode if config.flag("multi_query")? => return Ok((1, "multi_query")),
        Heads::Multi | Heads::BigCode => return Ok((heads, "num_attention_heads")),
        Heads::Falcon
            if !config.flag("new_decoder_architecture")? && config.flag("multi_query")? =>
        {
            return Ok((1, "multi_query"));
        }
        Heads::Falcon => "num_kv_heads",
        Heads::Grouped | Heads::Latent => "num_key_value_heads",
    };
    if !config.is_listed() {
        return Ok((config.required(field, SMALL)?, field));
    }
    Ok(config.optional(field, SMALL)?.map_or((heads, "num_attention_heads"), |n| (n, field)))
}

fn head_dim(config: &Config, heads: u128) -> Result<u128> {
    if config.family.heads == Heads::Grouped
        && let Some(dim) = config.optional("head_dim", SMALL)?
    {
        return Ok(dim);
    }
    let hidden = config.required("hidden_size", HIDDEN)?;
    ensure!(
        hidden.is_multiple_of(heads),
        InvalidArgument,
        "{} is {hidden}: with no `head_dim` it must be a multiple of {}, {heads}",
        config.name("hidden_size"),
        config.name("num_attention_heads")
    );
    // Null could mean either the family's head size or the quotient.
    match config.default("head_dim") {
        Some(default) if default != hidden / heads => config.required("head_dim", SMALL),
        _ => Ok(hidden / heads),
    }
}

fn layers(config: &Config) -> Result<Vec<Layer>> {
    let count = config.required("num_hidden_layers", LAYERS)?;
    let Some(types) = per_layer(config, "layer_types", count)? else {
        return (0..count).map(|index| implied_layer(config, index, count)).collect();
    };
    let recurrent = matches!(config.family.layers, Layers::DeltaNet | Layers::Jamba);
    let layer = |kind: &Value| match kind.as_str() {
        Some("full_attention" | "attention") => Ok(FULL),
        Some("sliding_attention") => windowed(config, "sliding_window"),
        Some("chunked_attention") => windowed(config, "attention_chunk_size"),
        Some("linear_attention" | "mamba") if recurrent => state(config),
        _ => Err(invalid(format!(
            "cannot derive the KV cache of {:?}: {} has {}",
            config.model_type,
            config.name("layer_types"),
            show(kind)
        ))),
    };
    types.iter().map(layer).collect()
}

fn implied_layer(config: &Config, index: u128, count: u128) -> Result<Layer> {
    let within = |period: u128| !(index + 1).is_multiple_of(period);
    let has_window = || config.get("sliding_window").map(|window| window.is_some());
    let switched_on = || Ok::<_, crate::Error>(config.flag("use_sliding_window")? && has_window()?);
    let boundary = || config.required("max_window_layers", LAYER_INDEX);
    // Despite its name, `no_rope_layers` has a 1 for each layer with rotary positions.
    let has_rope = || match per_layer(config, "no_rope_layers", count)? {
        Some(flags) => Ok(is_set(&flags[index as usize])),
        None => config.required("no_rope_layer_interval", LAYERS).map(within),
    };
    let slides = match config.family.layers {
        Layers::Full => false,
        Layers::Sliding => has_window()?,
        Layers::Period(period) => within(period),
        Layers::Pattern => within(config.required("sliding_window_pattern", LAYERS)?),
        Layers::Qwen => switched_on()? && index >= boundary()?,
        Layers::Qwen2Moe => switched_on()? && within(2) && index < boundary()?,
        Layers::Qwen3Moe => switched_on()?,
        Layers::SmolLm3 => switched_on()? && !has_rope()?,
        Layers::Llama4 => {
            let chunked = config.get("attention_chunk_size")?.is_some() && has_rope()?;
            return if chunked { windowed(config, "attention_chunk_size") } else { Ok(FULL) };
        }
        Layers::DeltaNet => {
            let linear = within(config.required("full_attention_interval", LAYERS)?);
            return if linear { state(config) } else { Ok(FULL) };
        }
        Layers::Jamba => {
            let period = config.required("attn_layer_period", LAYERS)?;
            let offset = config.required("attn_layer_offset", 0..=period - 1)?;
            return if index % period == offset { Ok(FULL) } else { state(config) };
        }
    };
    if slides { windowed(config, "sliding_window") } else { Ok(FULL) }
}

fn windowed(config: &Config, field: &str) -> Result<Layer> {
    Ok(Layer::Attention { window: config.required(field, TOKENS)? })
}

fn state(config: &Config) -> Result<Layer> {
    let size = |field| config.required(field, SMALL);
    Ok(Layer::Recurrent(if config.family.layers == Layers::Jamba {
        let channels = size("mamba_expand")? * config.required("hidden_size", HIDDEN)?;
        State {
            conv_values: channels * size("mamba_d_conv")?,
            recurrent_values: channels * size("mamba_d_state")?,
            split: (channels, "`mamba_expand` times `hidden_size`"),
        }
    } else {
        let (key_heads, key_dim) = (size("linear_num_key_heads")?, size("linear_key_head_dim")?);
        let values = size("linear_num_value_heads")? * size("linear_value_head_dim")?;
        State {
            conv_values: (2 * key_heads * key_dim + values) * size("linear_conv_kernel_dim")?,
            recurrent_values: values * key_dim,
            split: (key_heads, "`linear_num_key_heads`"),
        }
    }))
}

/// A list with an entry for each layer. Llama 4 writes an empty one for null.
fn per_layer<'a>(config: &'a Config, field: &str, count: u128) -> Result<Option<&'a [Value]>> {
    let Some(list) = config.list(field)?.filter(|list| !list.is_empty()) else { return Ok(None) };
    ensure!(
        list.len() as u128 == count,
        InvalidArgument,
        "{} has {} entries, but {} is {count}",
        config.name(field),
        list.len(),
        config.name("num_hidden_layers")
    );
    Ok(Some(list))
}
