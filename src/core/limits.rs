//! Sizes, limits and intervals. Each limit is well above real use; docs/guarantees.md lists them.

use std::time::Duration;

/// A slot wakes nine threads on its way. Smaller ones lose more to that than they gain in the cache.
pub const HOST_SLOT_BYTES: usize = 2 << 20;
/// A worker's host send slots. One peer may use half.
pub const HOST_SEND_SLOTS: usize = 16;
/// Processes that share a GPU pay a context switch for each slot, so a device slot is as large as
/// [`WORKER_DEVICE_BYTES`] allows.
pub const DEVICE_SLOT_BYTES: usize = 6 << 20;
/// A worker's device send slots.
pub const DEVICE_SEND_SLOTS: usize = 4;
/// Slots in a receive segment: one each for the gather, the wire and the scatter, and one to spare.
pub const SEGMENT_SLOTS: usize = 4;
/// A worker's host receive segments: one for each source pool that it pulls from at once.
pub const HOST_SEGMENTS: usize = 32;
/// A worker's device receive segments. Further source pools take turns.
pub const DEVICE_SEGMENTS: usize = 4;
/// The most GPU memory that a worker costs by default. Its device ring takes 120 MiB, and the rest
/// allows for the library's kernels and block tables.
pub const WORKER_DEVICE_BYTES: usize = 128 << 20;
const _: () = assert!(
    (DEVICE_SEND_SLOTS + DEVICE_SEGMENTS * SEGMENT_SLOTS) * DEVICE_SLOT_BYTES < WORKER_DEVICE_BYTES
);
/// What to leave for the agent's CUDA context on a GPU that has device rings. It is an allowance:
/// the driver decides, and is known to take 300 to 500 MB.
pub const CONTEXT_BYTES: usize = 640 << 20;
/// No slot is smaller, so one token of one head may be this large.
pub const SMALLEST_SLOT_BYTES: usize = 64 << 10;
/// Bounds a slot's description, and the work of one kernel launch.
pub const SPANS_PER_SLOT: usize = 4096;

/// TCP connections that a worker holds for pulling, and likewise for offering. Together they leave
/// half of the usual limit of 1,024 descriptors to the engine. Past it, idle ones are closed,
/// and more are taken only up to a quarter of the process's limit.
pub const CONNECTIONS: usize = 256;
/// Connections in one channel.
pub const CHANNEL_CONNECTIONS: usize = 8;
/// A worker's network threads, and the default number of connections in a channel. Sending costs twice
/// what receiving does, so a single sender leaves its peer half idle. Most cores belong to the engine.
pub fn network_lanes() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores / 4).clamp(2, 4).min(cores)
}
/// Bytes of a cache in one frame on a channel.
pub const DATA_BYTES: usize = 1 << 20;
/// Holds that many, with what TLS adds to them and room to decrypt one record.
pub const DATA_BUFFER_BYTES: usize = DATA_BYTES + (20 << 10);
/// An unused channel is closed after this long.
pub const CHANNEL_IDLE: Duration = Duration::from_secs(60);

/// Bytes in a frame of either protocol.
pub const FRAME_BYTES: usize = 1 << 20;
/// Bytes that one library sends to another in one message: what is left of a frame with room to wrap it.
pub const PAYLOAD_BYTES: usize = FRAME_BYTES / 4;
/// Runs in one direct read, which then fit a frame.
pub const RUNS_PER_READ: usize = 8192;
pub const TICKET_BYTES: usize = 512;
/// Tickets in one call.
pub const TICKETS: usize = 4096;
pub const FINGERPRINT_BYTES: usize = 1024;
/// Bytes in a request's id, a reader's name or a trace's context.
pub const NAME_BYTES: usize = 256;
pub const ATTACHMENT_BYTES: usize = 1 << 20;
/// What is sent of an attachment that a pull has waited for, before it asks for more. Any number of
/// pulls may be waiting, so it is small. It holds a first token and its log-probabilities.
pub const ATTACHMENT_HEAD_BYTES: usize = 4 << 10;
/// The rest goes in pieces that fit a message.
pub const ATTACHMENT_PIECE_BYTES: usize = PAYLOAD_BYTES / 2;
/// The shortest secret that keys are derived from: 128 bits, if it is random.
pub const SECRET_BYTES: usize = 16;
/// Readers that one offer can wait for.
pub const READERS: usize = 4096;
/// Legs that wait for their offers in one client: four for each pull that a client can have open.
pub const WAITING_LEGS: usize = 4 * OPEN_TRANSFERS;
/// Legs on one channel. Besides its own, a pull has one that waits for the attachment, or several that
/// fetch it.
pub const CHANNEL_LEGS: usize = 4 * OPEN_TRANSFERS;
/// Transfers that a client lists for `kvferry status`, which then fit a frame.
pub const LISTED_TRANSFERS: usize = 1000;
pub const OPAQUE_TAG_BYTES: usize = 256;
pub const TP_SIZE: u32 = 1024;
/// Layers in a model.
pub const LAYERS: u32 = 1024;
/// Planes in a layer.
pub const PLANES: usize = 8;
/// Cache groups in a pool.
pub const GROUPS: usize = 256;
/// Entries in one block table.
pub const TABLE_ENTRIES: usize = 1 << 24;
/// Tokens in a sequence.
pub const TOKENS: usize = 1 << 30;
/// Open offers in a client, and likewise open pulls.
pub const OPEN_TRANSFERS: usize = 16_384;
/// What a client spends on describing the legs that it serves: room for 16,384 legs of a model of 128 layers.
pub const SERVED_BYTES: usize = 1 << 30;
/// Ended keys and early releases that a pool remembers.
pub const REMEMBERED_KEYS: usize = 16_384;
/// The longest lease or timeout.
pub const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

/// The default lease, and the default timeout.
pub const DEFAULT_WAIT: Duration = Duration::from_secs(30);
/// The default of an offer's `max_lease`.
pub const DEFAULT_MAX_LEASE: Duration = Duration::from_secs(900);
/// How long a pull waits by default for its offer, whose ticket a scheduler may have sent ahead.
pub const OFFER_WAIT: Duration = Duration::from_secs(2);
/// How often a worker, its agent and that agent's peers show that they are alive.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// The default of `--silence`. Six missed heartbeats: long enough for a loaded machine, and short
/// enough to fail within 5 s.
pub const SILENCE: Duration = Duration::from_secs(3);
