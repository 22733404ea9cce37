//! The agents' cards, and their threads.

use kvferry_core::wire::SegmentId;

use super::{Event, World, answer, check_version_2, remote};
use crate::protocol::peer::CardInfo;
use crate::protocol::{Action, Card, CardId, Hardware};

pub(super) fn hardware(cards: u64) -> Hardware {
    let card = |card| CardInfo { name: format!("card{card}"), target: remote(SegmentId(0)) };
    let locator = Box::new(move |_: &_| (0..cards).map(CardId).collect());
    Hardware { cards: (0..cards).map(card).collect(), locator, has_keys: true }
}

impl World {
    /// One turn of a card's thread.
    pub(super) fn on_card(&mut self, side: usize, id: CardId, events: impl FnOnce(&mut Card)) {
        let (card, mut actions) = (self.cores[side].cards()[id.0 as usize].clone(), Vec::new());
        let mut card = card.lock();
        card.begin(self.now);
        events(&mut card);
        let stirs = card.finish(&mut actions);
        drop(card);
        for action in actions {
            check_version_2(&action, self.introduced);
            let theirs = |rail| self.rails.get(&(side, rail)).map(|(_, theirs)| *theirs);
            match action {
                Action::ToWorker(_, message) => {
                    assert!(self.versions[side] >= 2, "an old worker has no queue for {message:?}");
                    self.queue.extend(
                        answer(message).into_iter().map(|it| (side, Event::Queued(id, it))),
                    );
                }
                Action::ToSource(rail, message) => {
                    self.queue
                        .extend(theirs(rail).map(|it| (1 - side, Event::ToSource(it, message))));
                }
                Action::ToSink(rail, message) => {
                    self.queue
                        .extend(theirs(rail).map(|it| (1 - side, Event::ToSink(it, message))));
                }
                Action::Write(_) | Action::Store(..) => self.move_bytes(side, action),
                Action::Measured(_) => {}
                other => panic!("{other:?} is for the front thread"),
            }
        }
        if stirs {
            self.cores[side].stirred(self.now);
        }
    }
}
