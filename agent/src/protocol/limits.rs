//! The agent's limits and intervals. Each limit is well above real use; docs/guarantees.md lists them.

use std::time::Duration;

use kvferry_core::limits::{HEARTBEAT, HOST_SEGMENTS, SILENCE};

/// Connections on the Unix socket.
pub const WORKERS: usize = 1024;
pub const POOLS_PER_WORKER: usize = 256;
/// A worker has a ring for host memory, and one for each GPU.
pub const RINGS_PER_WORKER: usize = 32;
/// Separate allocations in a pool on the direct path, whose descriptions must fit one frame.
pub const DIRECT_REGIONS: usize = 256;
/// Registrations of one worker that were withdrawn while their memory was being made. Each keeps that
/// memory and its files until it has been made.
pub const WITHDRAWN_PER_WORKER: usize = 16;
/// The same for all workers, and for those that have left.
pub const WITHDRAWN: usize = 256;
/// Open legs of one worker's pulls.
pub const LEGS: usize = 65_536;
/// Open legs of one peer's pulls: more, so that one of its workers cannot shut out the others.
pub const LEGS_PER_PEER: usize = 4 * LEGS;
/// Source pools that one ring pulls from at once. Every event may look at each lane that waits.
pub const LANES: usize = 4096;
/// Pairs of a source pool here and a ring there that one peer has legs between.
pub const LANES_PER_PEER: usize = 2 * LANES;
/// Direct reads that one leg may have running.
pub const READS_PER_LEG: u32 = 256;
/// Segments that one peer may have lent.
pub const LOANS_PER_LINK: usize = 4096;
/// Agents that this one pulls from, and likewise that pull from it.
pub const PEERS: usize = 4096;
/// Dials in progress. Notices may start only half, so that junk tickets to decline stop no pull.
pub const DIALS: usize = 256;
/// Channels of one pulling worker, and likewise from one peer. Workers close idle ones long before.
pub const CHANNELS: usize = 4096;
/// Channels that are being dialled to one peer. Further ones wait their turn.
pub const CHANNEL_DIALS: usize = 16;
/// Releases, declines and renewals that wait for one peer.
pub const NOTICES_PER_PEER: usize = 32_768;
/// The same for all peers together.
pub const NOTICES: usize = 262_144;
pub const NOTICE_BYTES: usize = 256;
/// A write between host rings up to this size goes on the control link. That saves a round trip and
/// four wake-ups, and holds up other messages for a few packets at most.
pub const CARRIED_BYTES: usize = 8 << 10;
/// Unsent bytes at which a worker or peer is given no new request.
pub const CONGESTED_BYTES: usize = 8 << 20;
/// Unsent bytes at which it is cut off.
pub const BACKLOG_BYTES: usize = 64 << 20;

/// How often timers are looked at: half a heartbeat.
pub const TICK: Duration = Duration::from_millis(250);
/// An agent whose timers are this late has not been running.
pub const PAUSE: Duration = Duration::from_secs(1);
/// How long `kvferry status --transfers` waits for a worker's list.
pub const LISTING_WAIT: Duration = Duration::from_secs(1);
/// A segment is kept this long after its last use, so that the next pull starts with no round trip.
pub const LOAN_IDLE: Duration = Duration::from_secs(1);
/// A busy lane keeps a recalled segment this long, so that taking turns costs little of its time.
pub const LOAN_TURN: Duration = Duration::from_millis(20);
/// A healthy worker fills a slot, and a healthy rail ends a write, well within this. Others are not waited for.
pub const PROMPT: Duration = Duration::from_millis(200);
/// When no write has ended for this long, the agent finds out whether their bytes still move.
pub const OVERDUE_WRITE: Duration = Duration::from_secs(5);
/// How often it does so, until they do.
pub const INSPECTION: Duration = Duration::from_secs(1);
/// Writes that do not move for this long have lost their data path, although the control connection lives.
pub const WRITE_STALL: Duration = Duration::from_secs(15);
/// A worker that has slots to fill, and fills none for this long, is stuck, although its heartbeats come.
pub const FILL_STALL: Duration = Duration::from_secs(15);
/// How long a source that keeps a recalled segment may show no progress. An honest one has by then
/// given up on its own fills and writes.
pub const RECALL_STALL: Duration = Duration::from_secs(20);
/// A lost peer's last bytes may still be in this machine's socket buffers when it is known to have
/// stopped, so its device segments wait this much longer.
pub const QUARANTINE_GRACE: Duration = Duration::from_millis(250);
/// The longest pause between two dials of a lost peer that still holds a device segment.
pub const LOST_RETRY: Duration = Duration::from_secs(60);
/// How long a lane stays on host memory after its source has turned a device segment down.
pub const DEVICE_RETRY: Duration = Duration::from_secs(60);
/// An unused link is closed, since its keep-alives would otherwise grow with the cluster.
pub const LINK_IDLE: Duration = Duration::from_secs(120);
/// How often an absent peer is dialled for the sake of notices.
pub const NOTICE_RETRY: Duration = Duration::from_secs(1);
/// Twice the default lease. An offer that hears nothing still ends with its lease.
pub const NOTICE_LIFE: Duration = Duration::from_secs(60);
/// How long TCP may take to connect and authenticate, if there is a transport to step down to.
pub const CONNECT_WAIT: Duration = Duration::from_secs(1);
/// The same if there is none. It is a little longer than the silence that ends a link, so that a
/// dead or frozen peer is reported as that, and not as a closed port.
pub const fn last_connect_wait(silence: Duration) -> Duration {
    silence.saturating_add(HEARTBEAT).saturating_add(TICK)
}
pub const LAST_CONNECT_WAIT: Duration = last_connect_wait(SILENCE);
/// How long after a step down the better transport is tried again.
pub const STEP_UP: Duration = Duration::from_secs(30);

/// Cards of one agent.
pub const CARDS: usize = 64;
/// Rails of one link, open or being opened.
pub const RAILS_PER_LINK: usize = 256;
/// Segments that one lane may hold on one rail, however long its round trip.
pub const SEGMENTS_PER_LANE: u32 = 4;
/// Host receive segments of a ring on one card, with those that stand in for what silent peers keep.
pub const MOST_HOST_SEGMENTS: usize = 4 * HOST_SEGMENTS;
/// A rail whose writes make no progress for this long is given up, if another can take over.
pub const RAIL_STALL: Duration = Duration::from_millis(2500);
/// The most that this grows to, for a slow rail.
pub const SLOW_RAIL_STALL: Duration = Duration::from_secs(10);
/// The pause before a rail whose connection could not be made is dialled again. No pull waits for that.
pub const RAIL_REDIAL: Duration = Duration::from_secs(2);
/// A trial that takes this long suggests that not every card reaches every other, so all are tried.
pub const TRIAL_PATIENCE: Duration = Duration::from_millis(100);
/// A trial that takes this long has failed.
pub const TRIAL_WAIT: Duration = Duration::from_secs(4);
/// The pause before a card that reaches none of a peer's is tried again.
pub const CARD_RETRY: Duration = Duration::from_secs(1);
/// The same for two cards that each reach others, and never have each other. They are most likely on different rails.
pub const PAIR_RETRY: Duration = Duration::from_secs(60);
pub const CARD_NAME_BYTES: usize = 128;
