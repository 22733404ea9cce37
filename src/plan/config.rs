//! A config's fields, under any of their spellings, over the family's defaults.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::families::{self, ALIASES, Family, SHAPE, UNLISTED, WRAPPERS};
use super::invalid;
use super::json::{self, Object, show};
use kvferry_core::error::{Result, ensure};

/// Fields that a multimodal config may state once for all of its parts.
const INHERITED: [&str; 6] = [
    "dtype",
    "torch_dtype",
    "quantization_config",
    "tie_word_embeddings",
    "is_encoder_decoder",
    "vision_config",
];

pub(super) struct Config {
    pub model_type: String,
    pub family: &'static Family,
    /// The language model's fields.
    pub fields: Object,
    defaults: Object,
    prefix: &'static str,
    defaults_taken: RefCell<BTreeSet<String>>,
}

impl Config {
    pub fn new(mut fields: Object) -> Result<Self> {
        let mut model_type = model_type(&fields)?.ok_or_else(|| {
            invalid("`model_type` is missing: give the config.json of a transformers model")
        })?;
        let wrapped = WRAPPERS.iter().find(|(outer, _)| *outer == model_type).map(|pair| pair.1);
        let mut prefix = "";
        match fields.remove("text_config").unwrap_or_default() {
            Value::Object(mut text) => {
                for (name, value) in fields {
                    if INHERITED.contains(&name.as_str()) && stated(&text, &name).next().is_none() {
                        text.insert(name, value);
                    }
                }
                let named = self::model_type(&text)?.filter(|inner| *inner != model_type);
                model_type = named.or(wrapped.map(String::from)).unwrap_or(model_type);
                (fields, prefix) = (text, "text_config.");
            }
            Value::Null if wrapped.is_none() => {}
            Value::Null => return Err(invalid("`text_config` is missing")),
            other => return Err(invalid(format!("`text_config` is {}", show(&other)))),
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
        self.family.shape.is_some()
    }

    /// Whether the file gives the field a value other than null.
    pub fn states(&self, field: &str) -> bool {
        stated(&self.fields, field).any(|(_, value)| !value.is_null())
    }

    /// The field as the file spells it, for a message.
    pub fn name(&self, field: &str) -> String {
        let spelling = stated(&self.fields, field).next().map_or(field, |(name, _)| name);
        format!("`{}{}`", self.prefix, spelling.escape_debug())
    }

    /// The field's value, or its default if it is absent. Null is `None`.
    pub fn get(&self, field: &str) -> Result<Option<&Value>> {
        if stated(&self.fields, field).next().is_none() {
            let default = self.defaults.get(field);
            let taken = default.map(|value| format!("{} = {value}", self.name(field)));
            self.defaults_taken.borrow_mut().extend(taken);
            return Ok(default);
        }
        let mut values = stated(&self.fields, field).filter(|(_, value)| !value.is_null());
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
            let gap = match stated(&self.fields, field).next() {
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
}

/// Each spelling of `field` that is present, and its value.
fn stated<'a>(fields: &'a Object, field: &str) -> impl Iterator<Item = (&'a str, &'a Value)> {
    let aliases = ALIASES.iter().find(|names| names.contains(&field));
    let spellings = aliases.map_or(vec![field], |names| names.to_vec());
    let present = spellings.into_iter().filter_map(|name| fields.get_key_value(name));
    present.map(|(name, value)| (name.as_str(), value))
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
    Ok(Some(name.to_owned()))
}
