//! `kvferry demo`: a checked transfer between two agents on this machine, with nothing to set up.

use std::io::{self, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use kvferry::{
    Client, DType, HostStorage, Memset, OfferOptions, Pool, PoolOptions, PullOptions, PullStats,
    Region,
};

use crate::config::TransportChoice;
use crate::identity::{self, Request};

/// The cache of a prompt of 1,024 tokens in a model such as Llama 3.1 8B.
const LAYERS: usize = 32;
const HEADS: usize = 8;
const TOKENS: usize = 1024;
const DIM: usize = 128;
const DTYPE: DType = DType::BF16;
/// The first also makes the connections, so the last is the one that is timed.
const PULLS: usize = 2;
const START_WAIT: Duration = Duration::from_secs(20);

/// Start two agents on this machine, move a KV cache between them, and check every byte
#[derive(Debug, clap::Args)]
pub struct DemoArgs {
    /// How the cache travels between the two agents
    #[arg(long, value_name = "NAME", default_value_t = TransportChoice::Tls, ignore_case = true)]
    transport: TransportChoice,
}

pub fn run(DemoArgs { transport }: DemoArgs) -> Result<()> {
    let (mut out, folder) = (io::stdout(), tempfile::tempdir()?);
    identity::create_with(&folder.path().join("identity"), &Request::default())?;
    writeln!(out, "Starting two agents on loopback, as if on a prefill node and a decode node.")?;
    let (_source, prefill) = start_agent(folder.path(), "prefill.sock", transport)?;
    let (_sink, decode) = start_agent(folder.path(), "decode.sock", transport)?;

    writeln!(out, "Prefill has two tensor-parallel ranks, with head-major blocks of 16 tokens.")?;
    let mut sources = Vec::new();
    for rank in 0..2 {
        let cache = Cache::register(&prefill, (rank, 2), 16, Order::HeadMajor)?;
        cache.rows().try_for_each(|(offset, row)| cache.memory.write_at(offset, &row))?;
        sources.push(cache);
    }
    writeln!(out, "Decode has one rank, with token-major blocks of 64.")?;
    let sink = Cache::register(&decode, (0, 1), 64, Order::TokenMajor)?;

    let mut pulls = (0..PULLS).map(|_| transfer(&sources, &sink)).collect::<Result<Vec<_>>>()?;
    let PullStats { bytes, elapsed, transport, .. } = pulls.pop().expect("there is a pull");
    let (size, seconds) = (ByteSize(bytes).display().si(), elapsed.as_secs_f64());
    let (millis, speed) = (seconds * 1e3, bytes as f64 / 1e9 / seconds);
    writeln!(
        out,
        "Moved {size} over {transport} in {millis:.0} ms, at {speed:.2} GB/s, every byte verified."
    )?;
    Ok(())
}

fn transfer(sources: &[Cache], sink: &Cache) -> Result<PullStats> {
    sink.memory.memset(0, 0, sink.memory.len())?;
    let offer = |it: &Cache| it.pool.offer(&it.table, TOKENS, OfferOptions::default());
    let offers = sources.iter().map(offer).collect::<Result<Vec<_>, _>>()?;
    let tickets = offers.iter().map(|offer| offer.ticket());
    let stats =
        sink.pool.pull(tickets, &sink.table, PullOptions::default())?.wait_blocking(None)?;
    let mut found = [0; ROW];
    for (offset, row) in sink.rows() {
        sink.memory.read_at(offset, &mut found)?;
        ensure!(found == row, "the bytes at offset {offset} of decode's cache are wrong");
    }
    Ok(stats)
}

struct Agent(Child);

impl Drop for Agent {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn start_agent(folder: &Path, socket: &str, transport: TransportChoice) -> Result<(Agent, Client)> {
    let mut command = Command::new(std::env::current_exe()?);
    // The settings of this machine's real agent must not reach these.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text != "KVFERRY_NIXL_DIR"
            && ["KVFERRY_", "OTEL_", "NOTIFY_"].iter().any(|it| text.starts_with(it))
        {
            command.env_remove(&name);
        }
    }
    let socket = folder.join(socket);
    command.args(["agent", "--listen", "127.0.0.1:0", "--transport", &transport.to_string()]);
    command.arg("--identity").arg(folder.join("identity")).arg("--socket").arg(&socket);
    let mut agent = Agent(command.env("RUST_LOG", "kvferry=error").stdin(Stdio::null()).spawn()?);

    let step = Duration::from_millis(100);
    for _ in 0..START_WAIT.as_millis() / step.as_millis() {
        if let Ok(client) = Client::connect_within_blocking(&socket, step) {
            return Ok((agent, client));
        }
        ensure!(agent.0.try_wait()?.is_none(), "an agent has not started, for the reason above");
    }
    Ok((agent, Client::connect_blocking(&socket).context("an agent is slow to start")?))
}

/// The bytes of one token of one head.
const ROW: usize = 2 * DIM;

enum Order {
    HeadMajor,
    TokenMajor,
}

/// One rank's pool, which the sequence fills.
struct Cache {
    pool: Pool,
    memory: Arc<HostStorage>,
    table: Vec<u32>,
    first_head: usize,
    /// Of a plane, with its strides in elements.
    shape: [usize; 4],
    strides: [usize; 4],
}

impl Cache {
    fn register(
        client: &Client,
        (rank, ranks): (usize, usize),
        block_tokens: usize,
        order: Order,
    ) -> Result<Self> {
        let (blocks, heads) = (TOKENS / block_tokens, HEADS / ranks);
        let (shape, block) = ([blocks, heads, block_tokens, DIM], heads * block_tokens * DIM);
        let strides = match order {
            Order::HeadMajor => [block, block_tokens * DIM, DIM, 1],
            Order::TokenMajor => [block, DIM, heads * DIM, 1],
        };
        let plane_bytes = heads * TOKENS * ROW;
        let memory = Arc::new(HostStorage::new(2 * LAYERS * plane_bytes)?);
        let region = Region::new(memory.clone());
        let plane = |index: usize| region.strided_plane(index * plane_bytes, DTYPE, shape, strides);
        let layers = (0..LAYERS).map(|layer| Ok([plane(2 * layer)?, plane(2 * layer + 1)?]));
        let options = PoolOptions::default().tp_rank(rank as u32).tp_size(ranks as u32);
        let pool = client.register_blocking(layers.collect::<Result<Vec<_>>>()?, options)?;

        let mut table: Vec<_> = (0..blocks as u32).collect();
        fastrand::shuffle(&mut table);
        Ok(Self { pool, memory, table, first_head: rank * heads, shape, strides })
    }

    /// Where each row lies, and what it holds: bytes that follow from its place in the model.
    fn rows(&self) -> impl Iterator<Item = (usize, [u8; ROW])> {
        let Self { shape: [_, heads, block_tokens, _], strides, first_head, .. } = *self;
        (0..2 * LAYERS * heads * TOKENS).map(move |index| {
            let (plane, head, token) =
                (index / TOKENS / heads, index / TOKENS % heads, index % TOKENS);
            let block = self.table[token / block_tokens] as usize;
            let element =
                block * strides[0] + head * strides[1] + token % block_tokens * strides[2];
            let mut row = [0; ROW];
            let place = (plane * HEADS + first_head + head) * TOKENS + token;
            fastrand::Rng::with_seed(place as u64).fill(&mut row);
            (plane * heads * TOKENS * ROW + element * DTYPE.size(), row)
        })
    }
}
