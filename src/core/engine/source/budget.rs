//! The memory that peers' legs take in an offering worker. A leg's size is up to its peer, so a count of
//! legs would not bound it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Result, ensure};
use crate::geometry::{Part, Want};
use crate::limits::SERVED_BYTES;
use crate::wire::leg::Request;

/// A leg's entries in the engine's tables, and the names in its rider.
const LEG_BYTES: usize = 2048;
/// No less than a group's description takes, with its planes and its tag.
const SPEC_BYTES: usize = 512;

/// How many bytes are spent.
#[derive(Debug, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

/// One leg's bytes, which come back when this is dropped.
#[derive(Debug)]
pub(super) struct Charge {
    spent: Arc<AtomicUsize>,
    bytes: usize,
}

impl Budget {
    /// Sets aside what the request takes while it waits for its offer, and then while it is served.
    pub fn charge(&self, request: &Request) -> Result<Charge> {
        let planes = |want: &Want| request.specs.get(want.group).map_or(0, |it| it.planes.len());
        let parts: usize = request.wants.iter().map(planes).sum();
        let bytes = LEG_BYTES
            + request.fingerprint.len()
            + request.specs.len() * SPEC_BYTES
            + request.wants.len() * size_of::<Want>()
            + parts * (size_of::<Part>() + size_of::<usize>());
        let mut charge = Charge { spent: self.0.clone(), bytes: 0 };
        charge.add(bytes)?;
        Ok(charge)
    }
}

impl Charge {
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        ensure!(
            self.spent.load(Relaxed) + bytes <= SERVED_BYTES,
            Limit,
            "the pulls that are open at the offering worker take {} MiB to describe, which is its \
             limit; retry when some have ended",
            SERVED_BYTES >> 20
        );
        self.spent.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.spent.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::geometry::{DType, Kind, PlaneSpec, Spec};
    use crate::limits::OPEN_TRANSFERS;
    use crate::wire::ticket::Key;

    fn request(layers: u32) -> Request {
        let planes = vec![PlaneSpec { dtype: DType::BF16, dim: 128 }; 2];
        let want = |layer| Want { layer, group: 0, heads: 0..8, pages: 0..0 };
        Request {
            key: Key::new(""),
            fingerprint: vec![0; 32],
            skip_tokens: 0,
            tokens: None,
            specs: vec![Spec { kv_heads: 8, planes, kind: Kind::Full }],
            wants: (0..layers).map(want).collect(),
            on_device: false,
            direct: false,
            seed: 0,
        }
    }

    #[test]
    fn larger_legs_are_refused_sooner_and_their_room_comes_back() {
        let budget = Budget::default();
        let fill = |request: &Request| {
            let charges: Vec<_> = std::iter::from_fn(|| budget.charge(request).ok()).collect();
            assert_eq!(budget.charge(request).unwrap_err().kind(), ErrorKind::Limit);
            charges.len()
        };
        assert!((1..OPEN_TRANSFERS / 4).contains(&fill(&request(1024))));
        assert!(fill(&request(128)) >= OPEN_TRANSFERS);
    }
}
