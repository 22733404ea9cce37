//! The fields of a Llama `config.json` that the forward pass needs.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    eos_token_id: TokenIds,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl Config {
    /// Refuses what the forward pass does not implement, which would otherwise give fluent nonsense.
    pub fn new(json: Value) -> Result<Self> {
        for (field, supported) in [
            ("model_type", Value::from("llama")),
            ("hidden_act", "silu".into()),
            ("attention_bias", false.into()),
            ("mlp_bias", false.into()),
            ("rope_scaling", Value::Null),
        ] {
            let found = json.get(field).unwrap_or(&supported);
            ensure!(
                *found == supported,
                "`{field}` is {found}, and this example runs only models where it is {supported}"
            );
        }
        let config: Self = serde_json::from_value(json)?;
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "`num_attention_heads` ({heads}) must be a positive multiple of \
             `num_key_value_heads` ({kv_heads})"
        );
        ensure!(
            heads.checked_mul(config.head_dim()).is_some_and(|width| width > 0),
            "{heads} heads of size {} cannot be: check `head_dim` and `hidden_size`",
            config.head_dim()
        );
        ensure!(config.num_hidden_layers > 0, "`num_hidden_layers` must be positive");
        Ok(config)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn ends_answer(&self, token: u32) -> bool {
        match &self.eos_token_id {
            TokenIds::One(id) => *id == token,
            TokenIds::Many(ids) => ids.contains(&token),
        }
    }
}
