//! Values to bytes and back, and frames on a byte stream.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{ErrorKind, Result, ensure};
use crate::limits::FRAME_BYTES;

/// A frame starts with its length, as a little-endian `u32`.
const HEADER: usize = 4;

/// bincode counts each integer at its size in memory, up to eight times its size on the wire.
const DECODE_LIMIT: usize = 8 * FRAME_BYTES;

fn config() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<DECODE_LIMIT>()
}

fn encode_into(value: &impl Serialize, bytes: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, bytes, config())
        .expect("wire types serialise, and a vector takes any write");
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes);
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, config())
        .map_err(|cause| ErrorKind::Protocol.because(format!("a malformed message: {cause}")))?;
    ensure!(used == bytes.len(), Protocol, "a message has {} bytes too many", bytes.len() - used);
    Ok(value)
}

/// Appends `value` to `stream` as one frame.
pub fn push_frame(value: &impl Serialize, stream: &mut Vec<u8>) {
    let start = stream.len();
    stream.extend([0; HEADER]);
    encode_into(value, stream);
    let len = (stream.len() - start - HEADER) as u32;
    stream[start..start + HEADER].copy_from_slice(&len.to_le_bytes());
}

/// Collects the bytes of a stream, and hands out its frames.
#[derive(Debug, Default)]
pub struct Frames {
    bytes: Vec<u8>,
    taken: usize,
}

impl Frames {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.grow(bytes.len()).copy_from_slice(bytes);
    }

    /// Room for the stream's next `len` bytes, which the caller must fill.
    pub fn grow(&mut self, len: usize) -> &mut [u8] {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        let end = self.bytes.len();
        self.bytes.resize(end + len, 0);
        &mut self.bytes[end..]
    }

    /// The next frame, if all of it has arrived. An oversized one is refused by its header.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some((header, rest)) = self.bytes[self.taken..].split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*header) as usize;
        ensure!(
            len <= FRAME_BYTES,
            Protocol,
            "a frame of {len} bytes is past the limit of {FRAME_BYTES}"
        );
        let Some(frame) = rest.get(..len) else {
            return Ok(None);
        };
        self.taken += HEADER + len;
        decode(frame).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_being_cut_anywhere() {
        let mut stream = Vec::new();
        let sent = ["one", "", "three"].map(String::from);
        sent.iter().for_each(|text| push_frame(text, &mut stream));
        for step in 1..stream.len() {
            let (mut frames, mut received) = (Frames::default(), Vec::<String>::new());
            for piece in stream.chunks(step) {
                frames.extend(piece);
                received.extend(std::iter::from_fn(|| frames.pop::<String>().unwrap()));
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_before_it_arrives() {
        let mut frames = Frames::default();
        frames.extend(&(FRAME_BYTES as u32 + 1).to_le_bytes());
        assert!(frames.pop::<String>().unwrap_err().to_string().contains("past the limit"));
    }

    #[test]
    fn a_claimed_length_allocates_nothing() {
        assert!(decode::<String>(&encode(&(u64::MAX / 2))).is_err());
        assert!(decode::<Vec<u64>>(&encode(&(u64::MAX / 2))).is_err());
    }
}
