//! What two agents agree on when they meet: the transports that both have, and what each can do.

use std::net::SocketAddr;

use kvferry::{ErrorKind, Result, Transport};
use serde::{Deserialize, Serialize};

use super::peer::{Greeting, Terms};

const TRANSPORTS: [Transport; 5] =
    [Transport::Rdma, Transport::Tcp, Transport::Quic, Transport::Tls, Transport::Plain];

/// The capability of an agent that may be lent segments on a GPU, and told why it is lent none.
const DEVICE_LOANS: &str = "device-loans";

/// Whether the workers move the transport's bytes over a channel. Otherwise the agents move them
/// between rings.
pub fn uses_channels(transport: Transport) -> bool {
    matches!(transport, Transport::Tls | Transport::Plain)
}

/// The first of these transports that runs between rings.
pub fn first_over_rings(transports: &[Transport]) -> Option<Transport> {
    transports.iter().copied().find(|&transport| !uses_channels(transport))
}

/// A list as `--transport` takes it.
pub fn spell(transports: &[Transport]) -> String {
    transports.iter().map(Transport::to_string).collect::<Vec<_>>().join(",")
}

/// What holds for a link, for its whole life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Agreement {
    /// The transports that both agents have, in the sink's order of preference.
    pub transports: Vec<Transport>,
    /// Whether both agents can take part in the loan of a segment on a GPU.
    pub device_loans: bool,
}

impl Agreement {
    /// Both agents call this with the same two terms, and so come to the same answer.
    pub fn between(sink: &Terms, source: &Terms) -> Result<Self> {
        let (wanted, offered) = (sink.known_transports(), source.known_transports());
        let transports: Vec<_> = wanted.iter().copied().filter(|it| offered.contains(it)).collect();
        if transports.is_empty() {
            let list = |list: &[_]| if list.is_empty() { "others".into() } else { spell(list) };
            return Err(ErrorKind::Incompatible.because(format!(
                "no transport in common: {} uses {} and {} uses {}; give both a --transport list \
                 with one in common",
                sink.address,
                list(&wanted),
                source.address,
                list(&offered),
            )));
        }
        let can = |terms: &Terms| terms.capabilities.iter().any(|name| name == DEVICE_LOANS);
        Ok(Self { transports, device_loans: can(sink) && can(source) })
    }
}

impl Terms {
    /// The terms of an agent of this release.
    pub fn new(address: SocketAddr, transports: &[Transport]) -> Self {
        let transports = transports.iter().map(Transport::to_string).collect();
        Self { address, transports, capabilities: vec![DEVICE_LOANS.into()] }
    }

    /// Each transport once, without those that only a later release knows.
    fn known_transports(&self) -> Vec<Transport> {
        let place = |it: Transport| {
            let name = it.to_string();
            Some((self.transports.iter().position(|theirs| *theirs == name)?, it))
        };
        let mut known: Vec<_> = TRANSPORTS.into_iter().filter_map(place).collect();
        known.sort_by_key(|(place, _)| *place);
        known.into_iter().map(|(_, transport)| transport).collect()
    }
}

/// An agent of version 1 has one transport, which runs between rings, and no capabilities.
impl From<Greeting> for Terms {
    fn from(Greeting { address, transport }: Greeting) -> Self {
        let transports = first_over_rings(&[transport]).iter().map(Transport::to_string).collect();
        Self { address, transports, capabilities: Vec::new() }
    }
}

/// Why a transport is passed over for a later one in the list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepDown {
    pub from: Transport,
    pub why: String,
}
