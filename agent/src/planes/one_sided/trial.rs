//! Proves GPUDirect with a real write through a card, from GPU memory to GPU memory.
//!
//! Nothing less will do: where a card cannot reach the GPU, registering its memory still succeeds, and
//! only the writes fail. The trial runs in a process of its own, so that its CUDA context goes with it.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvferry::{DeviceStorage, Transport};
use kvferry_core::wire::SegmentId;
use nixl_sys::XferOp;

use super::fabric::setup;
use super::nixl::{Nixl, Piece};
use super::obstacle::obstacle;
use super::ucx;
use crate::planes::buffer::{Buffer, Storage};
use crate::protocol::peer::Remote;
use crate::protocol::{Cause, Fallback, LinkId};

/// Large enough that UCX hands it to the card, where it would copy a short message itself.
const BYTES: usize = 2 << 20;
/// A card gives up on a write within 2 s.
const WRITE_WAIT: Duration = Duration::from_secs(5);
/// Long enough to load NIXL and CUDA from a cold disk.
const PROCESS_WAIT_SECONDS: u32 = 60;

/// Write to a GPU's memory through a network device, and print what went wrong, or null, as JSON
#[derive(Debug, clap::Args)]
pub struct TrialArgs {
    /// The GPU's CUDA ordinal
    gpu: u32,
    /// An RDMA card's port, such as mlx5_0:1
    device: String,
    /// The device is an interface on loopback, to try the trial itself where there is no card
    #[arg(long)]
    tcp: bool,
}

/// Runs the trial for a GPU and an RDMA card's port.
pub fn prove_gpudirect(gpu: u32, port: &str) -> Result<(), Fallback> {
    // A lost peer's device segment is lent again under a new key, and the plugin may repeat the old one.
    if setup::is_fabric(port) {
        return Err(Cause::Transport.because("over EFA, a GPU's ring is in pinned host memory"));
    }
    // The file that this process was started from may have been replaced by an upgrade.
    let mut command = Command::new("/proc/self/exe");
    let output = command.args(["gpu-trial", &gpu.to_string(), port]).stdin(Stdio::null()).output();
    let failed =
        |why| Cause::Failed.because(format!("the trial of GPUDirect did not finish: {why}"));
    let output = output.map_err(|cause| failed(cause.to_string()))?;
    let verdict: Option<Fallback> =
        serde_json::from_slice(&output.stdout).map_err(|_| failed(output.status.to_string()))?;
    verdict.map_or(Ok(()), Err)
}

/// The trial's own process, which must have no other thread yet.
pub fn run(TrialArgs { gpu, device, tcp }: TrialArgs) -> Result<()> {
    nix::unistd::alarm::set(PROCESS_WAIT_SECONDS);
    let transport = if tcp { Transport::Tcp } else { Transport::Rdma };
    ucx::configure(transport, std::net::Ipv4Addr::LOCALHOST.into());
    let memory =
        DeviceStorage::new(BYTES, gpu).and_then(|from| Ok([from, DeviceStorage::new(BYTES, gpu)?]));
    let verdict = memory.map_err(obstacle).and_then(|memory| {
        write(memory, &device, transport).map_err(|error| {
            Cause::NoGpudirect.because(format!(
                "{device} cannot write to the GPU's memory: load nvidia_peermem, or use NVIDIA's \
                 open kernel modules for DMA-BUF. A trial gave: {error:#}"
            ))
        })
    });
    println!("{}", serde_json::to_string(&verdict.err())?);
    Ok(())
}

fn write(memory: [DeviceStorage; 2], device: &str, transport: Transport) -> Result<()> {
    let [from, to] = memory.map(std::sync::Arc::new);
    let (mut sent, mut received) = (vec![0; BYTES], vec![0; BYTES]);
    fastrand::fill(&mut sent);
    from.write_at(0, &sent)?;

    kvferry::storage::load_nixl()?;
    // UCX uses no CUDA IPC within one process, so the bytes must pass through the device. Nothing
    // here is dropped, since a write that has failed may still be running.
    let start = || Nixl::start(device, transport).map(|nixl| Box::leak(Box::new(nixl)));
    let (writer, target) = (start()?, start()?);
    let buffer = |storage, agent| {
        Buffer::new(Storage::Device(storage), BYTES, 0, Some(agent))
            .map(|it| &*Box::leak(Box::new(it)))
    };
    let (source, sink) =
        (buffer(from, writer.agent(false))?, buffer(to.clone(), target.agent(true))?);
    let remote = Remote { id: SegmentId(1), len: BYTES as u64, nixl: Some(target.access(sink)?) };

    let piece = Piece { here: (source, 0), there: (&remote, 0), len: BYTES };
    let posted = writer.post(LinkId(1), XferOp::Write, &[piece])?.context("NIXL was not ready")?;
    let (posted, began) = (std::mem::ManuallyDrop::new(posted), Instant::now());
    while !writer.poll(&posted)? {
        ensure!(began.elapsed() < WRITE_WAIT, "the write did not finish within {WRITE_WAIT:?}");
        std::thread::yield_now();
    }
    to.gpu().flush_remote_writes()?;
    to.read_at(0, &mut received)?;
    ensure!(received == sent, "the write finished, but its bytes are not in the GPU's memory");
    Ok(())
}
