//! What may be said to a peer or a worker of each version.

use kvferry_core::wire::local::ToWorker;

use crate::protocol::Action;
use crate::protocol::negotiation::first_over_rings;
use crate::protocol::peer::{Lent, ToSink, ToSource};

/// The most bytes of a reason for host memory that an agent passes on.
const MOST_DETAIL: usize = 512;

/// What version 2 adds goes only to a peer that speaks it, and any reason in it is short.
pub(super) fn check_version_2(action: &Action, introduced: bool) {
    match action {
        Action::ToSource(_, ToSource::LendAs { lent: Lent::Host(why), .. })
        | Action::ToSink(_, ToSink::Unsuitable { why, .. }) => {
            assert!(introduced && why.detail.len() <= MOST_DETAIL);
        }
        Action::ToSource(
            _,
            ToSource::LendAs { .. } | ToSource::Settle { .. } | ToSource::CloseChannel { .. },
        )
        | Action::ToSource(
            _,
            ToSource::Cards(_) | ToSource::OpenStriped { .. } | ToSource::NoRails,
        )
        | Action::Connect(_)
        | Action::ToSink(_, ToSink::OpenRail { .. })
        | Action::ToSink(_, ToSink::Settled { .. } | ToSink::CloseChannel { .. }) => {
            assert!(introduced)
        }
        _ => {}
    }
}

/// An older worker is told nothing that it could not decode.
pub(super) fn check_worker_version(message: &ToWorker, version: u16) {
    let is_new = match message {
        ToWorker::Welcome(welcome) => first_over_rings(&[welcome.transport]).is_none(),
        ToWorker::Reroute { .. } | ToWorker::ChannelDown { .. } | ToWorker::Carried { .. } => true,
        ToWorker::Queue | ToWorker::Unsent { .. } => true,
        _ => false,
    };
    assert!(version >= 2 || !is_new, "{message:?}");
    let is_newest = matches!(
        message,
        ToWorker::Record { .. }
            | ToWorker::ListTransfers
            | ToWorker::Transfers { .. }
            | ToWorker::Listed { .. }
    );
    assert!(version >= 3 || !is_newest, "{message:?}");
}
