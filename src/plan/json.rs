//! Reads JSON as Python writes it. That includes `Infinity` and `NaN`, so it takes a JSON5 parser.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::invalid;
use kvferry_core::error::{Result, ensure};

/// Configs that list how each tensor is quantized reach a few megabytes.
const MAX_BYTES: usize = 16 << 20;
/// The parser recurses and has no limit of its own. Real configs nest about six deep.
const MAX_DEPTH: u32 = 32;

pub(super) type Object = Map<String, Value>;

pub(super) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid(error.to_string()))?;
    check_size(bytes.len())?;
    String::from_utf8(bytes).map_err(|error| invalid(format!("{error}: save it as UTF-8")))
}

pub(super) fn parse(text: &str) -> Result<Object> {
    check_size(text.len())?;
    match json5::from_str(text) {
        Ok(Document(Value::Object(object))) => Ok(object),
        Ok(Document(other)) => Err(invalid(format!("{} is not a JSON object", show(&other)))),
        Err(error) => Err(invalid(format!("not valid JSON: {error}"))),
    }
}

/// A value for a message: escaped, on one line, and short.
pub(super) fn show(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

fn check_size(bytes: usize) -> Result<()> {
    let most = MAX_BYTES >> 20;
    ensure!(
        bytes <= MAX_BYTES,
        InvalidArgument,
        "over {most} MiB, too large for a model's settings"
    );
    Ok(())
}

struct Document(Value);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Depth(0).deserialize(input).map(Self)
    }
}

/// Builds a value that lies this deep in the document.
#[derive(Clone, Copy)]
struct Depth(u32);

impl<'de> DeserializeSeed<'de> for Depth {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        if self.0 > MAX_DEPTH {
            return Err(de::Error::custom(format!("nested more than {MAX_DEPTH} deep")));
        }
        input.deserialize_any(Self(self.0 + 1))
    }
}

impl<'de> Visitor<'de> for Depth {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i128<E>(self, value: i128) -> Result<Value, E> {
        Ok((value as f64).into())
    }

    fn visit_u128<E>(self, value: u128) -> Result<Value, E> {
        Ok((value as f64).into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        // `Value` would turn NaN into null, which has a meaning in a config.
        Ok(if !value.is_finite() {
            value.to_string().into()
        } else if value.fract() == 0.0 && value.abs() < 1e15 {
            (value as i64).into()
        } else {
            value.into()
        })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Object::new();
        while let Some(key) = entries.next_key()? {
            object.insert(key, entries.next_value_seed(self)?);
        }
        Ok(object.into())
    }
}
