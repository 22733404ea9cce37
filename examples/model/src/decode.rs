//! The decode worker: pulls each prompt's KV cache and generates the answer.

use std::io::{BufRead, stdin};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use kvferry::{Client, Pool, PullOptions};

use crate::EngineOptions;
use crate::answer::AnswerOptions;
use crate::cache::Cache;
use crate::messages::{Answer, Moved, Offered, Prefilled, receive, send};
use crate::model::Model;

/// A streamed pull lasts as long as the prefill, and a CPU takes minutes over a long prompt.
const TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Args)]
pub struct Decode {
    /// The socket of this worker's agent
    #[arg(long, value_name = "PATH", env = "KVFERRY_SOCKET")]
    socket: PathBuf,
    /// Stand in for a prefix-cache hit: compute the first TOKENS here, and pull only the rest
    #[arg(long, value_name = "TOKENS", default_value_t = 0)]
    prefix_hit: usize,
    /// Move nothing and decode from the blocks as they are, to show that the answer needs the transfer
    #[arg(long)]
    no_transfer: bool,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

impl Decode {
    pub fn run(self) -> Result<()> {
        let client = Client::connect_blocking(&self.socket)?;
        let (model, cache) = self.engine.load()?;
        let pool = cache.register(&client)?;
        let input = &mut stdin().lock();
        while let Some(offered) = receive(input).context("expected an offer from prefill")? {
            let answer = self.serve(&model, &cache, &pool, &offered, input).inspect_err(|_| {
                // A failed pull releases nothing and this worker will not retry, so prefill would wait
                // out its lease. If declining fails too, the first error is the one to report.
                let _ = client.decline([&offered.ticket]);
            })?;
            send(&answer)?;
        }
        Ok(())
    }

    fn serve(
        &self,
        model: &Model,
        cache: &Cache,
        pool: &Pool,
        offered: &Offered,
        input: &mut impl BufRead,
    ) -> Result<Answer> {
        let Offered { prompt, ticket } = offered;
        let mut sequence = self.answer.sequence(cache, prompt)?;
        let held = self.prefix_hit.min(prompt.len());
        if held > 0 {
            model.prefill(&mut sequence, &prompt[..held], |_, _| Ok(()))?;
        }
        sequence.grow(prompt.len() - held)?;

        let skipped = if self.no_transfer { prompt.len() } else { held };
        let options = PullOptions::default()
            .fingerprint(model.fingerprint(prompt))
            .tokens(prompt.len())
            .skip_tokens(skipped)
            .timeout(TIMEOUT);
        let stats = pool.pull([ticket], sequence.blocks(), options)?.wait_blocking(None)?;
        let moved = Moved {
            tokens: stats.tokens - skipped,
            bytes: stats.bytes,
            seconds: stats.elapsed.as_secs_f64(),
            path: stats.path.to_string(),
            transport: stats.transport.to_string(),
        };

        let Prefilled { first_token } = receive(input)
            .context("expected the first token from prefill")?
            .context("prefill ended before it sent the first token")?;
        self.answer.generate(model, sequence, first_token, Some(moved))
    }
}
