//! The matrices of a layer's feed-forward block.

use serde_json::Value;

use super::matrix::{Matrix, Role, Split};
use super::reader::{MAX_SIZE, Reader};
use crate::plan::cache::{Block, Layer};
use crate::plan::families::Mlp;

const DENSE: &str = "mlp feed_forward ffn mixer";
const SHARED: &str = "mlp.shared_experts mlp.shared_expert block_sparse_moe.shared_experts \
    feed_forward.shared_expert ffn.shared_experts mixer.shared_experts share_expert shared_mlp";
// The first expert stands for all.
const EXPERTS: &str = "mlp.experts.0 block_sparse_moe.experts.0 feed_forward.experts.0 \
    ffn.experts.0 mixer.experts.0 moe moe.experts.0";
/// Gemma 4's `mlp` is only the dense part.
const EXPERTS_BESIDE_MLP: &str = "experts.0 moe.experts.0";
const PROJECTIONS: [&str; 3] = [
    "down_proj w2 fc2 c_proj output_linear",
    "up_proj gate_up_proj w3 fc1 c_fc input_linear",
    "gate_proj gate_up_proj w1 input_linear",
];

/// A feed-forward block's widths.
#[derive(Default)]
pub(super) struct Shape {
    dense: u128,
    /// All of the shared experts.
    shared: u128,
    expert: u128,
    experts: u128,
    active: u128,
}

impl Shape {
    pub fn new(
        reader: &Reader,
        layer: &Layer,
        (index, count): (usize, usize),
        hidden: u128,
    ) -> Self {
        let kind = kind(reader);
        let has_experts = match layer.block {
            Block::Absent => return Self::default(),
            Block::Dense => false,
            Block::Experts => true,
            Block::Usual => has_experts(reader, kind, index, count),
        };
        let experts = if has_experts { reader.size("num_experts") } else { 0 };
        let dense = || dense_width(reader, kind, layer, index, hidden);
        if experts <= 1 {
            return Self { dense: dense(), ..Self::default() };
        }
        let expert = reader.size(&reader.in_layer(
            match kind {
                Mlp::Experts if reader.config.states("moe_intermediate_size") => {
                    "moe_intermediate_size"
                }
                Mlp::Experts | Mlp::Llama4Experts | Mlp::JambaExperts | Mlp::GraniteExperts => {
                    "intermediate_size"
                }
                _ => "moe_intermediate_size",
            },
            index,
        ));
        let count = |field| reader.optional(&reader.in_layer(field, index));
        let shared = match kind {
            Mlp::Llama4Experts => expert,
            _ => match reader.optional("shared_expert_intermediate_size") {
                Some(width) => width,
                None => count("n_shared_experts").unwrap_or(0) * expert,
            },
        };
        let active = count("num_experts_per_tok").unwrap_or(1);
        let dense = if matches!(kind, Mlp::Gemma4 | Mlp::LongCat) { dense() } else { 0 };
        Self { dense, shared, expert, experts, active }
    }

    /// The width that one token passes through.
    pub fn active_width(&self) -> u128 {
        self.dense + self.shared + self.active * self.expert
    }

    pub fn matrices(&self, reader: &Reader, hidden: u128) -> Vec<Matrix> {
        let kind = reader.config.family.mlp;
        let gated = !matches!(kind, Mlp::Plain | Mlp::PlainWithPositions | Mlp::NemotronH);
        let routed = if kind == Mlp::Gemma4 { EXPERTS_BESIDE_MLP } else { EXPERTS };
        let latent = (self.experts > 0).then(|| reader.optional("moe_latent_size")).flatten();
        let experts = latent.unwrap_or(hidden) * self.expert * self.experts;
        let mut matrices = vec![
            Matrix::new(DENSE, "gate", hidden * self.experts).role(Role::Plain).split(Split::Never),
            Matrix::new(
                "mlp mixer block_sparse_moe",
                "routed_expert_down_proj fc1_latent_proj",
                2 * hidden * latent.unwrap_or(0),
            )
            .split(Split::Never),
        ];
        let dense: &[_] = if kind == Mlp::LongCat { &["mlps.0", "mlps.1"] } else { &[DENSE] };
        for &name in &PROJECTIONS[..if gated { 3 } else { 2 }] {
            matrices
                .extend(dense.iter().map(|block| Matrix::new(block, name, hidden * self.dense)));
            matrices.extend([
                Matrix::new(SHARED, name, hidden * self.shared),
                Matrix::new(routed, name, experts).role(Role::Expert),
            ]);
        }
        matrices
    }
}

/// An unlisted family is taken for the one whose fields it has.
fn kind(reader: &Reader) -> Mlp {
    let config = reader.config;
    match config.family.mlp {
        kind if config.is_listed() || !config.states("num_experts") => kind,
        _ if config.states("first_k_dense_replace") => Mlp::DeepSeekExperts,
        _ if config.states("moe_intermediate_size") => Mlp::QwenExperts,
        _ => Mlp::Experts,
    }
}

fn has_experts(reader: &Reader, kind: Mlp, index: usize, count: usize) -> bool {
    let config = reader.config;
    let position = index as u128;
    let ends_period = |field| (position + 1).is_multiple_of(reader.optional(field).unwrap_or(1));
    let lists = |field| {
        let layers = reader.or_doubt(config.list(field))??;
        Some(layers.iter().any(|layer| *layer == index))
    };
    let by_rule = || match kind {
        Mlp::QwenExperts => {
            lists("mlp_only_layers") != Some(true) && ends_period("decoder_sparse_step")
        }
        Mlp::Experts | Mlp::DeepSeekExperts => {
            position >= reader.optional("first_k_dense_replace").unwrap_or(0)
        }
        Mlp::Llama4Experts => {
            lists("moe_layers").unwrap_or_else(|| ends_period("interleave_moe_layer_step"))
        }
        Mlp::JambaExperts => {
            position % reader.size("expert_layer_period").max(1)
                == reader.size("expert_layer_offset")
        }
        _ => true,
    };
    match kind {
        Mlp::Gemma4 => reader.flag("enable_moe_block"),
        Mlp::LongCat => true,
        Mlp::Experts
        | Mlp::QwenExperts
        | Mlp::DeepSeekExperts
        | Mlp::Llama4Experts
        | Mlp::JambaExperts
        | Mlp::GraniteExperts => listed_as_sparse(reader, index, count).unwrap_or_else(by_rule),
        _ => false,
    }
}

/// Whether the layer has experts, if the config says so layer by layer.
fn listed_as_sparse(reader: &Reader, index: usize, count: usize) -> Option<bool> {
    let config = reader.config;
    if let Some(types) = reader.or_doubt(config.per_layer("mlp_layer_types", count))? {
        return Some(types[index] != "dense");
    }
    if let Some(Value::String(layers)) = config.fields.get("moe_layers_enum") {
        return Some(layers.split(',').any(|layer| layer.trim().parse() == Ok(index)));
    }
    config.fields.get("moe_layer_freq")?.as_array()?;
    reader.or_doubt(config.marks("moe_layer_freq", index, count))?
}

fn dense_width(reader: &Reader, kind: Mlp, layer: &Layer, index: usize, hidden: u128) -> u128 {
    let usual = || reader.size(&reader.in_layer("intermediate_size", index));
    let multiplier = |field: &str| {
        let value = reader.or_doubt(reader.config.get(field))??;
        let number = value.as_f64().ok_or_else(|| reader.config.wrong(field, value, "a number"));
        reader.or_doubt(number)
    };
    let times = |width: u128, factor: f64| ((width as f64 * factor) as u128).min(MAX_SIZE);
    match kind {
        Mlp::Absent => 0,
        Mlp::Plain | Mlp::PlainWithPositions => {
            reader.optional("intermediate_size").unwrap_or(4 * hidden)
        }
        Mlp::Halved => usual() / 2,
        Mlp::GraniteExperts => reader.size("shared_expert_intermediate_size"),
        Mlp::Llama4Experts => reader.size("intermediate_size_mlp"),
        Mlp::Gemma4 => {
            let borrows = layer.attention.as_ref().is_some_and(|attention| attention.borrows);
            usual() * if borrows && reader.flag("use_double_wide_mlp") { 2 } else { 1 }
        }
        Mlp::Lfm2 => {
            let width = reader.optional("block_ff_dim").unwrap_or_else(usual);
            if !reader.flag("block_auto_adjust_ff_dim") {
                return width;
            }
            let width = times(2 * width / 3, multiplier("block_ffn_dim_multiplier").unwrap_or(1.0));
            width.next_multiple_of(reader.size("block_multiple_of").max(1))
        }
        Mlp::Nas => {
            let field = |name| format!("block_configs.{index}.ffn.{name}");
            match multiplier(&field("ffn_mult")) {
                _ if reader.flag(&field("no_op")) => 0,
                Some(factor) => (times(2 * hidden, factor) / 3).next_multiple_of(256),
                None => reader.size(&field("intermediate_size")),
            }
        }
        _ => reader.optional("intermediate_size_mlp").unwrap_or_else(usual),
    }
}
