//! The callee's side. It keeps nothing for a caller until that has proved the secret.

use core::fmt::Display;

use super::message::{self, End};
use super::{Event, Manager, State, private_from};
use crate::device::Link;
use crate::handshake::{Callee, Greeting, Refusal, Verdict};
use crate::memory::try_box;
use crate::{Address, Instant, Result, error};

/// A call that waits for the owner's answer.
pub(super) struct Request {
    proof: Greeting,
    local: Address,
}

impl<R: Copy + Eq + Display> Manager<R> {
    /// Accepts an [`Event::Requested`]. [`Event::Acknowledged`] or [`Event::Lost`] follows. After
    /// an error the request is still to be answered.
    pub fn accept(&mut self, now: Instant, link: Link, private: &[u8]) -> Result<()> {
        let Some((route, Request { proof, local })) = self.request(link) else {
            return Err(error!(Closed, "the caller no longer waits for an answer"));
        };
        let acceptance = proof.accept(local, self.terms);
        let sealed = message::seal(&acceptance, &private_from(private)?, local.secret());
        let state = State::Accepted(try_box(sealed.clone())?);
        self.enter(now, link, state, self.first_retry());
        self.reply(route, sealed);
        Ok(())
    }

    /// Turns an [`Event::Requested`] down. The link is no longer valid.
    pub fn refuse(&mut self, now: Instant, link: Link, refusal: Refusal) {
        let Some((route, request)) = self.request(link) else {
            return self.disconnect(now, link);
        };
        self.reply(route, message::plain(&request.proof.refuse(refusal)));
        self.retire(now, link, refusal);
    }

    pub(super) fn take_greeting(&mut self, now: Instant, from: R, call: &Greeting, bytes: &[u8]) {
        // Any of our addresses can tell a caller that it wants another endpoint or version.
        let Some(&local) = self.directory.get(call.callee()).or(self.directory.any()) else {
            return self.reply(from, message::plain(&call.refuse(Refusal::Closing)));
        };
        let answer = match Callee::stateless().hear(&local, call, now) {
            Ok(Verdict::Challenge(answer) | Verdict::Refuse(answer)) => answer,
            Ok(Verdict::Proved) if call.word() != self.terms => call.refuse(Refusal::Sizes),
            Ok(Verdict::Proved) => match self.take_proof(now, from, call, local, bytes) {
                Ok(()) => return,
                Err(refusal) => call.refuse(refusal),
            },
            Err(_) => return,
        };
        self.reply(from, message::plain(&answer));
    }

    fn take_proof(
        &mut self,
        now: Instant,
        from: R,
        proof: &Greeting,
        local: Address,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        let Some(private) = message::unseal(bytes, local.secret()) else {
            return Ok(());
        };
        let end = End::new(proof.nonce(), false);
        if let Some(refusal) = self.retired.get(end) {
            return Err(refusal);
        }
        if let Some(link) = self.find(end) {
            match &self.connections[link].state {
                State::Accepted(acceptance) => self.reply(from, (**acceptance).clone()),
                State::Lost | State::Closing => return Err(Refusal::Closing),
                _ => {}
            }
            return Ok(());
        }
        let link = try_box(Request {
            proof: *proof,
            local,
        })
        .and_then(|request| self.insert(now, end, from, State::Requested(request)))?;
        self.events.push_back(Event::Requested {
            link,
            callee: local.id(),
            caller: *proof.caller(),
            route: from,
            private,
            key: end.session_key(local.secret()),
        });
        Ok(())
    }

    fn request(&self, link: Link) -> Option<(R, &Request)> {
        let connection = self.connections.get(link)?;
        match &connection.state {
            State::Requested(request) => Some((connection.route, request)),
            _ => None,
        }
    }
}
