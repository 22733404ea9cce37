//! One request after another between two engines, each checked as far as its outcome promises.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry::{Error, ErrorKind};
use kvferry_integration::script::Command;
use kvferry_integration::{
    Geometry, OfferArgs, PATIENCE, Pool, PullArgs, Pulled, Sequence, Worker,
};
use serde::de::DeserializeOwned;

use crate::cluster::{Cluster, LONGEST_SEQUENCE};
use crate::tally::Tally;

/// In a surge, every lane pulls this many tokens, and gives up after this long.
const SURGE_TOKENS: usize = 1024;
const SURGE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long after a shortage has ended its errors may still come: a pool whose registration it failed
/// tries again with a later heartbeat.
const AFTER_SHORTAGE: Duration = Duration::from_secs(2);

/// What the two engines do with a request.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Plan {
    Pull,
    Stream,
    Cancel,
    Revoke,
    Expire,
    Decline,
    /// A pull that may reach its timeout, since more are asked for than can finish.
    Surge,
}

/// An engine's index, and a rank's in it.
type Place = (usize, usize);

/// An offer or a pull.
struct Transfer {
    place: Place,
    pool: Pool,
    handle: u64,
    sequence: Sequence,
}

pub struct Lane<'a> {
    index: usize,
    cluster: &'a Cluster,
    tally: &'a Tally,
    random: Rng,
    /// What each ended pull left in its blocks, which nothing may change.
    left: BTreeMap<Place, (Pool, Sequence)>,
    /// The present request's plan, and when it began.
    request: (Plan, Instant),
}

impl<'a> Lane<'a> {
    pub fn new(index: usize, cluster: &'a Cluster, tally: &'a Tally, random: Rng) -> Self {
        let request = (Plan::Pull, Instant::now());
        Self { index, cluster, tally, random, left: BTreeMap::new(), request }
    }

    /// Takes part in a surge, if one has begun since its last request, and says whether it did.
    pub fn join_surge(&mut self) -> bool {
        let surge = *self.cluster.surge.lock();
        let Some((_, from)) = surge.filter(|(since, _)| *since > self.request.1) else {
            return false;
        };
        let engines = self.cluster.engines.len();
        let to = (from + self.random.usize(1..engines)) % engines;
        let served = self.request(from, to, SURGE_TOKENS, Plan::Surge);
        self.tally.add(if served { "surge request served" } else { "surge request failed" });
        true
    }

    pub fn random_request(&mut self) {
        let engines = self.cluster.engines.len();
        let from = self.random.usize(..engines);
        let to = (from + self.random.usize(1..engines)) % engines;
        let longest = match self.random.u8(..200) {
            0 => LONGEST_SEQUENCE,
            1..8 => 600,
            _ => 48,
        };
        let plan = match self.random.u8(..100) {
            0..15 => Plan::Stream,
            15..21 => Plan::Cancel,
            21..25 => Plan::Revoke,
            25..29 => Plan::Expire,
            29..31 => Plan::Decline,
            _ => Plan::Pull,
        };
        let tokens = self.random.usize(1..=longest);
        if !self.request(from, to, tokens, plan) && matches!(plan, Plan::Pull | Plan::Stream) {
            // A dead agent refuses at once, and retries should not spin on it.
            sleep(Duration::from_millis(200));
        }
    }

    /// Every engine pulls from every other, at the first try.
    pub fn request_between_all(&mut self) {
        let engines = 0..self.cluster.engines.len();
        for from in engines.clone() {
            for to in engines.clone().filter(|&to| to != from) {
                let served = self.request(from, to, LONGEST_SEQUENCE, Plan::Pull);
                if !served {
                    self.tally.print();
                }
                assert!(served, "with no fault, engine {to} could not pull from engine {from}");
            }
        }
    }

    pub fn check_for_late_writes(&mut self) {
        std::mem::take(&mut self.left)
            .values()
            .for_each(|(pool, left)| verify(pool, left, "a late write"));
    }

    /// Says whether every rank got its bytes and every offer was released.
    fn request(&mut self, from: usize, to: usize, tokens: usize, plan: Plan) -> bool {
        self.request = (plan, Instant::now());
        let (seed, ranks) =
            (self.random.u64(..), |engine: usize| 0..self.cluster.engines[engine].len());
        let args = OfferArgs {
            fingerprint: seed.to_string(),
            streamed: plan == Plan::Stream,
            lease: (plan == Plan::Expire).then(|| Duration::from_micros(self.random.u64(1..8000))),
            ..OfferArgs::default()
        };
        let (sources, sinks) = (ranks(from), ranks(to));
        let (offers, tickets): (Vec<_>, Vec<_>) =
            sources.clone().map_while(|rank| self.offer((from, rank), seed, tokens, &args)).unzip();

        let mut pulls = Vec::new();
        if offers.len() == sources.len() && plan != Plan::Decline {
            let skip = if self.random.u8(..5) == 0 { self.random.usize(..tokens) } else { 0 };
            pulls.extend(
                sinks
                    .clone()
                    .filter_map(|rank| self.pull((to, rank), seed, skip..tokens, &tickets)),
            );
        }
        self.meddle(plan, &offers, &pulls, (to, tickets));

        let arrived = pulls.into_iter().map(|pull| self.finish_pull(pull)).filter(|&ok| ok).count();
        let complete = arrived == sinks.len();
        // A release may be lost with a peer, and then prefill gives up waiting for it.
        let patience = Duration::from_secs(if complete || plan == Plan::Decline { 2 } else { 0 });
        let released = offers.iter().filter(|offer| self.finish_offer(offer, patience)).count();
        complete && released == sources.len()
    }

    /// The rank's pool, and a sequence in shuffled blocks of this lane.
    fn take(&mut self, place: Place, seed: u64, tokens: usize) -> (Pool, Sequence) {
        if let Some((pool, left)) = self.left.remove(&place) {
            verify(&pool, &left, "a late write");
        }
        let pool = self.cluster.engines[place.0][place.1].pool.lock().clone();
        let Geometry { block_tokens, .. } = pool.geometry;
        let own = (LONGEST_SEQUENCE / block_tokens) as u32;
        let mut blocks: Vec<_> = (0..own).map(|block| self.index as u32 * own + block).collect();
        self.random.shuffle(&mut blocks);
        blocks.truncate(tokens.div_ceil(block_tokens));
        (pool, Sequence::new(seed, blocks, tokens))
    }

    fn offer(
        &mut self,
        place: Place,
        seed: u64,
        tokens: usize,
        args: &OfferArgs,
    ) -> Option<(Transfer, String)> {
        let (pool, sequence) = self.take(place, seed, tokens);
        let filled = if args.streamed { sequence.part(0..tokens / 2) } else { sequence.clone() };
        self.call::<()>(&pool.worker, Command::Fill { pool: pool.id, sequence: filled })?;
        let (blocks, args) = (sequence.blocks.clone(), args.clone());
        let (handle, ticket) =
            self.call(&pool.worker, Command::Offer { pool: pool.id, blocks, tokens, args })?;
        Some((Transfer { place, pool, handle, sequence }, ticket))
    }

    fn pull(
        &mut self,
        place: Place,
        seed: u64,
        tokens: std::ops::Range<usize>,
        tickets: &[String],
    ) -> Option<Transfer> {
        let (pool, sequence) = self.take(place, seed, tokens.end);
        let blocks = sequence.blocks.clone();
        self.call::<()>(&pool.worker, Command::Canary { pool: pool.id, blocks: blocks.clone() })?;
        let args = PullArgs {
            fingerprint: seed.to_string(),
            skip_tokens: tokens.start,
            timeout: (self.request.0 == Plan::Surge).then_some(SURGE_TIMEOUT),
            priority: self.random.i8(-1..=1),
            ..PullArgs::default()
        };
        let (handle, ()) = self.call(
            &pool.worker,
            Command::Pull { pool: pool.id, tickets: tickets.into(), blocks, args },
        )?;
        Some(Transfer { place, pool, handle, sequence: sequence.part(tokens) })
    }

    /// Does what the plan says while the pulls run.
    fn meddle(
        &mut self,
        plan: Plan,
        offers: &[Transfer],
        pulls: &[Transfer],
        (to, tickets): (usize, Vec<String>),
    ) {
        let pause = Duration::from_micros(self.random.u64(..1500));
        let run = |transfer: &Transfer, command| self.call::<()>(&transfer.pool.worker, command);
        // Blocks are reused the moment that the offer has ended, whatever a pull is doing.
        let reuse = |offer: &Transfer| {
            let sequence = Sequence { seed: !offer.sequence.seed, ..offer.sequence.clone() };
            run(offer, Command::Fill { pool: offer.pool.id, sequence });
        };
        match plan {
            Plan::Pull | Plan::Surge => {}
            Plan::Stream => {
                for offer in offers {
                    let advance = |tokens, layers| {
                        run(
                            offer,
                            Command::Advance { offer: offer.handle, tokens, layers, blocks: None },
                        )
                    };
                    advance(Some(offer.sequence.tokens.end / 2), None);
                    run(
                        offer,
                        Command::Fill { pool: offer.pool.id, sequence: offer.sequence.clone() },
                    );
                    advance(None, Some(1));
                    advance(None, None);
                }
            }
            Plan::Cancel => {
                sleep(pause);
                for pull in pulls {
                    run(pull, Command::Cancel { pull: pull.handle });
                }
            }
            Plan::Revoke => {
                sleep(pause);
                for offer in offers {
                    run(offer, Command::Revoke { offer: offer.handle });
                    reuse(offer);
                }
            }
            Plan::Expire => {
                for offer in offers {
                    self.call::<String>(
                        &offer.pool.worker,
                        Command::WaitOffer { offer: offer.handle, timeout: PATIENCE },
                    );
                    reuse(offer);
                }
            }
            Plan::Decline if tickets.is_empty() => {}
            Plan::Decline => {
                let scheduler = self.cluster.engines[to][0].pool.lock().worker.clone();
                self.call::<()>(&scheduler, Command::Decline { tickets });
            }
        }
    }

    fn finish_pull(&mut self, Transfer { place, pool, handle, mut sequence }: Transfer) -> bool {
        let wait = Command::WaitPull { pull: handle, layers: None, timeout: PATIENCE };
        let Ok(outcome) = pool.worker.request::<Pulled>(&wait) else { return false };
        match &outcome {
            Ok((_, pulled)) => {
                assert_eq!(pulled.bytes, pool.geometry.bytes(sequence.tokens.len()));
                verify(&pool, &sequence, "a wrong byte");
                self.tally.add("pull ok");
                self.tally.add(match &*pulled.path {
                    "local" => "pull ok, within a node".into(),
                    _ => format!("pull ok, over {}", pulled.transport),
                });
                self.tally.add_many("bytes compared", pulled.bytes);
            }
            Err(error) => {
                self.count_error("pull", error);
                sequence.tokens = 0..0;
                let blocks = sequence.blocks.clone();
                self.call::<()>(&pool.worker, Command::Canary { pool: pool.id, blocks });
            }
        }
        self.call::<()>(&pool.worker, Command::Drop { handle });
        self.left.insert(place, (pool, sequence));
        outcome.is_ok()
    }

    fn finish_offer(&self, offer: &Transfer, timeout: Duration) -> bool {
        let (worker, handle) = (&offer.pool.worker, offer.handle);
        let Ok(outcome) = worker.request(&Command::WaitOffer { offer: handle, timeout }) else {
            return false;
        };
        let end = outcome.map_or_else(|_| "given up".to_owned(), |(_, end)| end);
        self.tally.add(format!("offer {end}"));
        self.call::<()>(worker, Command::Drop { handle });
        end == "released"
    }

    /// `None` if the worker was killed, or a fault made the call fail.
    fn call<T: DeserializeOwned>(&self, worker: &Worker, command: Command) -> Option<(u64, T)> {
        worker.request(&command).ok()?.inspect_err(|error| self.count_error("call", error)).ok()
    }

    /// No fault lasts nearly as long as a pull's usual timeout, so reaching that is a hang.
    fn count_error(&self, what: &str, error: &Error) {
        use ErrorKind::*;
        let (plan, began) = self.request;
        let explained = match error.kind() {
            Expired | Revoked | Cancelled | SourceLost => true,
            AgentUnavailable | PeerUnavailable | Transport => true,
            TimedOut => plan == Plan::Surge,
            Limit | Memory => {
                let shortages = self.cluster.shortages.lock();
                shortages.now > 0 || shortages.ended.is_some_and(|at| began < at + AFTER_SHORTAGE)
            }
            _ => false,
        };
        assert!(explained, "no fault explains this {what}'s {error:?}");
        self.tally.add(format!("{what} failed, {}", error.kind().name()));
    }
}

/// A worker that has been killed has nothing to show.
fn verify(pool: &Pool, sequence: &Sequence, otherwise: &str) {
    let command = Command::Verify { pool: pool.id, sequence: sequence.clone() };
    if let Ok(answer) = pool.worker.request::<Option<String>>(&command)
        && let (_, Some(difference)) = answer.expect("the blocks are in the pool")
    {
        panic!("{otherwise}: {difference}, for {sequence:?} in {:?}", pool.geometry);
    }
}
