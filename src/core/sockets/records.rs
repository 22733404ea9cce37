//! TLS 1.3's record layer (RFC 8446, sections 5 and 7), which goes on from the agents' handshake as the
//! kernel's TLS would. It is here because it works in place, where rustls would copy each byte twice.

use ring::hkdf;

use super::aead::{Key, Nonce, TAG_BYTES};
use super::prefix::DAMAGED;
use crate::error::{ErrorKind, Result, ensure};
use crate::wire::channel::{Cipher, TrafficKey};

/// The most plaintext in one record.
pub(super) const RECORD_BYTES: usize = 1 << 14;
pub(super) const HEADER_BYTES: usize = 5;
/// What follows a record's plaintext: its content type, and the tag.
pub(super) const TRAILER_BYTES: usize = 1 + TAG_BYTES;
/// Room for one record's plaintext and content type, in whole cache lines.
pub(super) const LEAD_BYTES: usize = RECORD_BYTES + 64;

/// AES-GCM is good for 2^24.5 full records under one key. The key is changed between two frames once
/// it has had half of 2^24.
const RECORDS_PER_KEY: u64 = 1 << 23;

const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
/// A `KeyUpdate` that asks for none in return.
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];
pub(super) const KEY_UPDATE_BYTES: usize = HEADER_BYTES + KEY_UPDATE.len() + TRAILER_BYTES;

/// How long a unit of `len` bytes is once it is sealed.
pub(super) const fn sealed_len(len: usize) -> usize {
    len + len.div_ceil(RECORD_BYTES) * (HEADER_BYTES + TRAILER_BYTES)
}

/// The header of a record with `len` bytes of plaintext.
pub(super) fn header(len: usize) -> [u8; HEADER_BYTES] {
    let [high, low] = ((len + TRAILER_BYTES) as u16).to_be_bytes();
    [APPLICATION_DATA, 3, 3, high, low]
}

/// One direction of a connection.
pub(super) struct Records {
    cipher: Cipher,
    secret: hkdf::Prk,
    key: Key,
    iv: Nonce,
    sequence: u64,
}

impl Records {
    pub fn new(cipher: Cipher, TrafficKey { secret, sequence }: &TrafficKey) -> Self {
        Self { sequence: *sequence, ..Self::from_secret(cipher, secret) }
    }

    fn from_secret(cipher: Cipher, secret: &[u8]) -> Self {
        let secret = hkdf::Prk::new_less_safe(hash(cipher), secret);
        let key = Key::new(cipher, |len| expand(&secret, "key", len));
        let iv = expand(&secret, "iv", 12).try_into().expect("it has that length");
        Self { cipher, secret, key, iv, sequence: 0 }
    }

    fn update_key(&mut self) {
        let len = hkdf::KeyType::len(&hash(self.cipher));
        *self = Self::from_secret(self.cipher, &expand(&self.secret, "traffic upd", len));
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        nonce[4..].iter_mut().zip(self.sequence.to_be_bytes()).for_each(|(iv, count)| *iv ^= count);
        self.sequence += 1;
        nonce
    }

    /// Encrypts all of `bytes` but the last in place, and returns the record's trailer. The last byte
    /// is only borrowed, for the content type, which must follow the plaintext.
    pub fn seal(&mut self, bytes: &mut [u8]) -> [u8; TRAILER_BYTES] {
        self.seal_as(APPLICATION_DATA, bytes)
    }

    fn seal_as(&mut self, content_type: u8, bytes: &mut [u8]) -> [u8; TRAILER_BYTES] {
        let (len, nonce) = (bytes.len() - 1, self.next_nonce());
        let borrowed = std::mem::replace(&mut bytes[len], content_type);
        let tag = self.key.seal(nonce, &header(len), bytes);
        let mut trailer = [std::mem::replace(&mut bytes[len], borrowed); TRAILER_BYTES];
        trailer[1..].copy_from_slice(&tag);
        trailer
    }

    /// Appends a unit to `wire`, sealed.
    pub fn append(&mut self, unit: &[u8], wire: &mut Vec<u8>) {
        unit.chunks(RECORD_BYTES).for_each(|bytes| self.append_as(APPLICATION_DATA, bytes, wire));
    }

    fn append_as(&mut self, content_type: u8, bytes: &[u8], wire: &mut Vec<u8>) {
        wire.extend(header(bytes.len()));
        let start = wire.len();
        wire.extend(bytes);
        wire.push(0);
        let trailer = self.seal_as(content_type, &mut wire[start..]);
        wire.pop();
        wire.extend(trailer);
    }

    /// Appends a `KeyUpdate` to `wire`, if the key is due for one.
    pub fn renew(&mut self, wire: &mut Vec<u8>) {
        if self.sequence >= RECORDS_PER_KEY {
            self.append_as(HANDSHAKE, &KEY_UPDATE, wire);
            self.update_key();
        }
    }

    /// Whether the record with this header is as long as a `KeyUpdate`, which no prefix is.
    pub fn is_key_update(first: &[u8]) -> bool {
        first.starts_with(&header(KEY_UPDATE.len()))
    }

    pub fn take_key_update(&mut self, wire: &mut [u8]) -> Result<()> {
        self.open_as(HANDSHAKE, wire, 0, KEY_UPDATE.len())?;
        ensure!(wire.starts_with(&KEY_UPDATE), Protocol, "a handshake message came out of turn");
        self.update_key();
        Ok(())
    }

    /// Decrypts the sealed unit in `wire`, whose `len` bytes then start it.
    pub fn open(&mut self, wire: &mut [u8], len: usize) -> Result<()> {
        self.open_as(APPLICATION_DATA, wire, 0, len)
    }

    /// The same for a unit that lies [`LEAD_BYTES`] into `buffer`. Each record is then decrypted straight
    /// to its place, which saves a copy.
    pub fn open_down(&mut self, buffer: &mut [u8], len: usize) -> Result<()> {
        self.open_as(APPLICATION_DATA, buffer, LEAD_BYTES, len)
    }

    /// The plaintext is moved down, which closes the gaps between records.
    fn open_as(
        &mut self,
        content_type: u8,
        buffer: &mut [u8],
        lead: usize,
        len: usize,
    ) -> Result<()> {
        for start in (0..len).step_by(RECORD_BYTES) {
            let (end, nonce) = (len.min(start + RECORD_BYTES), self.next_nonce());
            let (header, record) = (header(end - start), lead + sealed_len(start) - start);
            let place = &mut buffer[start..lead + sealed_len(end)];
            let intact = place[record..].starts_with(&header)
                && (self.key.open(nonce, &header, place, record + HEADER_BYTES))
                    .is_some_and(|plain| plain.ends_with(&[content_type]));
            if !intact {
                return Err(ErrorKind::Corrupt.because(DAMAGED));
            }
        }
        Ok(())
    }
}

fn hash(cipher: Cipher) -> hkdf::Algorithm {
    match cipher {
        Cipher::Aes128Gcm | Cipher::ChaCha20Poly1305 => hkdf::HKDF_SHA256,
        Cipher::Aes256Gcm => hkdf::HKDF_SHA384,
    }
}

/// `HKDF-Expand-Label`, with no context.
fn expand(secret: &hkdf::Prk, label: &str, len: usize) -> Vec<u8> {
    struct Len(usize);
    impl hkdf::KeyType for Len {
        fn len(&self) -> usize {
            self.0
        }
    }
    let lengths = [0, len as u8, ("tls13 ".len() + label.len()) as u8];
    let (info, mut bytes) = ([&lengths, &b"tls13 "[..], label.as_bytes(), &[0]], vec![0; len]);
    secret.expand(&info, Len(len)).and_then(|okm| okm.fill(&mut bytes)).expect("it is short");
    bytes
}
