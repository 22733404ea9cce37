//! Prefill and decode in one process, with no kvferry transfer: the reference for the two workers.

use anyhow::Result;
use clap::Args;

use crate::EngineOptions;
use crate::answer::AnswerOptions;
use crate::messages::send;

#[derive(Args)]
pub struct Single {
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    answer: AnswerOptions,
    /// What to ask; each is a request of its own
    #[arg(required = true)]
    prompts: Vec<String>,
}

impl Single {
    pub fn run(self) -> Result<()> {
        let (model, cache) = self.engine.load()?;
        for prompt in &self.prompts {
            let prompt = model.chat.encode(prompt)?;
            let mut sequence = self.answer.sequence(&cache, &prompt)?;
            let first = model.prefill(&mut sequence, &prompt, |_, _| Ok(()))?;
            send(&self.answer.generate(&model, sequence, first, None)?)?;
        }
        Ok(())
    }
}
