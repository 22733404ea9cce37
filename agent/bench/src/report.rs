//! Results, as JSON and as tables.

use std::collections::{BTreeMap, BTreeSet};

use comfy_table::{CellAlignment, Table};
use serde::Serialize;

use crate::lab::Sample;
use crate::rings::Rings;

/// The value below which the share `q` of the values lie, interpolated between neighbours.
pub fn quantile(values: impl IntoIterator<Item = f64>, q: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    let at = q * last as f64;
    let (low, high) = (values[at.floor() as usize], values[at.ceil() as usize]);
    low + (high - low) * at.fract()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

/// One contender's rounds. A GB is 10⁹ bytes.
#[derive(Clone, Debug, Serialize)]
pub struct Speed {
    /// The median.
    pub gb_per_s: f64,
    pub min_gb_per_s: f64,
    pub max_gb_per_s: f64,
    /// The median, over all processes that took part.
    pub cpu_s_per_gb: Option<f64>,
    pub rounds: usize,
    /// Whether every byte of every round was compared with the source's.
    pub verified: bool,
}

impl Speed {
    pub fn of(samples: impl IntoIterator<Item = Sample>) -> Self {
        let samples: Vec<_> = samples.into_iter().collect();
        let gb = |sample: &Sample| sample.bytes as f64 / 1e9;
        let rates = || samples.iter().map(|sample| gb(sample) / sample.seconds);
        let cpu: Option<Vec<_>> =
            samples.iter().map(|sample| Some(sample.cpu? / gb(sample))).collect();
        Self {
            gb_per_s: median(rates()),
            min_gb_per_s: quantile(rates(), 0.0),
            max_gb_per_s: quantile(rates(), 1.0),
            cpu_s_per_gb: cpu.map(median),
            rounds: samples.len(),
            verified: samples.iter().all(|sample| sample.checked == sample.bytes),
        }
    }

    fn cells(&self) -> [String; 4] {
        [
            digits(self.gb_per_s),
            format!("{} - {}", digits(self.min_gb_per_s), digits(self.max_gb_per_s)),
            self.cpu_s_per_gb.map(digits).unwrap_or_default(),
            if self.verified { "yes" } else { "no" }.into(),
        ]
    }
}

/// kvferry on one workload, beside the others.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub scenario: &'static str,
    pub workload: String,
    pub bytes: usize,
    pub page_bytes: usize,
    pub memory: &'static str,
    pub network: &'static str,
    /// TCP's congestion control, where the benchmark has set it.
    pub congestion: Option<String>,
    pub transport: String,
    pub path: String,
    #[serde(flatten)]
    pub rings: Rings,
    #[serde(flatten)]
    pub speed: Speed,
    /// kvferry's speed over the baseline's.
    pub ratio: Option<f64>,
    /// The fastest of NIXL's entries in `others`.
    pub baseline: Option<Entry>,
    pub others: Vec<Entry>,
    /// Each of kvferry's transports, the first included.
    pub transports: Vec<Standing>,
}

/// One of kvferry's transports against the other movers.
#[derive(Clone, Debug, Serialize)]
pub struct Standing {
    pub transport: String,
    pub gb_per_s: f64,
    /// For each mover that ran, this speed over the better of the mover's read and write.
    pub ratios: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    pub name: String,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Outcome {
    Ran {
        #[serde(flatten)]
        speed: Speed,
        /// kvferry's speed over this one's.
        ratio: f64,
        setting: Option<String>,
    },
    NotRun {
        not_run: String,
    },
}

impl Entry {
    pub fn ratio(&self) -> Option<f64> {
        match self.outcome {
            Outcome::Ran { ratio, .. } => Some(ratio),
            Outcome::NotRun { .. } => None,
        }
    }
}

/// One number from a scenario.
#[derive(Clone, Debug, Serialize)]
pub struct Figure {
    pub scenario: &'static str,
    pub name: String,
    pub value: f64,
    pub unit: &'static str,
    /// The figure of the same run that this one is held against.
    pub against: Option<String>,
    /// This value over that one's.
    pub ratio: Option<f64>,
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { scenario: "", name: name.into(), value, unit, against: None, ratio: None }
    }

    pub fn against(self, other: &Self) -> Self {
        Self { against: Some(other.name.clone()), ratio: Some(self.value / other.value), ..self }
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Row {
    Comparison(Box<Comparison>),
    Figure(Figure),
}

/// The rows as text: a table of comparisons, one of their ratios, notes, and a table of figures.
pub fn render(rows: &[Row]) -> String {
    let header =
        ["workload", "moved by", "GB/s", "min - max", "CPU s/GB", "verified", "kvferry is"];
    let mut speeds = table(&header, 2..7);
    let mut figures = table(&["scenario", "figure", "value", "unit", "ratio", "against"], 2..3);
    let mut notes = Vec::new();
    for row in rows {
        match row {
            Row::Comparison(comparison) => add_comparison(comparison, &mut speeds, &mut notes),
            Row::Figure(Figure { scenario, name, value, unit, against, ratio }) => {
                let (ratio, against) = (ratio.map(times), against.as_deref().unwrap_or_default());
                let cells =
                    [scenario, &**name, &digits(*value), unit, &ratio.unwrap_or_default(), against];
                figures.add_row(cells);
            }
        }
    }
    let shown = |table: Table| (!table.is_empty()).then(|| table.trim_fmt());
    let notes = (!notes.is_empty()).then(|| notes.join("\n"));
    [shown(speeds), shown(ratios(rows)), notes, shown(figures)]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("\n\n")
}

/// Each transport's speed over each other mover's.
fn ratios(rows: &[Row]) -> Table {
    let comparisons = rows.iter().filter_map(|row| match row {
        Row::Comparison(comparison) => Some(comparison),
        Row::Figure(_) => None,
    });
    let standings = comparisons.clone().flat_map(|comparison| &comparison.transports);
    let movers: BTreeSet<_> = standings.flat_map(|standing| standing.ratios.keys()).collect();
    let titles: Vec<_> = movers.iter().map(|mover| format!("over the best {mover}")).collect();
    let header: Vec<_> =
        ["workload", "kvferry", "GB/s"].into_iter().chain(titles.iter().map(|it| &**it)).collect();
    let mut table = table(&header, 2..header.len());
    for comparison in comparisons.filter(|_| !movers.is_empty()) {
        let mut workload = comparison.workload.clone();
        for Standing { transport, gb_per_s, ratios } in &comparison.transports {
            let ratio = |&mover| ratios.get(mover).copied().map(times).unwrap_or_default();
            let start = [std::mem::take(&mut workload), transport.clone(), digits(*gb_per_s)];
            table.add_row(start.into_iter().chain(movers.iter().map(ratio)));
        }
    }
    table
}

fn add_comparison(comparison: &Comparison, table: &mut Table, notes: &mut Vec<String>) {
    let Comparison { workload, transport, path, memory, network, speed, .. } = comparison;
    let mut note = |text: String| {
        if !notes.contains(&text) {
            notes.push(text);
        }
    };
    let congestion =
        comparison.congestion.as_ref().map(|name| format!(", {name}")).unwrap_or_default();
    note(format!(
        "Medians of {} rounds, {memory} memory, {network}{congestion}. kvferry is timed from the pull call to its result.",
        speed.rounds
    ));
    match &comparison.rings {
        Rings { fallback: Some(why), .. } => {
            note(format!("Pinned host rings carried the cache: {}.", why.detail))
        }
        Rings { ring: "device", device_bytes, .. } => {
            note(format!(
                "Device rings carried the cache, with {} for each worker.",
                bytesize::ByteSize(*device_bytes)
            ));
        }
        _ => {}
    }
    if comparison.ratio.is_some() {
        note("NIXL is timed from posting a ready-made request to its completion, with the best of its settings.".into());
    }
    let ours = [workload.clone(), format!("kvferry {transport}, {path}")];
    table.add_row(ours.into_iter().chain(speed.cells()));
    for Entry { name, outcome } in &comparison.others {
        let start = [String::new(), name.clone()].into_iter();
        match outcome {
            Outcome::Ran { speed, ratio, .. } => {
                table.add_row(start.chain(speed.cells()).chain([times(*ratio)]));
            }
            Outcome::NotRun { not_run } => {
                table.add_row(start.chain(["not run".into()]));
                note(format!("{name} was not run: {not_run}"));
            }
        }
    }
}

fn table(header: &[&str], numbers: std::ops::Range<usize>) -> Table {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    for column in table.column_iter_mut().take(numbers.end).skip(numbers.start) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

/// Three significant digits, or all those before the point.
fn digits(value: f64) -> String {
    let decimals =
        if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) };
    format!("{value:.*}", decimals as usize)
}

fn times(ratio: f64) -> String {
    digits(ratio) + "x"
}
