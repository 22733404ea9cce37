//! The task that serves one connection on the Unix socket.

use std::rc::Rc;
use std::time::Instant;

use kvferry::Result;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{Memory, ToAgent, ToWorker};
use kvferry_core::wire::socket::Incoming;
use tokio::net::UnixStream;

use super::hub::Hub;
use super::worker_socket::WorkerSocket;
use crate::control::Host;
use crate::protocol::{Status, WorkerId, limits};

/// A message after which the connection has work of its own.
enum Interruption {
    Status,
    Registered,
    Remap(SegmentId),
}

/// Serves a connection until either side ends it.
pub(super) async fn serve(hub: Hub, stream: UnixStream) {
    let connection = Rc::new(WorkerSocket::new(stream));
    let mut incoming = Incoming::default();
    let id = match connection
        .greet(&mut incoming)
        .await
        .and_then(|version| hub.attach(&connection, version))
    {
        Ok(id) => id,
        Err(error) => {
            connection.push(&ToWorker::Goodbye(error), None);
            return connection.hang_up();
        }
    };
    while hub.has_worker(id) {
        if let Err(error) = deliver(&connection, &hub, id, &mut incoming) {
            return hub.with(|core| core.dismiss(Instant::now(), id, error));
        }
        tokio::select! {
            filled = connection.fill(&mut incoming) => if filled.is_err() {
                return hub.with(|core| core.worker_gone(Instant::now(), id));
            },
            () = connection.room() => hub.flush(id),
            () = connection.wake.notified() => {}
        }
    }
}

/// Hands every whole message to the protocol.
fn deliver(
    connection: &WorkerSocket,
    hub: &Hub,
    id: WorkerId,
    incoming: &mut Incoming,
) -> Result<()> {
    loop {
        let interruption = hub.with(|core| {
            let now = Instant::now();
            while let Some(message) = incoming.frames.pop()? {
                let interruption = match message {
                    ToAgent::Status => Some(Interruption::Status),
                    ToAgent::Register { .. } => Some(Interruption::Registered),
                    ToAgent::Remap { segment } => Some(Interruption::Remap(segment)),
                    ToAgent::Share { memory: Memory::Host, .. } => {
                        let mut shared = connection.shared.borrow_mut();
                        shared.extend(incoming.fds.pop_front().flatten());
                        shared.truncate(limits::DIRECT_REGIONS);
                        None
                    }
                    _ => None,
                };
                core.handle_worker(now, id, message);
                if interruption.is_some() {
                    return Ok(interruption);
                }
            }
            Result::<_>::Ok(None)
        })?;
        match interruption {
            Some(Interruption::Status) if hub.has_worker(id) => {
                // A command of the first release could not read a newer transport's name.
                let status =
                    Status { transport: hub.with(|core| core.transport_for(id)), ..hub.status() };
                let status = serde_json::to_string(&status).expect("status serialises");
                connection.push(&ToWorker::Status(status), None);
                hub.flush(id);
            }
            Some(Interruption::Remap(segment)) if hub.has_worker(id) => {
                connection.announce_again(segment);
                hub.flush(id);
            }
            // An order has taken the files by now, if the pool's regions were wanted.
            Some(Interruption::Registered) => connection.shared.borrow_mut().clear(),
            _ => return Ok(()),
        }
    }
}
