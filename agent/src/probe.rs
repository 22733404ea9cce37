//! The test transfer of `kvferry doctor --peer`. Both of its ends are ordinary workers: a thread of the
//! peer's agent offers a pattern, and the command pulls it and compares every byte.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvferry::{
    Client, DType, ErrorKind, HostStorage, Memset, Offer, OfferOptions, Pool, PoolOptions,
    PullOptions, PullStats, Region,
};
use kvferry_core::wire::leg::Payload;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::visit::Visit;

/// Blocks, heads, tokens and elements: one plane of 32 KiB pages. Both ends must agree on it for good.
const SHAPE: [usize; 4] = [1024, 8, 16, 128];
const PAGE: usize = SHAPE[1] * SHAPE[2] * SHAPE[3] * 2;
/// The first pull also pays for the transport's connection, so the second is the one that is timed.
const PULLS: usize = 2;
/// Enough for a link of 30 Mbit/s, and the longest that an abandoned probe keeps its memory.
const LEASE: Duration = Duration::from_secs(20);
const BUSY_RETRY: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
struct Offered {
    seed: u64,
    /// Each is for the whole pattern.
    tickets: [String; PULLS],
}

/// The offering end, which serves one probe at a time.
pub struct Prober {
    socket: PathBuf,
    thread: Option<JoinHandle<()>>,
}

impl Prober {
    /// `socket` is this agent's own.
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, thread: None }
    }

    /// Starts a probe, whose thread frees all that it holds once its offers have ended.
    pub fn offer(&mut self) -> impl Future<Output = kvferry::Result<Payload>> + use<> {
        let (answer, answered) = oneshot::channel();
        if self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
            let socket = self.socket.clone();
            let run = move || match offer(&socket) {
                Ok((offered, offers)) => {
                    let _ = answer.send(Ok(Payload::new(&offered)));
                    offers.iter().for_each(|offer| drop(offer.wait_blocking(None)));
                }
                Err(cause) => {
                    let why = format!("the peer cannot offer a probe: {cause:#}");
                    let _ = answer.send(Err(ErrorKind::PeerUnavailable.because(why)));
                }
            };
            self.thread = thread::Builder::new().name("kvferry-probe".into()).spawn(run).ok();
        }
        let busy = |_| Err(ErrorKind::Limit.because("the peer is busy with another probe"));
        async move { answered.await.unwrap_or_else(busy) }
    }
}

fn offer(socket: &Path) -> Result<(Offered, [Offer; PULLS])> {
    let (cache, seed) = (Cache::register(socket)?, fastrand::u64(..));
    for block in 0..SHAPE[0] {
        cache.memory.write_at(block * PAGE, &page(seed, block))?;
    }
    let (table, tokens): (Vec<_>, _) = ((0..SHAPE[0] as u32).collect(), SHAPE[0] * SHAPE[2]);
    let offer = || cache.pool.offer(&table, tokens, OfferOptions::default().lease(LEASE));
    let offers = [offer()?, offer()?];
    Ok((Offered { seed, tickets: offers.each_ref().map(|offer| offer.ticket().into()) }, offers))
}

/// Pulls a pattern from `peer` through the agent on `socket`, and checks it.
pub fn pull(socket: &Path, peer: SocketAddr) -> Result<PullStats> {
    let (cache, began) = (Cache::register(socket)?, Instant::now());
    let Offered { seed, tickets } = loop {
        match Visit::start(socket)?.probe(peer)? {
            Err(busy) if busy.kind() == ErrorKind::Limit && began.elapsed() < 2 * LEASE => {
                thread::sleep(BUSY_RETRY);
            }
            answer => break answer?.read()?,
        }
    };
    let outcome = cache.pull(&tickets[0], seed).and_then(|_| cache.pull(&tickets[1], seed));
    // A failed pull releases nothing, and the peer would stay busy until the lease had run out.
    outcome.inspect_err(|_| drop(cache.client.decline(&tickets)))
}

struct Cache {
    client: Client,
    pool: Pool,
    memory: Arc<HostStorage>,
}

impl Cache {
    fn register(socket: &Path) -> Result<Self> {
        let client = Client::connect_blocking(socket)?;
        let memory = Arc::new(HostStorage::new(SHAPE[0] * PAGE)?);
        let plane = Region::new(memory.clone()).plane(0, DType::BF16, SHAPE)?;
        let pool = client.register_blocking([[plane]], PoolOptions::default())?;
        Ok(Self { client, pool, memory })
    }

    /// The blocks land in reverse order, so that no two are neighbours on both sides.
    fn pull(&self, ticket: &str, seed: u64) -> Result<PullStats> {
        self.memory.memset(0, 0, self.memory.len())?;
        let table: Vec<_> = (0..SHAPE[0] as u32).rev().collect();
        let pull = self.pool.pull([ticket], &table, PullOptions::default().timeout(LEASE))?;
        let stats = pull.wait_blocking(None)?;
        verify(&self.memory, &table, seed)?;
        Ok(stats)
    }
}

fn verify(memory: &HostStorage, table: &[u32], seed: u64) -> Result<()> {
    let mut found = vec![0; PAGE];
    for (block, &place) in table.iter().enumerate() {
        memory.read_at(place as usize * PAGE, &mut found)?;
        ensure!(
            found == page(seed, block),
            ErrorKind::Corrupt.because(format!("block {block} has arrived with wrong bytes"))
        );
    }
    Ok(())
}

/// Multiplying by an odd number is one-to-one, so no two words of a pattern are equal.
fn page(seed: u64, block: usize) -> Vec<u8> {
    let words = (block * PAGE / 8..(block + 1) * PAGE / 8).map(|index| index as u64 ^ seed);
    words.flat_map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_bit_a_misplaced_block_or_another_probes_pattern_is_noticed() {
        let memory = HostStorage::new(2 * PAGE).unwrap();
        memory.write_at(0, &[page(7, 1), page(7, 0)].concat()).unwrap();
        verify(&memory, &[1, 0], 7).unwrap();
        assert!(verify(&memory, &[0, 1], 7).is_err() && verify(&memory, &[1, 0], 8).is_err());
        memory.write_at(PAGE - 1, &[page(7, 1)[PAGE - 1] ^ 1]).unwrap();
        assert!(verify(&memory, &[1, 0], 7).unwrap_err().to_string().contains("block 1"));
    }
}
