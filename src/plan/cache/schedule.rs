//! Which kind each layer is: from `layer_types`, or else by its family's own rule.

use serde_json::Value;

use super::{LAYER_INDEX, LAYERS, PASSES, TOKENS};
use crate::plan::config::Config;
use crate::plan::families::{Heads, Index, Layers};
use crate::plan::invalid;
use crate::plan::json::show;
use kvferry_core::error::{Result, ensure};

#[derive(Clone, Copy, Debug)]
pub(super) struct Kind {
    pub attention: Option<Span>,
    pub recurrent: bool,
    pub block: Block,
}

/// The tokens that an attention layer keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Span {
    All,
    /// All, and the layer is marked as one with sparse attention.
    Indexed,
    /// This many of the latest.
    Window(u128),
    /// A window, and one entry for each `ratio` tokens.
    Compressed {
        window: u128,
        ratio: u128,
    },
}

/// A layer's feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::plan) enum Block {
    /// Whatever the family's rule gives.
    Usual,
    Dense,
    Experts,
    Absent,
}

const FULL: Kind = attention(Span::All);
const RECURRENT: Kind = Kind { attention: None, recurrent: true, block: Block::Usual };
const STATELESS: Kind = Kind { attention: None, recurrent: false, block: Block::Usual };

const fn attention(span: Span) -> Kind {
    Kind { attention: Some(span), recurrent: false, block: Block::Usual }
}

pub(super) fn kinds(config: &Config) -> Result<Vec<Kind>> {
    if config.family.layers == Layers::NemotronH {
        return nemotron_h(config);
    }
    let doubled = config.family.layers == Layers::Doubled;
    let count =
        config.required(if doubled { "num_layers" } else { "num_hidden_layers" }, LAYERS)?;
    let count = count as usize;
    let mut kinds: Vec<_> = match config.per_layer("layer_types", count)? {
        Some(types) => types.iter().map(|name| named(config, name)).collect::<Result<_>>()?,
        None => (0..count).map(|index| implied(config, index, count)).collect::<Result<_>>()?,
    };
    if config.family.layers == Layers::Gemma4 {
        kinds[count - 1] = FULL;
    }
    Ok(kinds)
}

/// How many times a token passes through each layer's attention. Each pass has a cache of its own.
pub(super) fn passes(config: &Config) -> Result<usize> {
    Ok(match config.family.layers {
        Layers::Looped => config.required("num_loops", PASSES)? as usize,
        Layers::Doubled => 2,
        _ => 1,
    })
}

fn named(config: &Config, name: &Value) -> Result<Kind> {
    let family = config.family;
    let compresses = family.index == Some(Index::Compressed);
    let rate = |usual| {
        let field = format!("compress_rates.{}", name.as_str().unwrap_or_default());
        compressed(config, config.optional(&field, usual..=usual)?.unwrap_or(usual))
    };
    // The usual names would leave out a part of these families' layers.
    let own_rule_only = matches!(family.layers, Layers::Parallel | Layers::Nas)
        || family.index == Some(Index::SharedCompressed);
    let convolves = matches!(family.heads, Heads::Inkling | Heads::Zaya);
    let zamba = family.heads == Heads::Zamba;
    match name.as_str().unwrap_or_default() {
        "hybrid" if family.layers == Layers::Parallel || zamba => {
            Ok(Kind { recurrent: true, ..FULL })
        }
        "hybrid" if convolves => Ok(FULL),
        "hybrid_sliding" if convolves => sliding(config),
        "linear_attention" | "mamba" if zamba => Ok(Kind { block: Block::Absent, ..RECURRENT }),
        "full_attention" | "attention" if !own_rule_only && !compresses => Ok(FULL),
        "sliding_attention" if !own_rule_only => sliding(config),
        "chunked_attention" if !own_rule_only => windowed(config, "attention_chunk_size"),
        "linear_attention" | "mamba" | "conv" if !own_rule_only && family.recurrent.is_some() => {
            Ok(RECURRENT)
        }
        "indexed_attention"
        | "deepseek_sparse_attention"
        | "minimax_m3_sparse"
        | "qwen_sparse_attention"
        | "sparse_attention"
        | "sparse"
            if family.index.is_some()
                && !matches!(family.layers, Layers::Compressed | Layers::Kimi) =>
        {
            Ok(attention(Span::Indexed))
        }
        "compressed_sparse_attention" if compresses => rate(4),
        "heavily_compressed_attention" if compresses => rate(128),
        _ => Err(config.refusal("layer_types", &format!("has {}", show(name)))),
    }
}

fn implied(config: &Config, index: usize, count: usize) -> Result<Kind> {
    let position = index as u128;
    let within = |period: u128| !(position + 1).is_multiple_of(period);
    let period = |field| config.required(field, LAYERS).map(within);
    let has_window = || config.get("sliding_window").map(|window| window.is_some());
    let switched_on = || Ok::<_, crate::Error>(config.flag("use_sliding_window")? && has_window()?);
    let boundary = || config.required("max_window_layers", LAYER_INDEX);
    // Despite its name, `no_rope_layers` has a 1 for each layer with rotary positions.
    let has_rope = || match config.marks("no_rope_layers", index, count)? {
        Some(mark) => Ok(mark),
        None => period("no_rope_layer_interval"),
    };
    let listed = |field| {
        let layers = config.layer_list(field, 0..count);
        layers.map(|layers| layers.map(|layers| layers.contains(&index)))
    };
    let slides_if = |slides| if slides { sliding(config) } else { Ok(FULL) };
    let attends_if = |attends| Ok(if attends { FULL } else { RECURRENT });
    match config.family.layers {
        Layers::Full | Layers::Looped | Layers::Doubled => Ok(FULL),
        Layers::Listed => Err(config.refusal("layer_types", "is missing")),
        Layers::Sliding => slides_if(has_window()?),
        Layers::Period(period) => slides_if(within(period)),
        Layers::Pattern => slides_if(period("sliding_window_pattern")?),
        Layers::Qwen => slides_if(switched_on()? && position >= boundary()?),
        Layers::Qwen2Moe => slides_if(switched_on()? && within(2) && position < boundary()?),
        Layers::Qwen3Moe => slides_if(switched_on()?),
        Layers::SmolLm3 => slides_if(switched_on()? && !has_rope()?),
        Layers::Gemma3n => slides_if(within(5)),
        Layers::Gemma4 => slides_if(within(6)),
        Layers::MiMo => {
            let marked = config.marks("hybrid_layer_pattern", index, count)?;
            slides_if(marked.unwrap_or(index > 0 && within(6)))
        }
        Layers::Inkling => slides_if(listed("local_layer_ids")?.unwrap_or(within(6))),
        Layers::Llama4 => {
            let chunked = config.get("attention_chunk_size")?.is_some() && has_rope()?;
            if chunked { windowed(config, "attention_chunk_size") } else { Ok(FULL) }
        }
        Layers::MiniMax => {
            let marked =
                config.marks("sparse_attention_config.sparse_attention_freq", index, count);
            Ok(if marked? == Some(true) { attention(Span::Indexed) } else { FULL })
        }
        Layers::Compressed => {
            let field = format!("compress_ratios.{index}");
            let ratio = config.required(&field, 0..=1 << 16)?;
            let known: &[u128] = if config.family.index == Some(Index::Compressed) {
                &[0, 4, 128]
            } else {
                &[0, 1, 2]
            };
            if !known.contains(&ratio) {
                return Err(
                    config.refusal(&field, &format!("is {ratio}, and not one of {known:?}"))
                );
            }
            compressed(config, ratio)
        }
        Layers::Nas => nas(config, index, count),
        Layers::Recurrent | Layers::NemotronH => Ok(RECURRENT),
        Layers::Interval => attends_if(!period("full_attention_interval")?),
        Layers::Ling => {
            let field = "layer_group_size";
            if !(count as u128).is_multiple_of(config.required(field, LAYERS)?) {
                let what = "does not divide the layers, and engines differ in what the rest keep";
                return Err(config.refusal(field, what));
            }
            attends_if(!period(field)?)
        }
        Layers::Lightning => {
            let marked = config.marks("attn_type_list", index, count)?;
            attends_if(marked.ok_or_else(|| config.refusal("attn_type_list", "is missing"))?)
        }
        Layers::Solar => {
            let attends = listed("gqa_layers")?;
            attends_if(attends.ok_or_else(|| config.refusal("gqa_layers", "is missing"))?)
        }
        Layers::Jamba => {
            let period = config.required("attn_layer_period", LAYERS)?;
            attends_if(position % period == config.required("attn_layer_offset", 0..=period - 1)?)
        }
        Layers::Bamba => attends_if(listed("attn_layer_indices")?.unwrap_or(false)),
        Layers::Lfm2 => attends_if(listed("full_attn_idxs")?.unwrap_or(true)),
        Layers::Kimi => attends_if(kimi_attends(config, index, count)?),
        Layers::Parallel => Ok(Kind { recurrent: true, ..FULL }),
    }
}

fn sliding(config: &Config) -> Result<Kind> {
    // MiMo's engines read this field, and transformers rewrites `sliding_window` from it.
    let own = config.family.layers == Layers::MiMo && config.states("sliding_window_size");
    windowed(config, if own { "sliding_window_size" } else { "sliding_window" })
}

fn windowed(config: &Config, field: &str) -> Result<Kind> {
    Ok(attention(Span::Window(config.required(field, TOKENS)?)))
}

fn compressed(config: &Config, ratio: u128) -> Result<Kind> {
    let window = config.required("sliding_window", TOKENS)?;
    Ok(attention(if ratio == 0 {
        Span::Window(window)
    } else {
        Span::Compressed { window, ratio }
    }))
}

fn kimi_attends(config: &Config, index: usize, count: usize) -> Result<bool> {
    let fields = ["linear_attn_config.full_attn_layers", "linear_attn_config.kda_layers"];
    let [full, linear] = fields.map(|field| {
        let layers = config.layer_list(field, 1..count + 1);
        layers.map(|layers| layers.is_some_and(|layers| layers.contains(&(index + 1))))
    });
    let attends = full?;
    ensure!(
        attends != linear?,
        InvalidArgument,
        "layer {} must be in just one of {} and {}",
        index + 1,
        config.name(fields[0]),
        config.name(fields[1])
    );
    Ok(attends)
}

fn nas(config: &Config, index: usize, count: usize) -> Result<Kind> {
    let blocks = config.per_layer("block_configs", count)?;
    blocks.ok_or_else(|| config.refusal("block_configs", "is missing"))?;
    let field = |name| format!("block_configs.{index}.attention.{name}");
    if config.flag(&field("no_op"))? || config.flag(&field("replace_with_linear"))? {
        return Ok(STATELESS);
    }
    match ["window_length", "num_sink_tokens"].map(field).iter().find(|name| config.states(name)) {
        Some(name) => Err(config.refusal(name, "is set, and engines differ in what they keep")),
        None => Ok(FULL),
    }
}

/// Nemotron-H lists its layers by name or by letter, and may leave their number out.
fn nemotron_h(config: &Config) -> Result<Vec<Kind>> {
    let (field, names) = match config.list("layer_types")? {
        Some(names) => ("layer_types", names.to_vec()),
        None => {
            let field = "hybrid_override_pattern";
            let pattern = config.get(field)?.ok_or_else(|| config.refusal(field, "is missing"))?;
            let letters = pattern.as_str().ok_or_else(|| config.wrong(field, pattern, "text"))?;
            (field, letters.chars().take(1 << 13).map(|letter| letter.to_string().into()).collect())
        }
    };
    let count = names.len() as u128;
    let stated = config.optional("num_hidden_layers", LAYERS)?;
    if !LAYERS.contains(&count) || stated.is_some_and(|stated| stated != count) {
        let (field, layers) = (config.name(field), config.name("num_hidden_layers"));
        let (least, most) = LAYERS.into_inner();
        return Err(invalid(format!(
            "{field} has {count} layers: it must have from {least} to {most}, and as many as {layers}"
        )));
    }
    let kind = |name: &Value| match name.as_str().unwrap_or_default() {
        "M" | "mamba" | "linear_attention" => Ok(Kind { block: Block::Absent, ..RECURRENT }),
        "*" | "attention" | "full_attention" => Ok(Kind { block: Block::Absent, ..FULL }),
        "-" | "mlp" => Ok(Kind { block: Block::Dense, ..STATELESS }),
        "E" | "moe" => Ok(Kind { block: Block::Experts, ..STATELESS }),
        _ => Err(config.refusal(field, &format!("has {}", show(name)))),
    };
    names.iter().map(kind).collect()
}
