//! The values of the flags that choose what is measured.

use clap::ValueEnum;

/// How bytes move. The names are those of `kvferry agent --transport`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TransportChoice {
    /// The first of rdma, tls and quic that works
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
    /// Whether the workers may have TCP connections of their own, which `--connections` counts.
    pub fn has_connections(self) -> bool {
        matches!(self, Self::Auto | Self::Tls | Self::Plain)
    }
}

/// Whether bytes pass through rings. The names are those of `kvferry agent --path`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum PathChoice {
    /// Direct where that is possible and the pages are large, and otherwise staged
    Auto,
    /// Pack the pages into a staging buffer, send that, and unpack it on the other side
    Staged,
    /// Read straight into the blocks over RDMA where that is possible, even if the pages are small
    Direct,
}

/// TCP's congestion control. Machines differ in their default, which moves the figures by a third.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Congestion {
    /// Linux's default
    Cubic,
    /// Paces its packets, with a timer that is costly in a virtual machine
    Bbr,
}

macro_rules! display_as_typed {
    ($($choice:ty),*) => {$(
        impl std::fmt::Display for $choice {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.to_possible_value().ok_or(std::fmt::Error)?.get_name())
            }
        }
    )*};
}
display_as_typed!(TransportChoice, PathChoice, Congestion);
