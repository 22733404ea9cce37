//! Prints the emulated GPUs of `EMULATED_GPU_DIR` as JSON, or with `--uuids` their UUIDs.

use std::collections::BTreeMap;
use std::error::Error;
use std::process::ExitCode;

use kvferry_gpu_emulator::machine::{self, Claim};
use kvferry_gpu_emulator::settings::Settings;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("emulated-smi: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let settings = Settings::from_environment()?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => {
            let claims = machine::claims(&settings)?;
            let count = claims.iter().map(|claim| claim.gpu + 1).fold(settings.gpus, usize::max);
            let gpus: Vec<_> = (0..count).map(|gpu| json(gpu, settings.memory, &claims)).collect();
            println!("[{}]", gpus.join(","));
        }
        [flag] if flag == "--uuids" => {
            (0..settings.gpus).for_each(|gpu| println!("{}", machine::uuid_text(&settings, gpu)));
        }
        _ => return Err("the only option is --uuids".into()),
    }
    Ok(())
}

fn json(gpu: usize, total: u64, claims: &[Claim]) -> String {
    let (mut used, mut contexts, mut processes) = (0, Vec::new(), BTreeMap::<u32, u64>::new());
    for claim in claims.iter().filter(|claim| claim.gpu == gpu) {
        used += claim.bytes;
        if claim.is_context {
            contexts.push(claim.pid);
        } else {
            *processes.entry(claim.pid).or_default() += claim.bytes;
        }
    }
    contexts.sort();
    let contexts = contexts.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let processes: Vec<_> = processes.iter().map(|(pid, n)| format!(r#""{pid}":{n}"#)).collect();
    let processes = processes.join(",");
    format!(
        r#"{{"gpu":{gpu},"total":{total},"used":{used},"contexts":[{contexts}],"processes":{{{processes}}}}}"#
    )
}
