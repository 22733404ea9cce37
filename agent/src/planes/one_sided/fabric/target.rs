//! The NIXL agent that peers write to, and the thread that polls it.
//!
//! The plugin reports a write as complete once it has left, which can be before it has landed. Only
//! the target knows that, through a notification that the plugin holds back until the bytes are in.
//! The thread puts the notification's number in a table of receipts, which the writer reads. It sends
//! nothing, since sending to a silent peer would block it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use kvferry::{HostStorage, MemoryDescriptor, NixlRegistered, register_with_nixl};
use nixl_sys::{Agent, NotificationMap};

use super::agent;

/// The plugin numbers an agent's peers with one byte, which is never reused. The first is itself.
const MOST_WRITERS: usize = 255;
/// One number for each writer.
pub(super) const RECEIPTS_BYTES: usize = MOST_WRITERS * size_of::<u64>();

/// The plugin has nothing to wait on, so a poller sleeps for this share of the time since its last news.
const SLEEP_SHARE: u32 = 16;
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);
/// The most that the first write after a pause is delayed.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub struct Target {
    pub agent: Agent,
    /// The address of the receipts, and then NIXL's metadata for the agent and for them.
    pub connection: Vec<u8>,
    receipts: NixlRegistered<HostStorage>,
}

impl Target {
    /// Its thread runs for as long as it is kept.
    pub(super) fn start() -> Result<Arc<Self>> {
        let agent = agent::start()?;
        let receipts = register_with_nixl(HostStorage::new(RECEIPTS_BYTES)?, &agent, None)?;
        let connection =
            [&(receipts.addr() as u64).to_le_bytes(), &*agent.get_local_md()?].concat();
        let target = Arc::new(Self { agent, connection, receipts });
        let polled = Arc::downgrade(&target);
        std::thread::Builder::new().name("kvferry-fabric".into()).spawn(move || poll(&polled))?;
        Ok(target)
    }

    /// Says whether any write had landed. `rows` are the writers' places in the table.
    fn give_receipts(&self, rows: &mut HashMap<String, usize>) -> Result<bool> {
        let mut news = NotificationMap::new()?;
        self.agent.get_notifications(&mut news, None)?;
        let news = news.take_notifs()?;
        let any = !news.is_empty();
        for (writer, numbers) in news {
            let next = rows.len();
            let row = *rows.entry(writer).or_insert(next);
            if rows.len() > next && rows.len() == MOST_WRITERS * 3 / 4 {
                tracing::warn!(
                    "peers have used three quarters of the {MOST_WRITERS} connections that NIXL \
                     allows an agent over EFA; restart this agent before they run out"
                );
            }
            if let Some(number) = numbers.last() {
                let receipt = number.parse::<u64>()?.to_le_bytes();
                self.receipts.storage().write_at(row * receipt.len(), &receipt)?;
            }
        }
        Ok(any)
    }
}

/// Takes a [`Target::connection`] apart.
pub(super) fn split(connection: &[u8]) -> Option<(usize, &[u8])> {
    let (receipts, metadata) = connection.split_first_chunk()?;
    Some((u64::from_le_bytes(*receipts) as usize, metadata))
}

/// Sleeps between two polls.
pub(super) fn pause(last_news: Instant) {
    std::thread::sleep((last_news.elapsed() / SLEEP_SHARE).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
}

fn poll(target: &Weak<Target>) {
    let (mut rows, mut last_news) = (HashMap::new(), Instant::now());
    while let Some(target) = target.upgrade() {
        match target.give_receipts(&mut rows) {
            Ok(true) => last_news = Instant::now(),
            Ok(false) => {}
            // A writer that broke off. Its own side reports that.
            Err(error) => tracing::debug!(%error, "a write to this agent has failed"),
        }
        pause(last_news);
    }
}
