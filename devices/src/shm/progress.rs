//! Which rings are polled, and how polling gives way to sleep.

use core::time::Duration;

use tagwire_core::device::{Link, Sink};
use tagwire_core::error;

use super::direct::Reach;
use super::doorbell::BITS;
use super::fabric::Fabric;
use super::link::Open;
use super::rings::{RingPair, Stop};
use super::{Shm, open_link};

/// How long an unfenced ring is polled after it was parked. A store takes microseconds to show.
const GRACE: Duration = Duration::from_millis(1);

impl<F: Fabric> Shm<F> {
    /// Gives each polled ring a turn, and returns whether there was any work.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn poll_rings<S: ?Sized>(
        &mut self,
        sink: &mut S,
        as_dyn: impl Fn(&mut S) -> &mut (dyn Sink + '_),
        deliver: impl Fn(&mut RingPair, &mut S) -> Stop,
    ) -> bool {
        let mut worked = false;
        if self.doorbell.is_marked() || !self.copying.is_empty() {
            worked = self.serve_doorbell_and_copies(as_dyn(sink));
        }
        // A turn ends when its ring has had room returned twice.
        let (mut from, mut returned_once) = (0, usize::MAX);
        while let Some((place, link, rings)) = self.rings.next_ready(from) {
            (worked, from) = (true, place + 1);
            match deliver(rings, sink) {
                Stop::Empty => {}
                Stop::Enough => {
                    rings.writer.prepare_reply();
                    if rings.reader.owes_room() {
                        self.return_room(link);
                    }
                    self.rings.resume_after(place);
                    break;
                }
                Stop::OwesRoom => {
                    self.return_room(link);
                    if core::mem::replace(&mut returned_once, place) != place {
                        from = place;
                    }
                }
                stop => {
                    self.interrupted(link, stop, as_dyn(sink));
                    break;
                }
            }
        }
        worked
    }

    #[inline(never)]
    pub(super) fn return_room(&mut self, link: Link) {
        if (self.rings.get(link)).is_some_and(|rings| rings.reader.return_room()) {
            self.notify(link);
        }
    }

    /// Makes sure that the peer comes to read what was just written, if it may not be watching.
    #[inline(never)]
    pub(super) fn announce(&mut self, link: Link) {
        if (self.rings.get(link)).is_some_and(|rings| rings.writer.must_notify()) {
            self.notify(link);
        }
    }

    fn notify(&mut self, link: Link) {
        if let Some(open) = open_link(&mut self.links, link) {
            open.notify(&mut self.fabric);
        }
    }

    /// Deals with a slot that held no bytes.
    #[cold]
    fn interrupted(&mut self, link: Link, stop: Stop, sink: &mut dyn Sink) {
        if stop == Stop::Marker {
            self.return_room(link);
            self.read_control(link, sink);
        } else {
            let why = "the peer wrote a chunk that does not fit its ring";
            self.report_lost(link, error!(Protocol, "{why}"), sink);
        }
    }

    #[inline(never)]
    fn serve_doorbell_and_copies(&mut self, sink: &mut dyn Sink) -> bool {
        let doorbell = self.doorbell;
        let marked = doorbell.is_marked();
        if marked {
            doorbell.take_marks(|bit| {
                for link in (bit..self.links.numbers().end).step_by(BITS) {
                    self.on_notified(link, sink);
                }
            });
            self.open_accepted(sink);
        }
        self.copy(sink) | marked
    }

    fn on_notified(&mut self, link: Link, sink: &mut dyn Sink) {
        let (Some(open), Some(rings)) = (open_link(&mut self.links, link), self.rings.get(link))
        else {
            return self.read_answer(link, sink);
        };
        if rings.reader.count() != 0 || !rings.reader.is_empty() {
            open.inbound.end_lending(&mut self.fabric);
        }
        if open.direct().is_some_and(|(direct, _)| direct.is_busy()) {
            self.copying.insert(link);
        }
        self.rings.start_polling(link);
    }

    fn copy(&mut self, sink: &mut dyn Sink) -> bool {
        let mut worked = false;
        self.copying.retain(|link| {
            let Some(open) = open_link(&mut self.links, link) else {
                return false;
            };
            if open.direct().is_some_and(|(direct, _)| direct.post()) {
                open.notify(&mut self.fabric);
            }
            let Some((direct, socket)) = open.direct() else {
                return false;
            };
            let reach = &mut Reach {
                fabric: &mut self.fabric,
                socket,
                platform: &*self.platform,
            };
            let step = direct.step(reach, sink);
            let busy = direct.is_busy();
            if step.notify_peer {
                open.notify(&mut self.fabric);
            }
            worked |= step.worked;
            busy
        });
        worked
    }

    /// Stops polling the rings that are empty and, unless `all`, were so since the last call.
    /// Returns whether all the polled rings were empty.
    pub(super) fn park(&mut self, all: bool) -> bool {
        let mut all_empty = true;
        self.rings.retain_polled(|link, rings| {
            let Some(open) = open_link(&mut self.links, link) else {
                return false;
            };
            let count = rings.reader.count();
            let is_idle = core::mem::replace(&mut open.last_count, count) == count || all;
            if is_idle && rings.reader.park() {
                open.grace_ends = self.platform.now() + GRACE;
            }
            // The clock comes first, so that the last look follows the end of the grace period.
            let may_stop = is_idle && self.platform.now() >= open.grace_ends;
            let is_empty = rings.reader.is_empty();
            all_empty &= is_empty;
            !(may_stop && is_empty)
        });
        all_empty
    }

    /// Asks the peers to notify us of any news, and returns false if there is some already.
    pub(super) fn fall_asleep(&mut self) -> bool {
        let mut quiet = self.copying.iter().all(|link| {
            let direct = open_link(&mut self.links, *link).and_then(Open::direct);
            direct.is_none_or(|(direct, _)| direct.can_sleep())
        });
        self.full.retain(|link| {
            let waits = (self.rings.get(link)).is_some_and(|rings| rings.writer.await_room());
            quiet &= waits;
            waits
        });
        quiet && self.park(true) && self.doorbell.fall_asleep()
    }
}
