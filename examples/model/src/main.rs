//! Prefill and decode workers for a small Llama model, with a paged KV cache that kvferry moves.
//!
//! All use of kvferry is in `prefill`, `decode`, `converse`, `memory` and `Cache::register`.

mod answer;
mod cache;
mod compare;
mod config;
mod converse;
mod decode;
mod memory;
mod messages;
mod model;
mod prefill;
mod rings;
mod single;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};

use cache::{Cache, CacheOptions};
use model::Model;

/// Runs a small Llama model with prefill and decode in separate processes:
/// kvferry-model prefill --socket A PROMPT | kvferry-model decode --socket B
#[derive(Parser)]
#[command(version, verbatim_doc_comment)]
enum Command {
    /// Compute each prompt's KV cache, offer it, and print its ticket
    Prefill(prefill::Prefill),
    /// Read tickets from standard input, pull their KV caches, and print the answers
    Decode(decode::Decode),
    /// Prefill and decode in this one process, and print the answers
    Single(single::Single),
    /// Read steps of one conversation from standard input, pulling the KV that other workers have added
    Converse(converse::Converse),
    /// Show the answers of `decode`, and fail unless their tokens are those of `single`
    Compare(compare::Compare),
    /// Say which rings carried the cache, from the status of the two agents
    Rings(rings::Rings),
}

#[derive(Args)]
struct EngineOptions {
    /// A folder with config.json, model.safetensors, tokenizer.json and tokenizer_config.json
    #[arg(long, value_name = "DIR", env = "KVFERRY_MODEL_DIR")]
    model: PathBuf,
    /// The most prompt tokens in one forward pass
    #[arg(long, value_name = "TOKENS", default_value = "256")]
    chunk: NonZeroUsize,
    #[command(flatten)]
    cache: CacheOptions,
}

impl EngineOptions {
    fn load(&self) -> Result<(Model, Cache)> {
        let model = Model::load(&self.model, self.chunk)?;
        let cache = Cache::new(&model.config, &self.cache)?;
        Ok((model, cache))
    }
}

fn main() -> ExitCode {
    let (name, outcome) = match Command::parse() {
        Command::Prefill(command) => ("prefill", command.run()),
        Command::Decode(command) => ("decode", command.run()),
        Command::Single(command) => ("single", command.run()),
        Command::Converse(command) => ("converse", command.run()),
        Command::Compare(command) => ("compare", command.run()),
        Command::Rings(command) => ("rings", command.run()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{name}: error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
