//! The caller's side: repeats its current step on every route that is in the race.

use core::fmt::Display;

use super::message::{self, Bytes, End, Notice, Says};
use super::{Event, FIRST_RETRY, MAX_ROUTES, Manager, Private, State, Transmit, private_from};
use crate::datagram::Fault;
use crate::device::Link;
use crate::handshake::{Caller, Greeting, Heard, Race, Retry};
use crate::memory::try_box;
use crate::{Address, Error, ErrorKind, Instant, Result, error};

pub(super) struct Connecting<R> {
    pub race: Race<R>,
    private: Private,
    /// Our answer to the first challenge. The callee may hold state once this has been sent.
    pub proof: Option<Bytes>,
}

impl<R: Copy + Eq> Connecting<R> {
    fn number_of(&self, route: R) -> Option<usize> {
        let mut numbers = self.race.numbers();
        numbers.find(|number| *self.race.route(*number) == route)
    }
}

impl<R: Copy + Eq + Display> Manager<R> {
    /// Calls `remote` for the bound endpoint whose id is `local`, over the first [`MAX_ROUTES`] of
    /// `routes`. [`Event::Accepted`] or [`Event::Lost`] follows. `nonce` is random.
    pub fn connect(
        &mut self,
        now: Instant,
        local: u64,
        remote: &Address,
        routes: &[R],
        nonce: u64,
        private: &[u8],
    ) -> Result<Link> {
        let Some(local) = self.directory.get(local) else {
            return Err(error!(Invalid, "no endpoint {local:016x} is bound"));
        };
        let Some(&first) = routes.first() else {
            return Err(ErrorKind::Unreachable.into());
        };
        let end = End::new(nonce, true);
        if self.find(end).is_some() {
            return Err(error!(Invalid, "another call has the same nonce"));
        }
        let caller = Caller::new(local, remote, end.nonce, self.terms);
        let routes = routes.iter().copied().take(MAX_ROUTES);
        let connecting = try_box(Connecting {
            race: Race::new(caller, routes, FIRST_RETRY, now)?,
            private: private_from(private)?,
            proof: None,
        })?;
        let link = self.insert(now, end, first, State::Connecting(connecting))?;
        self.repeat_step(now, link);
        self.wait(now, link, self.first_retry());
        Ok(link)
    }

    /// Starts the routes whose time has come, and sends the current step on all that are running.
    pub(super) fn repeat_step(&mut self, now: Instant, link: Link) {
        for number in 0..MAX_ROUTES {
            match self.connecting(link) {
                Some(it) if it.race.numbers().contains(&number) => it.race.start_due(number, now),
                _ => return,
            };
            self.send_step(link, number);
        }
    }

    fn send_step(&mut self, link: Link, number: usize) {
        let connecting = self.connecting(link);
        let Some(Connecting { race, proof, .. }) = connecting else {
            return;
        };
        if race.is_running(number) {
            let request = || message::plain(&race.request(number));
            let transmit = Transmit {
                route: *race.route(number),
                bytes: proof.clone().unwrap_or_else(request),
                is_probe: true,
                link: None,
            };
            self.enqueue(transmit);
        }
    }

    pub(super) fn take_reply(&mut self, now: Instant, from: R, reply: &Greeting, bytes: &[u8]) {
        let end = End::new(reply.nonce(), true);
        let Some(link) = self.find(end) else { return };
        let number = message::route_number(reply.nonce());
        let connecting = self.connecting(link);
        let Some(connecting) = connecting.filter(|it| it.race.numbers().contains(&number)) else {
            return;
        };
        // A proof goes out on every route with one nonce, so only the sender tells them apart.
        let sender = connecting.number_of(from);
        let race = &mut connecting.race;
        let secret = *race.caller().remote().secret();
        match race.hear(number, reply) {
            Heard::Prove(proof) => {
                let route = *race.route(number);
                let proof = Some(message::seal(&proof, &connecting.private, &secret));
                if connecting.proof != proof {
                    connecting.proof = proof;
                    self.connections[link].route = route;
                    self.send_step(link, number);
                    self.wait(now, link, self.first_retry());
                }
            }
            Heard::Accepted => {
                let route = *race.route(sender.unwrap_or(number));
                if let Some(private) = message::unseal(bytes, &secret) {
                    self.open(now, link, route, private, end.session_key(&secret));
                }
            }
            Heard::WrongRoute(error) => {
                let answers_proof = race.chosen() == Some(number);
                if let Some(culprit) = if answers_proof { sender } else { Some(number) } {
                    self.fail_route(now, link, culprit, error, Retry::Never);
                }
            }
            Heard::Refused(error) => self.lose(link, error),
            Heard::Ignored => {}
        }
    }

    fn open(&mut self, now: Instant, link: Link, route: R, private: Private, key: [u8; 16]) {
        self.connections[link].route = route;
        self.enter(now, link, State::Open, self.probe_interval());
        let alive = Notice::new(Says::Alive, self.connections[link].end);
        self.reply(route, message::plain(&alive));
        self.events.push_back(Event::Accepted {
            link,
            route,
            private,
            key,
        });
    }

    /// Bad news about a route of a connection that may still be opening.
    pub(super) fn route_faulted(&mut self, now: Instant, link: Link, route: R, fault: Fault) {
        let (why, retry) = match fault {
            Fault::Gone => ("nothing listens there", Retry::Never),
            Fault::Unreachable => ("unreachable", Retry::DuringOutage),
            Fault::TooBig => return,
        };
        if let Some(number) = self.connecting(link).and_then(|it| it.number_of(route)) {
            let error = Error::new(ErrorKind::Unreachable, why);
            self.fail_route(now, link, number, error, retry);
        }
    }

    fn fail_route(&mut self, now: Instant, link: Link, number: usize, error: Error, retry: Retry) {
        let Some(Connecting { race, .. }) = self.connecting(link) else {
            return;
        };
        if race.has_given_up(number) {
            return;
        }
        race.fail(number, error, retry, now);
        let next = number + 1;
        if race.is_lost() {
            let error = error!(Unreachable, "{race}");
            self.lose(link, error);
        } else if race.numbers().contains(&next) && race.start_due(next, now) {
            self.send_step(link, next);
        }
    }

    fn connecting(&mut self, link: Link) -> Option<&mut Connecting<R>> {
        match &mut self.connections.get_mut(link)?.state {
            State::Connecting(connecting) => Some(connecting),
            _ => None,
        }
    }
}
