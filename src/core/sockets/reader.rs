//! The receiving half of a connection.
//!
//! A frame's data stay in the kernel until all of them have arrived, and are then taken in one call. So
//! a copy never waits for the network, and a connection needs no buffer of its own for them.

use std::io;

use serde::de::DeserializeOwned;

use super::prefix::{PREFIX_BYTES, Prefix};
use super::records::{KEY_UPDATE_BYTES, LEAD_BYTES, Records, sealed_len};
use super::socket::Socket;
use crate::copy::Run;
use crate::error::{Error, ErrorKind};
use crate::limits::{DATA_BUFFER_BYTES, DATA_BYTES};
use crate::wire::channel::Keys;
use crate::wire::codec;
use crate::wire::frame::Head;

/// How much is read on the chance: enough for a head and a page of 4 KiB.
const READ_AHEAD: usize = 8 << 10;

const _: () = assert!(LEAD_BYTES + sealed_len(DATA_BYTES) <= DATA_BUFFER_BYTES);

/// Why a connection can be read no further.
#[derive(Debug)]
pub enum Loss {
    Ended(io::Error),
    /// What came was damaged, or breaks the protocol.
    Refused(Error),
}

impl From<io::Error> for Loss {
    fn from(cause: io::Error) -> Self {
        Self::Ended(cause)
    }
}

impl From<Error> for Loss {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub struct Reader {
    records: Option<Records>,
    frames: u64,
    next: Unit,
    /// Bytes that have been read and not used, from `taken` on.
    ahead: Vec<u8>,
    taken: usize,
    /// Whether the socket may be read. A turn ends with one short read or one frame's data, so that a
    /// busy connection starves no other.
    has_turn: bool,
    /// How many bytes make the socket readable.
    wakes_at: usize,
    /// Whether the present data have been waited for already.
    waited: bool,
}

#[derive(Clone, Copy)]
enum Unit {
    Prefix,
    Head(Prefix),
    Data(usize),
}

impl Reader {
    pub fn new(keys: Option<&Keys>) -> Self {
        Self {
            records: keys.map(|keys| Records::new(keys.cipher, &keys.receive)),
            frames: 0,
            next: Unit::Prefix,
            ahead: Vec::new(),
            taken: 0,
            has_turn: false,
            wakes_at: 1,
            waited: false,
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.records.is_some()
    }

    /// The socket has become readable.
    pub fn begin_turn(&mut self) {
        self.has_turn = true;
    }

    /// Only what has been read already is used from now on.
    pub fn end_turn(&mut self) {
        self.has_turn = false;
    }

    /// The start of the next frame, if it has arrived. The data of the last must have been taken.
    pub fn head(&mut self, socket: &Socket) -> Result<Option<Head>, Loss> {
        let Some(head): Option<Head> = self.message(socket)? else { return Ok(None) };
        if let Some(len) = head.data.as_ref().map(|data| data.chunk.len) {
            if !(1..=DATA_BYTES).contains(&len) {
                let why =
                    format!("a frame of {len} bytes is empty, or past the limit of {DATA_BYTES}");
                return Err(ErrorKind::Protocol.because(why).into());
            }
            self.next = Unit::Data(len);
        }
        Ok(Some(head))
    }

    /// The same on a connection whose frames have no data, and some other head.
    pub fn message<T: DeserializeOwned>(&mut self, socket: &Socket) -> Result<Option<T>, Loss> {
        if let Unit::Prefix = self.next {
            while self.is_encrypted()
                && self.fill(socket, KEY_UPDATE_BYTES)?
                && let Some(records) = &mut self.records
                && Records::is_key_update(&self.ahead[self.taken..])
            {
                records.take_key_update(&mut self.ahead[self.taken..][..KEY_UPDATE_BYTES])?;
                self.taken += KEY_UPDATE_BYTES;
            }
            let frame = self.frames;
            let Some(bytes) = self.unit(socket, PREFIX_BYTES)? else { return Ok(None) };
            self.next =
                Unit::Head(Prefix::parse(frame, bytes.try_into().expect("it is that long"))?);
            self.frames += 1;
        }
        let Unit::Head(prefix) = self.next else { unreachable!("the data were not taken") };
        let Some(bytes) = self.unit(socket, prefix.head_len)? else { return Ok(None) };
        prefix.check(bytes)?;
        let head = codec::decode(bytes)?;
        self.next = Unit::Prefix;
        Ok(Some(head))
    }

    /// Whether all the data that the last head announced have arrived.
    pub fn has_data(&mut self, socket: &Socket) -> Result<bool, Loss> {
        let lacks = |reader: &Self| reader.data_on_wire().saturating_sub(reader.ahead().len());
        if lacks(self) == 0 || (self.has_turn && socket.available()? >= lacks(self)) {
            return Ok(true);
        }
        // The kernel wakes us early if it can hold no more, or if the connection has ended.
        if self.has_turn && self.waited {
            self.read(socket, lacks(self))?;
            if lacks(self) == 0 {
                return Ok(true);
            }
        }
        self.waited = true;
        self.wake_at(socket, lacks(self))?;
        // No read comes before the rest does, and a sender with a small window, as after a pause, sends
        // no more until it hears of what has arrived.
        socket.acknowledge();
        Ok(false)
    }

    /// Takes the data, which then start `buffer`. It has [`DATA_BUFFER_BYTES`].
    pub fn take_data(&mut self, socket: &Socket, buffer: &mut [u8]) -> Result<(), Loss> {
        let Unit::Data(len) = self.next else { unreachable!("no data were announced") };
        let lead = if self.is_encrypted() { LEAD_BYTES } else { 0 };
        let wire = &mut buffer[lead..][..self.data_on_wire()];
        // SAFETY: the run is a slice that is ours to write.
        unsafe {
            self.take_runs(socket, &[Run { addr: wire.as_mut_ptr() as usize, len: wire.len() }])
        }?;
        Ok(self.records.as_mut().map_or(Ok(()), |records| records.open_down(buffer, len))?)
    }

    /// Takes the data as they are on the wire, straight into `runs`.
    ///
    /// # Safety
    /// The runs are writable.
    pub unsafe fn take_runs(&mut self, socket: &Socket, runs: &[Run]) -> Result<(), Loss> {
        assert_eq!(runs.iter().map(|run| run.len).sum::<usize>(), self.data_on_wire());
        (self.next, self.waited) = (Unit::Prefix, false);
        let mut rest = Vec::with_capacity(runs.len() + 1);
        for run in runs {
            let len = run.len.min(self.ahead().len());
            // SAFETY: the source is the start of a slice, and the caller vouches for the target.
            unsafe { (run.addr as *mut u8).copy_from_nonoverlapping(self.ahead().as_ptr(), len) };
            self.taken += len;
            rest.extend(
                (len < run.len).then_some(Run { addr: run.addr + len, len: run.len - len }),
            );
        }
        if rest.is_empty() {
            return Ok(());
        }
        let lacking = rest.iter().map(|run| run.len).sum();
        // A head is far shorter than this, and more would only be copied twice.
        rest.push(self.spare(READ_AHEAD / 8)?);
        // SAFETY: the caller vouches for its runs, and the last has just been reserved.
        let further = unsafe { socket.receive(&rest) }?.checked_sub(lacking);
        let further = further.ok_or_else(|| io::Error::other("bytes that had arrived are gone"))?;
        // SAFETY: the kernel has filled that much of the spare room.
        unsafe { self.ahead.set_len(self.ahead.len() + further) };
        self.has_turn = false;
        Ok(())
    }

    fn ahead(&self) -> &[u8] {
        &self.ahead[self.taken..]
    }

    fn on_wire(&self, len: usize) -> usize {
        if self.is_encrypted() { sealed_len(len) } else { len }
    }

    fn data_on_wire(&self) -> usize {
        let Unit::Data(len) = self.next else { unreachable!("no data were announced") };
        self.on_wire(len)
    }

    /// The next unit, of `len` bytes, if it has arrived.
    fn unit(&mut self, socket: &Socket, len: usize) -> Result<Option<&[u8]>, Loss> {
        let on_wire = self.on_wire(len);
        if !self.fill(socket, on_wire)? {
            return Ok(None);
        }
        let wire = &mut self.ahead[self.taken..][..on_wire];
        self.taken += on_wire;
        self.records.as_mut().map_or(Ok(()), |records| records.open(wire, len))?;
        Ok(Some(&wire[..len]))
    }

    /// Says whether `len` bytes have been read ahead, after trying to.
    fn fill(&mut self, socket: &Socket, len: usize) -> io::Result<bool> {
        if self.ahead().len() < len && self.has_turn {
            self.read(socket, (len - self.ahead().len()).max(READ_AHEAD))?;
        }
        if self.ahead().len() < len {
            self.wake_at(socket, 1)?;
        }
        Ok(self.ahead().len() >= len)
    }

    fn read(&mut self, socket: &Socket, most: usize) -> io::Result<()> {
        let spare = self.spare(most)?;
        // SAFETY: the run has just been reserved, and the kernel fills as much of it as it says.
        let len = unsafe {
            let len = socket.receive(&[spare])?;
            self.ahead.set_len(self.ahead.len() + len);
            len
        };
        self.has_turn = len == most;
        Ok(())
    }

    /// Makes room for `len` more bytes at the end of `ahead`.
    fn spare(&mut self, len: usize) -> io::Result<Run> {
        self.ahead.drain(..std::mem::take(&mut self.taken));
        if self.ahead.is_empty() {
            self.ahead.shrink_to(2 * READ_AHEAD);
        }
        self.ahead.try_reserve(len)?;
        Ok(Run { addr: self.ahead.spare_capacity_mut().as_mut_ptr() as usize, len })
    }

    fn wake_at(&mut self, socket: &Socket, bytes: usize) -> io::Result<()> {
        if std::mem::replace(&mut self.wakes_at, bytes) == bytes {
            Ok(())
        } else {
            socket.wake_at(bytes)
        }
    }
}
