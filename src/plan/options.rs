//! The deployment to plan for.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::invalid;
use kvferry_core::error::{Error, Result, ensure};

/// A deployment. Start from the default and set fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Options {
    /// How many sequences are held at once. The default is 1.
    pub batch: u64,
    /// The tensor-parallel size. The default is 1.
    pub tp: u32,
    /// The pipeline-parallel size. The default is 1.
    pub pp: u32,
    /// The type of the cache's values. The default is bf16, whatever the weights' type.
    pub kv_dtype: KvDtype,
    /// The bytes of one GPU. The default is 80 GB.
    pub gpu_capacity: u64,
    /// The speed of each rank's link, in 10⁹ bits a second. The default is 400.
    pub link_gbps: f64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            batch: 1,
            tp: 1,
            pp: 1,
            kv_dtype: KvDtype::Bf16,
            gpu_capacity: 80_000_000_000,
            link_gbps: 400.0,
        }
    }
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        for (name, value) in [("batch", self.batch), ("tp", self.tp.into()), ("pp", self.pp.into())]
        {
            ensure!(value > 0, InvalidArgument, "{name} is 0: it must be at least 1");
        }
        let speed = self.link_gbps;
        ensure!(
            (1e-3..=1e6).contains(&speed),
            InvalidArgument,
            "the link speed is {speed:?} Gbit/s: it must be from 0.001 to 1,000,000"
        );
        Ok(())
    }
}

/// The type of a KV cache's values. It parses from these names and from PyTorch's and vLLM's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvDtype {
    /// Four bytes.
    F32,
    /// Two bytes.
    Bf16,
    /// Two bytes.
    F16,
    /// One byte, in either E4M3 or E5M2. Scales are not counted.
    Fp8,
}

impl KvDtype {
    pub(super) fn bytes(self) -> u128 {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::Fp8 => 1,
        }
    }

    /// The bytes of a value that the model computes with. An fp8 cache does not narrow it.
    pub(super) fn compute_bytes(self) -> u128 {
        self.bytes().max(2)
    }
}

impl FromStr for KvDtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "f16" | "fp16" | "float16" | "half" => Ok(Self::F16),
            "fp8" | "fp8_e4m3" | "fp8_e5m2" | "float8_e4m3fn" | "float8_e5m2" => Ok(Self::Fp8),
            _ => Err(invalid(format!("{text:?} is not a KV type: use f32, bf16, f16 or fp8"))),
        }
    }
}

impl fmt::Display for KvDtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// Parses a context length: `4096`, `32k` (32,768) or `1M` (1,048,576), in either case.
pub fn parse_tokens(text: &str) -> Result<u64> {
    let number = text.trim();
    let (digits, unit) = (number.strip_suffix(['k', 'K']).zip(Some(1 << 10)))
        .or(number.strip_suffix(['m', 'M']).zip(Some(1 << 20)))
        .unwrap_or((number, 1));
    // A leading zero is what is left of a thousands separator, as in the list `8,096`.
    let digits = Some(digits.trim_end()).filter(|digits| !digits.starts_with('0'));
    digits.and_then(|digits| digits.parse::<u64>().ok()?.checked_mul(unit)).ok_or_else(|| {
        invalid(format!(
            "{text:?} is not a context length: use a whole number from 1 to 2^64 - 1 with no \
             separators, such as 4096, 32k or 1M"
        ))
    })
}
