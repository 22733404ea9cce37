//! The agents' part of a TCP connection: a mutual TLS 1.3 handshake, and then one record each way.
//!
//! What follows that record is a worker's to read, so the socket is read a record at a time and
//! never further. The usual TLS streams read ahead, which is why none is used here.

use std::io::{self, Read, Write};

use kvferry::Transport;
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::codec;
use nix::sys::socket::{setsockopt, sockopt};
use rustls::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::secrets::Secrets;
use crate::planes::plane::Socket;
use crate::protocol::limits::WRITE_STALL;

/// A TLS record starts with its type, a version and its length.
const HEADER: usize = 5;
const RECORD_TYPES: std::ops::RangeInclusive<u8> = 20..=23;
/// The longest record that TLS 1.3 allows.
const RECORD_BYTES: usize = (1 << 14) + 256;
/// All that the other side may send: room for a long chain of certificates.
const HANDSHAKE_BYTES: usize = 64 << 10;
/// The longest claim or verdict.
const MESSAGE_BYTES: usize = 1024;

pub(super) struct Handshake {
    stream: TcpStream,
    tls: Connection,
    /// How many more bytes the other side may send.
    allowance: usize,
}

impl Handshake {
    /// Authenticates the other side. Like every method here it has no time limit of its own, and if
    /// it is cancelled the connection is of no more use.
    pub async fn run(stream: TcpStream, tls: impl Into<Connection>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let mut this = Self { stream, tls: tls.into(), allowance: HANDSHAKE_BYTES };
        while this.tls.is_handshaking() {
            this.flush().await?;
            this.read_record().await?;
        }
        // rustls refuses any other name, but not a peer that gives none.
        match this.tls.alpn_protocol() {
            Some(_) => Ok(this),
            None => Err(invalid("it does not speak kvferry's protocol")),
        }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.tls.writer().write_all(&codec::encode(message))?;
        self.flush().await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let len = self.read_record().await?;
        if len > MESSAGE_BYTES {
            return Err(invalid("its first message is too long"));
        }
        let mut message = vec![0; len];
        self.tls.reader().read_exact(&mut message)?;
        codec::decode(&message).map_err(invalid)
    }

    /// Readies the connection for a worker. It stays in non-blocking mode.
    pub fn finish(self, transport: Transport, secrets: &Secrets) -> io::Result<Socket> {
        let stream = self.stream.into_std()?;
        // The link notices a dead peer. These notice a path that has stopped passing TCP alone.
        let probe_seconds = SILENCE.as_secs() as u32;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &probe_seconds)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &probe_seconds)?;
        setsockopt(&stream, sockopt::TcpUserTimeout, &(WRITE_STALL.as_millis() as u32))?;
        let keys = (transport != Transport::Plain).then(|| secrets.keys(self.tls)).transpose()?;
        Ok(Socket { file: stream.into(), keys })
    }

    async fn flush(&mut self) -> io::Result<()> {
        let mut bytes = Vec::new();
        while self.tls.wants_write() {
            self.tls.write_tls(&mut bytes)?;
        }
        self.stream.write_all(&bytes).await
    }

    /// Reads exactly one record, and returns how many bytes of a message it held.
    async fn read_record(&mut self) -> io::Result<usize> {
        let mut record = vec![0; HEADER];
        self.stream.read_exact(&mut record).await?;
        let len = usize::from(u16::from_be_bytes([record[3], record[4]]));
        if !RECORD_TYPES.contains(&record[0]) || len > RECORD_BYTES {
            return Err(invalid("it does not speak TLS"));
        }
        let left = self.allowance.checked_sub(HEADER + len);
        self.allowance = left.ok_or_else(|| invalid("its handshake is too long"))?;
        record.resize(HEADER + len, 0);
        self.stream.read_exact(&mut record[HEADER..]).await?;

        let mut unread = &record[..];
        while !unread.is_empty() {
            if self.tls.read_tls(&mut unread)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        match self.tls.process_new_packets() {
            Ok(state) => Ok(state.plaintext_bytes_to_read()),
            Err(error) => {
                // The alert tells the other side why, if it is still there.
                let _ = self.flush().await;
                Err(invalid(error))
            }
        }
    }
}

fn invalid(why: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
