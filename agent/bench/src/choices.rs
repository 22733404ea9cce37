//! The values of the flags that choose what is measured.

use clap::ValueEnum;

/// How bytes move. The names are those of `kvferry agent --transport`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TransportChoice {
    /// The first of rdma, tls and quic that works
    Auto,
    /// NIXL over RDMA verbs; needs a device
    Rdma,
    /// NIXL over TCP; unauthenticated, so for trusted networks only
    Tcp,
    /// The authenticated, encrypted connection between agents; needs no NIXL
    Quic,
    /// TLS 1.3 over TCP, from worker to worker; needs no NIXL
    Tls,
    /// TCP from worker to worker, authenticated but not encrypted; needs no NIXL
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
    /// direct where the pools and the transport suit it, else staged
    Auto,
    /// Gather, send, and scatter
    Staged,
    /// Read straight into the blocks, over RDMA, between pools that opted in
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
