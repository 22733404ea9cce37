//! Generating an answer, in the same way whether the prompt's KV was computed here or pulled.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::Args;

use crate::cache::{Cache, Sequence};
use crate::messages::{Answer, Moved};
use crate::model::Model;

#[derive(Args)]
pub struct AnswerOptions {
    /// The longest answer
    #[arg(long, value_name = "TOKENS", default_value = "64")]
    max_tokens: NonZeroUsize,
}

impl AnswerOptions {
    /// An empty sequence with room for `prompt` and its longest answer.
    pub fn sequence<'a>(&self, cache: &'a Cache, prompt: &[u32]) -> Result<Sequence<'a>> {
        cache.sequence(prompt.len().saturating_add(self.max_tokens.get()))
    }

    /// Decodes greedily from `first`, for a `sequence` that holds the prompt.
    pub fn generate(
        &self,
        model: &Model,
        mut sequence: Sequence,
        first: u32,
        moved: Option<Moved>,
    ) -> Result<Answer> {
        let (prompt_tokens, computed_tokens) = (sequence.len(), sequence.computed);
        let kv_sha256 = sequence.digest()?;
        let (mut tokens, mut token) = (vec![first], first);
        while tokens.len() < self.max_tokens.get() && !model.config.ends_answer(token) {
            token = model.step(&mut sequence, token)?;
            tokens.push(token);
        }
        let text = model.chat.decode(&tokens)?;
        Ok(Answer { text, tokens, prompt_tokens, computed_tokens, kv_sha256, moved })
    }
}
