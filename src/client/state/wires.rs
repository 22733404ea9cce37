//! The sockets of a client's channels, and which network thread has each.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};

use super::State;
use kvferry_core::channels::Channels;
use kvferry_core::copy::Run;
use kvferry_core::engine::Job;
use kvferry_core::error::ErrorKind;
use kvferry_core::sockets::{Reader, Socket, Writer};
use kvferry_core::wire::ChannelId;
use kvferry_core::wire::channel::{Connection, Role};
use kvferry_core::wire::frame::{Data, Head};

/// An offering worker that leaves this much unread is not coming back.
const MOST_BACKLOG: usize = 64 << 20;

/// What one network thread sleeps on.
pub struct Post {
    pub epoll: Epoll,
    pub wake: EventFd,
}

impl Post {
    /// The token of `wake`.
    pub const WOKEN: u64 = 0;

    fn new() -> io::Result<Self> {
        let wake = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&wake, EpollEvent::new(EpollFlags::EPOLLIN, Self::WOKEN))?;
        Ok(Self { epoll, wake })
    }

    /// Says whether the thread is woken when the socket has room, as it always is when it can be read.
    pub fn await_room(&self, socket: &Socket, token: u64, awaits: bool) {
        let room = if awaits { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
        // This fails only if the thread has let go of the socket.
        let _ = self.epoll.modify(socket, &mut EpollEvent::new(EpollFlags::EPOLLIN | room, token));
    }
}

/// One connection, as its thread has it.
pub struct Wire {
    pub channel: ChannelId,
    pub token: u64,
    pub socket: Arc<Socket>,
    pub reader: Reader,
    /// The data that the last head announced.
    pub announced: Option<Data>,
    /// Only on the offering side. A pulling worker's messages are sent by the thread that causes them.
    pub writer: Option<Writer>,
    pub awaits_room: bool,
}

impl Wire {
    /// Where the job's bytes lie in the pool, if they go between there and the socket with no buffer.
    pub fn runs_in_place(&self, job: &Job) -> Option<Vec<Run>> {
        let runs = (!self.reader.is_encrypted()).then(|| job.runs())??;
        tracing::trace!(runs = runs.len(), "moving a frame in place");
        Some(runs)
    }
}

pub struct Thread {
    pub post: Arc<Post>,
    /// Connections that it has not seen yet.
    pub new: Vec<Wire>,
    pub asleep: bool,
}

impl Thread {
    fn wake(&mut self) {
        if std::mem::take(&mut self.asleep) {
            let _ = self.post.wake.write(1);
        }
    }
}

pub struct Wires {
    pub threads: Vec<Thread>,
    bundles: HashMap<ChannelId, Bundle>,
    last_token: u64,
}

/// A channel's connections.
struct Bundle {
    /// Each with its thread.
    sockets: Vec<(Arc<Socket>, usize)>,
    /// On the pulling side, for the first connection.
    writer: Option<Writer>,
    token: u64,
    awaits_room: bool,
}

impl Wires {
    pub fn new(threads: usize) -> io::Result<Self> {
        let thread =
            |_| Ok(Thread { post: Arc::new(Post::new()?), new: Vec::new(), asleep: false });
        let threads = (0..threads).map(thread).collect::<io::Result<_>>()?;
        Ok(Self { threads, bundles: HashMap::new(), last_token: Post::WOKEN })
    }

    /// `place` counts the channel's connections.
    fn add(&mut self, connection: &Connection, place: usize, socket: Socket) -> io::Result<()> {
        let (channel, keys) = (connection.channel, connection.keys.as_ref());
        let pulls = matches!(connection.role, Role::Pulling { .. });
        let index = (channel.0 as usize).wrapping_add(place) % self.threads.len();
        self.last_token += 1;
        let (thread, token, socket) = (&mut self.threads[index], self.last_token, Arc::new(socket));
        thread.post.epoll.add(&*socket, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        let bundle = self.bundles.entry(channel).or_insert_with(|| Bundle {
            sockets: Vec::new(),
            writer: pulls.then(|| Writer::new(keys)),
            token,
            awaits_room: false,
        });
        bundle.sockets.push((socket.clone(), index));
        thread.new.push(Wire {
            channel,
            token,
            socket,
            reader: Reader::new(keys),
            announced: None,
            writer: (!pulls).then(|| Writer::new(keys)),
            awaits_room: false,
        });
        Ok(())
    }

    /// Does what the channels have asked for since the last call.
    pub fn catch_up(&mut self, channels: &mut Channels) {
        while let Some(id) = channels.poll_closed() {
            // Each thread is woken by this, and then lets go of its socket.
            let sockets = self.bundles.remove(&id).into_iter().flat_map(|bundle| bundle.sockets);
            sockets.for_each(|(socket, _)| socket.shut_down());
        }
        while let Some(id) = channels.poll_pulling() {
            self.send_messages(id, channels);
        }
        while let Some(id) = channels.poll_offering() {
            if let Some(bundle) = self.bundles.get(&id) {
                self.threads[bundle.sockets[0].1].wake();
            }
        }
    }

    /// Sends what there is room for on a pulling channel.
    pub fn send_messages(&mut self, id: ChannelId, channels: &mut Channels) {
        let Some(Bundle { sockets, writer: Some(writer), token, awaits_room }) =
            self.bundles.get_mut(&id)
        else {
            return;
        };
        let batches = std::iter::repeat_with(|| channels.take_messages(id));
        for messages in batches.take_while(|messages| !messages.is_empty()) {
            writer.push(&Head { messages, data: None });
        }
        let (socket, thread) = &sockets[0];
        if writer.flush(socket).is_err() || writer.backlog() > MOST_BACKLOG {
            // Its thread reports the loss, once it has read what came before it.
            socket.shut_down();
        } else if std::mem::replace(awaits_room, writer.backlog() > 0) != *awaits_room {
            self.threads[*thread].post.await_room(socket, *token, *awaits_room);
        }
    }

    /// Sets all of an offering channel's connections sending, where `catch_up` wakes only the first.
    pub fn wake_senders(&mut self, id: ChannelId) {
        for (_, thread) in self.bundles.get(&id).into_iter().flat_map(|bundle| &bundle.sockets) {
            self.threads[*thread].wake();
        }
    }

    pub fn wake_all(&mut self) {
        self.threads.iter_mut().for_each(Thread::wake);
    }
}

impl State {
    /// Whether the connection's channel is open. Another agent's may have taken its id since.
    pub fn wants_wire(&self, wire: &Wire) -> bool {
        let bundle = self.wires.bundles.get(&wire.channel);
        self.channels.is_open(wire.channel) && bundle.is_some_and(|it| it.token <= wire.token)
    }

    /// Takes a connection from the agent. The kernel drops its descriptor if this process is out of them.
    pub fn connect(&mut self, connection: &Connection, fd: Option<OwnedFd>) {
        let (now, Self { channels, engine, wires, .. }) = (Instant::now(), self);
        // Half of the descriptors stay with the engine, as there are two roles.
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        channels.allow_in_use(usize::try_from(files / 4).unwrap_or(usize::MAX));
        let Some(place) = channels.connected(now, connection, engine) else { return };
        let socket = fd.map(Socket::from).ok_or_else(|| io::Error::other("no descriptor is free"));
        if let Err(cause) = socket.and_then(|socket| wires.add(connection, place, socket)) {
            let why = format!(
                "a worker cannot take a connection: {cause}; raise its limit of open files"
            );
            channels.close(now, connection.channel, ErrorKind::Limit.because(why), engine);
        }
    }
}
