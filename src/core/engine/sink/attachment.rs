//! Fetches a pull's attachment.
//!
//! Each piece comes in the reply to a leg of its own. That works over every transport and through
//! agents of every release, and keeps host bytes out of slots that may be on a GPU.

use std::collections::BTreeMap;

use crate::error::{ErrorKind, Result, ensure};
use crate::limits::{ATTACHMENT_BYTES, ATTACHMENT_HEAD_BYTES, ATTACHMENT_PIECE_BYTES};
use crate::wire::LegId;
use crate::wire::leg::Seal;
use crate::wire::rider::Fetch;

#[derive(Debug, Default)]
pub(super) struct Attachment {
    /// The offers that may have one, the preferred first. The first that has one is the only one read.
    offers: Vec<Offered>,
    /// The legs that have yet to bring their pieces, each with the index of its offer.
    pub legs: BTreeMap<LegId, (usize, Fetch)>,
    /// Checked, once all of it has come.
    pub bytes: Vec<u8>,
}

#[derive(Debug)]
struct Offered {
    ticket: usize,
    offer: u64,
    /// `None` until its last step.
    seal: Option<Seal>,
    /// How many of its first bytes have been asked for.
    asked: usize,
    pieces: BTreeMap<usize, Vec<u8>>,
}

impl Attachment {
    /// Adds an offer that is preferred to none of those before it.
    pub fn expect(&mut self, ticket: usize, offer: u64, seal: Option<Seal>) -> Result<()> {
        seal.as_ref().map_or(Ok(()), check_length)?;
        let settled = self.offers.last().is_some_and(|last| last.seal.is_some());
        if !settled && seal.is_none_or(|seal| seal.len > 0) {
            self.offers.push(Offered { ticket, offer, seal, asked: 0, pieces: BTreeMap::new() });
        }
        Ok(())
    }

    /// The offer that decides what the attachment is, unless none has one.
    fn chosen(&self) -> Option<&Offered> {
        self.offers.iter().find(|it| it.seal.is_none_or(|seal| seal.len > 0))
    }

    pub fn is_whole(&self) -> bool {
        !self.bytes.is_empty() || self.chosen().is_none()
    }

    /// The ticket from which more than a head is still to come.
    pub fn long_from(&self) -> Option<usize> {
        let chosen = self.chosen().filter(|_| self.bytes.is_empty())?;
        (chosen.seal?.len > ATTACHMENT_HEAD_BYTES).then_some(chosen.ticket)
    }

    /// The legs to open now, each with its ticket. Only with `long` do they ask for more than a head.
    pub fn ask(
        &mut self,
        long: bool,
        mut next_leg: impl FnMut() -> LegId,
    ) -> Vec<(LegId, usize, Fetch)> {
        let long = self.long_from().filter(|_| long);
        let mut legs = Vec::new();
        for (index, it) in self.offers.iter_mut().enumerate() {
            let (end, step) = match it.seal {
                Some(seal) if long == Some(it.ticket) => (seal.len, ATTACHMENT_PIECE_BYTES),
                Some(seal) if seal.len > ATTACHMENT_HEAD_BYTES => continue,
                _ => (ATTACHMENT_HEAD_BYTES, ATTACHMENT_HEAD_BYTES),
            };
            while it.asked < end {
                let (leg, fetch) =
                    (next_leg(), Fetch { offer: it.offer, offset: it.asked, len: step });
                it.asked += step;
                self.legs.insert(leg, (index, fetch));
                legs.push((leg, it.ticket, fetch));
            }
        }
        legs
    }

    pub fn take(&mut self, leg: LegId, seal: Seal, piece: Vec<u8>) -> Result<()> {
        let unasked = || ErrorKind::Protocol.because("a piece of an attachment came unasked");
        let (index, Fetch { offset, len, .. }) = self.legs.remove(&leg).ok_or_else(unasked)?;
        let offered = &mut self.offers[index];
        check_length(&seal)?;
        ensure!(
            *offered.seal.get_or_insert(seal) == seal
                && piece.len() == len.min(seal.len.saturating_sub(offset)),
            Protocol,
            "the pieces of an attachment do not fit together"
        );
        offered.pieces.insert(offset, piece);

        if let Some(Offered { seal: Some(seal), pieces, .. }) = self.chosen()
            && pieces.values().map(Vec::len).sum::<usize>() == seal.len
        {
            let bytes = pieces.values().map(Vec::as_slice).collect::<Vec<_>>().concat();
            ensure!(
                Seal::of(&bytes) == *seal,
                Corrupt,
                "the attachment failed its checksum; if a retry fails too, check the network card \
                 and the memory of both nodes"
            );
            self.bytes = bytes;
        }
        Ok(())
    }
}

fn check_length(Seal { len, .. }: &Seal) -> Result<()> {
    ensure!(*len <= ATTACHMENT_BYTES, Protocol, "an attachment of {len} bytes was announced");
    Ok(())
}
