//! The kinds of value that settings take, and how people write them.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::ensure;
use bytesize::{ByteSize, GIB, KIB};
use clap::ValueEnum;
use ipnet::IpNet;
use kvferry::Transport;
use kvferry_core::limits::CHANNEL_CONNECTIONS;
use nix::unistd::Group;
use serde::{Deserialize, Serialize};

/// Slots start on page boundaries.
const SLOT_UNIT: u64 = 4 * KIB;
const MIN_SLOT: u64 = 64 * KIB;
const MAX_SLOT: u64 = GIB;
/// Far beyond any lease, and safe to add to an `Instant`.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// How bytes move between agents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransportChoice {
    /// Use the first of rdma, tls and quic that works on both nodes
    #[default]
    Auto,
    /// RDMA (InfiniBand, RoCE or EFA), not encrypted; needs NVIDIA's NIXL library and an RDMA card
    Rdma,
    /// TCP through NIXL, neither authenticated nor encrypted; for trusted networks only
    Tcp,
    /// Encrypted QUIC between the agents; slower than tls, but needs only UDP
    Quic,
    /// Encrypted TCP (TLS 1.3) from worker to worker; works on any Ethernet, without NIXL
    Tls,
    /// Like tls, but not encrypted once both ends are authenticated; for trusted networks only
    Plain,
}

impl TransportChoice {
    /// The transports that it stands for, best first.
    pub fn transports(self) -> &'static [Transport] {
        match self {
            Self::Auto => &[Transport::Rdma, Transport::Tls, Transport::Quic],
            Self::Rdma => &[Transport::Rdma],
            Self::Tcp => &[Transport::Tcp],
            Self::Quic => &[Transport::Quic],
            Self::Tls => &[Transport::Tls],
            Self::Plain => &[Transport::Plain],
        }
    }
}

/// Checks a `--transport` list, and returns its transports.
pub(super) fn transports(choices: &[TransportChoice]) -> anyhow::Result<Vec<Transport>> {
    let has = |choice| choices.contains(&choice);
    ensure!(!choices.is_empty(), "--transport lists nothing; name one, or leave the setting out");
    ensure!(
        choices.len() == 1 || !has(TransportChoice::Auto),
        "--transport auto cannot be part of a list; it stands for rdma,tls,quic"
    );
    ensure!(
        !(has(TransportChoice::Rdma) && has(TransportChoice::Tcp)),
        "--transport can list only one of rdma and tcp, as NIXL runs over one of them"
    );
    for (index, choice) in choices.iter().enumerate() {
        ensure!(!choices[..index].contains(choice), "--transport lists {choice} twice");
    }
    Ok(choices.iter().flat_map(|choice| choice.transports()).copied().collect())
}

pub(super) fn connections(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|n| (1..=CHANNEL_CONNECTIONS).contains(n));
    count.ok_or_else(|| format!("expected a number from 1 to {CHANNEL_CONNECTIONS}"))
}

/// Whether bytes pass through rings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PathChoice {
    /// Direct where that is possible and the pages are large, and otherwise staged
    #[default]
    Auto,
    /// Pack the pages into a staging buffer, send that, and unpack it on the other side
    Staged,
    /// Read straight into the blocks over RDMA where that is possible, even if the pages are small
    Direct,
}

/// Where the ring of a pool in GPU memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceRingChoice {
    /// On the GPU where that works, and otherwise in pinned host memory
    #[default]
    Auto,
    /// Only on the GPU, shared with the worker by CUDA IPC; if that fails, so does the worker's registration
    Device,
    /// Only in pinned host memory, so that the agent does not touch the GPU
    Host,
}

/// The form of the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// Plain text, for people to read
    #[default]
    Text,
    /// One JSON object per line
    Json,
}

macro_rules! display_as_typed {
    ($($choice:ty),*) => {$(
        impl std::fmt::Display for $choice {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(clap::ValueEnum::to_possible_value(self).ok_or(std::fmt::Error)?.get_name())
            }
        }
    )*};
}
display_as_typed!(TransportChoice, PathChoice, DeviceRingChoice, LogFormat);

/// A group's number, also if the system has no name for it, as is usual in a container.
pub(super) fn group(text: &str) -> Result<u32, String> {
    let name = text.trim();
    let named = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    // The largest number tells the kernel to leave a file's group alone.
    named
        .or(name.parse().ok().filter(|&gid| gid != u32::MAX))
        .ok_or_else(|| "there is no such group; make it with groupadd, or give its number".into())
}

pub(super) fn network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(
        |_| "expected a network or an IP address, such as 10.0.0.0/16, fd00::/64 or 10.0.0.5",
    )
}

/// The name ends up in UCX's settings, where other punctuation has meanings of its own.
pub(super) fn device(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:".contains(c)) {
        return Err("expected a device's name as `rdma link` shows it, such as mlx5_0");
    }
    Ok(name.to_owned())
}

pub(super) fn slot_size(text: &str) -> Result<usize, String> {
    let ByteSize(bytes) =
        text.trim().parse().map_err(|_| "expected a size, such as 256KiB or 64MiB")?;
    if !(MIN_SLOT..=MAX_SLOT).contains(&bytes) || !bytes.is_multiple_of(SLOT_UNIT) {
        return Err(format!(
            "that is {bytes} bytes, and a slot must be a multiple of 4 KiB from 64 KiB to 1 GiB \
             (KiB and MiB count in 1024s; K, KB, M and MB in 1000s)"
        ));
    }
    usize::try_from(bytes).map_err(|error| error.to_string())
}

pub(super) fn silence(text: &str) -> Result<Duration, String> {
    match timeout(text)? {
        silence if silence >= 4 * kvferry_core::limits::HEARTBEAT => Ok(silence),
        _ => Err("the least is 2s, which is four heartbeats".into()),
    }
}

pub(super) fn timeout(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= MAX_TIMEOUT => Ok(duration),
        Ok(_) => Err("the limit is 24 hours (m is minutes, and M is months)".into()),
        Err(error) => Err(format!("expected a duration, such as 30s, 500ms or 2m 30s: {error}")),
    }
}
