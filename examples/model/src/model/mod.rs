//! A Llama chat model from a Hugging Face folder, with chunked prefill and greedy decoding.

mod chat;
mod llama;

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::cache::Sequence;
use crate::config::Config;
use chat::Chat;
use llama::Llama;

pub struct Model {
    pub config: Config,
    pub chat: Chat,
    llama: Llama,
    /// The most tokens in one forward pass.
    chunk: NonZeroUsize,
    /// A hash, still open, of the configuration and weights.
    identity: Sha256,
}

impl Model {
    pub fn load(folder: &Path, chunk: NonZeroUsize) -> Result<Self> {
        let mut identity = Sha256::new();
        let config = read_json(&folder.join("config.json"), |json| {
            identity.update(json.to_string());
            Config::new(json)
        })?;
        let chat = Chat::load(folder)?;

        let path = folder.join("model.safetensors");
        let mut load_weights = || {
            let bytes = fs::read(&path)?;
            identity.update(&bytes);
            Llama::new(
                &config,
                VarBuilder::from_slice_safetensors(&bytes, DType::F32, &Device::Cpu)?,
            )
        };
        let llama = load_weights().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { config, chat, llama, chunk, identity })
    }

    /// Names the KV of `tokens` under this model. kvferry refuses a pull under any other name.
    pub fn fingerprint(&self, tokens: &[u32]) -> Vec<u8> {
        self.identity.clone().chain_update(bytemuck::cast_slice(tokens)).finalize().to_vec()
    }

    /// Appends the KV of `tokens` to `sequence`, chunk by chunk, and returns the token to follow.
    ///
    /// `after_layer(sequence, k)` is called whenever the first `k` layers hold the whole of
    /// `sequence` as it then stands.
    pub fn prefill(
        &self,
        sequence: &mut Sequence,
        tokens: &[u32],
        mut after_layer: impl FnMut(&Sequence, usize) -> Result<()>,
    ) -> Result<u32> {
        let mut last = None;
        for chunk in tokens.chunks(self.chunk.get()) {
            last = Some(self.llama.forward(sequence, chunk, &mut after_layer)?);
        }
        self.llama.predict(&last.context("the prompt has no tokens")?)
    }

    /// Appends the KV of one token to `sequence`, and returns the token to follow.
    pub fn step(&self, sequence: &mut Sequence, token: u32) -> Result<u32> {
        self.prefill(sequence, &[token], |_, _| Ok(()))
    }
}

fn read_json<T>(path: &Path, parse: impl FnOnce(Value) -> Result<T>) -> Result<T> {
    let read =
        || parse(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?);
    read().with_context(|| format!("cannot read {}", path.display()))
}
