//! Llama's forward pass in f32 on the CPU. Attention sees earlier tokens only through the cache.

use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};

use crate::cache::{Half, Sequence};
use crate::config::Config;

pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    /// The angle by which each pair of a head's elements turns from one token to the next.
    rope_steps: Vec<f32>,
}

impl Llama {
    pub fn new(config: &Config, weights: VarBuilder) -> Result<Self> {
        let (vocab, hidden, dim) = (config.vocab_size, config.hidden_size, config.head_dim());
        let embedding = embedding(vocab, hidden, weights.pp("model.embed_tokens"))?;
        let head = if config.tie_word_embeddings {
            Linear::new(embedding.embeddings().clone(), None)
        } else {
            linear_no_bias(hidden, vocab, weights.pp("lm_head"))?
        };
        let layers = (0..config.num_hidden_layers)
            .map(|index| Layer::new(config, index, weights.pp("model.layers").pp(index)))
            .collect::<Result<_>>()?;
        let norm = rms_norm(hidden, config.rms_norm_eps, weights.pp("model.norm"))?;
        let rope_steps =
            (0..dim).step_by(2).map(|i| config.rope_theta.powf(i as f32 / dim as f32).recip());
        Ok(Self { embedding, layers, norm, head, rope_steps: rope_steps.collect() })
    }

    /// Appends the KV of `tokens` to `sequence`, and returns the last token's hidden state.
    ///
    /// `after_layer(sequence, k)` is called once the first `k` layers hold the new tokens.
    pub fn forward(
        &self,
        sequence: &mut Sequence,
        tokens: &[u32],
        after_layer: &mut impl FnMut(&Sequence, usize) -> Result<()>,
    ) -> Result<Tensor> {
        let positions = Positions::new(sequence.len(), tokens.len(), &self.rope_steps)?;
        sequence.grow(tokens.len())?;
        sequence.computed += tokens.len();
        let mut x = self.embedding.forward(&Tensor::new(tokens, &Device::Cpu)?)?;
        for layer in &self.layers {
            x = (layer.attention(&x, &positions, sequence)? + x)?;
            after_layer(sequence, layer.index + 1)?;
            x = (layer.feed_forward(&x)? + x)?;
        }
        Ok(x.narrow(0, tokens.len() - 1, 1)?)
    }

    /// The likeliest token to follow the one whose hidden state this is.
    pub fn predict(&self, hidden: &Tensor) -> Result<u32> {
        let logits = self.head.forward(&self.norm.forward(hidden)?)?;
        Ok(logits.squeeze(0)?.argmax(0)?.to_scalar()?)
    }
}

/// What all layers need to know of where the new tokens stand in their sequence.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// `[new tokens, all tokens]`: minus infinity where a token would see a later one.
    mask: Tensor,
}

impl Positions {
    fn new(start: usize, count: usize, rope_steps: &[f32]) -> Result<Self> {
        let end = start + count;
        let angles =
            (start..end).flat_map(|at| rope_steps.iter().map(move |step| at as f32 * step));
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape((count, ()))?;
        let mask = (start..end).flat_map(|at| {
            (0..end).map(move |seen| if seen > at { f32::NEG_INFINITY } else { 0.0 })
        });
        let mask = Tensor::from_iter(mask, &Device::Cpu)?.reshape((count, end))?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()?, mask })
    }

    /// Rotates `[heads, new tokens, dim]`.
    fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        Ok(rope(&x.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)?)
    }
}

struct Layer {
    index: usize,
    head_dim: usize,
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    feed_forward_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn new(config: &Config, index: usize, weights: VarBuilder) -> Result<Self> {
        let (hidden, inner, head_dim) =
            (config.hidden_size, config.intermediate_size, config.head_dim());
        let (queries, keys) = (config.num_attention_heads * head_dim, config.kv_heads() * head_dim);
        let linear = |name, from, to| linear_no_bias(from, to, weights.pp(name));
        let norm = |name| rms_norm(hidden, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            index,
            head_dim,
            attention_norm: norm("input_layernorm")?,
            query: linear("self_attn.q_proj", hidden, queries)?,
            key: linear("self_attn.k_proj", hidden, keys)?,
            value: linear("self_attn.v_proj", hidden, keys)?,
            output: linear("self_attn.o_proj", queries, hidden)?,
            feed_forward_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", hidden, inner)?,
            up: linear("mlp.up_proj", hidden, inner)?,
            down: linear("mlp.down_proj", inner, hidden)?,
        })
    }

    fn attention(&self, x: &Tensor, positions: &Positions, sequence: &Sequence) -> Result<Tensor> {
        let (count, dim) = (x.dim(0)?, self.head_dim);
        let x = self.attention_norm.forward(x)?;
        let project =
            |to: &Linear| to.forward(&x)?.reshape((count, (), dim))?.transpose(0, 1)?.contiguous();

        sequence.write_tail(self.index, Half::Keys, &positions.rotate(&project(&self.key)?)?)?;
        sequence.write_tail(self.index, Half::Values, &project(&self.value)?)?;
        let keys = sequence.read(self.index, Half::Keys)?;
        let values = sequence.read(self.index, Half::Values)?;
        let (kv_heads, length, _) = keys.dims3()?;

        // The query heads that share a KV head are stacked as rows, so that no KV is repeated.
        let queries = (positions.rotate(&project(&self.query)?)? / (dim as f64).sqrt())?;
        let scores = queries.reshape((kv_heads, (), dim))?.matmul(&keys.t()?)?;
        let scores = scores.reshape(((), count, length))?.broadcast_add(&positions.mask)?;
        let mixed = softmax_last_dim(&scores)?.reshape((kv_heads, (), length))?.matmul(&values)?;
        let mixed = mixed.reshape(((), count, dim))?.transpose(0, 1)?.reshape((count, ()))?;
        Ok(self.output.forward(&mixed)?)
    }

    fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.feed_forward_norm.forward(x)?;
        Ok(self.down.forward(&(self.gate.forward(&x)?.silu()? * self.up.forward(&x)?)?)?)
    }
}
