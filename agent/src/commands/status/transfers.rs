//! `kvferry status --transfers`: the open transfers of all an agent's workers, the oldest first.

use std::net::SocketAddr;

use kvferry_core::wire::transfer::{Side, Transfer};
use serde::Serialize;

use super::table::{size, table};
use crate::endings::transport_name;
use crate::visit::Listings;

#[derive(Serialize)]
pub(super) struct Transfers {
    transfers: Vec<Row>,
    /// Past each worker's limit for a list.
    omitted_transfers: u64,
    /// The processes of the workers that gave no list.
    unlisted_workers: Vec<Option<u32>>,
}

#[derive(Serialize)]
struct Row {
    side: Side,
    request_id: Option<String>,
    peer_request_id: Option<String>,
    reader: Option<String>,
    request: String,
    pid: Option<u32>,
    peer: Option<SocketAddr>,
    transport: Option<String>,
    stage: &'static str,
    bytes: u64,
    total_bytes: Option<u64>,
    age_seconds: f64,
    meeting_seconds: f64,
    waiting_seconds: f64,
    moving_seconds: f64,
}

impl Row {
    fn new(pid: Option<u32>, transfer: Transfer, agent: SocketAddr) -> Self {
        let transport = transport_name(&transfer, agent);
        let Transfer { side, bytes, total_bytes, times, .. } = transfer;
        let stage = match total_bytes {
            None => "meeting",
            Some(_) if times.moving.is_zero() => "waiting",
            Some(_) => "moving",
        };
        Self {
            side,
            request_id: transfer.label.request_id,
            peer_request_id: transfer.peer_request_id,
            reader: transfer.reader,
            request: transfer.key.to_string(),
            pid,
            peer: transfer.peer,
            transport,
            stage,
            bytes,
            total_bytes,
            age_seconds: times.total().as_secs_f64(),
            meeting_seconds: times.meeting.as_secs_f64(),
            waiting_seconds: times.waiting.as_secs_f64(),
            moving_seconds: times.moving.as_secs_f64(),
        }
    }

    /// An id is an API client's words, and is escaped.
    fn cells(&self) -> Vec<String> {
        let progress =
            self.total_bytes.map(|total| format!("{} of {}", size(self.bytes), size(total)));
        let cells = [
            Some(self.side.name().into()),
            self.request_id.as_ref().map(|id| id.escape_debug().to_string()),
            self.pid.map(|pid| pid.to_string()),
            self.peer.map(|peer| peer.to_string()),
            self.transport.clone(),
            Some(format!("{:.1} s", self.age_seconds)),
            Some(self.stage.into()),
            progress,
        ];
        cells.map(|cell| cell.unwrap_or("-".into())).into()
    }
}

impl Transfers {
    /// `agent` is the address of the agent that gave the listings.
    pub fn new(Listings { answers, silent }: Listings, agent: SocketAddr) -> Self {
        let omitted =
            answers.iter().map(|(_, listing)| listing.omitted).fold(0, u64::saturating_add);
        let rows = answers.into_iter().flat_map(|(pid, listing)| {
            listing.transfers.into_iter().map(move |transfer| Row::new(pid, transfer, agent))
        });
        let mut transfers: Vec<_> = rows.collect();
        transfers.sort_by(|a, b| b.age_seconds.total_cmp(&a.age_seconds));
        Self { transfers, omitted_transfers: omitted, unlisted_workers: silent }
    }

    pub fn render(&self) -> String {
        let header =
            ["transfer", "request_id", "worker", "peer", "transport", "age", "stage", "progress"];
        let mut text = table(&header, self.transfers.iter().map(Row::cells));
        if self.omitted_transfers > 0 {
            text += &format!("{} younger ones are not listed\n", self.omitted_transfers);
        }
        for pid in &self.unlisted_workers {
            let pid = pid.map_or("?".into(), |pid| pid.to_string());
            text +=
                &format!("worker {pid} gave no list: it is paused, or its library is too old\n");
        }
        text
    }
}
