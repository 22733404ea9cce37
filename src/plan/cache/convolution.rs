//! The last inputs that short convolutions hold back, outside recurrent blocks.

use super::attention::Attention;
use super::store::{Entries, Store, Width};
use super::{HIDDEN, SMALL};
use crate::plan::config::Config;
use crate::plan::families::{Heads, Index};
use kvferry_core::error::Result;

/// The state of the convolutions that Inkling and ZAYA have in each attention layer.
pub(super) fn around_attention(config: &Config, attention: &Attention) -> Result<Vec<Store>> {
    let size = |field| config.required(field, SMALL);
    let held = |tokens, heads, values| Store {
        entries: Entries::Fixed(tokens),
        heads,
        values,
        width: Width::Compute,
    };
    let (kv_heads, dim) = (attention.kv_heads.value, attention.key_dim);
    Ok(match config.family.heads {
        // Over the keys and the values, and over the outputs of attention and of the MLP.
        Heads::Inkling => vec![
            held(size("conv_kernel")?, kv_heads, 2 * dim),
            held(size("conv_kernel")?, config.required("hidden_size", HIDDEN)?, 2),
        ],
        // Two in a row over the queries and keys. Half of each value comes from the token before.
        Heads::Zaya => {
            let tokens = size("cca_time0")? + size("cca_time1")? - 2;
            let queries = attention.heads.value / kv_heads;
            vec![held(tokens, kv_heads, (queries + 1) * dim), held(1, kv_heads, dim / 2)]
        }
        _ => Vec::new(),
    })
}

/// The state of the convolution that follows Qwen 4's n-gram embeddings, in the layers with them.
pub(super) fn after_ngrams(config: &Config, layer: usize, count: usize) -> Result<Vec<Store>> {
    let listed = || config.layer_list("ple_layer_ids", 1..count + 1).map(Option::unwrap_or_default);
    if config.family.index != Some(Index::Qwen) || !listed()?.contains(&(layer + 1)) {
        return Ok(Vec::new());
    }
    let size = |field| config.required(field, SMALL);
    let entries = Entries::Fixed((size("ple_conv_kernel_size")? - 1) * size("ngram_size")?);
    let channels = size("hc_count")? * config.required("hidden_size", HIDDEN)?;
    Ok(vec![Store::whole(entries, channels, Width::Compute)])
}
