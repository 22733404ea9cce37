//! Text to tokens and back, through the model's own chat template.

use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, context};
use serde::Deserialize;
use tokenizers::Tokenizer;

use super::read_json;

pub struct Chat {
    tokenizer: Tokenizer,
    template: Template,
}

#[derive(Deserialize)]
struct Template {
    chat_template: String,
    bos_token: Option<String>,
    eos_token: Option<String>,
}

impl Chat {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let tokenizer = Tokenizer::from_file(&path)
            .map_err(Error::from_boxed)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let template = read_json(&folder.join("tokenizer_config.json"), |json| {
            Ok(Template::deserialize(json)?)
        })?;
        Ok(Self { tokenizer, template })
    }

    /// The tokens of a conversation in which the user has said `prompt` and the model is to answer.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        self.tokenize(&self.render(&[("user", prompt)])?)
    }

    /// Adds the user's next message to a conversation. The model's own tokens stay as it chose them,
    /// which is not always how their text would be tokenized.
    pub fn append(&self, tokens: &mut Vec<u32>, message: &str) -> Result<()> {
        const ANSWER: &str = "<the last answer>";
        if tokens.is_empty() {
            *tokens = self.encode(message)?;
            return Ok(());
        }
        let text = self.render(&[("user", ""), ("assistant", ANSWER), ("user", message)])?;
        let (_, rest) = text.split_once(ANSWER).context("the `chat_template` drops answers")?;
        let rest = self.tokenize(rest)?;
        // An answer that was not cut short has closed itself.
        let closed = tokens.last() == rest.first();
        tokens.extend(&rest[usize::from(closed)..]);
        Ok(())
    }

    fn render(&self, messages: &[(&str, &str)]) -> Result<String> {
        let messages = messages.iter().map(|&(role, content)| context! { role, content });
        let Template { chat_template, bos_token, eos_token } = &self.template;
        let mut jinja = Environment::new();
        // Chat templates are written for these two settings, which transformers turns on.
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        let conversation = context! {
            messages => messages.collect::<Vec<_>>(),
            add_generation_prompt => true,
            bos_token => bos_token.as_deref().unwrap_or_default(),
            eos_token => eos_token.as_deref().unwrap_or_default(),
        };
        jinja
            .render_str(chat_template, conversation)
            .context("cannot apply the `chat_template` of tokenizer_config.json")
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, false).map_err(Error::from_boxed)?;
        ensure!(
            !encoding.is_empty(),
            "the `chat_template` of tokenizer_config.json gives no tokens"
        );
        Ok(encoding.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(Error::from_boxed)
    }
}
