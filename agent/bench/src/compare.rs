//! Times kvferry and its rivals on the same workload, taking turns in every round.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::choices::{PathChoice, TransportChoice};
use crate::lab::{Lab, NAMESPACES, Pair};
use crate::protocol::Pulled;
use crate::report::{Comparison, Entry, Outcome, Speed, Standing};
use crate::rings::{self, Rings};
use crate::rival::Rival;
use crate::workload::{ROOM, Standard, Workload};

/// Who runs beside kvferry.
pub struct Field {
    pub baseline: bool,
    pub nixl_settings: Vec<String>,
    /// Each program's name and command.
    pub programs: Vec<(String, String)>,
}

pub struct Race<'a> {
    lab: &'a Lab,
    ours: Vec<Pair>,
    rivals: Vec<Entrant>,
}

struct Entrant {
    name: String,
    baseline: bool,
    /// The error says why it could not start.
    rival: Result<Rival, String>,
}

/// One operation of one rival, on one workload.
struct Lane<'a> {
    name: String,
    /// The name that its rival's lanes share. All of NIXL's share one.
    mover: &'a str,
    baseline: bool,
    /// The rival, its setting and whether it writes; or why it is out.
    runner: Result<(&'a Rival, &'a str, bool), String>,
}

impl<'a> Race<'a> {
    pub fn new(lab: &'a Lab, field: &Field) -> Result<Self> {
        let ours = lab.transports.iter().map(|&transport| lab.pair_over(ROOM, transport));
        let ours = ours.collect::<Result<Vec<_>>>()?;
        let (_, first) = ours[0].sample(&Standard::Paged4k.workload().shortened())?;
        check_choices(lab, &first)?;

        let mut rivals = Vec::new();
        let mut enter = |baseline, name: &str, rival: Result<Rival>| {
            let rival = rival.map_err(|why| format!("{why:#}"));
            rivals.push(Entrant { name: name.into(), baseline, rival });
        };
        if field.baseline {
            let rdma = first.transport == "rdma";
            enter(true, "nixl", Rival::nixl(lab, rdma, false, &field.nixl_settings));
            // A variable switches scatter-gather lists on for a whole process, and TCP has none.
            if lab.device || rdma {
                enter(true, "nixl sgl", Rival::nixl(lab, rdma, true, &field.nixl_settings));
            }
        }
        for (name, line) in &field.programs {
            enter(false, name, Rival::program(lab, name, line));
        }
        Ok(Self { lab, ours, rivals })
    }

    /// A rival that fails is reported as not run. If kvferry fails, so does this.
    pub fn run(&self, scenario: &'static str, workload: &Workload) -> Result<Comparison> {
        self.lab.announce(format!("{}: tuning the others", workload.name));
        let mut lanes = self.lanes(workload);
        let before = rings::statuses(&self.ours[0])?;
        let rounds = self.lab.repeat(&workload.name, || {
            let ours = self.ours.iter().map(|pair| pair.sample(workload));
            let ours = ours.collect::<Result<Vec<_>>>()?;
            let others = lanes.iter_mut().map(|lane| {
                let &(rival, setting, write) = lane.runner.as_ref().ok()?;
                let sample = rival.sample(workload, setting, write);
                sample.map_err(|why| lane.runner = Err(format!("{why:#}"))).ok()
            });
            Ok((ours, others.collect::<Vec<_>>()))
        })?;

        let speed_of = |index: usize| Speed::of(rounds.iter().map(|round| round.0[index].0));
        let (speed, pulled) = (speed_of(0), &rounds[0].0[0].1);
        let entry = |name, setting: Option<&str>, theirs: Speed| {
            let (ratio, setting) = (speed.gb_per_s / theirs.gb_per_s, setting.map(String::from));
            Entry { name, outcome: Outcome::Ran { speed: theirs, ratio, setting } }
        };
        let transports = rounds[0].0.iter().enumerate().skip(1);
        let mut others: Vec<_> = transports
            .map(|(index, ours)| {
                entry(format!("kvferry {}", ours.1.transport), None, speed_of(index))
            })
            .collect();
        let (mut baselines, mut best) = (Vec::new(), BTreeMap::new());
        for (index, Lane { name, mover, baseline, runner }) in lanes.into_iter().enumerate() {
            let samples = rounds.iter().filter_map(|round| round.1[index]);
            others.push(match runner {
                Ok((_, setting, _)) => {
                    let theirs = Speed::of(samples);
                    let best = best.entry(mover).or_insert(0.0);
                    *best = theirs.gb_per_s.max(*best);
                    entry(name, Some(setting), theirs)
                }
                Err(not_run) => Entry { name, outcome: Outcome::NotRun { not_run } },
            });
            baselines.extend(others.last().filter(|_| baseline).cloned());
        }
        let rank = |entry: &Entry| entry.ratio().unwrap_or(f64::INFINITY);
        let baseline = baselines.into_iter().min_by(|a, b| rank(a).total_cmp(&rank(b)));
        let standing = |(index, (_, pulled)): (usize, &(_, Pulled))| {
            let gb_per_s = speed_of(index).gb_per_s;
            let ratios = best.iter().map(|(&mover, theirs)| (mover.into(), gb_per_s / theirs));
            Standing { transport: pulled.transport.clone(), gb_per_s, ratios: ratios.collect() }
        };
        Ok(Comparison {
            scenario,
            workload: workload.name.clone(),
            bytes: workload.bytes(),
            page_bytes: workload.run_bytes(),
            memory: if self.lab.device { "device" } else { "host" },
            network: self.lab.network,
            congestion: (self.lab.network == NAMESPACES).then(|| self.lab.congestion.to_string()),
            transport: pulled.transport.clone(),
            path: pulled.path.clone(),
            rings: Rings::of(&self.ours[0], pulled, &before)?,
            speed,
            ratio: baseline.as_ref().and_then(Entry::ratio),
            baseline,
            others,
            transports: rounds[0].0.iter().enumerate().map(standing).collect(),
        })
    }

    fn lanes(&self, workload: &Workload) -> Vec<Lane<'_>> {
        let mut lanes = Vec::new();
        for &Entrant { ref name, baseline, ref rival } in &self.rivals {
            let mover = if baseline { "nixl" } else { name };
            match rival {
                Ok(rival) => lanes.extend(rival.operations().into_iter().map(|(name, write)| {
                    let setting = rival.tune(workload, write).map_err(|why| format!("{why:#}"));
                    Lane {
                        name,
                        mover,
                        baseline,
                        runner: setting.map(|setting| (rival, setting, write)),
                    }
                })),
                Err(why) => {
                    lanes.push(Lane {
                        name: name.clone(),
                        mover,
                        baseline,
                        runner: Err(why.clone()),
                    });
                }
            }
        }
        lanes
    }
}

/// Agents that were already running may not have the settings that were asked for.
fn check_choices(lab: &Lab, pulled: &Pulled) -> Result<()> {
    let Pulled { transport, path, .. } = pulled;
    ensure!(
        lab.transport() == TransportChoice::Auto || lab.transport().to_string() == *transport,
        "the agents use {transport}, not {}: restart them, or leave out --transport",
        lab.transport()
    );
    ensure!(
        lab.path == PathChoice::Auto || lab.path.to_string() == *path,
        "the pull took the {path} path, not the {} one: leave out --path",
        lab.path
    );
    Ok(())
}
