//! Frames and descriptors on a Unix stream socket, without ever blocking.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;

use super::codec::{self, Frames};

/// The most descriptors that Linux passes in one message, so that none is ever cut off.
const SCM_MAX_FD: usize = 253;

/// Descriptors arrive with the frame that uses them, so a backlog means that the sender is not ours.
const UNCLAIMED_FDS: usize = 16;

const READ_BYTES: usize = 16 << 10;

/// Frames that are waiting for room in the socket.
#[derive(Debug, Default)]
pub struct Outgoing {
    bytes: Vec<u8>,
    /// Each descriptor, with the position of the frame that it belongs to.
    fds: VecDeque<(usize, Arc<OwnedFd>)>,
}

impl Outgoing {
    pub fn push(&mut self, message: &impl Serialize, fd: Option<OwnedFd>) {
        self.push_shared(message, fd.map(Arc::new));
    }

    /// The same for a descriptor that the caller goes on using. A duplicate might not be had.
    pub fn push_shared(&mut self, message: &impl Serialize, fd: Option<Arc<OwnedFd>>) {
        self.fds.extend(fd.map(|fd| (self.bytes.len(), fd)));
        codec::push_frame(message, &mut self.bytes);
    }

    /// Bytes that are still unsent.
    pub fn backlog(&self) -> usize {
        self.bytes.len()
    }

    /// Sends everything, or fails with `WouldBlock` and keeps the rest.
    pub fn flush(&mut self, socket: impl AsFd) -> io::Result<()> {
        while !self.bytes.is_empty() {
            let attached =
                self.fds.front().filter(|(at, _)| *at == 0).map(|(_, fd)| [fd.as_raw_fd()]);
            let end = self.fds.iter().map(|(at, _)| *at).find(|&at| at > 0);
            let rights = attached.as_ref().map(|fd| ControlMessage::ScmRights(fd));
            let sent = sendmsg::<()>(
                socket.as_fd().as_raw_fd(),
                &[IoSlice::new(&self.bytes[..end.unwrap_or(self.bytes.len())])],
                rights.as_slice(),
                MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
                None,
            )?;
            if attached.is_some() {
                self.fds.pop_front();
            }
            self.bytes.drain(..sent);
            self.fds.iter_mut().for_each(|(at, _)| *at -= sent);
        }
        Ok(())
    }
}

/// Frames and descriptors that have arrived.
#[derive(Debug)]
pub struct Incoming {
    pub frames: Frames,
    /// `None` stands for one that the kernel dropped, as this process had no room for it.
    pub fds: VecDeque<Option<OwnedFd>>,
    buffer: Vec<u8>,
    control: Vec<u8>,
}

impl Default for Incoming {
    fn default() -> Self {
        Self {
            frames: Frames::default(),
            fds: VecDeque::new(),
            buffer: vec![0; READ_BYTES],
            control: nix::cmsg_space!([RawFd; SCM_MAX_FD]),
        }
    }
}

impl Incoming {
    /// Reads once, and says whether the socket may hold more. The end of the stream is an error.
    pub fn fill(&mut self, socket: impl AsFd) -> io::Result<bool> {
        let mut buffers = [IoSliceMut::new(&mut self.buffer)];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let fd = socket.as_fd().as_raw_fd();
        let message = recvmsg::<()>(fd, &mut buffers, Some(&mut self.control), flags)?;
        // One read meets at most one descriptor, since each is sent alone.
        self.fds.extend(message.flags.contains(MsgFlags::MSG_CTRUNC).then_some(None));
        for control in message.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(fds) = control {
                // SAFETY: the kernel has just installed these descriptors, and nothing else owns them.
                self.fds
                    .extend(fds.into_iter().map(|fd| Some(unsafe { OwnedFd::from_raw_fd(fd) })));
            }
        }
        let len = message.bytes;
        if len == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
        }
        if self.fds.len() > UNCLAIMED_FDS {
            return Err(Errno::ETOOMANYREFS.into());
        }
        self.frames.extend(&self.buffer[..len]);
        // A read also stops short where descriptors are attached.
        Ok(len == READ_BYTES || !self.fds.is_empty())
    }
}
