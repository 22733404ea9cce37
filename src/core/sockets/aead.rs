//! The cipher of a record, from whichever of two libraries is faster on this processor.
//!
//! AWS-LC's AES-GCM uses vector AES only with AVX-512, where it beats ring's. ring's uses it with AVX2,
//! and is nearly twice as fast on processors that have it without AVX-512, such as Zen 3. Without the
//! `aws-lc` feature, ring does everything.

use ::ring::aead as ring;
#[cfg(feature = "aws-lc")]
use aws_lc_rs::aead as aws;

use crate::wire::channel::Cipher;

pub(super) const TAG_BYTES: usize = 16;

pub(super) type Nonce = [u8; 12];

pub(super) enum Key {
    #[cfg(feature = "aws-lc")]
    Aws(aws::LessSafeKey),
    Ring(Box<ring::LessSafeKey>),
}

impl Key {
    /// `derive` makes a key of the length that it is given.
    pub fn new(cipher: Cipher, derive: impl FnOnce(usize) -> Vec<u8>) -> Self {
        #[cfg(feature = "aws-lc")]
        if !ring_is_faster() {
            return Self::of_aws(cipher, derive);
        }
        Self::of_ring(cipher, derive)
    }

    #[cfg(feature = "aws-lc")]
    fn of_aws(cipher: Cipher, derive: impl FnOnce(usize) -> Vec<u8>) -> Self {
        let algorithm = match cipher {
            Cipher::Aes128Gcm => &aws::AES_128_GCM,
            Cipher::Aes256Gcm => &aws::AES_256_GCM,
            Cipher::ChaCha20Poly1305 => &aws::CHACHA20_POLY1305,
        };
        let key = aws::UnboundKey::new(algorithm, &derive(algorithm.key_len()));
        Self::Aws(aws::LessSafeKey::new(key.expect("it has the cipher's length")))
    }

    fn of_ring(cipher: Cipher, derive: impl FnOnce(usize) -> Vec<u8>) -> Self {
        let algorithm = match cipher {
            Cipher::Aes128Gcm => &ring::AES_128_GCM,
            Cipher::Aes256Gcm => &ring::AES_256_GCM,
            Cipher::ChaCha20Poly1305 => &ring::CHACHA20_POLY1305,
        };
        let key = ring::UnboundKey::new(algorithm, &derive(algorithm.key_len()));
        Self::Ring(ring::LessSafeKey::new(key.expect("it has the cipher's length")).into())
    }

    /// Encrypts in place, and returns the tag.
    pub fn seal(&self, nonce: Nonce, header: &[u8], bytes: &mut [u8]) -> [u8; TAG_BYTES] {
        let tag = match self {
            #[cfg(feature = "aws-lc")]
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
            #[cfg(feature = "aws-lc")]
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

#[cfg(feature = "aws-lc")]
fn ring_is_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(all(test, feature = "aws-lc"))]
mod tests {
    use super::*;

    /// The other tests of records reach only the library that this processor takes.
    #[test]
    fn each_library_opens_what_either_seals_and_nothing_damaged() {
        let (nonce, header, mut rng) = ([7; 12], b"header", fastrand::Rng::with_seed(1));
        let derive = |len| vec![3; len];
        for cipher in [Cipher::Aes128Gcm, Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305] {
            let keys = [Key::of_aws(cipher, derive), Key::of_ring(cipher, derive)];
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
