//! Reliable connections between cards. Each request is one packet, and gets one answer.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use tagwire_core::memory::Span;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Card;
use super::completion::{CompletionQueue, Ending};
use super::pair::{FLUSHED, Pair, State};
use super::request::{Extent, READ, Request, SEND, SEND_IMMEDIATE, WRITE};
use super::violation::{Checked, Violation, require};
use crate::rdma::{Access, Registration};

/// The most bytes of a request. It is far less than a card's, which puts splitting to the test.
pub const LARGEST_REQUEST: usize = 256 << 10;

/// The kind of a packet that answers a request. A request's kind is its opcode.
const ANSWER: u8 = 0x80;

const LOCAL_LENGTH: u8 = 0x01;
const LOCAL_PROTECTION: u8 = 0x04;
const BAD_RESPONSE: u8 = 0x10;
const INVALID_REQUEST: u8 = 0x12;
const REMOTE_ACCESS: u8 = 0x13;
const REMOTE_OPERATION: u8 = 0x14;
const RETRIES: u8 = 0x15;
const NOT_READY: u8 = 0x16;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub from_card: u64,
    pub address: u64,
    pub from_pair: u32,
    pub to_pair: u32,
    pub sequence: u32,
    pub immediate: u32,
    pub key: u32,
    pub len: u32,
    pub kind: u8,
    /// In an answer, why the request failed, or 0.
    pub syndrome: u8,
    pub unused: [u8; 6],
}

/// The registered memory. The two keys of a registration differ, so that a mix-up shows.
#[derive(Default)]
pub(super) struct Memory {
    regions: BTreeMap<u32, (Span, Access)>,
    registered: u32,
}

const LOCAL_KEY: u32 = 0x1c;
const REMOTE_KEY: u32 = 0x2e;

impl Memory {
    pub fn len(&self) -> usize {
        self.regions.len()
    }

    /// # Safety
    /// `span` stays valid for `access` until `deregister`.
    pub unsafe fn register(&mut self, span: Span, access: Access) -> Registration {
        let index = loop {
            self.registered = self.registered % 0xff_fff0 + 1;
            if !self.regions.contains_key(&self.registered) {
                break self.registered;
            }
        };
        self.regions.insert(index, (span, access));
        Registration {
            handle: index.into(),
            local_key: index << 8 | LOCAL_KEY,
            remote_key: index << 8 | REMOTE_KEY,
        }
    }

    pub fn deregister(&mut self, registration: Registration) {
        self.regions.remove(&(registration.handle as u32));
    }

    fn find(&self, extent: &Extent, needed: Access) -> Option<Span> {
        let is_remote = needed.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        let &(span, access) = self.regions.get(&(extent.key >> 8))?;
        let offset = extent.address.checked_sub(span.start as usize as u64)?;
        let part = span.skip(offset.try_into().ok()?).take(extent.len as usize);
        let key = if is_remote { REMOTE_KEY } else { LOCAL_KEY };
        let is_allowed = extent.key & 0xff == key && access.contains(needed);
        (is_allowed && part.len == extent.len as usize).then_some(part)
    }

    fn gather(&self, extents: &[Extent], needed: Access) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        for extent in extents.iter().filter(|extent| extent.len > 0) {
            // SAFETY: registered memory is valid.
            bytes.extend_from_slice(unsafe { self.find(extent, needed)?.bytes() });
        }
        Some(bytes)
    }

    fn scatter(&self, extents: &[Extent], needed: Access, mut bytes: &[u8]) -> Result<(), u8> {
        for extent in extents.iter().filter(|extent| extent.len > 0) {
            let span = self.find(extent, needed).ok_or(LOCAL_PROTECTION)?;
            // SAFETY: memory that is registered for writing is valid for it.
            bytes = &bytes[unsafe { span.store(bytes) }..];
        }
        if bytes.is_empty() {
            Ok(())
        } else {
            Err(LOCAL_LENGTH)
        }
    }
}

/// A pair, with the parts of its card that it works on.
struct Working<'a> {
    pair: &'a mut Pair,
    queue: &'a mut CompletionQueue,
    memory: &'a Memory,
}

impl Card {
    fn working(&mut self, number: u32) -> Option<Working<'_>> {
        let pair = self.pairs.get_mut(&number)?;
        Some(Working {
            queue: self.queues.get_mut(pair.queue)?,
            pair,
            memory: &self.memory,
        })
    }

    pub(super) fn transmit(&mut self, to: u64, header: Header, bytes: &[u8]) {
        let from_card = self.guid;
        let header = Header {
            from_card,
            ..header
        };
        self.outbox
            .push_back((to, [header.as_bytes(), bytes].concat()));
    }

    /// Starts requests that the driver has announced.
    pub(super) fn run(&mut self, number: u32, requests: Vec<Request>) -> Checked {
        for request in requests {
            let Some(mut working) = self.working(number) else {
                break;
            };
            let to = working.pair.peer_card;
            if let Some((header, bytes)) = working.start(request)? {
                self.transmit(to, header, &bytes);
            }
        }
        Ok(())
    }

    /// Takes a packet from another card.
    pub fn receive(&mut self, packet: &[u8]) {
        let Ok((header, bytes)) = Header::read_from_prefix(packet) else {
            return;
        };
        let is_request = matches!(header.kind, SEND | SEND_IMMEDIATE | READ | WRITE);
        if !is_request && header.kind != ANSWER {
            return self.check(|card| card.take_call(header, bytes));
        }
        // A real card would ignore what is for no working pair, until the sender gave up.
        let mut answer = Err(RETRIES);
        self.check(|card| {
            let is_peer = |it: &Working<'_>| {
                (it.pair.peer_card, it.pair.peer_pair) == (header.from_card, header.from_pair)
                    && matches!(it.pair.state, State::ReadyToReceive | State::ReadyToSend)
            };
            match card.working(header.to_pair).filter(is_peer) {
                Some(mut working) if is_request => answer = working.serve(header, bytes)?,
                Some(mut working) => working.finish(header.syndrome, bytes)?,
                None => {}
            }
            Ok(())
        });
        if is_request {
            let reply = Header {
                kind: ANSWER,
                from_pair: header.to_pair,
                to_pair: header.from_pair,
                syndrome: answer.as_ref().err().copied().unwrap_or(0),
                ..Header::default()
            };
            self.transmit(header.from_card, reply, &answer.unwrap_or_default());
        }
    }

    /// Takes the news that packets for card `guid` were not delivered.
    pub fn unreachable(&mut self, guid: u64) {
        self.check(|card| {
            card.give_up_calls(guid);
            let waits = |pair: &&mut Pair| pair.peer_card == guid && !pair.running.is_empty();
            (card.pairs.values_mut().filter(waits)).try_for_each(|pair| {
                (card.queues.get_mut(pair.queue)).map_or(Ok(()), |queue| pair.fail(queue, RETRIES))
            })
        });
    }
}

impl Working<'_> {
    /// Returns the packet to send, unless the request fails here.
    fn start(&mut self, mut request: Request) -> Checked<Option<(Header, Vec<u8>)>> {
        let (pair, len) = (&mut *self.pair, request.len());
        let bytes = match request.opcode {
            _ if pair.state == State::Error => Err(FLUSHED),
            _ if len > LARGEST_REQUEST as u64 => Err(LOCAL_LENGTH),
            READ => Ok(Vec::new()),
            _ if request.extents.is_empty() => Ok(request.bytes.clone()),
            _ => self
                .memory
                .gather(&request.extents, Access::empty())
                .ok_or(LOCAL_PROTECTION),
        };
        let header = Header {
            kind: request.opcode,
            from_pair: pair.number,
            to_pair: pair.peer_pair,
            sequence: pair.next_sequence,
            immediate: request.immediate,
            address: request.remote.address,
            key: request.remote.key,
            len: len as u32,
            ..Header::default()
        };
        pair.next_sequence = (pair.next_sequence + 1) & 0xff_ffff;
        match bytes {
            Ok(bytes) => {
                if request.opcode != WRITE {
                    request.bytes.clone_from(&bytes);
                }
                pair.running.push_back(request);
                Ok(Some((header, bytes)))
            }
            Err(syndrome) => {
                pair.running.push_front(request);
                pair.fail(self.queue, syndrome).map(|()| None)
            }
        }
    }

    /// Does what a peer asks, and returns the bytes or the syndrome to answer with.
    fn serve(&mut self, header: Header, bytes: &[u8]) -> Checked<Result<Vec<u8>, u8>> {
        if header.sequence != self.pair.expected_sequence {
            return Ok(Err(RETRIES));
        }
        self.pair.expected_sequence = (header.sequence + 1) & 0xff_ffff;
        let Header {
            address, len, key, ..
        } = header;
        let remote = [Extent { address, len, key }];
        let answer = match header.kind {
            READ => self
                .memory
                .gather(&remote, Access::REMOTE_READ)
                .ok_or(REMOTE_ACCESS),
            WRITE => match self.memory.scatter(&remote, Access::REMOTE_WRITE, bytes) {
                Ok(()) => Ok(Vec::new()),
                Err(_) => Err(REMOTE_ACCESS),
            },
            _ => self.deliver(header, bytes)?.map(|()| Vec::new()),
        };
        if answer
            .as_ref()
            .is_err_and(|&syndrome| syndrome != NOT_READY)
        {
            self.pair.fail(self.queue, FLUSHED)?;
        }
        Ok(answer)
    }

    fn deliver(&mut self, header: Header, bytes: &[u8]) -> Checked<Result<(), u8>> {
        let Some(buffer) = self.pair.receive.take()? else {
            return Ok(Err(NOT_READY));
        };
        let stored = self
            .memory
            .scatter(&buffer.extents, Access::LOCAL_WRITE, bytes);
        let ending = match stored {
            Ok(()) => Ending::Received {
                len: bytes.len() as u32,
                immediate: (header.kind == SEND_IMMEDIATE).then_some(header.immediate),
            },
            Err(syndrome) => Ending::Failed {
                is_send: false,
                syndrome,
            },
        };
        self.queue.push(self.pair.number, buffer.name, ending)?;
        Ok(stored.map_err(|local| match local {
            LOCAL_LENGTH => INVALID_REQUEST,
            _ => REMOTE_OPERATION,
        }))
    }

    /// Takes the answer to the oldest running request.
    fn finish(&mut self, syndrome: u8, bytes: &[u8]) -> Checked {
        let Some(request) = self.pair.running.front() else {
            return Ok(());
        };
        let result = match request.opcode {
            _ if syndrome != 0 => Err(syndrome),
            READ if bytes.len() as u64 != request.len() => Err(BAD_RESPONSE),
            READ => self
                .memory
                .scatter(&request.extents, Access::LOCAL_WRITE, bytes),
            // Until now a card could have had to read the bytes again, in order to resend them.
            SEND | SEND_IMMEDIATE if !request.extents.is_empty() => {
                let now = self.memory.gather(&request.extents, Access::empty());
                require(
                    now.as_ref() == Some(&request.bytes),
                    Violation::BufferReused,
                )?;
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(syndrome) = result {
            return self.pair.fail(self.queue, syndrome);
        }
        if request.signalled {
            let opcode = request.opcode;
            self.queue
                .push(self.pair.number, request.name, Ending::Sent { opcode })?;
        }
        self.pair.running.pop_front();
        Ok(())
    }
}
