//! Doing what connections need of their devices: connecting, sending and disconnecting.

use core::time::Duration;

use super::connection::{Next, Orders};
use super::link::{Path, Purpose, Step};
use super::state::State;
use super::transmit::Tx;
use crate::address::Secret;
use crate::device::DeviceList;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Envelope, Error, ErrorKind, Instant, Peer, error};

/// How long an attempt may go unanswered before the next device is tried as well.
const HEAD_START: Duration = Duration::from_secs(1);

impl State {
    /// Fires triggers, and serves the scheduled connections. Returns whether anything moved.
    pub fn serve(&mut self, devices: &mut dyn DeviceList) -> bool {
        let mut worked = !self.triggers.is_empty() && self.fire_triggers();
        for _ in 0..self.peers.begin_service() {
            if let Some(peer) = self.peers.next_scheduled() {
                worked |= self.serve_peer(peer, devices);
            }
        }
        worked
    }

    pub fn serve_peer(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        let Some(connection) = self.peers.get_mut(peer) else {
            return false;
        };
        let Some(path) = connection
            .link
            .open_path()
            .filter(|_| !connection.link.is_due())
        else {
            return self.serve_link(peer, devices);
        };
        self.poller.set_polled(path.device, true);
        let orders = Orders {
            rules: self.local.rules(),
            pause: self.local.pause,
            most_staged: Tx::most_staged(self.local.tuning.unexpected_budget),
            windows: &self.windows,
        };
        match connection.serve(devices.at(path.device), orders, &mut self.tables) {
            Ok((worked, next)) => {
                match next {
                    Next::Later => {}
                    Next::WithRoom => self.peers.keep_scheduled(peer),
                    Next::Now => self.peers.schedule(peer),
                }
                worked
            }
            Err(error) => {
                self.fail(peer, error);
                self.serve_link(peer, devices)
            }
        }
    }

    /// Serves a connection whose link is not open, or has links to disconnect.
    #[cold]
    fn serve_link(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        let mut worked = false;
        while let Some(connection) = self.peers.get_mut(peer) {
            if let Some((why, _)) = connection.link.ending() {
                let was_released = why == ErrorKind::Closed && connection.tx.is_released();
                self.tear_down(peer, was_released, devices);
                return true;
            }
            while let Some(path) = connection.link.next_dropped() {
                devices.at(path.device).disconnect(path.link);
                worked = true;
            }
            if connection.link.open_path().is_some() {
                return self.serve_peer(peer, devices) || worked;
            }
            if self.local.pause.is_on() || !self.dial(peer, devices) {
                break;
            }
            worked = true;
        }
        worked
    }

    /// Takes the next step of a dial, and returns false if there is none for now.
    fn dial(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        let now = self.timer_time();
        let Ok(&(mut remote)) = self.peers.address(peer) else {
            return false;
        };
        let Some(link) = self.peers.get_mut(peer).map(|it| &mut it.link) else {
            return false;
        };
        // The devices that make up one name are in order of preference, and share their routes.
        let name_of = |attempt: &Path| self.poller.kind(attempt.device).name;
        let busy = self
            .poller
            .select(|kind| link.attempts().iter().any(|it| name_of(it) == kind.name));
        let usable = self
            .poller
            .devices_for(remote.id() == self.local.address.id());
        let usable = match HAS_ROOM_FOR_CODE {
            true => self.local.cards.narrow(usable & !busy, link),
            false => usable & !busy,
        };
        let device = match link.next_step(usable) {
            Step::Connect(device) => device,
            Step::Wait => return false,
            Step::GiveUp => return self.give_up_dialing(peer, devices),
        };
        if *remote.secret() == Secret::NONE {
            remote = remote.with_secret(self.local.job_key.secret_of(remote.id()));
        }
        let kind = self.poller.kind(device);
        match devices.at(device).connect(peer, &remote) {
            Ok(number) => {
                // Shared memory cannot swallow an attempt, so there only the peer can be slow.
                let next_turn = if kind.limits.shares_memory {
                    Instant::NEVER
                } else {
                    now + HEAD_START
                };
                link.on_attempt(
                    Path {
                        device,
                        link: number,
                    },
                    next_turn,
                );
                self.poller.set_polled(device, true);
                self.poller.hasten_timers();
            }
            Err(error) => link.on_dead_end(kind.name, &error),
        }
        true
    }

    fn give_up_dialing(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        // A neighbour that has gone may have left early messages for the receives that would fail.
        if HAS_ROOM_FOR_CODE {
            self.hear_neighbour(peer, devices);
        }
        let Some(link) = self.peers.get_mut(peer).map(|it| &mut it.link) else {
            return false;
        };
        let dead_ends = link.take_dead_ends();
        match (link.purpose(), self.peers.address(peer), dead_ends) {
            (Some(Purpose::Resume), ..) => self.rest(peer),
            (Some(_), Ok(remote), Some(tried)) => {
                let message = format_args!("no route to {remote:?}: {tried}");
                self.fail(peer, Error::format(tried.kind(), message));
            }
            (Some(_), Ok(remote), None) => {
                let why = "none of our devices leads there";
                self.end(
                    peer,
                    error!(Unreachable, "no route to {remote:?}: {why}"),
                    false,
                );
            }
            _ => {}
        }
        true
    }

    /// Takes the news of the shared-memory devices now, if the peer is on our host.
    fn hear_neighbour(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        let is_neighbour = self
            .peers
            .address(peer)
            .is_ok_and(|it| self.local.is_neighbour(it));
        let local = if is_neighbour {
            self.poller.local_devices()
        } else {
            0
        };
        for place in (0..devices.count()).filter(|place| local >> place & 1 != 0) {
            self.tick_device(place, self.local.platform.now(), devices);
        }
        local != 0
    }

    pub fn tick_device(&mut self, place: u8, now: Instant, devices: &mut dyn DeviceList) {
        self.poller.set_delivering(place);
        let wants_polling = devices.at(place).tick(now, self);
        self.poller.set_polled(place, wants_polling);
        self.poller.set_delivering(self.poller.primary());
    }

    /// Sends a short message to a neighbour that has not answered or given credit yet, so that it
    /// needs no further call of ours. Returns false if it has to queue after all.
    #[cold]
    pub fn send_first(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        payload: &[u8],
        devices: &mut dyn DeviceList,
    ) -> bool {
        // The peer may be calling us, or may have answered. Either is only seen by looking.
        for _ in 0..2 {
            let is_first = self
                .peers
                .get(peer)
                .is_none_or(|it| it.tx.may_send_early(payload.len()));
            // The messages of an earlier link may still be unread, and must not be overtaken.
            if !is_first
                || self.peers.has_had_link(peer)
                || self.local.pause.is_on()
                || !self.hear_neighbour(peer, devices)
                || self.need_link(peer).is_err()
            {
                return false;
            }
            self.serve_peer(peer, devices);
            let Some(connection) = self
                .peers
                .get_mut(peer)
                .filter(|it| it.checkpoint().is_none())
            else {
                return false;
            };
            let (tx, link) = (&mut connection.tx, &mut connection.link);
            let Some(path) = link.open_path().or(link.attempts().first().copied()) else {
                continue;
            };
            let device = devices.at(path.device);
            if tx.has_credit_come() {
                return tx.is_clear_for(0, None) && tx.send_inline(device, envelope, payload);
            }
            if tx.may_send_early(payload.len())
                && tx.send_early(device, path.link, envelope, payload)
            {
                link.on_early_message(path);
                return true;
            }
        }
        false
    }
}
