//! Opening a link that we ask for.

use tagwire_core::device::{Link, Peer, Sink};
use tagwire_core::handshake::{Caller, Step};
use tagwire_core::{Address, Error, Result};

use super::Shm;
use super::fabric::{Fabric, Letter};
use super::link::{Connecting, Outbound, State, Terms};
use super::rings::deliver_all;

impl<F: Fabric> Shm<F> {
    pub(super) fn start_connecting(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        let handshake = Caller::new(&self.local, remote, self.platform.random()?, 0);
        let link = self.new_link(Some(peer))?;
        self.links[link] = State::Connecting(Connecting {
            peer,
            handshake,
            socket: None,
            inbound: None,
            sent_request: false,
            sent_frames: false,
            accepted: None,
        });
        self.send_greeting(link).inspect_err(|_| self.end(link))?;
        Ok(link)
    }

    /// Returns false if it must be tried again later.
    pub(super) fn send_request(&mut self, link: Link, to: &mut Connecting<F>) -> Result<bool> {
        if to.socket.is_none() {
            to.socket = self.fabric.dial(to.handshake.remote(), link)?;
        }
        let Some(socket) = &to.socket else {
            return Ok(false);
        };
        let inbound = match &mut to.inbound {
            Some(inbound) => inbound,
            none => none.insert(self.new_inbound(socket)?),
        };
        to.handshake.set_word(self.terms(link, inbound));
        to.sent_request = self.send_with_memory(socket, to.handshake.request(), inbound)?;
        Ok(to.sent_request)
    }

    /// Sends a frame behind the request of a link that is not open yet.
    pub(super) fn send_with_request(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let Some(State::Connecting(to)) = self.links.get_mut(link) else {
            return false;
        };
        let socket = to.socket.as_ref().filter(|_| to.sent_request);
        let sent = socket.is_some_and(|socket| self.fabric.post_frame(socket, header, payload));
        to.sent_frames |= sent;
        sent
    }

    /// Takes the peer's answer to our request. If it is an accept, `open_accepted` must follow.
    pub(super) fn read_answer(&mut self, link: Link, sink: &mut dyn Sink) {
        let Some(State::Connecting(to)) = self.links.get_mut(link) else {
            return;
        };
        let Some(socket) = to.socket.as_ref().filter(|_| to.accepted.is_none()) else {
            return;
        };
        let answer = match self.fabric.collect(socket) {
            Ok(None) => return,
            Ok(Some(message)) => judge(to, message),
            Err(error) => Err(error),
        };
        match answer {
            Ok(accepted) => {
                to.accepted = Some(accepted);
                self.accepted.insert(link);
            }
            Err(error) => self.lose(link, error, sink),
        }
    }

    /// Opens the links that their peers have accepted. Those peers may have sent early frames on
    /// requests of their own, which must come first, so all waiting requests are read before.
    pub(super) fn open_accepted(&mut self, sink: &mut dyn Sink) {
        if self.accepted.is_empty() {
            return;
        }
        self.read_all_requests(sink);
        while let Some(&link) = self.accepted.first() {
            self.finish_connecting(link, sink);
        }
    }

    pub(super) fn finish_connecting(&mut self, link: Link, sink: &mut dyn Sink) {
        self.accepted.remove(link);
        let State::Connecting(Connecting {
            peer,
            handshake,
            socket: Some(socket),
            inbound: Some(mut inbound),
            sent_frames,
            accepted: Some((_, outbound)),
            ..
        }) = self.take_state(link)
        else {
            return debug_assert!(false, "only a sent request can be accepted");
        };
        let outbound = match outbound {
            Ok(outbound) => outbound,
            Err(error) => {
                self.fabric.hang_up(socket);
                // We cannot answer, but the peer counts what it has written as delivered.
                inbound.with_reader(|reader| {
                    if !reader.is_empty() {
                        self.links.connected(link, sink);
                        deliver_all::<F>(reader, peer, sink);
                    }
                });
                self.budget.give_back(inbound.segment.size);
                return self.report_lost(link, error, sink);
            }
        };
        inbound.end_lending(&mut self.fabric);
        self.open(link, (peer, *handshake.remote()), socket, inbound, outbound);
        if let Some(rings) = self.rings.get(link).filter(|_| sent_frames) {
            rings.writer.mark_control();
        }
        // The peer may have notified us before we knew the link.
        self.rings.start_polling(link);
        self.links.connected(link, sink);
    }

    pub(super) fn is_connecting_to(&self, remote: &Address) -> bool {
        self.links.iter().any(|(_, state)| match state {
            State::Connecting(to) => to.handshake.remote().id() == remote.id(),
            _ => false,
        })
    }
}

/// For an accept, the peer's generation and its half of the link.
fn judge<F: Fabric>(
    to: &Connecting<F>,
    message: Letter<F::Memory>,
) -> Result<(u16, Result<Outbound<F>, Error>)> {
    let reply = message.greeting.filter(|_| to.sent_request);
    let Step::Accepted(word) = to.handshake.hear(&reply.ok_or(Caller::NOT_THE_PEER)?)? else {
        return Err(Caller::NOT_THE_PEER);
    };
    let outbound = message.enclosed.and_then(|all| Outbound::new(word, all));
    Ok((Terms::generation_in(word), outbound))
}
