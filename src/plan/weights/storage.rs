//! Finds a checkpoint's quantization, in its config or beside it, and gives each matrix its bytes.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::matrix::Matrix;
use super::quantization::{Format, Quantization};
use super::reader::Reader;
use crate::plan::json;
use kvferry_core::error::Result;

/// Where ModelOpt, GPTQ and AWQ may write their settings.
const SIDE_FILES: [&str; 3] = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];

pub(super) struct Storage {
    pub plain: Format,
    /// The quantization, and where it was found.
    quantization: Option<(Quantization, String)>,
    parameters_by_bits: BTreeMap<u128, u128>,
}

impl Storage {
    /// Fails if a side file is needed and cannot be read.
    pub fn new(reader: &Reader, folder: Option<&Path>) -> Result<Self> {
        let config = reader.config;
        let bits = match reader.or_doubt(config.get("dtype")).flatten().and_then(Value::as_str) {
            Some("float32") => 32,
            Some("bfloat16" | "float16") => 16,
            _ => {
                let field = config.name("dtype");
                reader.doubt(format!("{field} gives no float type, so 16 bits are assumed"));
                16
            }
        };
        Ok(Self {
            plain: Format::unscaled(bits),
            quantization: find(reader, folder)?,
            parameters_by_bits: BTreeMap::new(),
        })
    }

    pub fn bytes(&mut self, layer: Option<usize>, matrix: &Matrix) -> u128 {
        if matrix.parameters == 0 {
            return 0;
        }
        let quantized = self.quantization.as_ref().and_then(|found| found.0.format(layer, matrix));
        let format = quantized.unwrap_or(self.plain);
        *self.parameters_by_bits.entry(format.bits).or_default() += matrix.parameters;
        format.bytes(matrix.parameters)
    }

    pub fn fp8_cache(&self) -> bool {
        self.quantization.as_ref().is_some_and(|found| found.0.fp8_cache)
    }

    /// How the quantization stores the matrices that have been counted.
    pub fn summary(&self) -> Option<String> {
        let (_, source) = self.quantization.as_ref()?;
        let all = self.parameters_by_bits.values().sum::<u128>() as f64;
        let share = |(bits, &count): (_, &u128)| {
            format!("{:.1}% in {bits} bits", count as f64 * 100.0 / all)
        };
        let shares = Vec::from_iter(self.parameters_by_bits.iter().map(share));
        Some(format!("by {source}, the parameters are stored {}", shares.join(", ")))
    }
}

/// The first quantization that is understood. Engines too prefer the config's own.
fn find(reader: &Reader, folder: Option<&Path>) -> Result<Option<(Quantization, String)>> {
    let config = reader.config;
    let expert_dtype = config.fields.get("expert_dtype").unwrap_or(&Value::Null);
    let read = |scheme: &Value, source: String| match Quantization::new(scheme, expert_dtype) {
        Ok(quantization) => Some((quantization, source)),
        Err(why) => {
            reader.doubt(format!("{source} is not understood, and is ignored: {why}"));
            None
        }
    };
    let own = reader.or_doubt(config.get("quantization_config")).flatten();
    if let Some(found) = own.and_then(|scheme| read(scheme, "`quantization_config`".into())) {
        return Ok(Some(found));
    }
    for name in SIDE_FILES {
        // A link to a file that was never downloaded is an error, and not an absence.
        let file = folder.map(|folder| folder.join(name));
        let Some(file) = file.filter(|file| file.symlink_metadata().is_ok()) else { continue };
        let scheme = json::read(&file).and_then(|text| json::parse(&text)).map_err(|error| {
            error
                .kind()
                .because(format!("{name} beside it, which must be mended or removed: {error}"))
        })?;
        if let Some(found) = read(&scheme.into(), name.into()) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
