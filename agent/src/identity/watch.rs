//! Looks for renewals on a thread of its own, since a read from a volume can hang.

use std::time::Duration;
use std::{io, thread};

use tokio::sync::mpsc::{Receiver, channel};

use super::Identity;

/// How often the files are read.
const INTERVAL: Duration = Duration::from_secs(2);

impl Identity {
    /// Yields each identity that renews this one. Broken renewals are logged.
    pub(crate) fn watch(&self) -> io::Result<Receiver<Self>> {
        let (mut latest, (sender, renewals)) = (self.clone(), channel(1));
        thread::Builder::new().name("kvferry-renew".into()).spawn(move || {
            while !sender.is_closed() {
                thread::sleep(INTERVAL);
                match latest.reload() {
                    Ok(true) => drop(sender.blocking_send(latest.clone())),
                    Ok(false) => {}
                    Err(error) => tracing::error!("{error:#}"),
                }
            }
        })?;
        Ok(renewals)
    }
}
