//! The heads of one attention layer, and their sizes.

use super::schedule::Span;
use super::store::{Count, Entries, Store, Width};
use super::{HIDDEN, SMALL};
use crate::plan::config::Config;
use crate::plan::families::{Heads, Layers};
use kvferry_core::error::{Result, ensure};

/// What a layer may have of its own in `per_layer_config`.
const OWN_FIELDS: [&str; 3] = ["num_attention_heads", "num_key_value_heads", "head_dim"];

#[derive(Clone, Debug)]
pub(in crate::plan) struct Attention {
    pub heads: Count,
    pub kv_heads: Count,
    /// The values that one KV head keeps for a token, as its key or latent...
    pub key_dim: u128,
    /// ...and as its value, which is nothing if the key serves as both.
    pub value_dim: u128,
    pub latent: bool,
    pub slides: bool,
    /// Whether it reads an earlier layer's cache, and keeps none.
    pub borrows: bool,
}

impl Attention {
    pub(super) fn new(config: &Config, span: Span, index: usize, count: usize) -> Result<Self> {
        let slides = matches!(span, Span::Window(_));
        let layer = LayerFields { config, index, slides, own: own_fields(config, index, count)? };
        let heads = Count::read(config, &layer.field("num_attention_heads")?, SMALL)?;
        let latent = match config.family.heads {
            Heads::Latent => !config.states("use_mla") || config.flag("use_mla")?,
            _ => !config.is_listed() && config.states("kv_lora_rank"),
        };
        let (kv_heads, key_dim, value_dim) = if latent {
            let rank = config.required("kv_lora_rank", SMALL)?;
            let rotary = config.required("qk_rope_head_dim", 0..=*SMALL.end())?;
            (one(config, "kv_lora_rank"), rank + rotary, 0)
        } else {
            let key_dim = layer.key_dim(&heads)?;
            (layer.kv_heads(&heads)?, key_dim, layer.value_dim(key_dim)?)
        };
        divides(&kv_heads, &heads)?;
        let borrowers = match config.family.layers {
            Layers::Gemma3n | Layers::Gemma4 => {
                config.optional("num_kv_shared_layers", 0..=count as u128 - 1)?.unwrap_or(0)
            }
            _ => 0,
        };
        let borrows = index + borrowers as usize >= count;
        Ok(Self { heads, kv_heads, key_dim, value_dim, latent, slides, borrows })
    }

    /// The keys and values of single tokens.
    pub(super) fn store(&self, span: Span) -> Option<Store> {
        let tokens = match span {
            Span::All | Span::Indexed => u128::MAX,
            Span::Window(window) | Span::Compressed { window, .. } => window,
        };
        (!self.borrows).then_some(Store {
            entries: Entries::Latest(tokens),
            heads: self.kv_heads.value,
            values: self.key_dim + self.value_dim,
            width: Width::Kv,
        })
    }
}

/// The config as one layer sees it.
struct LayerFields<'a> {
    config: &'a Config,
    index: usize,
    slides: bool,
    /// The path of the layer's entry in `per_layer_config`.
    own: Option<String>,
}

impl LayerFields<'_> {
    /// The field that takes the place of `usual` in this layer.
    fn field(&self, usual: &str) -> Result<String> {
        let config = self.config;
        let own = self.own.as_ref().map(|path| format!("{path}.{usual}"));
        if let Some(own) = own.filter(|own| config.states(own)) {
            return Ok(own);
        }
        let global = !self.slides && !config.fields.contains_key("per_layer_config");
        let other = match (config.family.heads, usual) {
            (Heads::Gemma4, "head_dim") if global => return Ok("global_head_dim".into()),
            (Heads::Gemma4, "num_key_value_heads")
                if global && config.flag("attention_k_eq_v")? =>
            {
                "num_global_key_value_heads".into()
            }
            (Heads::Inkling, _) if self.slides => return Ok(format!("swa_{usual}")),
            (Heads::MiMo | Heads::Step | Heads::Latent, _) if self.slides => format!("swa_{usual}"),
            (Heads::Laguna, "num_attention_heads") => format!("{usual}_per_layer.{}", self.index),
            _ => usual.into(),
        };
        Ok(if config.states(&other) { other } else { usual.into() })
    }

    fn kv_heads(&self, heads: &Count) -> Result<Count> {
        let config = self.config;
        let field = match config.family.heads {
            Heads::Single => return Ok(one(config, "num_key_value_heads")),
            Heads::BigCode if config.flag("multi_query")? => return Ok(one(config, "multi_query")),
            Heads::ChatGlm if config.flag("multi_query_attention")? => {
                "multi_query_group_num".into()
            }
            Heads::Multi | Heads::BigCode | Heads::ChatGlm => return Ok(heads.clone()),
            Heads::Falcon
                if !config.flag("new_decoder_architecture")? && config.flag("multi_query")? =>
            {
                return Ok(one(config, "multi_query"));
            }
            Heads::Falcon => "num_kv_heads".into(),
            Heads::Nas => {
                let field = format!("block_configs.{}.attention.n_heads_in_group", self.index);
                let group = Count::read(config, &field, SMALL)?;
                divides(&group, heads)?;
                return Ok(Count { value: heads.value / group.value, ..group });
            }
            _ => self.field("num_key_value_heads")?,
        };
        let defaults_known = config.family.shape.is_some();
        if defaults_known && config.get(&field)?.is_none() {
            return Ok(heads.clone());
        }
        let mut kv_heads = Count::read(config, &field, SMALL)?;
        // transformers saves no `swa_` fields for MiMo, and doubles the heads instead.
        if config.family.heads == Heads::MiMo && self.slides && !field.starts_with("swa_") {
            kv_heads.value *= 2;
        }
        Ok(kv_heads)
    }

    fn key_dim(&self, heads: &Count) -> Result<u128> {
        let config = self.config;
        let field = self.field("head_dim")?;
        let stated = match config.family.heads {
            Heads::Multi | Heads::BigCode | Heads::Falcon | Heads::Latent | Heads::Zamba => None,
            Heads::ChatGlm => config.optional("kv_channels", SMALL)?,
            Heads::Single => Some(config.required(&field, SMALL)?),
            _ => config.optional(&field, SMALL)?,
        };
        if let Some(dim) = stated {
            return Ok(dim);
        }
        let hidden = config.required("hidden_size", HIDDEN)?;
        ensure!(
            hidden.is_multiple_of(heads.value),
            InvalidArgument,
            "{} is {hidden}: with no `head_dim` it must be a multiple of {}, {}",
            config.name("hidden_size"),
            heads.field,
            heads.value
        );
        if config.family.heads == Heads::Zamba {
            return Ok(2 * hidden / heads.value);
        }
        // Null could mean either the family's head size or the quotient.
        match config.default(&field) {
            Some(default) if default != hidden / heads.value => config.required(&field, SMALL),
            _ => Ok(hidden / heads.value),
        }
    }

    fn value_dim(&self, key_dim: u128) -> Result<u128> {
        match self.config.family.heads {
            Heads::Single => Ok(0),
            Heads::MiMo => self.config.required(&self.field("v_head_dim")?, SMALL),
            _ => Ok(key_dim),
        }
    }
}

/// Finds a layer's entry in `per_layer_config`, whose keys are numbers that may be padded with zeros.
fn own_fields(config: &Config, index: usize, count: usize) -> Result<Option<String>> {
    const FIELD: &str = "per_layer_config";
    let Some(value) = config.get(FIELD)?.filter(|_| config.is_listed()) else { return Ok(None) };
    let layers = value.as_object().ok_or_else(|| config.wrong(FIELD, value, "an object"))?;
    let mut found = None;
    for (key, entry) in layers {
        let layer = key.parse::<usize>().ok().filter(|&layer| layer < count);
        if layer.is_some_and(|layer| layer != index) {
            continue;
        }
        let path = format!("{FIELD}.{key}");
        let fields = entry.as_object().filter(|_| layer.is_some());
        let fields = fields.ok_or_else(|| config.refusal(&path, "is not the fields of a layer"))?;
        if let Some(other) = fields.keys().find(|name| !OWN_FIELDS.contains(&name.as_str())) {
            let what = "is set, and what it means for one layer is not known";
            return Err(config.refusal(&format!("{path}.{other}"), what));
        }
        found = Some(path);
    }
    Ok(found)
}

fn one(config: &Config, field: &str) -> Count {
    Count { value: 1, field: config.name(field) }
}

fn divides(part: &Count, whole: &Count) -> Result<()> {
    ensure!(
        whole.value.is_multiple_of(part.value),
        InvalidArgument,
        "{} is {}: it must divide {}, {}",
        part.field,
        part.value,
        whole.field,
        whole.value
    );
    Ok(())
}
