//! Shows the decode worker's answers, and checks them against a one-process run.

use std::fs::File;
use std::io::BufReader;
use std::iter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::messages::{Answer, Moved, receive};

#[derive(Args)]
pub struct Compare {
    /// The output of `decode`
    split: PathBuf,
    /// The output of `single` for the same prompts
    single: PathBuf,
}

impl Compare {
    pub fn run(self) -> Result<()> {
        let (split, single) = (read(&self.split)?, read(&self.single)?);
        ensure!(
            split.len() == single.len() && !split.is_empty(),
            "there are {} answers from two workers and {} from one process",
            split.len(),
            single.len()
        );
        for (split, single) in iter::zip(split, single) {
            show(&split);
            ensure!(
                split.tokens == single.tokens,
                "the tokens differ from those of one process, which answers {:?}",
                single.text
            );
            println!(
                "Checked:  all {} tokens equal those of a one-process run",
                split.tokens.len()
            );
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<Vec<Answer>> {
    let answers = || {
        let mut input = BufReader::new(File::open(path)?);
        iter::from_fn(|| receive(&mut input).transpose()).collect::<Result<_>>()
    };
    answers().with_context(|| format!("cannot read answers from {}", path.display()))
}

fn show(answer: &Answer) {
    println!("\n{}\n", answer.text);
    if let Some(Moved { tokens, bytes, seconds, path, transport }) = &answer.moved {
        println!(
            "Moved:    the KV of {tokens} tokens, {bytes} bytes in {:.1} ms ({path} path, {transport})",
            seconds * 1e3
        );
    }
    println!(
        "Computed: {} of the prompt's {} tokens, in the decode worker",
        answer.computed_tokens, answer.prompt_tokens
    );
}
