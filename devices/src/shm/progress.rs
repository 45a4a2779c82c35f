//! Which rings are polled, and how polling gives way to sleep.

use tagwire_core::device::{Link, Sink};
use tagwire_core::error;

use super::bell::BITS;
use super::channel::{Channel, Stop};
use super::direct::Reach;
use super::fabric::Fabric;
use super::{Shm, State, channel_of};

/// The most chunks that one ring delivers in a poll.
const TURN: u32 = 64;

impl<F: Fabric> Shm<F> {
    /// Gives each busy ring a turn.
    #[inline(always)]
    pub(super) fn read_rings<S: Sink + ?Sized>(
        &mut self,
        sink: &mut S,
    ) -> (bool, Option<(Link, Stop)>) {
        let mut worked = false;
        for (at, &link) in self.busy.iter().enumerate() {
            let Some(channel) = channel_of(&mut self.links, link) else {
                continue;
            };
            channel.reader.anticipate();
            if channel.reader.is_empty() {
                continue;
            }
            worked = true;
            match channel.deliver(&mut self.fabric, sink, TURN) {
                Stop::Done => {}
                Stop::Enough => {
                    channel.writer.prepare_reply();
                    // The rings that missed their turn come first next time.
                    self.busy.rotate(at + 1);
                    break;
                }
                stop => return (true, Some((link, stop))),
            }
        }
        (worked, None)
    }

    /// Deals with a slot that held no bytes.
    #[cold]
    pub(super) fn interrupted(&mut self, link: Link, stop: Stop, sink: &mut dyn Sink) {
        if stop == Stop::Letter {
            self.read_letters(link, sink);
        } else {
            let error = error!(
                Protocol,
                "the peer wrote a chunk that does not fit its ring"
            );
            self.lose(link, error, sink);
        }
    }

    /// Answers the bell, and moves direct transfers on.
    #[inline(never)]
    pub(super) fn attend(&mut self, sink: &mut dyn Sink) -> bool {
        let bell = self.bell;
        let rung = bell.is_ringing();
        if rung {
            bell.answer(|bit| {
                for link in (bit..self.links.bound()).step_by(BITS) {
                    self.heed(link, sink);
                }
            });
        }
        self.copy(sink) | rung
    }

    fn heed(&mut self, link: Link, sink: &mut dyn Sink) {
        match self.links.get(link) {
            Some(State::Open(channel)) if !channel.lost => {
                self.busy.insert(link);
                if channel
                    .direct
                    .as_ref()
                    .is_some_and(|direct| direct.is_busy())
                {
                    self.copying.insert(link);
                }
            }
            Some(State::Calling(_)) => drop(self.read_letter(link, sink)),
            _ => {}
        }
    }

    fn copy(&mut self, sink: &mut dyn Sink) -> bool {
        let mut worked = false;
        self.copying.retain(|link| {
            channel_of(&mut self.links, link).is_some_and(|channel| {
                if channel.direct.as_mut().is_some_and(|direct| direct.post()) {
                    channel.ring(&mut self.fabric);
                }
                let Channel {
                    direct: Some(direct),
                    line,
                    ..
                } = channel
                else {
                    return false;
                };
                let (fabric, platform) = (&mut self.fabric, &*self.platform);
                let step = direct.step(
                    &mut Reach {
                        fabric,
                        line,
                        platform,
                    },
                    sink,
                );
                let busy = direct.is_busy();
                if step.ring_peer {
                    channel.ring(&mut self.fabric);
                }
                worked |= step.worked;
                busy
            })
        });
        worked
    }

    /// Stops polling the rings that are empty and, unless `all`, were so since the last call.
    pub(super) fn park(&mut self, all: bool) {
        let idle = |channel: &Channel<F>| all || channel.last_count == channel.reader.count();
        let mut needs_barrier = false;
        for &link in self.busy.iter() {
            if let Some(channel) = channel_of(&mut self.links, link).filter(|open| idle(open)) {
                needs_barrier |= channel.reader.park();
            }
        }
        let fenced = needs_barrier && self.fabric.barrier();
        self.busy.retain(|link| {
            channel_of(&mut self.links, link).is_some_and(|channel| {
                let parked = idle(channel) && channel.reader.is_parked(fenced);
                channel.last_count = channel.reader.count();
                !parked
            })
        });
    }

    /// Asks the peers to ring for any news, and returns false if there is some already.
    pub(super) fn fall_asleep(&mut self) -> bool {
        let mut quiet = self.copying.iter().all(|link| {
            let direct = channel_of(&mut self.links, *link).and_then(|open| open.direct.as_ref());
            direct.is_none_or(|direct| direct.can_sleep())
        });
        self.full.retain(|link| {
            let channel = channel_of(&mut self.links, link);
            let waits = channel.is_some_and(|channel| channel.writer.await_room());
            quiet &= waits;
            waits
        });
        if !quiet {
            return false;
        }
        self.park(true);
        let is_empty = |link: &Link| {
            channel_of(&mut self.links, *link).is_none_or(|channel| channel.reader.is_empty())
        };
        self.busy.iter().all(is_empty) && self.bell.fall_asleep()
    }
}
