//! A worker that does as it is told: see [`kvferry_integration::script`].

mod cache;
mod fork;
mod gpu;
mod misplaced;
mod waiters;

use std::collections::HashMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use cache::Cache;
use gpu::Gpu;
use kvferry::{
    Advance, Client, Key, Offer, OfferOptions, Pool, Pull, PullOptions, PullStats, Result,
};
use kvferry_integration::script::Command;
use kvferry_integration::{OfferArgs, PullArgs, Pulled};
use serde::Serialize;

fn main() -> ExitCode {
    if let Ok(filter) = std::env::var("KVFERRY_TEST_WORKER_LOG") {
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).init();
    }
    let socket = std::env::args_os().nth(1).expect("usage: kvferry-test-worker SOCKET");
    let client = Client::connect_blocking(socket);
    answer(0, client.clone().map(drop));
    let Ok(client) = client else { return ExitCode::FAILURE };

    let (pools, offers, pulls) = Default::default();
    let mut worker = Worker { client, pools, offers, pulls, gpu: None };
    for line in io::stdin().lines().map_while(|line| line.ok()) {
        let (number, command) = serde_json::from_str(&line).expect("a request");
        worker.run(number, command);
    }
    ExitCode::SUCCESS
}

fn answer(number: u64, outcome: Result<impl Serialize>) {
    let line = serde_json::to_string(&(number, outcome)).expect("answers serialise") + "\n";
    // If nobody reads any more, standard input is about to close too.
    let _ = io::stdout().write_all(line.as_bytes());
}

/// Answers at once if the wait is over, and otherwise from a thread, so that commands go on.
fn answer_when_ready<T: Serialize>(
    number: u64,
    timeout: Duration,
    wait: impl Fn(Option<Duration>) -> Result<T> + Send + 'static,
) {
    match wait(Some(Duration::ZERO)) {
        Err(error) if error.kind() == kvferry::ErrorKind::WaitTimedOut => {
            waiters::run(move || answer(number, wait(Some(timeout))));
        }
        outcome => answer(number, outcome),
    }
}

struct Worker {
    client: Client,
    pools: HashMap<u64, (Pool, Cache)>,
    offers: HashMap<u64, Arc<Offer>>,
    pulls: HashMap<u64, Arc<Pull>>,
    gpu: Option<Gpu>,
}

impl Worker {
    fn run(&mut self, number: u64, command: Command) {
        match command {
            Command::Register(geometry) => {
                let cache = Cache::new(geometry);
                let pool = cache.register(&self.client);
                return answer(
                    number,
                    pool.map(|pool| drop(self.pools.insert(number, (pool, cache)))),
                );
            }
            Command::Address { pool } => {
                return answer(
                    number,
                    self.pools[&pool].0.address().map(|address| address.to_string()),
                );
            }
            Command::Fill { pool, sequence } => self.pools[&pool].1.fill(&sequence),
            Command::Canary { pool, blocks } => self.pools[&pool].1.write_canaries(&blocks),
            Command::Verify { pool, sequence } => {
                return answer(number, Ok(self.pools[&pool].1.difference(&sequence)));
            }
            Command::Offer { pool, blocks, tokens, args } => {
                let options = self.offer_options(args);
                let ticket = self.pools[&pool].0.offer(blocks, tokens, options).map(|offer| {
                    let ticket = offer.ticket().to_owned();
                    self.offers.insert(number, Arc::new(offer));
                    ticket
                });
                return answer(number, ticket);
            }
            Command::Advance { offer, tokens, layers, blocks } => {
                let step = set(Advance::default(), tokens, Advance::tokens);
                let step = set(set(step, layers, Advance::layers), blocks, Advance::blocks);
                return answer(number, self.offers[&offer].advance(step));
            }
            Command::Renew { offer, lease } => {
                return answer(number, self.offers[&offer].renew(lease));
            }
            Command::Revoke { offer } => self.offers[&offer].revoke(),
            Command::WaitOffer { offer, timeout } => {
                let offer = self.offers[&offer].clone();
                return answer_when_ready(number, timeout, move |timeout| {
                    offer.wait_blocking(timeout).map(|end| end.to_string())
                });
            }
            Command::Pull { pool, tickets, blocks, args } => {
                let options = self.pull_options(args);
                let pull = self.pools[&pool].0.pull(tickets, blocks, options);
                return answer(
                    number,
                    pull.map(|pull| drop(self.pulls.insert(number, Arc::new(pull)))),
                );
            }
            Command::Cancel { pull } => self.pulls[&pull].cancel(),
            Command::WaitPull { pull, layers, timeout } => {
                let pull = self.pulls[&pull].clone();
                return answer_when_ready(number, timeout, move |timeout| match layers {
                    Some(layers) => pull.wait_layers_blocking(layers, timeout).map(pulled),
                    None => pull.wait_blocking(timeout).map(pulled),
                });
            }
            Command::Decline { tickets } => return answer(number, self.client.decline(tickets)),
            Command::RenewTickets { tickets, lease } => {
                return answer(number, self.client.renew(tickets, lease));
            }
            Command::Drop { handle } => {
                self.pools.remove(&handle);
                self.offers.remove(&handle);
                self.pulls.remove(&handle);
            }
            Command::FillSlowly { pool, sequence, time } => {
                let cache = &self.pools[&pool].1;
                let image = cache.blank_copy();
                image.fill(&sequence);
                let gpu = self.gpu.get_or_insert_with(Gpu::new);
                gpu.spin_then_copy(time, image.device(), cache.device());
            }
            Command::KeepThreads(count) => waiters::keep(count),
            Command::Stall => self.gpu().stall(),
            Command::Resume => self.gpu().resume(),
            Command::RecordEvent => self.gpu().record_event(),
            Command::BeginCapture { blocking } => self.gpu().begin_capture(blocking),
            Command::EndCapture => return answer(number, Ok(self.gpu().end_capture())),
            Command::Fault => self.gpu().fault(),
            Command::RegisterWrongly(mistake) => {
                return answer(number, misplaced::register(&self.client, mistake));
            }
            Command::Synchronize => self.gpu().synchronize(),
            Command::Fork { pool } => {
                return answer(number, fork::offer_in_child(&self.pools[&pool].0));
            }
        }
        answer(number, Ok(()));
    }

    fn gpu(&mut self) -> &mut Gpu {
        self.gpu.get_or_insert_with(Gpu::new)
    }

    fn offer_options(&mut self, args: OfferArgs) -> OfferOptions {
        let options = OfferOptions::default().fingerprint(args.fingerprint).ready(!args.streamed);
        let options = options.first_token(args.first_token).attachment(args.attachment);
        let options = set(options, args.readers, OfferOptions::readers);
        let options = set(options, args.request_id, OfferOptions::request_id);
        let options = set(options, args.lease, OfferOptions::lease);
        let options = set(options, args.max_lease, OfferOptions::max_lease);
        let options = set(options, args.key.map(Key::new), OfferOptions::key);
        let options = set(options, args.on_event.then(|| self.gpu().event()), OfferOptions::event);
        set(options, args.on_stream.then(|| self.gpu().stream()), OfferOptions::stream)
    }

    fn pull_options(&mut self, args: PullArgs) -> PullOptions {
        let options = PullOptions::default().fingerprint(args.fingerprint);
        let options = options.skip_tokens(args.skip_tokens).priority(args.priority);
        let options = set(options, args.reader, PullOptions::reader);
        let options = set(options, args.offer_wait, PullOptions::offer_wait);
        let options = set(options, args.request_id, PullOptions::request_id);
        let options = set(options, args.tokens, PullOptions::tokens);
        let options = set(options, args.timeout, PullOptions::timeout);
        let options = set(options, args.on_event.then(|| self.gpu().event()), PullOptions::event);
        set(options, args.on_stream.then(|| self.gpu().stream()), PullOptions::stream)
    }
}

fn set<O, T>(options: O, value: Option<T>, setter: impl FnMut(O, T) -> O) -> O {
    value.into_iter().fold(options, setter)
}

fn pulled(stats: PullStats) -> Pulled {
    let PullStats { bytes, tokens, layers, sources, elapsed, path, transport, .. } = stats;
    let (path, transport) = (path.to_string(), transport.to_string());
    let attachment = String::from_utf8_lossy(&stats.attachment).into();
    Pulled { bytes, tokens, layers, sources, elapsed, path, transport, attachment }
}
