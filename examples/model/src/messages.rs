//! The JSON lines that the workers write. A pipe from prefill to decode is the whole router.

use std::io::{self, BufRead, Write};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Prefill's first line for a request, written as soon as the offer exists.
#[derive(Serialize, Deserialize)]
pub struct Offered {
    pub prompt: Vec<u32>,
    pub ticket: String,
}

/// Prefill's second line, written when it has run the whole prompt.
#[derive(Serialize, Deserialize)]
pub struct Prefilled {
    pub first_token: u32,
}

/// The one line that `decode` and `single` write for a request.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub text: String,
    pub tokens: Vec<u32>,
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens this process ran through the model.
    pub computed_tokens: usize,
    /// A hash of the prompt's KV as this process held it.
    pub kv_sha256: String,
    pub moved: Option<Moved>,
}

/// What a pull brought.
#[derive(Serialize, Deserialize)]
pub struct Moved {
    pub tokens: usize,
    pub bytes: u64,
    pub seconds: f64,
    pub path: String,
    pub transport: String,
}

pub fn send(message: &impl Serialize) -> Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(message)?)
        .context("cannot write to standard output")
}

/// The next line's message, or `None` at the end of the input.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> Result<Option<T>> {
    let line = input.lines().next().transpose()?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}
