//! How a link gets its side pairs, and what it does with notes.
//!
//! | Our pair on a rail | Event | Next |
//! |---|---|---|
//! | none | the first access, or on the second rail the first long transfer | asked |
//! | asked | the peer names its end | ready; on the second rail, testing |
//! | testing | the probe completes | ready |
//! | asked, testing, ready | a refusal, or on the second rail any failure | refused, for this link |
//! | ready, on the first rail | the peer's card refuses an access | none |
//! | ready, on the first rail | any other failure | the link fails |

use tagwire_core::device::{Link, Sink};
use tagwire_core::{ErrorKind, Result, error};

use super::links::RAILS;
use super::note::Note;
use super::path::End;
use super::side::{Side, Stage};
use super::{Adapter, Connector, Outcome, Rdma, Syndrome};

/// A peer that leaves more of our notes unread asks without waiting for answers.
const MOST_NOTES: usize = 1 << 16;

impl<A: Adapter, C: Connector<A>> Rdma<A, C> {
    /// Our pair on `rail`, if it is ready. If there is none yet, the peer is asked for one.
    pub(super) fn side(&mut self, link: Link, rail: usize) -> Option<&mut Side<A>> {
        let extras = self.links.table[link].extras()?;
        if extras.ours[rail].is_none() && !extras.is_refused[rail] {
            let asked = self.ask_pair(link, rail);
            self.links.table[link].extras()?.is_refused[rail] = asked.is_none();
        }
        let side = self.links.table[link].extras()?.ours[rail].as_mut();
        side.filter(|side| side.stage == Stage::Ready)
    }

    fn ask_pair(&mut self, link: Link, rail: usize) -> Option<()> {
        self.links.reserve_pair().ok()?;
        let side = self.new_side(rail, self.tuning.slots)?;
        let (end, number) = (side.end, side.number());
        self.links.table[link].extras()?.ours[rail] = Some(side);
        self.links.add_pair(rail, number, link);
        let rail = rail as u8;
        self.links.table[link].tell(Note::AskPair { rail, end })
    }

    fn new_side(&mut self, rail: usize, depth: u32) -> Option<Side<A>> {
        // Other completion queues have no room for the requests of further pairs.
        let card = (self.cards.get_mut(rail)).filter(|it| it.abilities.shared_slots > 0)?;
        let describe = |adapter: &mut A, pair| self.connector.describe(adapter, pair);
        let side = Side::new(card, depth, describe);
        (side.inspect_err(|error| log::info!("no further queue pair: {error}"))).ok()
    }

    fn join_side(&mut self, rail: usize, ours: &End, theirs: &End) -> bool {
        let joined = self
            .connector
            .join(&mut self.cards[rail].adapter, ours, theirs);
        let name = self.name;
        (joined.inspect_err(|error| {
            tagwire_core::warn!("{name} goes without a further pair: {error}")
        }))
        .is_ok()
    }

    pub(super) fn take_note(&mut self, link: Link, note: Note, sink: &mut dyn Sink) -> Result<()> {
        let entry = &mut self.links.table[link];
        let extras = entry.extras().ok_or(ErrorKind::OutOfMemory)?;
        if extras.notes.len() > MOST_NOTES {
            return Err(error!(Protocol, "the peer asks, and reads no answers"));
        }
        let card = &mut self.cards[0];
        let answer = match note {
            Note::AskPair { rail, end } => Some(Note::Pair {
                rail,
                asker: end.pair(),
                end: self.serve_pair(link, rail.into(), &end),
            }),
            Note::AskRegion(key) => {
                let grant = || card.keys.grant(&mut card.adapter, link, key);
                Some(Note::Region(
                    key,
                    self.tuning.one_sided.then(grant).flatten(),
                ))
            }
            Note::Spot(spot) => {
                entry.channel.set_spot(spot);
                None
            }
            Note::Pair { rail, asker, end } => {
                self.take_pair(link, rail.into(), asker, end);
                None
            }
            Note::Region(key, opened) => {
                extras.regions.answer(key, opened);
                None
            }
            Note::Withdraw(region, key) => {
                let pending = extras.ours[0].as_ref().map_or(0, |it| it.jobs().len());
                extras.regions.withdraw(region, key, pending)?;
                None
            }
            Note::Forgotten(key) => {
                card.keys.forgotten(link, key);
                None
            }
        };
        if let Some(answer) = answer {
            // The peer may be waiting for it.
            (self.links.table[link].tell(answer)).ok_or(ErrorKind::OutOfMemory)?;
        }
        self.unpark(link, sink);
        Ok(())
    }

    fn serve_pair(&mut self, link: Link, rail: usize, theirs: &End) -> Option<End> {
        let place = self.links.table[link].extras()?.theirs.get_mut(rail)?;
        if let Some(old) = place.take() {
            old.destroy(&mut self.cards[rail], &mut self.pools.send, |_| {});
        }
        let side = self.new_side(rail, 1)?;
        let end = side.end;
        self.links.table[link].extras()?.theirs[rail] = Some(side);
        self.join_side(rail, &end, theirs).then_some(end)
    }

    fn take_pair(
        &mut self,
        link: Link,
        rail: usize,
        asker: u32,
        theirs: Option<End>,
    ) -> Option<()> {
        let side = self.links.table[link].extras()?.ours.get(rail)?.as_ref()?;
        let ours =
            Some(side.end).filter(|_| side.number() == asker && side.stage == Stage::Asked)?;
        let is_joined = theirs.is_some_and(|theirs| self.join_side(rail, &ours, &theirs));
        let extras = self.links.table[link].extras()?;
        // The link itself has shown that the first rail works.
        extras.ours[rail].as_mut()?.stage = [Stage::Ready, Stage::Testing][rail];
        if !is_joined {
            extras.is_refused[rail] = true;
            self.end_side(link, rail, None);
        }
        Some(())
    }

    /// Takes a completion of our pair on `rail`.
    pub(super) fn complete_side(
        &mut self,
        link: Link,
        rail: usize,
        outcome: Outcome,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let extras = self.links.table[link].extras();
        let Some((side, regions)) =
            extras.and_then(|it| Some((it.ours[rail].as_mut()?, &mut it.regions)))
        else {
            return Ok(());
        };
        let name = self.name;
        match outcome {
            Outcome::Sent => match side.complete(&mut self.cards[rail], &mut self.pools.send)? {
                Some(ticket) if rail == 0 => {
                    regions.count_ended(1);
                    sink.transferred(ticket, true);
                }
                Some(index) => self
                    .direct
                    .end_part(&mut self.cards[0], index as u32, true, sink),
                None => {}
            },
            Outcome::Failed(syndrome) if rail == 0 => {
                // A refusal stops all that follows it, so nothing takes effect twice.
                let is_refusal = match syndrome.code {
                    Syndrome::REMOTE_ACCESS => true,
                    Syndrome::REMOTE_OPERATION => !side.jobs().iter().any(|job| job.is_atomic()),
                    _ => false,
                };
                if !is_refusal {
                    return Err(error!(PeerLost, "the {name} link broke: {syndrome}"));
                }
                regions.count_ended(side.jobs().len());
                regions.forget_all();
                self.unpark(link, sink);
                self.end_side(link, rail, Some(sink));
            }
            Outcome::Failed(syndrome) => {
                tagwire_core::warn!("a {name} link goes on without its second rail: {syndrome}");
                if let Some(extras) = self.links.table[link].extras() {
                    extras.is_refused[rail] = true;
                }
                self.end_side(link, rail, Some(sink));
            }
            Outcome::Received { .. } => {
                return Err(error!(Protocol, "the card received with no buffer"));
            }
        }
        Ok(())
    }

    /// Destroys our pair on `rail`. With a `sink`, its jobs are reported as failed.
    fn end_side(&mut self, link: Link, rail: usize, mut sink: Option<&mut dyn Sink>) {
        let extras = self.links.table[link].extras.as_mut();
        let Some(side) = extras.and_then(|it| it.ours[rail].take()) else {
            return;
        };
        self.links.remove_pair(rail, side.number());
        let (first, others) = self.cards.split_at_mut(rail);
        side.destroy(&mut others[0], &mut self.pools.send, |name| {
            match (&mut sink, first.first_mut()) {
                (None, _) => {}
                (Some(sink), None) => sink.transferred(name, false),
                (Some(sink), Some(first)) => self.direct.end_part(first, name as u32, false, *sink),
            }
        });
    }

    /// Destroys all side pairs of a link, and reports nothing.
    pub(super) fn end_sides(&mut self, link: Link) {
        (0..RAILS).for_each(|rail| self.end_side(link, rail, None));
        let Some(extras) = self.links.table[link].extras.take() else {
            return;
        };
        for (card, side) in self.cards.iter_mut().zip(extras.theirs) {
            side.into_iter()
                .for_each(|it| it.destroy(card, &mut self.pools.send, |_| {}));
        }
        self.cards[0].keys.end_link(link);
    }
}
