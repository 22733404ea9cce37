//! The matrices that mix tokens: attention, its index and compressors, and recurrent blocks.

use super::matrix::{Matrix, Role, Split};
use super::reader::{MAX_SIZE, Reader};
use crate::plan::cache::{Attention, Layer, Sparse, State};
use crate::plan::families::{Heads, Index, Layers, Recurrent};

const ATTENTION: &str = "self_attn attn attention self_attention mixer";
const OUTPUT: &str = "o_proj out_proj wo wo_b dense";

pub(super) fn matrices(reader: &Reader, layer: &Layer, hidden: u128) -> Vec<Matrix> {
    let mut matrices = Vec::new();
    if let Some(attention) = &layer.attention {
        matrices = match reader.config.family.heads {
            _ if attention.latent => latent(reader, attention, hidden),
            Heads::Single => single(reader, attention, hidden),
            _ => grouped(reader, attention, hidden),
        };
        if reader.config.family.layers == Layers::Doubled {
            let copy = |block| matrices.iter().map(move |&matrix| Matrix { block, ..matrix });
            matrices = copy("self_attn.0").chain(copy("self_attn.1")).collect();
        }
        matrices.extend(sparse(reader, layer.sparse, hidden));
    }
    if let Some(state) = &layer.state {
        matrices.extend(recurrent(reader, state, hidden));
    }
    matrices
}

fn matrix(name: &'static str, parameters: u128) -> Matrix {
    Matrix::new(ATTENTION, name, parameters)
}

fn gate(reader: &Reader, parameters: u128) -> Matrix {
    matrix("gate_proj g_proj", u128::from(reader.flag("attention_output_gate")) * parameters)
}

fn grouped(reader: &Reader, attention: &Attention, hidden: u128) -> Vec<Matrix> {
    let family = reader.config.family;
    let input = hidden * if family.heads == Heads::Zamba { 2 } else { 1 };
    let queries = input * attention.heads.value * attention.key_dim;
    let output = hidden * attention.heads.value * attention.value_dim;
    let queries = queries * if family.heads == Heads::Gated { 2 } else { 1 };
    let mut matrices =
        vec![matrix("q_proj qkv_proj", queries), matrix(OUTPUT, output), gate(reader, output)];
    let kv = |name, dim| matrix(name, input * attention.kv_heads.value * dim).split(Split::WithKv);
    if !attention.borrows {
        matrices.push(kv("k_proj qkv_proj", attention.key_dim));
        let from_keys = family.heads == Heads::Gemma4 && !attention.slides;
        if !(from_keys && reader.flag("attention_k_eq_v")) {
            matrices.push(kv("v_proj qkv_proj", attention.value_dim));
        }
    }
    matrices
}

fn latent(reader: &Reader, attention: &Attention, hidden: u128) -> Vec<Matrix> {
    let heads = attention.heads.value;
    let (nope, value) = (reader.size("qk_nope_head_dim"), reader.size("v_head_dim"));
    let queries = heads * (nope + reader.size("qk_rope_head_dim"));
    let mut matrices = match reader.optional("q_lora_rank") {
        Some(rank) => vec![
            matrix("q_a_proj", hidden * rank).split(Split::Never),
            matrix("q_b_proj", rank * queries),
        ],
        None => vec![matrix("q_proj", hidden * queries)],
    };
    matrices.extend([
        matrix("kv_a_proj_with_mqa", hidden * attention.key_dim).split(Split::WithKv),
        matrix("kv_b_proj", reader.size("kv_lora_rank") * heads * (nope + value)),
        matrix(OUTPUT, heads * value * hidden),
        gate(reader, heads * value * hidden),
    ]);
    matrices
}

/// DeepSeek V4, which factors both the queries and the output.
fn single(reader: &Reader, attention: &Attention, hidden: u128) -> Vec<Matrix> {
    let queries = attention.heads.value * attention.key_dim;
    let (q_rank, o_rank) = (reader.size("q_lora_rank"), reader.size("o_lora_rank"));
    vec![
        matrix("q_a_proj wq_a", hidden * q_rank).split(Split::Never),
        matrix("q_b_proj wq_b", q_rank * queries),
        matrix("kv_proj wkv", hidden * attention.key_dim).split(Split::WithKv),
        matrix("o_a_proj wo_a", queries * o_rank),
        matrix("o_b_proj wo_b", reader.size("o_groups") * o_rank * hidden),
    ]
}

fn sparse(reader: &Reader, sparse: Sparse, hidden: u128) -> Vec<Matrix> {
    let compressor = matrix("compressor", hidden * sparse.compressor_values).role(Role::Plain);
    let mut matrices = vec![compressor];
    if let Some(dim) = sparse.index_dim {
        let input = match reader.config.family.index {
            Some(Index::MiniMax | Index::Qwen) => hidden,
            _ => reader.size("q_lora_rank"),
        };
        let nested = reader.config.family.index == Some(Index::Kimi);
        let heads =
            reader.size(if nested { "dsa_config.index_num_heads" } else { "index_n_heads" });
        matrices.extend([
            matrix("indexer.wq_b index_q_proj", input * heads * dim),
            matrix("indexer.wk index_k_proj", hidden * dim),
        ]);
    }
    matrices.into_iter().map(|matrix| matrix.split(Split::Never)).collect()
}

fn recurrent(reader: &Reader, state: &State, hidden: u128) -> Vec<Matrix> {
    let block = match state.kind {
        Recurrent::Mamba | Recurrent::Mamba2 => "mamba mixer",
        Recurrent::DeltaNet => "linear_attn",
        Recurrent::Kda | Recurrent::Lightning | Recurrent::Ling => ATTENTION,
        Recurrent::Convolution => "conv",
    };
    let matrix = |name, parameters| Matrix::new(block, name, parameters);
    let &State { inner, conv_channels, .. } = state;
    let mut matrices = match state.kind {
        Recurrent::Mamba => {
            let step = reader.config.stated_count("mamba_dt_rank").filter(|&rank| rank <= MAX_SIZE);
            let step = step.unwrap_or(hidden.div_ceil(16));
            let steps_and_state = inner * (2 * step + 3 * reader.size("mamba_d_state"));
            vec![matrix("in_proj", 2 * hidden * inner), matrix("x_proj", steps_and_state)]
        }
        Recurrent::Mamba2 => {
            vec![matrix("in_proj", hidden * (inner + conv_channels + state.heads.value))]
        }
        Recurrent::DeltaNet => vec![
            matrix("in_proj_qkv in_proj_qkvz", hidden * conv_channels),
            matrix("in_proj_z in_proj_qkvz", hidden * inner),
            matrix("in_proj_a in_proj_ba", 2 * hidden * reader.size("linear_num_value_heads")),
        ],
        Recurrent::Kda => {
            let factored = (hidden + inner) * reader.size("linear_head_dim");
            let full_rank = reader.flag("linear_attn_config.use_full_rank_gate");
            vec![
                matrix("q_proj", hidden * inner),
                matrix("k_proj", hidden * inner),
                matrix("v_proj", hidden * inner),
                matrix("f_b_proj", factored),
                matrix("g_b_proj g_proj", if full_rank { hidden * inner } else { factored }),
                matrix("b_proj", hidden * state.heads.value),
            ]
        }
        Recurrent::Lightning | Recurrent::Ling => vec![
            matrix("qkv_proj query_key_value q_proj", 3 * hidden * inner),
            matrix("g_proj output_gate", hidden * inner),
            // Only delta attention, which has the convolution, has a gate for forgetting.
            matrix("f_proj", u128::from(state.conv_length > 0) * hidden * inner),
        ],
        Recurrent::Convolution => vec![matrix("in_proj", 3 * hidden * inner)],
    };
    matrices.extend([
        matrix(OUTPUT, inner * hidden),
        matrix("conv1d", conv_channels * state.conv_length).role(Role::Plain),
    ]);
    matrices
}
