//! Other ways to move the same pages, each in two processes of its own.

use std::cell::OnceCell;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::door::strings;
use crate::lab::{Lab, Needs, SINK, SOURCE, Sample, Worker};
use crate::process::Process;
use crate::protocol::{Abilities, Moved, ToMover, ToWorker};
use crate::shape::Job;
use crate::workload::{ROOM, Workload};

/// Short transfers for each setting. The first also makes the connection.
const TRIALS: usize = 3;

pub struct Rival {
    name: String,
    sides: [Side; 2],
    settings: Vec<String>,
    moves_pages: bool,
    /// One that moves no pages is the same on every workload, and is tuned once.
    always_best: OnceCell<String>,
}

struct Side {
    /// Moves the worker's memory. Without one, the worker does so itself, with NIXL.
    program: Option<Process>,
    worker: Worker,
    mover_pid: i32,
}

impl Side {
    fn call<T: DeserializeOwned>(&self, request: ToMover) -> Result<T> {
        match &self.program {
            Some(program) => program.call(request),
            None => self.worker.process.call(ToWorker::Mover(request)),
        }
    }
}

impl Rival {
    /// NIXL alone, over verbs or else over TCP on the sites' interfaces. `settings` replace its own.
    pub fn nixl(lab: &Lab, rdma: bool, sgl: bool, settings: &[String]) -> Result<Self> {
        let name = if sgl { "nixl sgl" } else { "nixl" };
        Self::start(name, settings, |side| {
            let site = &lab.sites[side];
            // UCX must not find shared memory, which no two hosts have. NIXL insists on cuda_copy.
            let mut variables = match rdma {
                true => strings(["UCX_TLS=rc,cuda_copy,cuda_ipc"]),
                false => vec![
                    "UCX_TLS=tcp,cuda_copy,cuda_ipc".into(),
                    format!("UCX_NET_DEVICES={}", site.interface),
                ],
            };
            variables.extend([
                "UCX_WARN_INVALID_CONFIG=n".into(),
                "UCX_WARN_UNUSED_ENV_VARS=n".into(),
                "UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on".into(),
                format!("NIXL_UCX_SGL_ENABLE={}", u8::from(sgl)),
            ]);
            let for_gpus = lab.ucx_for_gpus.iter().filter(|_| lab.device);
            variables.extend(for_gpus.map(|(name, value)| format!("{name}={value}")));
            let needs = Needs { side, bytes: ROOM, device: lab.device, shareable: false };
            Ok((Worker::start(site, "NIXL worker", needs, &variables)?, None))
        })
    }

    /// A program that answers [`ToMover`], run at each site by the shell.
    pub fn program(lab: &Lab, name: &str, line: &str) -> Result<Self> {
        Self::start(name, &[], |side| {
            let site = &lab.sites[side];
            let needs = Needs { side, bytes: ROOM, device: false, shareable: true };
            Ok((Worker::start(site, "worker", needs, &[])?, Some(site.program(name, line)?)))
        })
    }

    fn start(
        name: &str,
        settings: &[String],
        start: impl Fn(usize) -> Result<(Worker, Option<Process>)>,
    ) -> Result<Self> {
        let greet = |side| {
            let (worker, program) = start(side)?;
            let side = Side { program, worker, mover_pid: 0 };
            let abilities: Abilities = side.call(ToMover::Hello)?;
            anyhow::Ok((Side { mover_pid: abilities.pid, ..side }, abilities))
        };
        let ((source, abilities), (sink, _)) = (greet(SOURCE)?, greet(SINK)?);
        let settings = if settings.is_empty() { abilities.settings } else { settings.into() };
        ensure!(!settings.is_empty(), "{name} has no setting");
        for setting in &settings {
            let open = |side: &Side| {
                let (ip, memory) = (side.worker.site.ip, side.worker.memory.clone());
                side.call::<Value>(ToMover::Open { setting: setting.clone(), ip, memory })
            };
            for (side, card) in [(&sink, open(&source)?), (&source, open(&sink)?)] {
                side.call::<()>(ToMover::Connect { setting: setting.clone(), card })?;
            }
        }
        let moves_pages = abilities.moves_pages;
        Ok(Self {
            name: name.into(),
            sides: [source, sink],
            settings,
            moves_pages,
            always_best: OnceCell::new(),
        })
    }

    /// Each way in which it moves bytes: a name, and whether the source writes.
    pub fn operations(&self) -> Vec<(String, bool)> {
        match self.moves_pages {
            true => {
                vec![(format!("{} read", self.name), false), (format!("{} write", self.name), true)]
            }
            false => vec![(self.name.clone(), true)],
        }
    }

    /// The setting that is fastest on a shorter form of the workload.
    pub fn tune(&self, workload: &Workload, write: bool) -> Result<&str> {
        if let Some(setting) = self.always_best.get() {
            return Ok(setting);
        }
        let mut best = (0.0, &self.settings[0]);
        if self.settings.len() > 1 {
            for _ in 0..TRIALS {
                for setting in &self.settings {
                    let job = workload.shortened().jobs(self.sides[SOURCE].worker.seed, 1);
                    let Sample { seconds, bytes, .. } = self.run(&job[0], setting, write)?;
                    if bytes as f64 / seconds > best.0 {
                        best = (bytes as f64 / seconds, setting);
                    }
                }
            }
        }
        Ok(if self.moves_pages { best.1 } else { self.always_best.get_or_init(|| best.1.clone()) })
    }

    pub fn sample(&self, workload: &Workload, setting: &str, write: bool) -> Result<Sample> {
        let jobs = workload.jobs(self.sides[SOURCE].worker.seed, 1);
        if !self.moves_pages {
            return self.run(&jobs[0], setting, write);
        }
        let sink = &self.sides[SINK].worker;
        sink.dirty(&jobs)?;
        let sample = self.run(&jobs[0], setting, write)?;
        Ok(Sample { checked: sink.check(&jobs)?, ..sample })
    }

    fn run(&self, job: &Job, setting: &str, write: bool) -> Result<Sample> {
        let [source, sink] = &self.sides;
        let (active, passive) = if write { (source, sink) } else { (sink, source) };
        active.call::<()>(ToMover::Prepare { setting: setting.into(), write, runs: job.runs() })?;
        let cpu = || -> Option<f64> {
            self.sides.iter().map(|side| side.worker.site.cpu(&[side.mover_pid])).sum()
        };
        let before = cpu();
        passive.call::<()>(ToMover::Serve { setting: setting.into() })?;
        let moved = active.call(ToMover::Go);
        passive.call::<()>(ToMover::Rest)?;
        let Moved { seconds, bytes, other_cpu } = moved?;
        let cpu = cpu().zip(before).map(|(after, before)| after - before + other_cpu);
        Ok(Sample { seconds, bytes, checked: 0, cpu })
    }
}
