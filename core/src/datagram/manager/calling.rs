//! The caller's side: tries the routes in order, and keeps the first that reaches the right peer.

use alloc::vec::Vec;
use core::fmt::{self, Display};

use super::message::{self, Bytes, End, Notice, Says};
use super::{Event, FIRST_RETRY, MAX_ROUTES, Manager, Private, State, Transmit, private_from};
use crate::datagram::Fault;
use crate::device::Link;
use crate::handshake::{Greeting, Progress};
use crate::memory::try_box;
use crate::{Address, Error, ErrorKind, Instant, Result, error};

pub(super) struct Call<R> {
    local: Address,
    remote: Address,
    private: Private,
    attempts: Vec<Attempt<R>>,
    /// How many routes are being tried. Each repeat adds one, so the better ones have a start.
    started: usize,
    /// The number of the route that was challenged first, and our answer.
    proof: Option<(usize, Bytes)>,
}

struct Attempt<R> {
    route: R,
    failure: Option<Error>,
}

impl<R> Call<R> {
    /// Whether the callee may hold state for this call.
    pub fn has_proved(&self) -> bool {
        self.proof.is_some()
    }

    fn request(&self, end: End, number: usize, terms: u64) -> Greeting {
        Greeting::request(&self.local, &self.remote, end.nonce | number as u64, terms)
    }
}

/// Lists what was tried.
impl<R: Display> Display for Call<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, Attempt { route, failure }) in self.attempts.iter().enumerate() {
            f.write_str(if number == 0 { "tried " } else { ", " })?;
            match failure {
                Some(failure) => write!(f, "{route} ({failure})")?,
                None => write!(f, "{route} (no answer)")?,
            }
        }
        Ok(())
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
        let Some(&local) = self.directory.get(local) else {
            return Err(error!(Invalid, "no endpoint {local:016x} is bound"));
        };
        let Some(&first) = routes.first() else {
            return Err(ErrorKind::Unreachable.into());
        };
        let end = End::new(nonce, true);
        if self.find(end).is_some() {
            return Err(error!(Invalid, "another call has the same nonce"));
        }
        let routes = routes.iter().take(MAX_ROUTES);
        let mut attempts = Vec::new();
        attempts.try_reserve_exact(routes.len())?;
        attempts.extend(routes.map(|&route| Attempt {
            route,
            failure: None,
        }));
        let call = try_box(Call {
            local,
            remote: *remote,
            private: private_from(private)?,
            attempts,
            started: 0,
            proof: None,
        })?;
        let link = self.insert(end, first, State::Calling(call))?;
        self.repeat_call(link);
        self.wait(now, link, FIRST_RETRY);
        Ok(link)
    }

    /// Sends the current step on every route that is still in the race, and on one more.
    pub(super) fn repeat_call(&mut self, link: Link) {
        let Some(call) = self.call(link) else { return };
        call.started = call.attempts.len().min(call.started + 1);
        for number in 0..call.started {
            self.send_step(link, number);
        }
    }

    fn send_step(&mut self, link: Link, number: usize) {
        let (end, terms) = (self.connections[link].end, self.terms);
        let Some(call) = self.call(link) else { return };
        let Attempt {
            route,
            failure: None,
        } = call.attempts[number]
        else {
            return;
        };
        let bytes = match &call.proof {
            Some((_, proof)) => proof.clone(),
            None => message::plain(&call.request(end, number, terms)),
        };
        self.post(Transmit {
            route,
            bytes,
            is_probe: true,
            link: None,
        });
    }

    pub(super) fn take_reply(&mut self, now: Instant, from: R, reply: &Greeting, bytes: &[u8]) {
        let (end, terms) = (End::new(reply.nonce(), true), self.terms);
        let Some(link) = self.find(end) else { return };
        let Some(call) = self.call(link) else { return };
        let number = message::route_number(reply.nonce());
        let Some(&Attempt { route, .. }) = call.attempts.get(number) else {
            return;
        };
        // A proof goes out on every route with one nonce, so only the sender tells them apart.
        let sender = call.attempts.iter().position(|tried| tried.route == from);
        let proved = call.proof.as_ref().map(|(number, _)| *number);
        let secret = *call.remote.secret();
        match call
            .request(end, number, terms)
            .advance(&call.remote, reply)
        {
            Progress::Send(proof) if proved.is_none_or(|chosen| chosen == number) => {
                let proof = message::seal(&proof, &call.private, &secret);
                if call.proof.as_ref().is_none_or(|(_, sent)| *sent != proof) {
                    call.proof = Some((number, proof));
                    self.connections[link].route = route;
                    self.send_step(link, number);
                    self.wait(now, link, FIRST_RETRY);
                }
            }
            Progress::Accepted(_) => {
                let route = sender.map_or(route, |sender| call.attempts[sender].route);
                if let Some(private) = message::unseal(bytes, &secret) {
                    self.open_call(now, link, route, private, end.session_key(&secret));
                }
            }
            Progress::Refused(error) if error.kind() == ErrorKind::Unreachable => {
                let culprit = if proved == Some(number) {
                    sender
                } else {
                    Some(number)
                };
                if let Some(culprit) = culprit {
                    self.give_up_route(now, link, culprit, error);
                }
            }
            Progress::Refused(error) => self.lose(link, error),
            Progress::Send(_) | Progress::Ignore => {}
        }
    }

    fn open_call(&mut self, now: Instant, link: Link, route: R, private: Private, key: [u8; 16]) {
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

    pub(super) fn call_faulted(&mut self, now: Instant, link: Link, route: R, fault: Fault) {
        let why = match fault {
            Fault::Gone => "nothing listens there",
            Fault::Unreachable => "unreachable",
            Fault::TooBig => return,
        };
        let Some(call) = self.call(link) else { return };
        if let Some(number) = call.attempts.iter().position(|tried| tried.route == route) {
            self.give_up_route(now, link, number, Error::new(ErrorKind::Unreachable, why));
        }
    }

    fn give_up_route(&mut self, now: Instant, link: Link, number: usize, failure: Error) {
        let Some(call) = self.call(link) else { return };
        let is_news = call.attempts[number].failure.replace(failure).is_none();
        if call.attempts.iter().all(|tried| tried.failure.is_some()) {
            let error = error!(Unreachable, "{call}");
            self.lose(link, error);
        } else if is_news && call.started < call.attempts.len() {
            self.repeat_call(link);
            self.wait(now, link, FIRST_RETRY);
        }
    }

    fn call(&mut self, link: Link) -> Option<&mut Call<R>> {
        match &mut self.connections.get_mut(link)?.state {
            State::Calling(call) => Some(call),
            _ => None,
        }
    }
}
