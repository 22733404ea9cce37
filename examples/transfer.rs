//! Moves one sequence between two pools whose block sizes differ. Start `kvferry agent`, and then run
//! `cargo run --release --example transfer`.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use kvferry::{Client, DType, HostStorage, OfferOptions, Pool, PoolOptions, PullOptions, Region};

/// One token of one head: 128 elements of bf16.
const ROW: usize = 256;

fn main() -> Result<(), Box<dyn Error>> {
    transfer(&kvferry::default_socket_path())
}

/// Does the work of both workers, which would each have a process and a node of their own.
pub fn transfer(socket: &Path) -> Result<(), Box<dyn Error>> {
    let (prefill, computed) = worker(socket, 16)?;
    let (decode, received) = worker(socket, 32)?;

    // 20 tokens lie in blocks 7 and 3, so token 16 starts block 3. Give its first key a value.
    computed.write_at(3 * 8 * 16 * ROW, &[42; ROW])?;
    let offer =
        prefill.offer([7, 3], 20, OfferOptions::default().fingerprint("model and tokens"))?;

    // Any router carries the ticket to decode, where one block holds all 20 tokens.
    let options = PullOptions::default().fingerprint("model and tokens");
    let stats = decode.pull([offer.ticket()], [5], options)?.wait_blocking(None)?;

    let mut key = [0; ROW];
    received.read_at((5 * 8 * 32 + 16) * ROW, &mut key)?;
    assert_eq!(key, [42; ROW]);
    println!("{} tokens, {} bytes, by the {} path", stats.tokens, stats.bytes, stats.path);
    println!("the offer was {}, so its blocks are free", offer.wait_blocking(None)?);
    Ok(())
}

/// Registers one layer, whose K and V are each 64 blocks of 8 heads.
fn worker(socket: &Path, block_tokens: usize) -> Result<(Pool, Arc<HostStorage>), Box<dyn Error>> {
    let (shape, bytes) = ([64, 8, block_tokens, 128], 64 * 8 * block_tokens * ROW);
    let storage = Arc::new(HostStorage::new(2 * bytes)?);
    let memory = Region::new(storage.clone());
    let layer = [memory.plane(0, DType::BF16, shape)?, memory.plane(bytes, DType::BF16, shape)?];
    let pool =
        Client::connect_blocking(socket)?.register_blocking([layer], PoolOptions::default())?;
    Ok((pool, storage))
}
