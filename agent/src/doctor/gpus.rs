//! Checks of the GPUs: whether the agent can use them, what they cost, and whether cards reach them.

use bytesize::ByteSize;
use kvferry::{StorageError, Transport};
use kvferry_core::cuda;
use kvferry_core::limits::{CONTEXT_BYTES, WORKER_DEVICE_BYTES};

use super::Finding;
use super::Level::{Note, Warning};
use crate::planes::one_sided::{devices, trial};
use crate::protocol::{Cause, Fallback, Location, RingStatus, Status};
use crate::topology::Topology;

pub(super) fn findings(agent: Option<&Status>) -> Vec<Finding> {
    let gpus = (0..cuda::device_count()).map(|gpu| cuda::pci_bus_id(gpu).unwrap_or_default());
    let gpus: Vec<_> = gpus.collect();
    let workers = agent.iter().flat_map(|status| &status.worker_details);
    let rings: Vec<_> = workers.flat_map(|worker| &worker.rings).collect();
    let over_rdma = agent.is_some_and(|status| status.all_transports().contains(&Transport::Rdma));
    let proofs = prove(&gpus, if over_rdma { &rings } else { &[] });
    let mut findings = vec![visible(&gpus), gpudirect(&proofs)];
    if !gpus.is_empty() || rings.iter().any(|ring| ring.gpu.is_some()) {
        findings.push(memory(agent));
    }
    findings.extend(fallbacks(&rings));
    findings
}

fn visible(gpus: &[String]) -> Finding {
    match cuda::require_gpu(0) {
        Ok(()) => Finding::ok("gpus", format!("CUDA sees {}", gpus.join(", "))),
        Err(error @ StorageError::UnusableDriver { .. }) => {
            Finding::new(Warning, "gpus", error.to_string(), "install a current NVIDIA driver")
        }
        Err(_) => {
            let remedy = "if this process should see a GPU, check `nvidia-smi` and \
                          CUDA_VISIBLE_DEVICES";
            Finding::new(Note, "gpus", "CUDA sees no GPU", remedy)
        }
    }
}

fn memory(agent: Option<&Status>) -> Finding {
    let [worker, context] =
        [WORKER_DEVICE_BYTES, CONTEXT_BYTES].map(|bytes| ByteSize(bytes as u64));
    let held =
        agent.map(|status| format!("; the buffers take {} now", ByteSize(status.device_bytes)));
    let detail = format!(
        "for staging buffers on the GPU (device rings), leave {context} free on each GPU for the \
         agent's CUDA context, and {worker} for each worker{}",
        held.unwrap_or_default()
    );
    Finding::ok("gpu_memory", detail)
}

/// One finding for each reason that the agent gives for a pinned host ring.
fn fallbacks(rings: &[&RingStatus]) -> Vec<Finding> {
    let mut reasons: Vec<_> = rings.iter().filter_map(|ring| ring.fallback.as_ref()).collect();
    reasons.sort_by_key(|why| why.cause);
    reasons.dedup_by_key(|why| why.cause);
    let finding = |why: &Fallback| {
        let chosen = matches!(
            why.cause,
            Cause::Configured | Cause::Transport | Cause::OtherMachine | Cause::OtherCard
        );
        let detail =
            format!("a cache on a GPU is staged through host memory ({}): {why}", why.cause.name());
        let remedy = "`kvferry status` shows which worker this is, and the manual's page on GPUs \
                      explains each cause";
        Finding::new(if chosen { Note } else { Warning }, "gpu_rings", detail, remedy)
    };
    reasons.into_iter().map(finding).collect()
}

/// Whether each GPU's nearest card can write to it. A trial needs a CUDA context, for which an engine
/// may have left no room, so where the agent has made its own trial for a worker, that stands.
fn prove<'a>(gpus: &'a [String], rings: &[&RingStatus]) -> Vec<(&'a str, Result<(), Fallback>)> {
    let Ok(ports) = devices::usable_rdma_ports(&[]) else { return Vec::new() };
    let topology = Topology::detect().ok();
    let prove = |ordinal: usize, gpu: &String| {
        let known = rings.iter().filter(|ring| ring.gpu.as_ref() == Some(gpu)).find_map(|ring| {
            let untried =
                |why: &&Fallback| matches!(why.cause, Cause::NoGpudirect | Cause::NoMemory);
            let refused = ring.fallback.as_ref().filter(untried).cloned().map(Err);
            refused.or((ring.location == Location::Device).then_some(Ok(())))
        });
        known.unwrap_or_else(|| {
            let card = topology.as_ref().and_then(|topology| topology.place(Some(gpu), None).card);
            let nearest = ports.iter().find(|port| Some(devices::card(port)) == card.as_deref());
            trial::prove_gpudirect(ordinal as u32, nearest.unwrap_or(&ports[0]))
        })
    };
    gpus.iter().enumerate().map(|(ordinal, gpu)| (gpu.as_str(), prove(ordinal, gpu))).collect()
}

fn gpudirect(proofs: &[(&str, Result<(), Fallback>)]) -> Finding {
    let failures = proofs.iter().filter_map(|(gpu, proof)| Some((gpu, proof.as_ref().err()?)));
    let failures: Vec<_> = failures.map(|(gpu, why)| format!("{gpu}: {why}")).collect();
    if proofs.is_empty() {
        Finding::ok("gpudirect", "not tested, as it needs both a GPU and an RDMA card")
    } else if failures.is_empty() {
        Finding::ok(
            "gpudirect",
            "an RDMA card has written straight to each GPU's memory, and the data was correct",
        )
    } else {
        let detail = format!(
            "GPUDirect RDMA could not be shown to work, so caches pass through host memory. {}",
            failures.join(". ")
        );
        let remedy =
            "fix that and restart the workers; the agent tests it again for each new worker";
        Finding::new(Warning, "gpudirect", detail, remedy)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn one_gpu_that_fails_its_trial_is_a_warning_that_names_it_and_the_reason() {
        assert_eq!(gpudirect(&[("0000:3b:00.0", Ok(()))]).level, Level::Ok);
        let refused = Err(Cause::NoGpudirect.because("load nvidia_peermem"));
        let finding = gpudirect(&[("0000:3b:00.0", Ok(())), ("0000:5e:00.0", refused)]);
        assert_eq!(finding.level, Warning);
        assert!(finding.detail.ends_with("memory. 0000:5e:00.0: load nvidia_peermem"));
    }
}
