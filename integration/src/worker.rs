//! A worker process, and handles that mirror the library's for what lives in it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::ops::Deref;
use std::process::ChildStdin;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use kvferry::{PoolAddress, Result};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::script::Command;
use crate::{
    Agent, Geometry, Node, OfferArgs, PATIENCE, Process, Program, PullArgs, Pulled, Sequence,
    quote, wait_for,
};

/// The worker ended before it answered.
#[derive(Clone, Copy, Debug)]
pub struct Gone;

/// Who waits for which answer. `None` once the worker has ended.
type Waiting = Mutex<Option<HashMap<u64, mpsc::Sender<Result<Value>>>>>;

/// A running `kvferry-test-worker`, which any number of threads may call. It is a [`Process`], which
/// can be frozen and killed. Clones share it.
#[derive(Clone)]
pub struct Worker(Arc<Inner>);

struct Inner {
    process: Process,
    /// With the number of the last request.
    requests: Mutex<(ChildStdin, u64)>,
    waiting: Arc<Waiting>,
    _node: Node,
}

impl Worker {
    /// Starts a worker beside `agent`, connected to it.
    #[track_caller]
    pub fn start(agent: &Agent) -> Self {
        Self::connect(agent.node(), &agent.command.socket, "").expect("the worker connects")
    }

    /// Starts a worker on any socket. `wrapper` is shell words before the program, such as `env A=1`.
    #[track_caller]
    pub fn connect(node: &Node, socket: &str, wrapper: &str) -> Result<Self> {
        let command = format!("{wrapper} {} {}", node.program(Program::Worker), quote(socket));
        let process = Process::start(node, &format!("a worker on {}", node.ip()), &command);
        let (stdin, stdout) = process.take_pipes();
        let (first, connected) = mpsc::channel();
        let waiting = Arc::new(Mutex::new(Some(HashMap::from([(0, first)]))));
        let callers = waiting.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(stdout).lines().map_while(|line| line.ok()) {
                // A worker that is killed may leave half a line.
                let Ok((number, answer)) = serde_json::from_str::<(u64, _)>(&line) else { break };
                if let Some(caller) = callers.lock().as_mut().and_then(|all| all.remove(&number)) {
                    let _ = caller.send(answer);
                }
            }
            *callers.lock() = None;
        });
        let outcome: Result<Value> = connected.recv_timeout(PATIENCE).expect("the worker starts");
        outcome.inspect_err(|_| _ = process.wait_for_exit())?;
        let requests = Mutex::new((stdin, 0));
        Ok(Self(Arc::new(Inner { process, requests, waiting, _node: node.clone() })))
    }

    /// Runs a command in a worker that may be killed meanwhile. Returns the request's number too.
    #[track_caller]
    pub fn request<T: DeserializeOwned>(
        &self,
        command: &Command,
    ) -> Result<Result<(u64, T)>, Gone> {
        let (caller, answer) = mpsc::channel();
        let number = {
            let (stdin, number) = &mut *self.0.requests.lock();
            *number += 1;
            self.0.waiting.lock().as_mut().ok_or(Gone)?.insert(*number, caller);
            let line = serde_json::to_string(&(*number, command)).expect("commands serialise");
            stdin.write_all((line + "\n").as_bytes()).map_err(|_| Gone)?;
            *number
        };
        // The margin lets a wait of PATIENCE report its own timeout.
        match answer.recv_timeout(PATIENCE + Duration::from_secs(10)) {
            Ok(answer) => Ok(answer.map(|value| {
                (number, serde_json::from_value(value).expect("the answer fits the command"))
            })),
            Err(RecvTimeoutError::Disconnected) => Err(Gone),
            Err(RecvTimeoutError::Timeout) => panic!("a worker hangs in {command:?}"),
        }
    }

    /// Runs a command in a worker that must stay alive.
    #[track_caller]
    pub fn call<T: DeserializeOwned>(&self, command: Command) -> Result<T> {
        self.create(command).map(|(_, value)| value)
    }

    #[track_caller]
    fn create<T: DeserializeOwned>(&self, command: Command) -> Result<(u64, T)> {
        self.request(&command).expect("the worker is alive")
    }

    /// Registers a new pool, which is full of canaries.
    #[track_caller]
    pub fn register(&self, geometry: &Geometry) -> Pool {
        self.try_register(geometry).expect("the pool is accepted")
    }

    /// As [`register`](Self::register), where it may be refused.
    #[track_caller]
    pub fn try_register(&self, geometry: &Geometry) -> Result<Pool> {
        let (id, ()) = self.create(Command::Register(geometry.clone()))?;
        Ok(Pool { worker: self.clone(), id, geometry: geometry.clone() })
    }

    /// `Client::decline`.
    #[track_caller]
    pub fn decline(&self, tickets: impl IntoIterator<Item: ToString>) -> Result<()> {
        self.call(Command::Decline { tickets: strings(tickets) })
    }

    /// `Client::renew`.
    #[track_caller]
    pub fn renew(&self, tickets: impl IntoIterator<Item: ToString>, lease: Duration) -> Result<()> {
        self.call(Command::RenewTickets { tickets: strings(tickets), lease })
    }
}

impl Deref for Worker {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0.process
    }
}

fn strings(tickets: impl IntoIterator<Item: ToString>) -> Vec<String> {
    tickets.into_iter().map(|ticket| ticket.to_string()).collect()
}

/// A pool in a worker. Like [`Offer`] and [`Pull`], it keeps the worker running, and dropping it
/// does nothing in the worker.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Pool {
    pub worker: Worker,
    pub id: u64,
    pub geometry: Geometry,
}

impl Pool {
    /// `Pool::address`.
    #[track_caller]
    pub fn address(&self) -> Result<PoolAddress> {
        self.worker.call::<String>(Command::Address { pool: self.id })?.parse()
    }

    /// Waits until the pool takes an offer, as it does once its client has reconnected.
    #[track_caller]
    pub fn wait_registered(&self) {
        let args = OfferArgs { streamed: true, ..OfferArgs::default() };
        let probe = Sequence::new(0, [], 1);
        wait_for("a pool being registered", || self.offer_with(&probe, args.clone())).revoke();
    }

    /// Writes the sequence's tokens.
    #[track_caller]
    pub fn fill(&self, sequence: &Sequence) {
        let command = Command::Fill { pool: self.id, sequence: sequence.clone() };
        self.worker.call(command).expect("the blocks are in the pool")
    }

    /// Fills the blocks with canaries.
    #[track_caller]
    pub fn write_canaries(&self, blocks: &[u32]) {
        let command = Command::Canary { pool: self.id, blocks: blocks.into() };
        self.worker.call(command).expect("the blocks are in the pool")
    }

    /// Describes the first byte of the blocks that is neither the sequence's nor, around it, a canary.
    #[track_caller]
    pub fn difference(&self, sequence: &Sequence) -> Option<String> {
        let command = Command::Verify { pool: self.id, sequence: sequence.clone() };
        self.worker.call(command).expect("the blocks are in the pool")
    }

    /// Asserts that the blocks hold the sequence's tokens, and canaries around them.
    #[track_caller]
    pub fn assert_holds(&self, sequence: &Sequence) {
        assert_eq!(self.difference(sequence), None, "a wrong byte");
    }

    /// Asserts that the blocks hold only canaries.
    #[track_caller]
    pub fn assert_canaries(&self, blocks: impl IntoIterator<Item = u32>) {
        assert_eq!(self.difference(&Sequence::new(0, blocks, 0)), None, "a canary was overwritten");
    }

    /// Asserts that the whole pool holds the sequence's tokens and otherwise canaries.
    #[track_caller]
    pub fn assert_holds_only(&self, sequence: &Sequence) {
        self.assert_holds(sequence);
        let blocks = 0..self.geometry.blocks as u32;
        self.assert_canaries(blocks.filter(|block| !sequence.blocks.contains(block)));
    }

    /// Asserts that the whole pool holds only canaries.
    #[track_caller]
    pub fn assert_untouched(&self) {
        self.assert_canaries(0..self.geometry.blocks as u32);
    }

    /// Writes the sequence, and offers it with default options.
    #[track_caller]
    pub fn fill_and_offer(&self, sequence: &Sequence) -> Offer {
        self.fill(sequence);
        self.offer_with(sequence, OfferArgs::default()).expect("the offer is accepted")
    }

    /// `Pool::offer`, of what the sequence's blocks hold now.
    #[track_caller]
    pub fn offer_with(&self, sequence: &Sequence, args: OfferArgs) -> Result<Offer> {
        let (blocks, tokens) = (sequence.blocks.clone(), sequence.tokens.end);
        let (id, ticket) =
            self.worker.create(Command::Offer { pool: self.id, blocks, tokens, args })?;
        Ok(Offer { worker: self.worker.clone(), id, ticket })
    }

    /// Starts a pull of the sequence's tokens into its blocks.
    #[track_caller]
    pub fn pull(&self, tickets: impl IntoIterator<Item: ToString>, into: &Sequence) -> Pull {
        let (tokens, skip_tokens) = (Some(into.tokens.end), into.tokens.start);
        let args = PullArgs { tokens, skip_tokens, ..PullArgs::default() };
        self.pull_with(tickets, &into.blocks, args).expect("the pull starts")
    }

    /// `Pool::pull`.
    #[track_caller]
    pub fn pull_with(
        &self,
        tickets: impl IntoIterator<Item: ToString>,
        blocks: &[u32],
        args: PullArgs,
    ) -> Result<Pull> {
        let (tickets, blocks) = (strings(tickets), blocks.into());
        let (id, ()) =
            self.worker.create(Command::Pull { pool: self.id, tickets, blocks, args })?;
        Ok(Pull { worker: self.worker.clone(), id })
    }
}

/// An offer in a worker.
#[allow(missing_docs)]
pub struct Offer {
    pub worker: Worker,
    pub id: u64,
    pub ticket: String,
}

impl Offer {
    /// `Offer::advance`. `None` means all.
    #[track_caller]
    pub fn advance(&self, tokens: Option<usize>, layers: Option<usize>) {
        let command = Command::Advance { offer: self.id, tokens, layers, blocks: None };
        self.worker.call(command).expect("the step is accepted")
    }

    /// `Offer::renew`.
    #[track_caller]
    pub fn renew(&self, lease: Duration) -> Result<()> {
        self.worker.call(Command::Renew { offer: self.id, lease })
    }

    /// `Offer::revoke`.
    #[track_caller]
    pub fn revoke(&self) {
        self.worker.call(Command::Revoke { offer: self.id }).expect("revoke cannot fail")
    }

    /// Waits for the end, and names it, such as `released`.
    #[track_caller]
    pub fn wait(&self) -> String {
        let command = Command::WaitOffer { offer: self.id, timeout: PATIENCE };
        self.worker.call(command).expect("the offer ends")
    }

    /// Whether it still holds its blocks.
    #[track_caller]
    pub fn is_open(&self) -> bool {
        let command = Command::WaitOffer { offer: self.id, timeout: Duration::ZERO };
        self.worker.call::<String>(command).is_err()
    }
}

/// A pull in a worker.
#[allow(missing_docs)]
pub struct Pull {
    pub worker: Worker,
    pub id: u64,
}

impl Pull {
    /// `Pull::wait`.
    #[track_caller]
    pub fn wait(&self) -> Result<Pulled> {
        self.worker.call(Command::WaitPull { pull: self.id, layers: None, timeout: PATIENCE })
    }

    /// `Pull::wait_layers`.
    #[track_caller]
    pub fn wait_layers(&self, layers: usize) -> Result<Pulled> {
        let layers = Some(layers);
        self.worker.call(Command::WaitPull { pull: self.id, layers, timeout: PATIENCE })
    }

    /// `Pull::cancel`.
    #[track_caller]
    pub fn cancel(&self) {
        self.worker.call(Command::Cancel { pull: self.id }).expect("cancel cannot fail")
    }

    /// Whether it has yet to end.
    #[track_caller]
    pub fn is_open(&self) -> bool {
        let command = Command::WaitPull { pull: self.id, layers: None, timeout: Duration::ZERO };
        let outcome = self.worker.call::<Pulled>(command);
        outcome.is_err_and(|error| error.kind() == kvferry::ErrorKind::WaitTimedOut)
    }
}
