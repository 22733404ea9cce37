//! The prefill worker: computes each prompt's KV cache and offers it.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use kvferry::{Advance, Client, OfferEnd, OfferOptions, Pool};

use crate::EngineOptions;
use crate::cache::Cache;
use crate::messages::{Offered, Prefilled, send};
use crate::model::Model;

/// Decode pulls only once it has finished the previous answer, which on a busy CPU takes minutes.
const LEASE: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct Prefill {
    /// The socket of this worker's agent
    #[arg(long, value_name = "PATH", env = "KVFERRY_SOCKET")]
    socket: PathBuf,
    /// Offer before computing, and let decode pull each layer of each chunk as it is done
    #[arg(long)]
    stream: bool,
    /// After the last prompt, stay connected to the agent until standard input ends
    #[arg(long)]
    stay: bool,
    #[command(flatten)]
    engine: EngineOptions,
    /// What to ask; each is a request of its own
    #[arg(required = true)]
    prompts: Vec<String>,
}

impl Prefill {
    pub fn run(self) -> Result<()> {
        let client = Client::connect_blocking(&self.socket)?;
        let (model, cache) = self.engine.load()?;
        let pool = cache.register(&client)?;
        for prompt in &self.prompts {
            let prompt = model.chat.encode(prompt)?;
            let end = self.serve(&model, &cache, &pool, &prompt)?;
            ensure!(
                end == OfferEnd::Released,
                "decode did not take the offer, which ended as {end:?}"
            );
        }
        if self.stay {
            io::copy(&mut io::stdin(), &mut io::sink())?;
        }
        Ok(())
    }

    fn serve(&self, model: &Model, cache: &Cache, pool: &Pool, prompt: &[u32]) -> Result<OfferEnd> {
        // Declared before the offer, so that on an error the offer is revoked before its blocks are freed.
        let mut sequence = cache.sequence(prompt.len())?;
        let options = OfferOptions::default().fingerprint(model.fingerprint(prompt)).lease(LEASE);
        let announce =
            |ticket: &str| send(&Offered { prompt: prompt.to_vec(), ticket: ticket.into() });

        let (offer, first_token) = if self.stream {
            let offer = pool.offer(sequence.blocks(), prompt.len(), options.ready(false))?;
            announce(offer.ticket())?;
            let mut offered_blocks = 0;
            let first_token = model.prefill(&mut sequence, prompt, |sequence, layers| {
                let tail = &sequence.blocks()[offered_blocks..];
                offered_blocks += tail.len();
                Ok(offer.advance(
                    Advance::default().tokens(sequence.len()).layers(layers).blocks(tail),
                )?)
            })?;
            (offer, first_token)
        } else {
            let first_token = model.prefill(&mut sequence, prompt, |_, _| Ok(()))?;
            let offer = pool.offer(sequence.blocks(), prompt.len(), options)?;
            announce(offer.ticket())?;
            (offer, first_token)
        };
        send(&Prefilled { first_token })?;
        Ok(offer.wait_blocking(None)?)
    }
}
