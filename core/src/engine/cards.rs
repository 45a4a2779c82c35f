//! Keeping peers on the cards that both sides have, and saying so when that fails.
//!
//! The next device joins a dial that has had no answer for a second. That goes wrong in two ways:
//! a callee that only computed finds both calls and may take the slower device's, and a fabric that
//! passes nothing costs that second for every peer.

use core::time::Duration;

use super::link::LinkState;
use super::poller::Poller;
use crate::address::{RouteKind, Routes};
use crate::{Address, Error, Instant, error};

/// How long after its return a callee leaves to the calls that have waited on its cards.
const GRACE: Duration = Duration::from_millis(500);
/// A card that has reached none of this many peers is tried last from then on.
const MOST_MISSES: u8 = 3;

struct Card {
    place: u8,
    route: RouteKind,
    misses: u8,
    has_worked: bool,
}

#[derive(Default)]
pub(super) struct Cards {
    cards: heapless::Vec<Card, 3>,
    grace_until: Instant,
    has_warned: bool,
}

impl Cards {
    /// Takes note of the card, if any, that the device at `place` has just added to `routes`.
    pub fn note(&mut self, place: u8, routes: &Routes) {
        for route in [RouteKind::HFI1, RouteKind::MELLANOX, RouteKind::VERBS] {
            let is_known = self.cards.iter().any(|card| card.route == route);
            if !is_known && routes.of(route).next().is_some() {
                _ = self.cards.push(Card {
                    place,
                    route,
                    misses: 0,
                    has_worked: false,
                });
            }
        }
    }

    /// Those of the `usable` devices that a dial should choose from now.
    pub fn narrow(&self, usable: u32, link: &LinkState) -> u32 {
        let given_up = self.cards.iter().filter(|card| card.is_given_up());
        let others = given_up.fold(usable, |left, card| left & !(1 << card.place));
        if link.has_untried(others) {
            others
        } else {
            usable
        }
    }

    /// Whether to have a caller on device `place` try again, since its call on a card may be about
    /// to succeed. The times are on the clock of the timers.
    pub fn holds_off(&mut self, place: u8, caller: &Address, back: Instant, now: Instant) -> bool {
        // Spells of grace stay apart, or one that is always just back would never take the call.
        if now - back < GRACE && now >= self.grace_until + GRACE {
            self.grace_until = back + GRACE;
        }
        let is_better = |card: &Card| card.is_ahead_of(place, caller) && !card.is_given_up();
        now < self.grace_until && self.cards.iter().any(is_better)
    }

    /// Takes note that device `place` is about to open `link`. The first time that this passes
    /// over a card, it returns why.
    pub fn on_open(
        &mut self,
        place: u8,
        remote: &Address,
        link: &LinkState,
        poller: &Poller,
    ) -> Option<Error> {
        let mut warning = None;
        let (winner, was_dialing) = (poller.kind(place), link.purpose().is_some());
        let is_card = self.cards.iter().any(|card| card.place == place);
        for card in &mut self.cards {
            card.has_worked |= card.place == place;
            if !was_dialing || winner.limits.shares_memory || !card.is_ahead_of(place, remote) {
                continue;
            }
            card.misses = card.misses.saturating_add(1);
            if is_card || core::mem::replace(&mut self.has_warned, true) {
                continue;
            }
            let (slow, fast) = (winner.name, poller.kind(card.place).name);
            let why: &dyn core::fmt::Display = match link.dead_ends() {
                Some(error) => error,
                None => &"it got no answer; check the fabric, and that no firewall drops UDP",
            };
            warning = Some(error!(
                Unreachable,
                "the link goes over {slow}, though both sides have {fast}: {why}"
            ));
        }
        warning
    }
}

impl Card {
    fn is_given_up(&self) -> bool {
        !self.has_worked && self.misses >= MOST_MISSES
    }

    /// Whether it is preferred to device `place`, and the peer has its like.
    fn is_ahead_of(&self, place: u8, remote: &Address) -> bool {
        self.place < place && remote.routes().of(self.route).next().is_some()
    }
}
