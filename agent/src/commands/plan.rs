//! `kvferry plan`: sizes a deployment from a model's `config.json`.

use std::io::{self, Write};
use std::path::PathBuf;

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use kvferry::plan::{KvDtype, Model, Options, Plan, parse_tokens};
use kvferry_core::limits::{CONTEXT_BYTES, WORKER_DEVICE_BYTES};

/// Work out a model's KV cache size, GPU memory and transfer time from its Hugging Face config.json
#[derive(Debug, clap::Args)]
pub struct PlanArgs {
    /// The model's config.json, or its folder, from which any file that describes quantization is read too
    config: PathBuf,
    /// Context lengths in tokens, such as 4096 or 8k,32k,1M (32k is 32,768)
    #[arg(long, required = true, value_name = "N", value_parser = contexts)]
    ctx: Vec<Contexts>,
    /// Number of sequences whose caches are in memory at the same time
    #[arg(long, value_name = "N", default_value_t = Options::default().batch)]
    batch: u64,
    /// Tensor-parallel size
    #[arg(long, value_name = "N", default_value_t = Options::default().tp)]
    tp: u32,
    /// Pipeline-parallel size
    #[arg(long, value_name = "N", default_value_t = Options::default().pp)]
    pp: u32,
    /// Data type of the KV cache: f32, bf16, f16 or fp8
    #[arg(long, value_name = "TYPE", default_value_t = Options::default().kv_dtype)]
    kv_dtype: KvDtype,
    /// Memory of one GPU, such as 141GB or 24GiB [default: 80GB]
    #[arg(long, value_name = "SIZE", value_parser = capacity)]
    gpu_capacity: Option<u64>,
    /// Network speed available to each rank, in gigabits per second
    #[arg(long, value_name = "GBPS", default_value_t = Options::default().link_gbps)]
    link_gbps: f64,
    /// Print JSON: an object for one context length, an array for several
    #[arg(long)]
    json: bool,
}

/// Prints the plan for each context length.
pub fn run(args: PlanArgs) -> anyhow::Result<()> {
    let mut options = Options::default();
    options.batch = args.batch;
    options.tp = args.tp;
    options.pp = args.pp;
    options.kv_dtype = args.kv_dtype;
    options.gpu_capacity = args.gpu_capacity.unwrap_or(options.gpu_capacity);
    options.link_gbps = args.link_gbps;

    let model = Model::load(&args.config)?;
    let plans = args.ctx.iter().flatten().map(|&ctx| model.plan(ctx, &options));
    let text = match plans.collect::<Result<Vec<_>, _>>()?.as_slice() {
        [plan] if args.json => serde_json::to_string_pretty(plan)?,
        plans if args.json => serde_json::to_string_pretty(plans)?,
        plans => report(plans),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

type Contexts = Vec<u64>;

fn contexts(text: &str) -> anyhow::Result<Contexts> {
    let mut rest = text.split(',').skip(1);
    anyhow::ensure!(
        !rest.any(|part| part.len() == 3 && part.bytes().all(|byte| byte.is_ascii_digit())),
        "this may be one length or several: drop the comma, or give each length its own --ctx"
    );
    Ok(text.split(',').map(parse_tokens).collect::<Result<_, _>>()?)
}

fn capacity(text: &str) -> Result<u64, &'static str> {
    // `80` would be 80 bytes, which nobody means.
    let size = text.trim().parse().ok().filter(|&size: &ByteSize| size >= ByteSize::mb(1));
    size.map(|size| size.as_u64()).ok_or("give a size with its unit, such as 80GB or 24GiB")
}

fn report(plans: &[Plan]) -> String {
    let Some(first @ Plan { options, kv, .. }) = plans.first() else { return String::new() };
    let size = |bytes| ByteSize(bytes).display().si().to_string();
    let about = if first.weights_estimated { "~" } else { "" };

    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    let mut row = |label: &str, cell: &dyn Fn(&Plan) -> String| {
        table.add_row([label.to_owned()].into_iter().chain(plans.iter().map(cell)));
    };
    row("Context, in tokens", &|plan| plan.kv.ctx.to_string());
    row("KV of one sequence", &|plan| size(plan.kv.bytes));
    row("  on the fullest rank", &|plan| size(plan.kv.per_chip_bytes));
    row(&format!("  time to move at {} Gbit/s", options.link_gbps), &|plan| {
        format!("{:.2} ms", plan.transfer_seconds * 1e3)
    });
    row(&format!("Rank's KV for a batch of {}", options.batch), &|plan| {
        size(plan.memory.kv_cache_memory)
    });
    row("  with weights and rings", &|plan| format!("{about}{}", size(plan.memory.gpu_memory)));
    row("  with activations", &|plan| format!("~{}", size(plan.memory.peak_memory)));
    row("Rank's host memory", &|plan| format!("~{}", size(plan.memory.cpu_memory)));
    row(&format!("Sequences that fit in {}", size(options.gpu_capacity)), &|plan| {
        format!("~{}", plan.sequences_that_fit)
    });
    table.column_iter_mut().skip(1).for_each(|c| c.set_cell_alignment(CellAlignment::Right));

    let mut text = format!(
        "{}: {about}{} of weights, {} cache, TP {}, PP {}, KV shards {}, replication {}\n\n{}\n\n\
         Leave {} MiB free on each GPU for kvferry: {} MiB for its worker, and ~{} MiB for the\n\
         agent's CUDA context. The rings in the table already cover this.\n\n\
         ~ marks an estimate. A GB is 10^9 bytes.",
        first.model_type,
        size(first.weight_bytes),
        options.kv_dtype,
        options.tp,
        options.pp,
        kv.kv_shards,
        kv.replication,
        table.trim_fmt(),
        first.gpu_reserve_bytes >> 20,
        WORKER_DEVICE_BYTES >> 20,
        CONTEXT_BYTES >> 20,
    );
    let mut seen = std::collections::HashSet::new();
    for note in plans.iter().flat_map(|plan| &plan.notes).filter(|note| seen.insert(*note)) {
        text += &format!("\nNote: {note}");
    }
    text
}
