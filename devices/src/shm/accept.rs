//! Opening a link that a peer asks for, and taking the frames that come behind its request.

use tagwire_core::device::{Link, Peer, Sink};
use tagwire_core::handshake::{Callee, Greeting, Refusal, Verdict};
use tagwire_core::{Address, Error, ErrorKind, Result};

use super::Shm;
use super::control::MESSAGES_PER_TURN;
use super::fabric::{Fabric, Letter};
use super::link::{Inbound, Open, Outbound, State, Terms};

/// Bounds the time that new peers can take from one tick.
pub const ACCEPTS_PER_TICK: usize = 64;
/// More than a listener holds, so only peers that keep connecting meet it.
const LONGEST_BACKLOG: usize = 1 << 16;

impl<F: Fabric> Shm<F> {
    /// Takes up to `most` connections from the listener, and answers those that have a request.
    pub(super) fn accept_connections(&mut self, most: usize, sink: &mut dyn Sink) {
        for _ in 0..most {
            let Ok(link) = self.new_link(None) else { break };
            let Some(socket) = self.fabric.pick_up(link) else {
                self.links.remove(link);
                break;
            };
            self.links[link] = State::Accepting(socket);
            self.accepting.insert(link);
            self.read_request(link, sink);
        }
    }

    /// Answers every request that was sent before this call.
    pub(super) fn read_all_requests(&mut self, sink: &mut dyn Sink) {
        for at in (0..self.accepting.len()).rev() {
            self.read_request(self.accepting[at], sink);
        }
        self.accept_connections(LONGEST_BACKLOG, sink);
    }

    pub(super) fn read_request(&mut self, link: Link, sink: &mut dyn Sink) {
        let Some(State::Accepting(socket)) = self.links.get(link) else {
            return;
        };
        match self.fabric.collect(socket) {
            Ok(None) => {}
            Ok(Some(message)) => self.answer(link, message, sink),
            Err(_) => self.end(link),
        }
    }

    fn answer(&mut self, link: Link, message: Letter<F::Memory>, sink: &mut dyn Sink) {
        self.accepting.remove(link);
        let State::Accepting(socket) = self.take_state(link) else {
            return;
        };
        let verdict = (message.greeting).map(|it| (it, Callee::hear_at_once(&self.local, &it)));
        let refusal = match verdict {
            Some((request, Ok(Verdict::Proved))) => {
                match self.admit(link, &socket, &request, message, sink) {
                    Ok((peer, inbound, outbound)) => {
                        let accept = request.accept(&self.local, self.terms(link, &inbound));
                        let peer = (peer, *request.caller());
                        let open = self.open(link, peer, socket, inbound, outbound);
                        open.unsent_accept = Some(accept);
                        match self.send_greeting(link) {
                            Ok(()) => self.spare_descriptors(link, request.caller()),
                            Err(error) => self.lose(link, error, sink),
                        }
                        return;
                    }
                    Err(refusal) => {
                        // The peer counts each frame that the socket took as delivered.
                        self.fabric.refuse_frames(&socket);
                        self.take_frames(&socket, request.caller(), sink);
                        Some(request.refuse(refusal))
                    }
                }
            }
            Some((_, Ok(Verdict::Refuse(refusal)))) => Some(refusal),
            _ => None,
        };
        if let Some(refusal) = refusal {
            // If this fails, the peer still sees the connection end.
            let _ = self.fabric.post(&socket, Some(&refusal), &[]);
        }
        self.fabric.hang_up(socket);
        self.links.remove(link);
    }

    /// Each lent ring holds a descriptor. Once we have accepted a peer, a request of ours that
    /// crossed its own is void, and need not hold another until the endpoint disconnects it.
    fn spare_descriptors(&mut self, accepted: Link, remote: &Address) {
        let is_lent = self.links[accepted].inbound().is_some_and(|it| it.is_lent);
        for link in self.links.numbers().take_while(|_| is_lent) {
            if let Some(State::Connecting(to)) = self.links.get_mut(link)
                && to.handshake.remote().id() == remote.id()
                && let Some(inbound) = &mut to.inbound
            {
                inbound.end_lending(&mut self.fabric);
            }
        }
    }

    /// Gathers all that a link needs before the endpoint is asked, since its yes is final.
    fn admit(
        &mut self,
        link: Link,
        socket: &F::Line,
        request: &Greeting,
        message: Letter<F::Memory>,
        sink: &mut dyn Sink,
    ) -> Result<(Peer, Inbound<F>, Outbound<F>), Refusal> {
        let refuse = |error: Error| {
            tagwire_core::warn!("shm: turning a peer down: {error}");
            Refusal::from(error)
        };
        let remote = request.caller();
        self.finish_older_links(remote, Terms::generation_in(request.word()), sink)?;
        let is_given_up = !self.take_frames(socket, remote, sink);
        let enclosed = message.enclosed.map_err(|error| {
            // A peer that has accepted our request stops lending the memory of its own.
            match error.kind() == ErrorKind::System && self.has_link_to(remote) {
                true => Refusal::from(error),
                false => refuse(error),
            }
        })?;
        if is_given_up {
            // It must not displace a request of ours.
            return Err(Refusal::Crossed);
        }
        let outbound = Outbound::new(request.word(), enclosed).map_err(refuse)?;
        let inbound = match self.new_inbound(socket) {
            // Our own request may hold the last ring. The peer accepts that, or both try again.
            Err(_) if self.is_connecting_to(remote) => Err(Refusal::Crossed),
            inbound => inbound.map_err(|error| match refuse(error) {
                _ if self.budget.is_spent() => Refusal::NoRing,
                refusal => refusal,
            }),
        }?;
        let accepted = self.links.accept(link, remote, sink);
        let peer = accepted.inspect_err(|_| self.budget.give_back(inbound.segment.size))?;
        Ok((peer, inbound, outbound))
    }

    fn has_link_to(&self, remote: &Address) -> bool {
        let mut links = self.links.numbers();
        self.is_connecting_to(remote) || links.any(|link| self.is_open_to(link, remote))
    }

    fn is_open_to(&self, link: Link, remote: &Address) -> bool {
        matches!(self.links.get(link), Some(State::Open(to)) if to.remote.id() == remote.id())
    }

    /// Keeps a peer's bytes in order. A link that it ended before it made this request is read to
    /// its end first. If instead it has accepted a link of ours since, the request is void.
    fn finish_older_links(
        &mut self,
        remote: &Address,
        generation: u16,
        sink: &mut dyn Sink,
    ) -> Result<(), Refusal> {
        let accepted = self
            .accepted
            .iter()
            .find_map(|&link| match &self.links[link] {
                State::Connecting(to) if to.handshake.remote().id() == remote.id() => {
                    Some((link, to.accepted.as_ref()?.0))
                }
                _ => None,
            });
        if let Some((link, when_accepted)) = accepted {
            if generation.wrapping_sub(when_accepted).cast_signed() <= 0 {
                return Err(Refusal::Crossed);
            }
            self.finish_connecting(link, sink);
        }
        for link in self.links.numbers().take_while(|_| generation != 0) {
            if self.is_open_to(link, remote) {
                self.read_control(link, sink);
            }
        }
        Ok(())
    }

    /// Hands over the frames that wait behind a request. Returns false if no more can come.
    fn take_frames(&mut self, socket: &F::Line, remote: &Address, sink: &mut dyn Sink) -> bool {
        for _ in 0..MESSAGES_PER_TURN {
            let mut early = |frame: &[u8]| sink.early(remote, frame);
            match self.fabric.collect_with_frames(socket, &mut early) {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return false,
            }
        }
        true
    }

    /// Returns false if it must be tried again later. The peer gets no byte before it.
    pub(super) fn send_accept(&mut self, link: Link, open: &mut Open<F>) -> Result<bool> {
        if let Some(accept) = &open.unsent_accept
            && self.send_with_memory(&open.socket, accept, &mut open.inbound)?
        {
            open.unsent_accept = None;
            // The peer need not wait for its next tick.
            open.notify(&mut self.fabric);
        }
        if let Some(rings) = self.rings.get(link) {
            rings.writer.set_shut(open.unsent_accept.is_some());
        }
        Ok(open.unsent_accept.is_none())
    }
}
