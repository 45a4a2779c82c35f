//! A kernel's connection manager, as illumos has one: request, reply, ready, and disconnect.

use alloc::collections::VecDeque;

use tagwire_core::error;

use super::Card;
use super::pair::{FLUSHED, State};
use super::transport::Header;
use super::violation::Checked;
use crate::rdma::{PRIVATE_LEN, Signal};

const REQUEST: u8 = 0x90;
const REPLY: u8 = 0x91;
const READY: u8 = 0x92;
const REJECT: u8 = 0x93;
const NO_SERVICE: u8 = 0x94;
const DISCONNECT: u8 = 0x95;

#[derive(Default)]
pub(super) struct Calls {
    /// The service that is listened to.
    pub service: Option<u64>,
    /// News for the driver, with the calling card of each request.
    signals: VecDeque<(Signal, u64)>,
    /// The card behind the request that was reported last.
    caller: u64,
}

impl Calls {
    pub fn has_signal(&self) -> bool {
        !self.signals.is_empty()
    }

    pub fn next_signal(&mut self) -> Option<Signal> {
        let signal;
        (signal, self.caller) = self.signals.pop_front()?;
        Some(signal)
    }

    fn push(&mut self, signal: Signal) {
        self.signals.push_back((signal, 0));
    }
}

fn message(kind: u8, from_pair: u32, to_pair: u32) -> Header {
    Header {
        kind,
        from_pair,
        to_pair,
        ..Header::default()
    }
}

impl Card {
    pub(super) fn dial(&mut self, number: u32, card: u64, service: u64, private: &[u8]) {
        if let Some(pair) = self.pairs.get_mut(&number) {
            pair.peer_card = card;
            let begun = pair.begin();
            self.check(|_| begun);
            let request = Header {
                address: service,
                ..message(REQUEST, number, 0)
            };
            self.transmit(card, request, private);
        }
    }

    /// A request goes by the number of the caller's pair.
    pub(super) fn accept(&mut self, request: u32, number: u32) {
        if let Some(pair) = self.pairs.get_mut(&number) {
            (pair.peer_card, pair.peer_pair) = (self.calls.caller, request);
            pair.state = State::ReadyToReceive;
            let begun = pair.begin();
            self.check(|_| begun);
            self.transmit(self.calls.caller, message(REPLY, number, request), &[]);
        }
    }

    pub(super) fn reject(&mut self, request: u32) {
        self.transmit(self.calls.caller, message(REJECT, 0, request), &[]);
    }

    pub(super) fn disconnect(&mut self, number: u32) {
        if let Some(pair) = self.pairs.get(&number).filter(|pair| pair.peer_pair != 0) {
            self.transmit(
                pair.peer_card,
                message(DISCONNECT, number, pair.peer_pair),
                &[],
            );
        }
    }

    pub(super) fn give_up_calls(&mut self, card: u64) {
        for pair in self.pairs.values() {
            if pair.peer_card == card && !pair.may_send() && self.calls.service.is_some() {
                let error = error!(Unreachable, "card {card:016x} does not answer");
                self.calls.push(Signal::Ended(pair.number, error));
            }
        }
    }

    pub(super) fn take_call(&mut self, header: Header, bytes: &[u8]) -> Checked {
        let (card, theirs, ours) = (header.from_card, header.from_pair, header.to_pair);
        let pair = self.pairs.get_mut(&ours).filter(|it| it.peer_card == card);
        let (signal, reply) = match (header.kind, pair) {
            (REQUEST, _) => match <[u8; PRIVATE_LEN]>::try_from(bytes) {
                Ok(private) if self.calls.service == Some(header.address) => {
                    (Some(Signal::Request(theirs.into(), private)), None)
                }
                _ => (None, Some(NO_SERVICE)),
            },
            (REPLY, Some(pair)) if pair.state == State::Init => {
                (pair.peer_pair, pair.state) = (theirs, State::ReadyToSend);
                (Some(Signal::Established(ours)), Some(READY))
            }
            (REPLY, _) => (None, Some(DISCONNECT)),
            (READY, Some(pair)) if pair.state == State::ReadyToReceive => {
                pair.state = State::ReadyToSend;
                (Some(Signal::Established(ours)), None)
            }
            (REJECT, Some(_)) => (Some(Signal::Rejected(ours)), None),
            (NO_SERVICE, Some(_)) => {
                let error = error!(Unreachable, "another endpoint answers at card {card:016x}");
                (Some(Signal::Ended(ours, error)), None)
            }
            (DISCONNECT, Some(pair)) => {
                if let Some(queue) = self.queues.get_mut(pair.queue) {
                    pair.fail(queue, FLUSHED)?;
                }
                (
                    Some(Signal::Ended(ours, error!(PeerLost, "the peer hung up"))),
                    None,
                )
            }
            _ => (None, None),
        };
        self.calls
            .signals
            .extend(signal.map(|signal| (signal, card)));
        if let Some(kind) = reply {
            self.transmit(card, message(kind, ours, theirs), &[]);
        }
        Ok(())
    }
}
