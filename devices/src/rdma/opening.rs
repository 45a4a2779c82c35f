//! How a link opens: the connector joins two queue pairs, and greetings then cross them.

use alloc::boxed::Box;

use tagwire_core::device::{Flow, Link, Sink};
use tagwire_core::handshake::{Answer, Greeting, Progress, Refusal};
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Address, Error, Instant, Peer, Result, error};

use super::channel::{Channel, Kind};
use super::links::State;
use super::settings::LINKS;
use super::{Adapter, Connector, Event, Rdma};

/// The most news of the connector that one tick takes.
const EVENTS_PER_TICK: usize = 64;

impl<A: Adapter, C: Connector<A>> Rdma<A, C> {
    fn local(&self) -> Result<Address> {
        (self.local).ok_or_else(|| error!(Invalid, "{} has not been started", self.name))
    }

    /// Adds a link, and returns it with the number of its queue pair.
    fn add_link(&mut self, state: State) -> Result<(Link, u32)> {
        let budget = self.tuning.links;
        if self.departed > 0 {
            self.refill();
        }
        if self.links.all.len() as u32 + self.departed >= budget {
            let name = LINKS.name;
            return Err(error!(
                Exhausted,
                "all {budget} queue pairs are in use; raise {name}"
            ));
        }
        let make = || Channel::new(&mut self.card, &self.tuning);
        let link = self.links.add(state, make)?;
        Ok((link, self.links.all[link].channel.number()))
    }

    pub(super) fn call(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        let (nonce, slot_size) = (self.platform.random()?, self.tuning.slot_size as u64);
        let request = Greeting::request(&self.local()?, remote, nonce, slot_size);
        let (link, pair) = self.add_link(State::Calling {
            peer,
            remote: *remote,
            request,
        })?;
        self.links.all[link].unsent = Some(request);
        let now = self.platform.now();
        let dialled = self.connector.dial(&mut self.card, now, pair, remote);
        dialled.map(|()| link).inspect_err(|_| self.release(link))
    }

    pub(super) fn take_calls(&mut self, now: Instant, sink: &mut dyn Sink) {
        for _ in 0..EVENTS_PER_TICK {
            match self.connector.next_event(&mut self.card, now) {
                None => break,
                Some(Event::Called(call)) => {
                    if let Err(error) = self.pick_up(call, now) {
                        log::warn!("{} turned a peer down: {error}", self.name);
                    }
                }
                Some(Event::Connected(pair)) => {
                    if let Some(link) = self.links.of_pair(pair) {
                        self.links.all[link].connected = true;
                        self.settle(link);
                    }
                }
                Some(Event::Ended(pair, error)) => self.ended(pair, error, sink),
            }
        }
    }

    fn pick_up(&mut self, call: u64, now: Instant) -> Result<()> {
        let until = now + self.tuning.silence;
        let (link, pair) = self.add_link(State::Answering { until }).inspect_err(|_| {
            (self.connector).refuse(&mut self.card, now, call, Refusal::Exhausted);
        })?;
        let accepted = self.connector.accept(&mut self.card, now, call, pair);
        accepted.inspect_err(|_| self.release(link))
    }

    fn ended(&mut self, pair: u32, error: Error, sink: &mut dyn Sink) {
        let Some(link) = self.links.of_pair(pair) else {
            return;
        };
        let entry = &mut self.links.all[link];
        match entry.state {
            // The news may have overtaken messages. The card tells it again, in order.
            State::Calling { .. } | State::Open(_) if entry.connected => {
                entry.channel.probe(&mut self.card);
            }
            State::Leaving { .. } if entry.connected => {}
            _ => self.fail(link, error, sink),
        }
    }

    /// Takes a message on a link that is not open.
    #[cold]
    pub(super) fn hear(
        &mut self,
        link: Link,
        len: u32,
        immediate: u32,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let (local, now) = (self.local()?, self.platform.now());
        let entry = &mut self.links.all[link];
        let read = |kind, bytes: &[u8]| (kind, Greeting::parse(bytes));
        let heard = (entry.channel).receive(&mut self.card, len, immediate, read)?;
        match (heard, &entry.state) {
            ((Kind::Goodbye, _), _) => return Err(error!(Closed, "the peer gave the link up")),
            (_, State::Leaving { .. }) => return Ok(()),
            (
                (Kind::Greeting, Some(reply)),
                State::Calling {
                    peer,
                    remote,
                    request,
                },
            ) => match request.advance(remote, &reply) {
                Progress::Send(next) => entry.unsent = Some(next),
                Progress::Accepted(slot_size) => {
                    entry.channel.agree(slot_size);
                    sink.connected(*peer, link);
                    entry.state = State::Open(*peer);
                }
                Progress::Refused(error) => return Err(error),
                Progress::Ignore => return Err(error!(Protocol, "the greeting is forged")),
            },
            ((Kind::Greeting, Some(call)), _) => match call.answer(&local, now) {
                Answer::Reply(reply) => entry.unsent = Some(reply),
                Answer::Proved => match sink.accept(link, call.caller()) {
                    Ok(peer) => {
                        entry.channel.agree(call.word());
                        entry.unsent = Some(call.accept(&local, self.tuning.slot_size as u64));
                        entry.state = State::Open(peer);
                    }
                    Err(refusal) => {
                        entry.unsent = Some(call.refuse(refusal));
                        entry.state = State::Leaving { said: true };
                    }
                },
                Answer::Ignore => return Err(error!(Protocol, "the greeting is out of turn")),
            },
            _ => return Err(error!(Protocol, "the peer sent bytes before its greeting")),
        }
        if let State::Open(_) = entry.state {
            self.connector.opened(now, entry.channel.number());
        }
        Ok(())
    }
}

/// The sink of a device whose links are all leaving, and so report nothing.
pub(super) struct Deaf;

impl Sink for Deaf {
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
