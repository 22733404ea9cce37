//! The cipher of a record, from whichever of two libraries is faster on this processor.
//!
//! AWS-LC's AES-GCM uses vector AES only with AVX-512, where it beats ring's. ring's uses it with AVX2,
//! and is nearly twice as fast on processors that have it without AVX-512, such as Zen 3.

use ::ring::aead as ring;
use aws_lc_rs::aead as aws;

use crate::wire::channel::Cipher;

pub(super) const TAG_BYTES: usize = 16;

pub(super) type Nonce = [u8; 12];

pub(super) enum Key {
    Aws(aws::LessSafeKey),
    Ring(Box<ring::LessSafeKey>),
}

impl Key {
    /// `derive` makes a key of the length that it is given.
    pub fn new(cipher: Cipher, derive: impl FnOnce(usize) -> Vec<u8>) -> Self {
        #[cfg(target_arch = "x86_64")]
        let ring = is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
        #[cfg(not(target_arch = "x86_64"))]
        let ring = false;
        Self::of_library(ring, cipher, derive)
    }

    fn of_library(of_ring: bool, cipher: Cipher, derive: impl FnOnce(usize) -> Vec<u8>) -> Self {
        let (aws, ring) = match cipher {
            Cipher::Aes128Gcm => (&aws::AES_128_GCM, &ring::AES_128_GCM),
            Cipher::Aes256Gcm => (&aws::AES_256_GCM, &ring::AES_256_GCM),
            Cipher::ChaCha20Poly1305 => (&aws::CHACHA20_POLY1305, &ring::CHACHA20_POLY1305),
        };
        let key = derive(aws.key_len());
        let key = if of_ring {
            ring::UnboundKey::new(ring, &key)
                .ok()
                .map(|it| Self::Ring(ring::LessSafeKey::new(it).into()))
        } else {
            aws::UnboundKey::new(aws, &key).ok().map(|it| Self::Aws(aws::LessSafeKey::new(it)))
        };
        key.expect("it has the cipher's length")
    }

    /// Encrypts in place, and returns the tag.
    pub fn seal(&self, nonce: Nonce, header: &[u8], bytes: &mut [u8]) -> [u8; TAG_BYTES] {
        let tag = match self {
            Self::Aws(key) => {
                let (nonce, aad) =
                    (aws::Nonce::assume_unique_for_key(nonce), aws::Aad::from(header));
                let tag = key.seal_in_place_separate_tag(nonce, aad, bytes).ok();
                tag.and_then(|tag| tag.as_ref().try_into().ok())
            }
            Self::Ring(key) => {
                let (nonce, aad) =
                    (ring::Nonce::assume_unique_for_key(nonce), ring::Aad::from(header));
                let tag = key.seal_in_place_separate_tag(nonce, aad, bytes).ok();
                tag.and_then(|tag| tag.as_ref().try_into().ok())
            }
        };
        tag.expect("a record is short")
    }

    /// Decrypts `place[from..]`, which ends with its tag, to the start of `place`. `None` if it is damaged.
    pub fn open<'a>(
        &self,
        nonce: Nonce,
        header: &[u8],
        place: &'a mut [u8],
        from: usize,
    ) -> Option<&'a mut [u8]> {
        match self {
            Self::Aws(key) => {
                let (nonce, aad) =
                    (aws::Nonce::assume_unique_for_key(nonce), aws::Aad::from(header));
                let len = place.len().checked_sub(from + TAG_BYTES)?;
                if from < len {
                    // This decrypts in place and then copies, which the other call saves.
                    return key.open_within(nonce, aad, place, from..).ok();
                }
                let (into, sealed) = place.split_at_mut(from);
                let (into, (text, tag)) = (&mut into[..len], sealed.split_at(len));
                key.open_separate_gather(nonce, aad, text, tag, into).ok().map(|()| into)
            }
            Self::Ring(key) => {
                let (nonce, aad) =
                    (ring::Nonce::assume_unique_for_key(nonce), ring::Aad::from(header));
                key.open_within(nonce, aad, place, from..).ok()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The other tests of records reach only the library that this processor takes.
    #[test]
    fn each_library_opens_what_either_seals_and_nothing_damaged() {
        let (nonce, header, mut rng) = ([7; 12], b"header", fastrand::Rng::with_seed(1));
        for cipher in [Cipher::Aes128Gcm, Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305] {
            let keys = [false, true].map(|ring| Key::of_library(ring, cipher, |len| vec![3; len]));
            assert!(matches!(keys, [Key::Aws(_), Key::Ring(_)]));
            for _ in 0..200 {
                let (sealer, opener) = (&keys[rng.usize(..2)], &keys[rng.usize(..2)]);
                let plain: Vec<_> = (0..rng.usize(1..2000)).map(|_| rng.u8(..)).collect();
                let from = [0, 5, plain.len() - 1, plain.len(), 2064][rng.usize(..5)];
                let mut place = [vec![0; from], plain.clone()].concat();
                let tag = sealer.seal(nonce, header, &mut place[from..]);
                place.extend(tag);

                let mut damaged = place.clone();
                damaged[rng.usize(from..place.len())] ^= 1 << rng.u8(..8);
                assert_eq!(opener.open(nonce, header, &mut damaged, from), None);
                assert_eq!(opener.open(nonce, b"other", &mut place.clone(), from), None);
                assert_eq!(opener.open(nonce, header, &mut place, from).unwrap(), plain);
                assert!(place.starts_with(&plain));
            }
        }
    }
}
