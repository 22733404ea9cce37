//! The TLS connection on which two cards' threads speak of one rail's slots.

use std::io;

use kvferry_core::sockets::{Loss, Reader, Socket, Writer};
use kvferry_core::wire::codec::{self, Frames};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::{ByteBuf, Bytes};

use crate::planes::plane;
use crate::protocol::{LinkId, limits};

/// Messages are batched into frames of up to this size, and may be cut between two.
const FRAME_BYTES: usize = 64 << 10;

pub(super) struct Wire {
    pub link: LinkId,
    /// Whether this agent is the rail's sink.
    pub pulls: bool,
    pub socket: Socket,
    pub awaits_room: bool,
    reader: Reader,
    writer: Writer,
    received: Frames,
    unsent: Vec<u8>,
}

impl Wire {
    pub fn new(link: LinkId, pulls: bool, plane::Socket { file, keys }: plane::Socket) -> Self {
        let (reader, writer) = (Reader::new(keys.as_ref()), Writer::new(keys.as_ref()));
        let (socket, received, unsent) = (file.into(), Frames::default(), Vec::new());
        Self { link, pulls, socket, awaits_room: false, reader, writer, received, unsent }
    }

    /// Takes in some of what has arrived. What came before a loss can still be popped.
    pub fn fill(&mut self) -> Result<(), Loss> {
        self.reader.begin_turn();
        let mut taken = 0;
        while let Some(bytes) = self.reader.message::<ByteBuf>(&self.socket)? {
            self.received.extend(&bytes);
            // An empty frame counts too.
            taken += 64 + bytes.len();
            if taken > FRAME_BYTES {
                self.reader.end_turn();
            }
        }
        Ok(())
    }

    pub fn pop<T: DeserializeOwned>(&mut self) -> Option<kvferry::Result<T>> {
        self.received.pop().inspect_err(|_| self.received = Frames::default()).transpose()
    }

    pub fn push(&mut self, message: &impl Serialize) {
        codec::push_frame(message, &mut self.unsent);
    }

    /// Sends what there is room for, and says whether anything is left.
    pub fn flush(&mut self) -> io::Result<bool> {
        self.unsent.chunks(FRAME_BYTES).for_each(|bytes| self.writer.push(&Bytes::new(bytes)));
        self.unsent.clear();
        self.writer.flush(&self.socket)?;
        match self.writer.backlog() {
            left if left > limits::CONGESTED_BYTES => {
                Err(io::Error::other("the peer does not read"))
            }
            left => Ok(left > 0),
        }
    }
}
