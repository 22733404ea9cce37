//! A worker: it owns one piece of memory, and moves it with the library or with NIXL alone.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kvferry::{Advance, Client, Key, Offer, OfferOptions, Pool, Pull, PullOptions};
use serde_json::Value;

use super::echo::LoadTls;
use super::matmul::Multiplier;
use super::nixl::Nixl;
use super::{answer, echo, plan};
use crate::memory::Memory;
use crate::protocol::{Pace, Pulled, ToWorker, now, sleep_until};
use crate::shape::{Job, Shape};

/// Ample for the largest job on a slow network.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Worker {
    nixl: Nixl,
    multiplier: Option<Multiplier>,
    /// Requests about a started pull mean the last of these.
    started: Vec<Pull>,
    offers: Vec<Offer>,
    /// The offers that were not ready when they were made.
    streamed: Vec<Offer>,
    /// Each shape is a pool of its own over the same memory.
    pools: HashMap<Shape, Pool>,
    client: Option<Client>,
    direct: bool,
    memory: Option<Memory>,
    scratch: Vec<u8>,
}

impl Worker {
    pub fn handle(&mut self, request: ToWorker, load_tls: LoadTls) -> Result<Value> {
        match request {
            ToWorker::Allocate { bytes, device, shareable, seed } => {
                let memory = self.memory.insert(Memory::new(bytes, device, shareable)?);
                seed.map(|seed| memory.fill(seed)).transpose()?;
                answer((std::process::id(), memory.path()))
            }
            ToWorker::Attach { socket, direct } => {
                (self.client, self.direct) = (Some(Client::connect_blocking(socket)?), direct);
                answer(())
            }
            ToWorker::Dirty(jobs) => answer(self.memory()?.dirty(&jobs)?),
            ToWorker::Check(jobs) => answer(self.memory()?.check(&jobs, &mut self.scratch)?),
            ToWorker::Offer { jobs, ready } => answer(self.offer(&jobs, ready)?),
            ToWorker::Advance { layers, seconds } => answer(self.advance(layers, seconds)?),
            ToWorker::Pull { jobs, pace } => answer(self.pull_all(&jobs, pace)?),
            ToWorker::Start(job) => {
                let (pull, ..) = self.pull(&job)?;
                pull.wait_layers_blocking(1, None)?;
                self.started.push(pull);
                answer(())
            }
            ToWorker::Address(shape) => answer(self.pool(shape)?.address()?.to_string()),
            ToWorker::PullEarly { address, jobs } => {
                let address = address.parse()?;
                for job in jobs {
                    let ticket = kvferry::ticket(&address, &key(&job)?);
                    let options = PullOptions::default().fingerprint(job.seed.to_le_bytes());
                    let pull = self.pool(job.sink)?.pull(
                        [ticket],
                        &job.into,
                        options.offer_wait(PATIENCE),
                    )?;
                    self.started.push(pull);
                }
                answer(())
            }
            ToWorker::AwaitPulls(jobs) => {
                for job in jobs {
                    self.pool(job.source)?.wait_for_pull_blocking(&key(&job)?, Some(PATIENCE))?;
                }
                answer(())
            }
            ToWorker::OfferLate(job) => {
                let options = OfferOptions::default().fingerprint(job.seed.to_le_bytes());
                let (pool, options, began) =
                    (self.pool(job.source)?, options.key(key(&job)?), now());
                self.offers.push(pool.offer(&job.from, job.tokens(), options)?);
                answer(began)
            }
            ToWorker::IsRunning => {
                answer(self.started.last().is_some_and(|pull| pull.ended().is_none()))
            }
            ToWorker::Alone { job, copies } => answer(plan::time(&job, &self.memory()?, copies)?),
            ToWorker::Reach { layers, within } => {
                let pull = self.started.last().context("no pull is open")?;
                pull.wait_layers_blocking(layers, Some(within))?;
                answer(())
            }
            ToWorker::Finish { within } => {
                let pull = self.started.pop().context("no pull is open")?;
                let outcome = pull.wait_blocking(within);
                ensure!(pull.ended().is_some(), "the pull has neither succeeded nor failed");
                answer((now(), outcome.err().map(|error| error.kind().name())))
            }
            ToWorker::Cancel => {
                let pull = self.started.pop().context("no pull is open")?;
                ensure!(pull.ended().is_none(), "the pull ended before it could be cancelled");
                let began = now();
                pull.cancel();
                answer(now() - began)
            }
            ToWorker::Echo { identity, ip } => answer(echo::serve(load_tls(&identity)?, ip)?),
            ToWorker::Ping { identity, ip, server, count } => {
                answer(echo::ping(load_tls(&identity)?, ip, server, count)?)
            }
            ToWorker::Multiply => {
                self.multiplier = Some(Multiplier::start()?);
                answer(())
            }
            ToWorker::StopMultiplying => {
                answer(self.multiplier.take().context("nothing is being multiplied")?.stop()?)
            }
            ToWorker::Mover(request) => self.nixl.handle(request, &self.memory()?),
        }
    }

    pub fn progress(&mut self) -> Result<bool> {
        self.nixl.progress()
    }

    fn memory(&self) -> Result<Memory> {
        self.memory.clone().context("the worker has no memory")
    }

    fn pool(&mut self, shape: Shape) -> Result<Pool> {
        if let Some(pool) = self.pools.get(&shape) {
            return Ok(pool.clone());
        }
        let (layers, options) = self.memory()?.describe(shape)?;
        let client = self.client.as_ref().context("the worker has no agent")?;
        let pool = client.register_blocking(layers, options.direct(self.direct))?;
        Ok(self.pools.entry(shape).or_insert(pool).clone())
    }

    fn offers(&mut self, ready: bool) -> &mut Vec<Offer> {
        if ready { &mut self.offers } else { &mut self.streamed }
    }

    fn offer(&mut self, jobs: &[Job], ready: bool) -> Result<Vec<(String, f64)>> {
        self.offers(ready).clear();
        let mut made = Vec::new();
        for job in jobs {
            let pool = self.pool(job.source)?;
            let options = OfferOptions::default().fingerprint(job.seed.to_le_bytes());
            let began = now();
            let offer =
                pool.offer(&job.from, job.tokens(), options.lease(PATIENCE).ready(ready))?;
            let seconds = now() - began;
            made.push((offer.ticket().into(), seconds));
            self.offers(ready).push(offer);
        }
        Ok(made)
    }

    fn advance(&self, layers: usize, seconds: f64) -> Result<f64> {
        let offer = self.streamed.first().context("no offer is open")?;
        let (began, mut last) = (now(), 0.0);
        for layer in 1..=layers {
            sleep_until(began + seconds * layer as f64 / layers as f64);
            last = now();
            offer.advance(Advance::default().layers(layer))?;
        }
        Ok(last)
    }

    /// Also returns when the `pull` call began and when it returned.
    fn pull(&mut self, job: &Job) -> Result<(Pull, f64, f64)> {
        let pool = self.pool(job.sink)?;
        let options = PullOptions::default().fingerprint(job.seed.to_le_bytes()).timeout(PATIENCE);
        let began = now();
        let pull = pool.pull([&job.ticket], &job.into, options)?;
        Ok((pull, began, now()))
    }

    fn pull_all(&mut self, jobs: &[Job], pace: Pace) -> Result<Vec<Pulled>> {
        let finish = |(pull, began, called): (Pull, f64, f64)| {
            let stats = pull.wait_blocking(None)?;
            let ended = now();
            let (path, transport) = (stats.path.to_string(), stats.transport.to_string());
            Ok(Pulled { began, called, ended, bytes: stats.bytes as usize, path, transport })
        };
        match pace {
            Pace::Together => {
                let open = jobs.iter().map(|job| self.pull(job)).collect::<Result<Vec<_>>>()?;
                open.into_iter().map(finish).collect()
            }
            Pace::InTurn(interval) => {
                let mut pulled: Vec<Pulled> = Vec::new();
                for job in jobs {
                    if let Some(last) = pulled.last() {
                        sleep_until(last.began + interval);
                    }
                    pulled.push(finish(self.pull(job)?)?);
                }
                Ok(pulled)
            }
        }
    }
}

/// The jobs of one workload start in different blocks.
fn key(job: &Job) -> Result<Key> {
    Ok(Key::derive([job.seed.to_le_bytes(); 2].concat(), job.from[0].to_le_bytes())?)
}
