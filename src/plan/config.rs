//! A config's fields, under any of their spellings, over the family's defaults.
//!
//! A dot in a field's name leads into an object or a list, as in `block_configs.3.attention`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use serde_json::Value;

use super::families::{self, ALIASES, Family, SHAPE, UNLISTED, WRAPPERS};
use super::invalid;
use super::json::{self, Object, show};
use kvferry_core::error::{Result, ensure};

/// Fields that a multimodal config may state once for all of its parts.
const INHERITED: [&str; 9] = [
    "dtype",
    "torch_dtype",
    "quantization_config",
    "compression_config",
    "expert_dtype",
    "tie_word_embeddings",
    "is_encoder_decoder",
    "vision_config",
    "audio_config",
];

/// Where a multimodal config may keep its language model.
const NESTS: [&str; 3] = ["text_config", "llm_config", "language_config"];

pub(super) struct Config {
    pub model_type: String,
    pub family: &'static Family,
    /// The language model's fields.
    pub fields: Object,
    defaults: Object,
    prefix: String,
    defaults_taken: RefCell<BTreeSet<String>>,
}

impl Config {
    pub fn new(mut fields: Object) -> Result<Self> {
        let recognized = || families::recognize(&fields).map(String::from);
        let mut model_type = model_type(&fields)?.or_else(recognized).ok_or_else(|| {
            invalid("`model_type` is missing: give the config.json of a transformers model")
        })?;
        let wrapped = WRAPPERS.iter().find(|(outer, _)| *outer == model_type).map(|pair| pair.1);
        let has = |nest: &&str| fields.get(*nest).is_some_and(|value| !value.is_null());
        let nest = NESTS.into_iter().find(has).unwrap_or(NESTS[0]);
        let mut prefix = String::new();
        match (fields.remove(nest).unwrap_or_default(), wrapped) {
            (Value::Object(mut text), _) => {
                for (name, value) in fields {
                    let inherited = INHERITED.contains(&name.as_str());
                    if inherited && spellings(&text, &[], &name).is_empty() {
                        text.insert(name, value);
                    }
                }
                let named = self::model_type(&text)?.filter(|inner| *inner != model_type);
                model_type = named.or(wrapped.map(String::from)).unwrap_or(model_type);
                (fields, prefix) = (text, format!("{nest}."));
            }
            (Value::Null, None) => {}
            // Some checkpoints put the language model's fields at the top.
            (Value::Null, Some(inner)) if fields.contains_key("num_hidden_layers") => {
                model_type = inner.into();
            }
            (Value::Null, _) => return Err(invalid("`text_config` is missing")),
            (other, _) => return Err(invalid(format!("`{nest}` is {}", show(&other)))),
        }

        let family = families::find(&model_type).unwrap_or(&UNLISTED);
        let mut defaults = json::parse(&format!("{{{}}}", family.defaults))?;
        let shape = SHAPE.into_iter().zip(family.shape.into_iter().flatten());
        defaults.extend(shape.filter(|pair| pair.1 > 0).map(|(name, n)| (name.into(), n.into())));
        Ok(Self {
            model_type,
            family,
            fields,
            defaults,
            prefix,
            defaults_taken: RefCell::default(),
        })
    }

    pub fn is_listed(&self) -> bool {
        !self.family.names.is_empty()
    }

    /// Whether the file gives the field a value other than null.
    pub fn states(&self, field: &str) -> bool {
        self.stated(field).any(|(_, value)| !value.is_null())
    }

    /// The field as the file spells it, for a message.
    pub fn name(&self, field: &str) -> String {
        let spelling = self.stated(field).next().map_or(field.into(), |(name, _)| name);
        format!("`{}{}`", self.prefix, spelling.escape_debug())
    }

    /// The name under which the file gives the field as a list, if it does.
    pub fn spelling_of_list(&self, field: &str) -> Option<String> {
        self.stated(field).find(|(_, value)| value.is_array()).map(|(name, _)| name)
    }

    /// The field's value, or its default if it is absent. Null is `None`.
    pub fn get(&self, field: &str) -> Result<Option<&Value>> {
        if self.stated(field).next().is_none() {
            let default = self.defaults.get(field);
            let taken = default.map(|value| format!("{} = {value}", self.name(field)));
            self.defaults_taken.borrow_mut().extend(taken);
            return Ok(default);
        }
        let mut values = self.stated(field).filter(|(_, value)| !value.is_null());
        let Some((name, value)) = values.next() else { return Ok(None) };
        match values.find(|(_, other)| *other != value) {
            None => Ok(Some(value)),
            Some((alias, other)) => Err(invalid(format!(
                "`{name}` is {} but `{alias}`, its other name, is {}: remove one",
                show(value),
                show(other)
            ))),
        }
    }

    /// A whole number that may be null.
    pub fn optional(&self, field: &str, range: RangeInclusive<u128>) -> Result<Option<u128>> {
        let Some(value) = self.get(field)? else { return Ok(None) };
        let number = value.as_u64().map(u128::from).filter(|number| range.contains(number));
        let expected = || format!("a whole number from {} to {}", range.start(), range.end());
        number.map(Some).ok_or_else(|| self.wrong(field, value, &expected()))
    }

    /// A whole number that must be known.
    pub fn required(&self, field: &str, range: RangeInclusive<u128>) -> Result<u128> {
        self.optional(field, range)?.ok_or_else(|| {
            let gap = match self.stated(field).next() {
                Some(_) => "is null".to_owned(),
                None => format!("is missing, with no default known for {:?}", self.model_type),
            };
            invalid(format!("{} {gap}: state it in the config", self.name(field)))
        })
    }

    /// A positive number that the file itself states.
    pub fn stated_count(&self, field: &str) -> Option<u128> {
        self.optional(field, 1..=u128::MAX).ok().flatten().filter(|_| self.states(field))
    }

    /// A boolean. Null is false.
    pub fn flag(&self, field: &str) -> Result<bool> {
        let Some(value) = self.get(field)? else { return Ok(false) };
        value.as_bool().ok_or_else(|| self.wrong(field, value, "true or false"))
    }

    /// A list of layer numbers, each within `range`. It may be null.
    pub fn layer_list(&self, field: &str, range: Range<usize>) -> Result<Option<Vec<usize>>> {
        let Some(list) = self.list(field)? else { return Ok(None) };
        let number = |value: &Value| {
            let number = value.as_u64().map(|n| n as usize).filter(|n| range.contains(n));
            number.ok_or_else(|| {
                let (name, value, last) = (self.name(field), show(value), range.end - 1);
                invalid(format!("{name} has {value}: layers go from {} to {last}", range.start))
            })
        };
        list.iter().map(number).collect::<Result<_>>().map(Some)
    }

    /// A list with an entry for each of `count` layers. Llama 4 writes an empty one for null.
    pub fn per_layer(&self, field: &str, count: usize) -> Result<Option<&[Value]>> {
        let Some(list) = self.list(field)?.filter(|list| !list.is_empty()) else { return Ok(None) };
        // The layers that draft tokens for speculative decoding may be listed too.
        let drafts = self.stated_count("num_nextn_predict_layers").unwrap_or(0);
        ensure!(
            list.len() == count || list.len() as u128 == count as u128 + drafts,
            InvalidArgument,
            "{} has {} entries, but {} is {count}",
            self.name(field),
            list.len(),
            self.name("num_hidden_layers")
        );
        Ok(Some(&list[..count]))
    }

    /// One layer's entry in a list of zeros and ones that may be null.
    pub fn marks(&self, field: &str, layer: usize, count: usize) -> Result<Option<bool>> {
        let Some(list) = self.per_layer(field, count)? else { return Ok(None) };
        match &list[layer] {
            Value::Bool(set) => Ok(Some(*set)),
            mark if *mark == 0 || *mark == 1 => Ok(Some(*mark == 1)),
            other => {
                Err(invalid(format!("{} has {}: it must be 0 or 1", self.name(field), show(other))))
            }
        }
    }

    /// A list that may be null.
    pub fn list(&self, field: &str) -> Result<Option<&[Value]>> {
        let Some(value) = self.get(field)? else { return Ok(None) };
        let list = value.as_array().ok_or_else(|| self.wrong(field, value, "a list"))?;
        Ok(Some(list))
    }

    pub fn default(&self, field: &str) -> Option<u128> {
        self.defaults.get(field)?.as_u64().map(u128::from)
    }

    /// The defaults that have been read since the last call, as a phrase.
    pub fn take_defaults(&self) -> Option<String> {
        let taken = Vec::from_iter(self.defaults_taken.take());
        (!taken.is_empty()).then(|| format!("transformers' defaults give {}", taken.join(", ")))
    }

    pub fn wrong(&self, field: &str, value: &Value, expected: &str) -> crate::Error {
        invalid(format!("{} is {}: it must be {expected}", self.name(field), show(value)))
    }

    /// The error for a cache that is not understood. `what` follows the field's name.
    pub fn refusal(&self, field: &str, what: &str) -> crate::Error {
        let (name, field) = (&self.model_type, self.name(field));
        invalid(format!("cannot derive the KV cache of {name:?}: {field} {what}"))
    }

    fn stated(&self, field: &str) -> impl Iterator<Item = (String, &Value)> {
        spellings(&self.fields, self.family.aliases, field).into_iter()
    }
}

/// Each spelling of `field` that is present, and its value.
fn spellings<'a>(fields: &'a Object, own: &[&[&str]], field: &str) -> Vec<(String, &'a Value)> {
    let aliases = ALIASES.iter().chain(own).filter(|names| names.contains(&field));
    let mut names = Vec::from_iter(aliases.flat_map(|names| names.iter().copied()));
    if names.is_empty() {
        names.push(field);
    }
    let find = |name: &str| {
        let mut path = name.split('.');
        let first = fields.get(path.next()?)?;
        let value = path.try_fold(first, |value, step| match value {
            Value::Array(items) => items.get(step.parse::<usize>().ok()?),
            _ => value.get(step),
        })?;
        Some((name.to_owned(), value))
    };
    names.into_iter().filter_map(find).collect()
}

fn model_type(fields: &Object) -> Result<Option<String>> {
    let Some(value) = fields.get("model_type") else { return Ok(None) };
    let name = value.as_str().unwrap_or_default();
    ensure!(
        (1..=64).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic()),
        InvalidArgument,
        "`model_type` is {}: it must be a name such as \"llama\"",
        show(value)
    );
    // Read as an unknown family, "Qwen3" would lose that family's defaults.
    let tidy = name.trim_end_matches('.').to_ascii_lowercase();
    let known = families::find(&tidy).is_some() || WRAPPERS.iter().any(|pair| pair.0 == tidy);
    Ok(Some(if known { tidy } else { name.to_owned() }))
}
