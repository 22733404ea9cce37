//! Reads how a checkpoint is quantized, in the words of each tool that writes one.

use serde_json::Value;

use super::matrix::{Matrix, Role};
use super::rules::Rules;
use crate::plan::invalid;
use crate::plan::json::show;
use kvferry_core::error::Result;

/// Each tool's name for the list of modules that it left as they were.
const SKIP_LISTS: [&str; 6] = [
    "ignore",
    "exclude",
    "exclude_modules",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
];

/// How a matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Format {
    pub bits: u128,
    /// The bits of a scale, and the parameters that share one. Rarer scales are not counted.
    scales: Option<(u128, u128)>,
}

const FP8: Format = Format::unscaled(8);
const MXFP8: Format = Format { bits: 8, scales: Some((8, 32)) };
const MXFP4: Format = Format { bits: 4, scales: Some((8, 32)) };
const NVFP4: Format = Format { bits: 4, scales: Some((8, 16)) };

impl Format {
    pub const fn unscaled(bits: u128) -> Self {
        Self { bits, scales: None }
    }

    pub fn bytes(self, parameters: u128) -> u128 {
        let scales = self.scales.map_or(0, |(bits, group)| parameters / group * bits);
        (parameters * self.bits + scales) / 8
    }

    /// From a method's, an algorithm's or a type's name.
    fn named(name: &Value) -> Option<Self> {
        let name = name.as_str()?.to_ascii_lowercase();
        let formats = [
            ("nvfp4", NVFP4),
            ("modelopt_fp4", NVFP4),
            ("mxfp8", MXFP8),
            ("fp4", MXFP4),
            ("w4a", Self::unscaled(4)),
            ("int4", Self::unscaled(4)),
            ("fp8", FP8),
            ("int8", FP8),
            ("w8a", FP8),
        ];
        formats.into_iter().find(|(word, _)| name.contains(word)).map(|(_, format)| format)
    }

    /// From an object with a number of bits, or with a name.
    fn described(by: &Value) -> Option<Self> {
        let first = |fields: &[&str]| fields.iter().map(|&field| &by[field]).find(|v| !v.is_null());
        let Some(bits) = first(&["bits", "num_bits", "w_bit"]) else {
            return Self::named(first(&["quant_algo", "dtype", "qformat_weight"])?);
        };
        let whole = |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok());
        let bits = whole(bits).filter(|bits| (1..=32).contains(bits))? as u128;
        let group = match first(&["group_size", "q_group_size"]) {
            // GPTQ writes -1 for one scale a row.
            Some(group) => u128::try_from(whole(group)?).ok().filter(|&group| group > 0),
            None => None,
        };
        let scale_bits = if by["type"] == "float" { 8 } else { 16 };
        Some(Self { bits, scales: group.map(|group| (scale_bits, group)) })
    }
}

#[derive(Default)]
pub(super) struct Quantization {
    skipped: Rules<()>,
    /// The format of what is skipped, if the checkpoint was made from one already quantized.
    base: Option<Format>,
    named: Rules<Format>,
    linear: Option<Format>,
    experts: Option<Format>,
    /// Whether the checkpoint asks for an fp8 cache.
    pub fp8_cache: bool,
}

impl Quantization {
    /// Fails with a phrase that says what is not understood.
    pub fn new(scheme: &Value, expert_dtype: &Value) -> Result<Self> {
        // ModelOpt's side file has one more level.
        let scheme = scheme.get("quantization").unwrap_or(scheme);
        let mut this = Self::default();
        for field in SKIP_LISTS {
            names(scheme, field)?.into_iter().try_for_each(|name| this.skipped.add(name, ()))?;
        }
        let method = &scheme["quant_method"];
        let by_method = Format::named(method);
        if this.read_mixture(scheme)? {
            this.base = by_method.filter(|_| method == "fp8");
            this.linear = this.linear.or(this.base);
        } else if by_method == Some(MXFP4) {
            // As a method's name, this is gpt-oss's scheme, which leaves all else as it was.
            this.experts = by_method;
        } else {
            let format = match () {
                _ if scheme["load_in_4bit"] == true => Some(Format::unscaled(4)),
                _ if scheme["load_in_8bit"] == true => Some(Format::unscaled(8)),
                _ => (Format::described(scheme).or(by_method))
                    .or(Format::described(&scheme["global_quant_config"]["weight"])),
            };
            this.linear = Some(format.ok_or_else(|| invalid("it gives no format that is known"))?);
            let experts = [&scheme["expert_dtype"], expert_dtype];
            this.experts = experts.into_iter().find_map(Format::named);
            this.read_exceptions(scheme)?;
        }
        this.fp8_cache = Format::named(&scheme["kv_cache_quant_algo"]) == Some(FP8)
            || scheme["kv_cache_scheme"]["num_bits"] == 8;
        Ok(this)
    }

    /// The format of a matrix of this layer, or of none. `None` leaves it in the model's own type.
    pub fn format(&self, layer: Option<usize>, matrix: &Matrix) -> Option<Format> {
        let (skipped, usual) = match matrix.role {
            // Routers have names such as `mlp.gate`, which a rule for all of `mlp` does not mean.
            Role::Plain if layer.is_some() => return None,
            Role::Plain => (None, None),
            Role::Linear => (self.base, self.linear),
            Role::Expert => (self.base, self.experts.or(self.linear)),
        };
        match self.skipped.find(layer, matrix) {
            Some(()) => skipped,
            None => self.named.find(layer, matrix).or(usual),
        }
    }

    /// Reads ModelOpt's formats by module, or compressed-tensors' by group, if there are any.
    fn read_mixture(&mut self, scheme: &Value) -> Result<bool> {
        let modules = entries(scheme, "quantized_layers")?;
        for &(name, format) in &modules {
            self.named.add(name, known(format)?)?;
        }
        if !modules.is_empty() {
            return Ok(true);
        }
        let groups = entries(scheme, "config_groups")?;
        for (_, group) in groups.iter().filter(|(_, group)| group["weights"] != Value::Null) {
            let (format, targets) = (known(&group["weights"])?, names(group, "targets")?);
            // A target that starts with a capital is a class of modules.
            let is_class = |name: &&str| name.starts_with(|c: char| c.is_ascii_uppercase());
            let (classes, modules): (Vec<_>, Vec<_>) = targets.iter().copied().partition(is_class);
            if targets.is_empty() || classes.contains(&"Linear") {
                self.linear = Some(format);
            } else if classes.iter().any(|name| name.contains("MoE") || name.contains("Experts")) {
                self.experts = Some(format);
            }
            modules.into_iter().try_for_each(|name| self.named.add(name, format))?;
        }
        Ok(!groups.is_empty())
    }

    /// Reads the modules that GPTQ, AutoRound or Quark gave a format of their own.
    fn read_exceptions(&mut self, scheme: &Value) -> Result<()> {
        for (rule, format) in entries(scheme, "dynamic")? {
            match rule.strip_prefix("-:") {
                Some(rule) => self.skipped.add(&format!("re:{rule}"), ())?,
                None if format["bits"].is_null() => {}
                None => {
                    self.named
                        .add(&format!("re:{}", rule.trim_start_matches("+:")), known(format)?)?;
                }
            }
        }
        for (name, format) in entries(scheme, "extra_config")? {
            if !format["bits"].is_null() {
                self.named.add(name, known(format)?)?;
            }
        }
        for (name, layer) in entries(scheme, "layer_quant_config")? {
            self.named.add(name, known(&layer["weight"])?)?;
        }
        Ok(())
    }
}

fn known(format: &Value) -> Result<Format> {
    Format::described(format).ok_or_else(|| invalid(format!("it has the format {}", show(format))))
}

/// A list of module names, which may be absent.
fn names<'a>(object: &'a Value, field: &str) -> Result<Vec<&'a str>> {
    let names = match &object[field] {
        Value::Null => Some(Vec::new()),
        value => value.as_array().and_then(|names| names.iter().map(Value::as_str).collect()),
    };
    names.ok_or_else(|| invalid(format!("its `{field}` is not a list of names")))
}

/// The entries of an object, which may be absent.
fn entries<'a>(object: &'a Value, field: &str) -> Result<Vec<(&'a String, &'a Value)>> {
    match &object[field] {
        Value::Null | Value::Bool(false) => Ok(Vec::new()),
        Value::Object(entries) => Ok(entries.iter().collect()),
        _ => Err(invalid(format!("its `{field}` is not an object"))),
    }
}
