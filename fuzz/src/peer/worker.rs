//! The workers, before the input has changed what they say.

use kvferry_core::wire::channel::Report;
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Chunk, Run, ToAgent, ToWorker};

/// What an honest worker says to a message. Its odd legs take the direct path.
pub(super) fn answer(message: ToWorker) -> Vec<ToAgent> {
    let payload = Payload(vec![1]);
    match message {
        ToWorker::Open { leg, .. } => {
            vec![ToAgent::Reply { leg, reply: payload }, ToAgent::Ready { leg, bytes: 600 }]
        }
        ToWorker::Ask { leg, .. } => vec![ToAgent::Reply { leg, reply: payload }],
        ToWorker::Fill { slot, .. } => {
            let chunk = Some(Chunk { len: 100, payload: 100, contents: payload });
            vec![ToAgent::Filled { slot, chunk }]
        }
        ToWorker::Reply { leg, .. } if leg.0 % 2 == 1 => {
            vec![ToAgent::Read { leg, runs: vec![Run { from: (0, 8), to: (0, 16), len: 8 }] }]
        }
        ToWorker::Reply { leg, .. } => vec![ToAgent::Start { leg }],
        ToWorker::Drained { leg, .. } => vec![ToAgent::Ask { leg, question: payload }],
        ToWorker::Arrived { slot, .. } => vec![ToAgent::Emptied { slot }],
        ToWorker::Reroute { channel, .. } => {
            vec![ToAgent::Report {
                channel,
                report: Report { bytes: 600, legs: 1, failures: Vec::new() },
            }]
        }
        ToWorker::ListTransfers => vec![ToAgent::Transfers(Default::default())],
        ToWorker::Failed { leg, .. } => vec![ToAgent::Close { leg }],
        _ => Vec::new(),
    }
}
