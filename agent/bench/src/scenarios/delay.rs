//! A large pull over a long link, where the bytes in flight set the speed.

use std::time::Duration;

use anyhow::Result;

use super::{both, milliseconds, speed};
use crate::iperf3;
use crate::lab::{Lab, SINK, SOURCE};
use crate::namespaces::Link;
use crate::report::{Figure, median};
use crate::site::Site;
use crate::workload::{LLAMA_8B, ROOM, Workload};

const ROUND_TRIP: Duration = Duration::from_millis(10);
/// Without `--connections`: one, which TCP's window limits, and several, which each have a window.
const CONNECTIONS: [usize; 2] = [1, 4];
/// Round trips that show what the delay really is.
const TRIPS: usize = 20;

/// A pull of 537 MB and iperf3 take turns, with as many bytes and connections, in namespaces of
/// their own. The round that warms up makes kvferry's connections.
pub fn delay(lab: &Lab) -> Result<Vec<Figure>> {
    let sites = Site::namespaces(Link::Delayed { round_trip: ROUND_TRIP }, lab.congestion)?;
    let workload = Workload::new("twice paged-32k", LLAMA_8B, LLAMA_8B, 4096);
    let bytes = workload.bytes();
    let counts = match lab.connections {
        _ if !lab.transport().has_connections() => vec![1],
        Some(count) => vec![count],
        None => CONNECTIONS.into(),
    };
    let mut figures = Vec::new();
    for count in counts {
        let lab = Lab { sites: sites.clone(), connections: Some(count), ..lab.clone() };
        let pair = lab.pair(ROOM)?;
        if figures.is_empty() {
            let trips = pair.sink.worker.process.call::<Vec<f64>>(pair.ping(TRIPS)?)?;
            figures.push(milliseconds("round trip of the link", median(trips)));
        }
        let over = format!("{count} connection{}", if count == 1 { "" } else { "s" });
        let rounds = lab.repeat(&format!("delay: {over}"), || {
            let (_, pulled) = pair.sample(&workload)?;
            Ok((pulled, iperf3::rate(&sites[SOURCE], &sites[SINK], bytes, count)?))
        })?;
        let (ours, theirs) =
            (rounds.iter().map(|round| round.0.seconds()), rounds.iter().map(|round| round.1));
        figures.extend(both(
            Figure::new(format!("iperf3, {over}"), median(theirs) / 1e9, "GB/s"),
            speed(format!("kvferry {}, {over}", rounds[0].0.transport), bytes, median(ours)),
        ));
    }
    Ok(figures)
}
