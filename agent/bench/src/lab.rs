//! What every measurement stands on: the sites, and workers with their agents.

use std::io::Write;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use crate::choices::{Congestion, PathChoice, TransportChoice};
use crate::door::strings;
use crate::process::Process;
use crate::protocol::{Pace, Pulled, ToWorker};
use crate::shape::Job;
use crate::site::{Agent, Site, Sites};
use crate::workload::Workload;

/// The index of the source's site, and that of the sink's.
pub const SOURCE: usize = 0;
pub const SINK: usize = 1;

/// The [network](Lab::network) that the benchmark makes and sets up itself.
pub const NAMESPACES: &str = "two namespaces";

/// Names and values for a process's environment.
pub type Variables = &'static [(&'static str, &'static str)];

#[derive(Clone)]
pub struct Lab {
    pub sites: Sites,
    /// What the sites are, for the report.
    pub network: &'static str,
    /// Agents that are already running, to use in place of new ones.
    pub agents: Option<[PathBuf; 2]>,
    /// For the namespaces that the benchmark makes.
    pub congestion: Congestion,
    /// At least one. A measurement of a single transport takes the first.
    pub transports: Vec<TransportChoice>,
    /// TCP connections for each pair of workers, unless the agents are to choose.
    pub connections: Option<usize>,
    /// The most that the agents put in a slot.
    pub fill_bytes: Option<usize>,
    pub path: PathChoice,
    pub device: bool,
    /// What UCX needs to move GPU memory.
    pub ucx_for_gpus: Variables,
    pub rounds: usize,
    pub progress: ProgressBar,
}

impl Lab {
    pub fn transport(&self) -> TransportChoice {
        self.transports[0]
    }

    pub fn agent(&self, side: usize, transport: TransportChoice) -> Result<Rc<Agent>> {
        let mut flags =
            strings(["--transport", &transport.to_string(), "--path", &self.path.to_string()]);
        if let Some(count) = self.connections.filter(|_| transport.has_connections()) {
            flags.extend(strings(["--connections", &count.to_string()]));
        }
        flags.extend(self.fill_bytes.map(|bytes| format!("--fill-bytes={bytes}")));
        Ok(Rc::new(match &self.agents {
            Some(sockets) => Agent::running_at(&sockets[side])?,
            None => self.sites[side].agent(&flags)?,
        }))
    }

    /// A worker with `bytes` of memory, and an agent of its own.
    pub fn member(&self, side: usize, bytes: usize) -> Result<Member> {
        self.member_over(side, bytes, self.transport())
    }

    fn member_over(&self, side: usize, bytes: usize, transport: TransportChoice) -> Result<Member> {
        let direct = match self.path {
            PathChoice::Auto => matches!(transport, TransportChoice::Auto | TransportChoice::Rdma),
            path => path == PathChoice::Direct,
        };
        let agent = self.agent(side, transport)?;
        let needs = Needs { side, bytes, device: self.device, shareable: direct };
        Worker::start(&self.sites[side], "worker", needs, &[])?.attach(agent, direct)
    }

    pub fn pair(&self, bytes: usize) -> Result<Pair> {
        self.pair_over(bytes, self.transport())
    }

    pub fn pair_over(&self, bytes: usize, transport: TransportChoice) -> Result<Pair> {
        let source = self.member_over(SOURCE, bytes, transport)?;
        Ok(Pair { source, sink: self.member_over(SINK, bytes, transport)? })
    }

    /// Says what is going on: beside the progress bar, or in a line where there is no terminal.
    pub fn announce(&self, text: impl Into<String>) {
        self.progress.set_message(text.into());
        if self.progress.is_hidden() {
            // Progress is not worth failing for.
            let _ = writeln!(std::io::stderr(), "{}", self.progress.message());
        }
    }

    /// Runs a round to warm up and then the real ones, and returns the results of those.
    pub fn repeat<T>(&self, name: &str, mut round: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
        self.progress.reset();
        self.announce(name);
        let results = (0..=self.rounds).map(|_| round().inspect(|_| self.progress.inc(1)));
        Ok(results.collect::<Result<Vec<_>>>()?.split_off(1))
    }
}

/// The memory that a worker starts with. A source's is filled.
#[derive(Clone, Copy)]
pub struct Needs {
    pub side: usize,
    pub bytes: usize,
    pub device: bool,
    pub shareable: bool,
}

pub struct Worker {
    pub process: Process,
    pub site: Rc<Site>,
    pub pid: i32,
    pub seed: u64,
    /// The size of the memory.
    pub bytes: usize,
    /// Where another process can open the memory.
    pub memory: Option<String>,
}

impl Worker {
    pub fn start(site: &Rc<Site>, name: &str, needs: Needs, variables: &[String]) -> Result<Self> {
        let Needs { side, bytes, device, shareable } = needs;
        let process = site.worker(&format!("{} {name}", ["source", "sink"][side]), variables)?;
        let seed = fastrand::u64(..);
        let fill = (side == SOURCE).then_some(seed);
        let (pid, memory) =
            process.call(ToWorker::Allocate { bytes, device, shareable, seed: fill })?;
        Ok(Self { process, site: site.clone(), pid, seed, bytes, memory })
    }

    pub fn attach(self, agent: Rc<Agent>, direct: bool) -> Result<Member> {
        self.process.tell(ToWorker::Attach { socket: agent.socket.clone(), direct })?;
        Ok(Member { worker: self, agent })
    }

    pub fn dirty(&self, jobs: &[Job]) -> Result<()> {
        self.process.tell(ToWorker::Dirty(jobs.into()))
    }

    /// Fails unless every byte of the jobs is right, and returns how many there are.
    pub fn check(&self, jobs: &[Job]) -> Result<usize> {
        let checked = self.process.call(ToWorker::Check(jobs.into()))?;
        let bytes: usize = jobs.iter().map(Job::bytes).sum();
        ensure!(checked == bytes, "only {checked} of {bytes} bytes were checked");
        Ok(checked)
    }
}

/// A worker that uses the library.
pub struct Member {
    pub worker: Worker,
    pub agent: Rc<Agent>,
}

impl Member {
    /// Offers the jobs in place of earlier ones that were as `ready`, and returns the seconds of each `offer` call.
    pub fn offer(&self, jobs: &mut [Job], ready: bool) -> Result<Vec<f64>> {
        let made: Vec<(String, f64)> =
            self.worker.process.call(ToWorker::Offer { jobs: jobs.into(), ready })?;
        let note = |(job, (ticket, seconds)): (&mut Job, _)| {
            job.ticket = ticket;
            seconds
        };
        Ok(jobs.iter_mut().zip(made).map(note).collect())
    }

    pub fn pull(&self, jobs: &[Job], pace: Pace) -> Result<Vec<Pulled>> {
        self.worker.process.call(ToWorker::Pull { jobs: jobs.into(), pace })
    }

    /// Dirties the jobs' blocks, pulls them and checks them.
    pub fn fetch(&self, jobs: &[Job], pace: Pace) -> Result<Vec<Pulled>> {
        self.worker.dirty(jobs)?;
        let pulled = self.pull(jobs, pace)?;
        self.worker.check(jobs)?;
        Ok(pulled)
    }

    fn cpu(&self, with_agent: bool) -> Option<f64> {
        self.worker.site.cpu(&[self.worker.pid, self.agent.pid][..1 + usize::from(with_agent)])
    }
}

pub struct Pair {
    pub source: Member,
    pub sink: Member,
}

/// One timed transfer.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub seconds: f64,
    pub bytes: usize,
    /// How many bytes were compared with the source's afterwards.
    pub checked: usize,
    /// CPU seconds, over all processes that took part.
    pub cpu: Option<f64>,
}

impl Pair {
    /// Offers `count` sequences of the workload, on fresh blocks.
    pub fn offer(&self, workload: &Workload, count: usize, ready: bool) -> Result<Vec<Job>> {
        let mut jobs = workload.jobs(self.source.worker.seed, count);
        self.source.offer(&mut jobs, ready)?;
        Ok(jobs)
    }

    /// Has the source serve bare QUIC, and returns a request for the sink to time `count` round trips.
    pub fn ping(&self, count: usize) -> Result<ToWorker> {
        let (source, sink) = (&self.source.worker, &self.sink.worker.site);
        let echo = ToWorker::Echo { identity: source.site.identity.clone(), ip: source.site.ip };
        let server = source.process.call(echo)?;
        Ok(ToWorker::Ping { identity: sink.identity.clone(), ip: sink.ip, server, count })
    }

    /// One round: only the time from the `pull` call to its result counts.
    pub fn sample(&self, workload: &Workload) -> Result<(Sample, Pulled)> {
        let jobs = self.offer(workload, 1, true)?;
        self.sink.worker.dirty(&jobs)?;
        let two_agents = self.source.agent.socket != self.sink.agent.socket;
        let cpu = || Some(self.source.cpu(two_agents)? + self.sink.cpu(true)?);
        let before = cpu();
        let pulled = self.sink.pull(&jobs, Pace::Together)?.remove(0);
        let cpu = cpu().zip(before).map(|(after, before)| after - before);
        let checked = self.sink.worker.check(&jobs)?;
        Ok((Sample { seconds: pulled.seconds(), bytes: pulled.bytes, checked, cpu }, pulled))
    }
}
