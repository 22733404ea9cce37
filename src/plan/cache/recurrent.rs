//! The state of a recurrent layer: the last inputs of a short convolution, and a matrix for each head.

use super::store::{Count, Entries, Store, Width};
use super::{HIDDEN, SMALL};
use crate::plan::config::Config;
use crate::plan::families::Recurrent;
use kvferry_core::error::Result;

#[derive(Clone, Debug)]
pub(in crate::plan) struct State {
    pub kind: Recurrent,
    /// The heads or channels that ranks divide.
    pub heads: Count,
    /// Mamba 2's groups of heads, which ranks divide or copy as they do KV heads.
    pub groups: Option<Count>,
    /// The width of the block's output, before it is projected back.
    pub inner: u128,
    pub conv_channels: u128,
    pub conv_length: u128,
}

impl State {
    /// Adds what the layer keeps to `stores`.
    pub(super) fn new(config: &Config, kind: Recurrent, stores: &mut Vec<Store>) -> Result<Self> {
        let size = |field| config.required(field, SMALL);
        let count = |field| Count::read(config, field, SMALL);
        let hidden = || config.required("hidden_size", HIDDEN);
        let mut groups = None;
        // The matrices have `inner` rows of `row` values in all.
        let (heads, inner, row, channels, conv_length) = match kind {
            Recurrent::Mamba => {
                let inner = size("mamba_expand")? * hidden()?;
                let heads =
                    Count { value: inner, field: "`mamba_expand` times `hidden_size`".into() };
                (heads, inner, size("mamba_d_state")?, inner, size("mamba_d_conv")?)
            }
            Recurrent::Mamba2 => {
                groups = Some(count("n_groups")?);
                let heads = count("mamba_num_heads")?;
                let inner = heads.value * mamba2_head_dim(config, heads.value)?;
                (heads, inner, size("ssm_state_size")?, inner, size("conv_kernel")?)
            }
            Recurrent::DeltaNet => {
                let (heads, key_dim) =
                    (count("linear_num_key_heads")?, size("linear_key_head_dim")?);
                let inner = size("linear_num_value_heads")? * size("linear_value_head_dim")?;
                let channels = 2 * heads.value * key_dim + inner;
                (heads, inner, key_dim, channels, size("linear_conv_kernel_dim")?)
            }
            Recurrent::Kda => {
                let (heads, dim) = (count("linear_num_heads")?, size("linear_head_dim")?);
                let inner = heads.value * dim;
                (heads, inner, dim, 3 * inner, size("linear_conv_kernel_dim")?)
            }
            Recurrent::Lightning | Recurrent::Ling => {
                // transformers overwrites Ling's `head_dim`, and saves it under this name.
                let saved = config.states("linear_head_dim");
                let dim = size(if saved { "linear_head_dim" } else { "head_dim" })?;
                let heads = count("num_attention_heads")?;
                let inner = heads.value * dim;
                let delta = kind == Recurrent::Ling && is_ling_3(config);
                let length = if delta { size("linear_conv_kernel_dim")? } else { 0 };
                (heads, inner, dim, 3 * inner, length)
            }
            Recurrent::Convolution => {
                let heads = Count::read(config, "hidden_size", HIDDEN)?;
                (heads, hidden()?, 0, hidden()?, size("conv_L_cache")?)
            }
        };
        let convolution = |heads, values| Store {
            entries: Entries::Fixed(conv_length),
            heads,
            values,
            width: Width::Compute,
        };
        stores.push(convolution(channels, 1));
        stores.push(Store {
            entries: Entries::Fixed(1),
            heads: inner,
            values: row,
            width: Width::F32,
        });
        let mut conv_channels = channels;
        if let Some(groups) = &groups {
            stores.push(convolution(groups.value, 2 * row));
            conv_channels += groups.value * 2 * row;
        }
        Ok(Self { kind, heads, groups, inner, conv_channels, conv_length })
    }

    pub(super) fn has_matrix(&self) -> bool {
        self.kind != Recurrent::Convolution
    }
}

/// Ling 2.5 and Ling 3 share a `model_type`. SGLang tells them apart by the convolution, and vLLM
/// by the class.
fn is_ling_3(config: &Config) -> bool {
    let class = config.fields.get("architectures").and_then(|names| names[0].as_str());
    config.states("linear_conv_kernel_dim") || class.is_some_and(|class| class.contains("V3"))
}

fn mamba2_head_dim(config: &Config, heads: u128) -> Result<u128> {
    if !config.get("mamba_head_dim")?.is_some_and(|dim| dim == "auto") {
        return config.required("mamba_head_dim", SMALL);
    }
    let inner = match config.optional("mamba_d_ssm", HIDDEN)? {
        Some(inner) => inner,
        None => config.required("mamba_expand", SMALL)? * config.required("hidden_size", HIDDEN)?,
    };
    if !inner.is_multiple_of(heads) {
        let what = format!("is {heads}, which does not divide the {inner} channels");
        return Err(config.refusal("mamba_num_heads", &what));
    }
    Ok(inner / heads)
}
