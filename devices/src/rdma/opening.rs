//! How a link opens: the connector joins two queue pairs, and greetings then cross them.

use alloc::boxed::Box;

use tagwire_core::device::{Flow, Link, Sink};
use tagwire_core::handshake::{Callee, Caller, Greeting, Refusal, Step, Verdict};
use tagwire_core::link::Silence;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Address, Error, Instant, Peer, Result, error};

use super::channel::{Arrival, Channel, Kind};
use super::links::State;
use super::note::Note;
use super::settings::LINKS;
use super::{Adapter, Connector, Event, Rdma};

/// The most news of the connector that one tick takes.
const EVENTS_PER_TICK: usize = 64;

impl<A: Adapter, C: Connector<A>> Rdma<A, C> {
    fn local(&self) -> Result<Address> {
        (self.local).ok_or_else(|| error!(Invalid, "{} has not been started", self.name))
    }

    /// Adds a link, and returns it with the number of its queue pair.
    fn add_link(
        &mut self,
        peer: Option<Peer>,
        state: State,
        may_share: bool,
    ) -> Result<(Link, u32)> {
        let card = &mut self.cards[0];
        let can_share = card.abilities.shared_slots > 0;
        let budget = match self.tuning.chosen_links {
            None if card.abilities.grows => u32::MAX,
            _ => self.tuning.links(),
        };
        if self.departed > 0 && !card.refill() {
            self.departed = 0;
        }
        if self.links.table.len() as u32 + self.departed >= budget {
            let name = LINKS.name;
            return Err(error!(
                Exhausted,
                "all {budget} queue pairs are in use; raise {name}"
            ));
        }
        let make = || Channel::new(card, &self.tuning, can_share && may_share);
        let link = self.links.add(peer, state, make)?;
        Ok((link, self.links.table[link].channel.number()))
    }

    pub(super) fn dial(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        let (nonce, slot_size) = (self.platform.random()?, self.tuning.slot_size as u64);
        let caller = Caller::new(&self.local()?, remote, nonce, slot_size);
        let request = *caller.request();
        let (link, pair) = self.add_link(Some(peer), State::Connecting(caller), true)?;
        self.links.table[link].unsent = Some(request);
        let now = self.platform.now();
        let dialled = self
            .connector
            .dial(&mut self.cards[0].adapter, now, pair, remote);
        dialled.map(|()| link).inspect_err(|_| self.release(link))
    }

    pub(super) fn take_calls(&mut self, now: Instant, sink: &mut dyn Sink) {
        for _ in 0..EVENTS_PER_TICK {
            match self.connector.next_event(&mut self.cards[0].adapter, now) {
                None => break,
                Some(Event::Called(call)) => {
                    if let Err(error) = self.accept_call(call, now) {
                        tagwire_core::warn!("{} turned a peer down: {error}", self.name);
                    }
                }
                Some(Event::Connected(pair)) => self.connected(pair, now, sink),
                Some(Event::Ended(pair, error)) => self.ended(pair, error, sink),
            }
        }
    }

    fn connected(&mut self, pair: u32, now: Instant, sink: &mut dyn Sink) {
        let Some(link) = self.links.of_pair(0, pair) else {
            return;
        };
        let entry = &mut self.links.table[link];
        match &entry.state {
            State::Connecting(caller)
                if entry.channel.shares() && !self.connector.peer_is_patient() =>
            {
                let remote = *caller.remote();
                if let Err(error) = self.dial_with_own_buffers(link, &remote, now) {
                    self.fail(link, error, sink);
                }
            }
            _ => {
                entry.connected = true;
                self.settle(link);
            }
        }
    }

    /// Starts again with another pair. The first release counts on a buffer for each of its credits.
    fn dial_with_own_buffers(&mut self, link: Link, remote: &Address, now: Instant) -> Result<()> {
        self.links.reserve_pair()?;
        let card = &mut self.cards[0];
        let channel = Channel::new(card, &self.tuning, false)?;
        let pair = channel.number();
        let old = core::mem::replace(&mut self.links.table[link].channel, channel);
        self.links.remove_pair(0, old.number());
        self.links.add_pair(0, pair, link);
        self.connector.hang_up(&mut card.adapter, now, old.number());
        old.destroy(card, &mut self.pools.send);
        self.connector.dial(&mut card.adapter, now, pair, remote)
    }

    fn accept_call(&mut self, call: u64, now: Instant) -> Result<()> {
        let state = State::Accepting(Callee::default(), Silence::new(now));
        let may_share = self.connector.peer_is_patient();
        let (link, pair) = self.add_link(None, state, may_share).inspect_err(|_| {
            (self.connector).refuse(&mut self.cards[0].adapter, now, call, Refusal::Exhausted);
        })?;
        let accepted = self
            .connector
            .accept(&mut self.cards[0].adapter, now, call, pair);
        accepted.inspect_err(|_| self.release(link))
    }

    fn ended(&mut self, pair: u32, error: Error, sink: &mut dyn Sink) {
        let link = self.links.of_pair(0, pair);
        let Some(link) = link.filter(|link| !self.links.table.is_lost(*link)) else {
            return;
        };
        let entry = &mut self.links.table[link];
        match entry.state {
            // The news may have overtaken messages. The card tells it again, in order.
            State::Connecting(_) | State::Open if entry.connected => {
                entry.channel.probe(&mut self.cards[0], &self.pools);
            }
            State::Closing { .. } if entry.connected => {}
            _ => self.fail(link, error, sink),
        }
    }

    /// Takes a message on a link that is not open.
    #[cold]
    pub(super) fn hear(&mut self, link: Link, arrival: Arrival, sink: &mut dyn Sink) -> Result<()> {
        let (local, now) = (self.local()?, self.platform.now());
        let entry = &mut self.links.table[link];
        let read = |kind, bytes: &[u8]| (kind, Greeting::parse(bytes), bytes.len());
        let heard = (entry.channel).receive(&mut self.cards[0], &self.pools, arrival, read)?;
        match (heard, &mut entry.state) {
            ((Kind::Goodbye, ..), _) => return Err(error!(Closed, "the peer gave the link up")),
            (_, State::Closing { .. }) | ((Kind::Bytes, _, 0), _) => {}
            ((Kind::Greeting, Some(reply), _), State::Connecting(caller)) => {
                match caller.hear(&reply)? {
                    Step::Prove(proof) => entry.unsent = Some(proof),
                    Step::Accepted(slot_size) => {
                        self.open(link, slot_size, now);
                        self.links.table.connected(link, sink);
                    }
                }
            }
            ((Kind::Greeting, Some(greeting), _), State::Accepting(callee, _)) => {
                let reply = match callee.hear(&local, &greeting, now)? {
                    Verdict::Challenge(reply) | Verdict::Refuse(reply) => reply,
                    Verdict::Proved => self.admit(link, &greeting, &local, now, sink),
                };
                self.links.table[link].unsent = Some(reply);
            }
            _ => return Err(error!(Protocol, "the peer sent bytes before its greeting")),
        }
        Ok(())
    }

    /// Asks the endpoint about a caller, and returns the answer to its `proof`.
    fn admit(
        &mut self,
        link: Link,
        proof: &Greeting,
        local: &Address,
        now: Instant,
        sink: &mut dyn Sink,
    ) -> Greeting {
        if let Err(refusal) = self.links.table.accept(link, proof.caller(), sink) {
            // The refusal is our last message.
            self.links.table[link].state = State::Closing { said_goodbye: true };
            return proof.refuse(refusal);
        }
        self.open(link, proof.word(), now);
        proof.accept(local, self.tuning.slot_size as u64)
    }

    /// `slot_size` is that of the peer's buffers.
    fn open(&mut self, link: Link, slot_size: u64, now: Instant) {
        let entry = &mut self.links.table[link];
        entry.channel.agree(slot_size, self.tuning.slot_size);
        if entry.channel.peer_needs_spot()
            && let Ok(spot) = self.pools.spot(&mut self.cards[0].adapter)
        {
            entry.tell(Note::Spot(spot));
        }
        entry.state = State::Open;
        self.connector.opened(now, entry.channel.number());
    }
}

/// The sink of a device whose links are all closing, and so report nothing.
pub(super) struct NoEndpoint;

impl Sink for NoEndpoint {
    fn accept(&mut self, _: Link, _: &Address) -> Result<Peer, Refusal> {
        Err(Refusal::Closing)
    }

    fn connected(&mut self, _: Peer, _: Link) {}

    fn lost(&mut self, _: Peer, _: Link, _: Error) {}

    fn receive(&mut self, _: Peer, _: &[u8]) -> Flow {
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    fn transferred(&mut self, _: u64, _: bool) {}

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {}
}
