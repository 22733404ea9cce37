//! A worker that takes part in one conversation, which moves from worker to worker.
//!
//! Whoever has the next step pulls the tokens that it lacks from those who computed them, and then
//! keeps its own new ones on offer. That is how a request moves in mid-answer, and how prefill gets an
//! answer's KV back for the next turn.

use std::io::stdin;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use kvferry::{Client, OfferOptions, Pool, PullOptions};
use serde::{Deserialize, Serialize};

use crate::EngineOptions;
use crate::cache::Sequence;
use crate::messages::{receive, send};
use crate::model::Model;

/// How long a conversation may take.
const LEASE: Duration = Duration::from_secs(900);

#[derive(Args)]
pub struct Converse {
    /// The socket of this worker's agent; without one, the worker must do every step itself
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineOptions,
}

/// A line of the input.
#[derive(Deserialize)]
struct Step {
    /// As the last step's worker left it.
    #[serde(default)]
    conversation: Conversation,
    /// The user's next message, if an answer has ended.
    say: Option<String>,
    /// The most tokens to add to the answer.
    generate: NonZeroUsize,
}

#[derive(Default, Serialize, Deserialize)]
struct Conversation {
    tokens: Vec<u32>,
    /// In order. Together they hold the KV of all tokens but the last.
    offers: Vec<Offered>,
}

#[derive(Serialize, Deserialize)]
struct Offered {
    ticket: String,
    end: usize,
}

/// A line of the output.
#[derive(Serialize)]
struct Done {
    conversation: Conversation,
    text: String,
    pulled_tokens: usize,
    /// Those that went through the model before the step's first new token.
    prefilled_tokens: usize,
    kv_sha256: String,
}

impl Converse {
    pub fn run(self) -> Result<()> {
        let client = self.socket.map(Client::connect_blocking).transpose()?;
        let (model, cache) = self.engine.load()?;
        let pool = client.map(|client| cache.register(&client)).transpose()?;
        // Declared before the offers, which so are revoked before its blocks are freed.
        let mut sequence = cache.sequence(0)?;
        let mut offers = Vec::new();
        while let Some(Step { mut conversation, say, generate }) = receive(&mut stdin().lock())? {
            let (held, computed) = (sequence.len(), sequence.computed);
            if let Some(pool) = &pool {
                catch_up(&model, pool, &conversation, &mut sequence)?;
            }
            let (tokens, first_token) = (&mut conversation.tokens, sequence.len());
            if let Some(message) = say {
                model.chat.append(tokens, &message)?;
            }

            let asked = tokens.len();
            let lacking = tokens.get(first_token..).context("this is another conversation")?;
            let mut token = model.prefill(&mut sequence, lacking, |_, _| Ok(()))?;
            let prefilled_tokens = sequence.computed - computed;
            tokens.push(token);
            while tokens.len() < asked + generate.get() && !model.config.ends_answer(token) {
                token = model.step(&mut sequence, token)?;
                tokens.push(token);
            }

            if let Some(pool) = &pool {
                let end = sequence.len();
                let options = OfferOptions::default()
                    .first_token(first_token)
                    .fingerprint(model.fingerprint(&tokens[..end]))
                    .readers(None)
                    .lease(LEASE);
                let offer = pool.offer(sequence.blocks(), end, options)?;
                conversation.offers.push(Offered { ticket: offer.ticket().into(), end });
                offers.push(offer);
            }
            let (text, kv_sha256) = (model.chat.decode(&tokens[asked..])?, sequence.digest()?);
            let pulled_tokens = first_token - held;
            send(&Done { conversation, text, pulled_tokens, prefilled_tokens, kv_sha256 })?;
        }
        Ok(())
    }
}

/// Pulls what others have computed since this worker's last step.
fn catch_up(
    model: &Model,
    pool: &Pool,
    Conversation { tokens, offers }: &Conversation,
    sequence: &mut Sequence,
) -> Result<()> {
    let held = sequence.len();
    let Some(end) = offers.last().map(|last| last.end).filter(|&end| end > held) else {
        return Ok(());
    };
    ensure!(offers.iter().all(|it| it.end <= tokens.len()), "an offer is past the conversation");
    sequence.grow(end - held)?;
    let fingerprints = offers.iter().map(|offer| model.fingerprint(&tokens[..offer.end]));
    let options = PullOptions::default().skip_tokens(held).tokens(end).fingerprints(fingerprints);
    let tickets = offers.iter().map(|offer| &offer.ticket);
    pool.pull(tickets, sequence.blocks(), options)?.wait_blocking(None)?;
    Ok(())
}
