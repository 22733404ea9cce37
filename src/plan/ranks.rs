//! Divides a model among tensor-parallel ranks and pipeline stages, and adds up each one's memory.

use std::collections::HashSet;
use std::ops::Range;

use super::cache::{Cache, Count, Layer};
use super::{KvAtCtx, MemoryRequirements, Model, Options, invalid};
use kvferry_core::error::{Result, ensure};
use kvferry_core::geometry::Sharding;
use kvferry_core::limits::{
    CONTEXT_BYTES, HOST_SEGMENTS, HOST_SEND_SLOTS, HOST_SLOT_BYTES, SEGMENT_SLOTS,
    WORKER_DEVICE_BYTES,
};

/// What kvferry takes on a GPU that has one worker.
pub(super) const GPU_RESERVE: u64 = (WORKER_DEVICE_BYTES + CONTEXT_BYTES) as u64;
/// kvferry's share of `gpu_memory`. It is the first release's figure, so that a plan stays the same
/// from one release to the next.
const GPU_ALLOWANCE: u128 = 1280 << 20;
const _: () = assert!(GPU_RESERVE as u128 <= GPU_ALLOWANCE, "`gpu_memory` must cover the reserve");
const HOST_RINGS: u128 =
    (HOST_SLOT_BYTES * (HOST_SEND_SLOTS + HOST_SEGMENTS * SEGMENT_SLOTS)) as u128;
/// Engines prefill in steps of about this many tokens, which bounds the activations.
const STEP_TOKENS: u128 = 8192;
const F32_BYTES: u128 = 4;
/// No attention layer has more heads. It bounds the search for sizes that fit, where there is none.
const MAX_LISTED_TP: u128 = 1 << 16;

pub(super) struct Ranks {
    pub kv: KvAtCtx,
    stages: Vec<Stage>,
    host: u128,
    activations_per_token: u128,
    logits_per_sequence: u128,
}

/// The bytes on one rank of a pipeline stage.
struct Stage {
    weights: u128,
    kv_per_sequence: u128,
}

impl Ranks {
    pub fn new(model: &Model, ctx: u64, options: &Options) -> Result<Self> {
        let Model { cache, weights, .. } = model;
        let sharding = sharding(cache, options.tp)?;
        let tp = u128::from(options.tp);
        let kv = |layers: Range<usize>, ranks: u128| -> u128 {
            let stores = cache.layers[layers].iter().flat_map(|layer| &layer.stores);
            stores.map(|store| store.bytes(ctx, ranks, options.kv_dtype)).sum()
        };

        let count = cache.layers.len();
        let stage = |layers: Range<usize>| {
            let (first, last) = (layers.start == 0, layers.end == count);
            // Tied embeddings are shared only within a stage.
            let head = u128::from(last && !(first && weights.tied)) * weights.head.div_ceil(tp);
            let ends = head + u128::from(first) * (weights.embedding.div_ceil(tp) + weights.extras);
            let blocks = layers.clone().map(|index| {
                let (layer, attention) = (weights.layers[index], &cache.layers[index].attention);
                let shards = attention.as_ref().map_or(1, |heads| heads.kv_heads.value.min(tp));
                layer.split.div_ceil(tp) + layer.with_kv.div_ceil(shards) + layer.replicated
            });
            Stage { weights: ends + blocks.sum::<u128>(), kv_per_sequence: kv(layers, tp) }
        };
        let stages: Vec<_> = pipeline(count, options.pp as usize)?.map(stage).collect();

        let what = format!("the KV cache at ctx {ctx}");
        let fullest = stages.iter().map(|stage| stage.kv_per_sequence).max().unwrap_or(0);
        let wide = (4 * weights.hidden + 3 * weights.active_mlp).div_ceil(tp);
        Ok(Self {
            kv: KvAtCtx {
                ctx,
                bytes: narrow(kv(0..count, 1), &what)?,
                kv_shards: sharding.shards,
                replication: sharding.replication,
                per_chip_bytes: narrow(fullest, &what)?,
            },
            stages,
            host: HOST_RINGS + weights.embedding,
            activations_per_token: (2 * weights.hidden + wide) * options.kv_dtype.compute_bytes(),
            logits_per_sequence: weights.vocab * F32_BYTES,
        })
    }

    pub fn memory(&self, batch: u64) -> Result<MemoryRequirements> {
        let what = format!("a batch of {batch} at ctx {}", self.kv.ctx);
        let batch = u128::from(batch);
        // Checked first, since it bounds the sums below.
        let kv_cache_memory = narrow(u128::from(self.kv.per_chip_bytes) * batch, &what)?;
        let stages = self.stages.iter().map(|stage| stage.weights + stage.kv_per_sequence * batch);
        let gpu = stages.max().unwrap_or(0) + GPU_ALLOWANCE;
        let step = STEP_TOKENS.min(u128::from(self.kv.ctx) * batch);
        let activations = step * self.activations_per_token + batch * self.logits_per_sequence;
        let what = what + ", with the weights,";
        Ok(MemoryRequirements {
            gpu_memory: narrow(gpu, &what)?,
            cpu_memory: narrow(self.host, &what)?,
            kv_cache_memory,
            peak_memory: narrow(gpu + activations, &what)?,
        })
    }

    /// The largest batch whose peak is within `capacity`, found a bit at a time.
    pub fn largest_batch(&self, capacity: u64) -> u64 {
        let fits = |batch| self.memory(batch).is_ok_and(|memory| memory.peak_memory <= capacity);
        let bits = (0..u64::BITS).rev().map(|bit| 1 << bit);
        bits.fold(0, |batch, bit| if fits(batch | bit) { batch | bit } else { batch })
    }
}

pub(super) fn narrow(bytes: u128, what: &str) -> Result<u64> {
    u64::try_from(bytes).map_err(|_| invalid(format!("the size of {what} overflows 64 bits")))
}

/// Checks that `tp` fits every layer, and gives the sharding of those with the most KV heads.
fn sharding(cache: &Cache, tp: u32) -> Result<Sharding> {
    let divided = counts(cache, |layer| {
        [layer.attention.as_ref().map(|it| &it.heads), layer.state.as_ref().map(|it| &it.heads)]
    });
    let divided_or_copied = counts(cache, |layer| {
        let groups = layer.state.as_ref().and_then(|state| state.groups.as_ref());
        [layer.attention.as_ref().map(|it| &it.kv_heads), groups]
    });
    let check = |tp: u32| {
        for Count { value, field } in &divided {
            let divides = value.is_multiple_of(tp.into());
            ensure!(divides, InvalidArgument, "tp {tp} does not divide {field}, {value}");
        }
        divided_or_copied.iter().try_for_each(|Count { value, field }| {
            let sharding = Sharding::new(*value as u32, tp);
            sharding.map(drop).map_err(|error| invalid(format!("{field}: {error}")))
        })
    };
    check(tp).map_err(|error| {
        let most = divided.iter().map(|count| count.value).fold(MAX_LISTED_TP, u128::min);
        let sizes = (1..=most as u32).filter(|&tp| check(tp).is_ok());
        invalid(format!("{error}; the sizes that fit are {:?}", Vec::from_iter(sizes)))
    })?;
    let attention = cache.layers.iter().flat_map(|layer| &layer.attention);
    // With no attention at all, every rank holds a different piece.
    Sharding::new(attention.map(|it| it.kv_heads.value as u32).max().unwrap_or(tp), tp)
}

/// The different counts that `of` finds in the layers.
fn counts<'a>(
    cache: &'a Cache,
    of: impl Fn(&'a Layer) -> [Option<&'a Count>; 2],
) -> Vec<&'a Count> {
    let mut seen = HashSet::new();
    cache.layers.iter().flat_map(of).flatten().filter(|count| seen.insert(count.value)).collect()
}

/// Each stage's layers. Spare layers go to the stages before the last, which has the output head.
fn pipeline(layers: usize, stages: usize) -> Result<impl Iterator<Item = Range<usize>>> {
    ensure!(stages <= layers, InvalidArgument, "pp {stages} exceeds `num_hidden_layers`, {layers}");
    let (each, spare) = (layers / stages, layers % stages);
    let start =
        move |stage: usize| stage * each + stage.saturating_sub(stages - 1 - spare).min(spare);
    Ok((0..stages).map(move |stage| start(stage)..start(stage + 1)))
}
