//! The kernel of a modelled card. It connects pairs either way: as Linux does, or as illumos does.

use alloc::sync::Arc;

use tagwire_core::address::{RouteKind, Routes};
use tagwire_core::memory::{Span, try_arc};
use tagwire_core::rings::{Bus, CompletionMemory, Generation, Page};
use tagwire_core::{Address, Descriptor, Error, Result, error};

use super::Chassis;
use super::completion::CompletionQueue;
use super::pair::{Pair, State};
use super::transport::LARGEST_REQUEST;
use crate::mellanox::{Kernel, PairMemory};
use crate::rdma::path::{Fabric, Port, Steer, Transition};
use crate::rdma::{Access, PRIVATE_LEN, Registrar, Registration, Signal, Switchboard};

/// The attributes that InfiniBand requires for each of the two last states.
const TO_RECEIVE_MASK: u32 = 0x12_9181;
const TO_SEND_MASK: u32 = 0x01_2e01;

/// The [`Bus`] that leads to a modelled card.
pub struct ModelBus<C>(C);

impl<C: Chassis> Bus for ModelBus<C> {
    fn barrier(&self) {
        self.0.with(|card| card.barrier());
        tagwire_core::mmio::fence::to_device();
    }

    fn flush(&self) {
        self.0.with(|card| card.flush());
    }

    fn ring_word(&self, register: usize, word: u32) {
        self.0.with(|card| card.ring_word(register, word));
    }

    fn ring(&self, register: usize, words: [u32; 2]) {
        self.0.with(|card| card.ring(register, words));
    }

    fn combine(&self, offset: usize, words: impl ExactSizeIterator<Item = u64>) {
        let copy = words.flat_map(u64::to_ne_bytes).collect();
        self.0.with(|card| card.combine(offset, copy));
    }
}

/// The [`Kernel`] of the card in a chassis.
pub struct Model<C> {
    chassis: C,
    page: Arc<Page<ModelBus<C>>>,
    last_pair: u32,
}

impl<C: Chassis> Model<C> {
    /// Opens the card.
    pub fn new(chassis: C) -> Result<Self> {
        let (design, guid) = chassis.with(|card| (card.design, card.guid));
        Ok(Self {
            page: try_arc(Page::new(ModelBus(chassis.clone()), design.blueflame_len))?,
            chassis,
            // Cards number their pairs differently, so that using the peer's number shows.
            last_pair: guid as u32 & 0xff_ffff,
        })
    }
}

impl<C: Chassis> Registrar for Model<C> {
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        let lacks_write =
            access.contains(Access::REMOTE_WRITE) && !access.contains(Access::LOCAL_WRITE);
        if span.len == 0 || lacks_write {
            let len = span.len;
            return Err(error!(System, "cannot register {len} bytes for {access:?}"));
        }
        // SAFETY: the caller's promise.
        Ok(self
            .chassis
            .with(|card| unsafe { card.memory.register(span, access) }))
    }

    fn deregister(&mut self, registration: Registration) {
        self.chassis
            .with(|card| card.memory.deregister(registration));
    }

    fn largest_request(&self) -> usize {
        LARGEST_REQUEST
    }
}

impl<C: Chassis> Kernel for Model<C> {
    type Bus = ModelBus<C>;

    fn generation(&self) -> Generation {
        self.chassis.with(|card| card.design.generation)
    }

    fn page(&self) -> Arc<Page<Self::Bus>> {
        self.page.clone()
    }

    fn create_completion_queue(&mut self, entries: u32) -> Result<CompletionMemory> {
        self.add_completion_queue(entries)
    }

    fn add_completion_queue(&mut self, entries: u32) -> Result<CompletionMemory> {
        self.chassis.with(|card| {
            let (queue, memory) = CompletionQueue::new(card.design, card.queues.len(), entries)?;
            card.queues.push(queue);
            Ok(memory)
        })
    }

    fn create_pair(&mut self, depth: u32, send_stride: usize) -> Result<PairMemory> {
        self.chassis.with(|card| {
            let number = loop {
                self.last_pair = self.last_pair % 0xff_ffff + 1;
                if !card.pairs.contains_key(&self.last_pair) {
                    break self.last_pair;
                }
            };
            let (generation, queue) = (card.design.generation, card.queues.len().saturating_sub(1));
            let (pair, memory) = Pair::new(generation, number, queue, depth, send_stride)?;
            card.pairs.insert(number, pair);
            Ok(memory)
        })
    }

    fn destroy_pair(&mut self, pair: u32) {
        self.chassis.with(|card| card.pairs.remove(&pair));
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.chassis.descriptor()
    }

    fn take_event(&mut self) -> bool {
        self.next_event().is_some()
    }

    fn next_event(&mut self) -> Option<usize> {
        let take = |queue: &mut CompletionQueue| core::mem::take(&mut queue.event_waits);
        self.chassis
            .with(|card| card.queues.iter_mut().position(take))
    }

    fn failure(&mut self) -> Option<Error> {
        let violation = self.chassis.with(|card| card.violation())?;
        Some(error!(
            Protocol,
            "the card model has stopped, because {violation}"
        ))
    }
}

impl<C: Chassis> Steer for Model<C> {
    fn port(&self) -> Port {
        let guid = self.chassis.with(|card| card.guid);
        Port {
            fabric: Fabric::Model,
            number: 1,
            lid: 1,
            gid: (0xfe80 << 112 | u128::from(guid)).to_be_bytes(),
            gid_index: 0,
            pkey_index: 0,
            always_global: true,
            mtu: 4,
            reads: 16,
        }
    }

    fn modify_pair(&mut self, number: u32, change: &Transition) -> Result<()> {
        let refusal = || {
            error!(
                System,
                "queue pair {number:#x} cannot change so: {change:?}"
            )
        };
        self.chassis.with(|card| {
            let pair = card.pairs.get_mut(&number).ok_or_else(refusal)?;
            match (pair.state, change.state, change.mask.bits()) {
                (State::Init, 2, TO_RECEIVE_MASK) => {
                    pair.peer_card = u128::from_be_bytes(change.dgid) as u64;
                    (pair.peer_pair, pair.expected_sequence) = (change.dest_qpn, change.rq_psn);
                    pair.state = State::ReadyToReceive;
                }
                (State::ReadyToReceive, 3, TO_SEND_MASK) => {
                    (pair.next_sequence, pair.state) = (change.sq_psn, State::ReadyToSend);
                    let begun = pair.begin();
                    card.check(|_| begun);
                }
                _ => return Err(refusal()),
            }
            Ok(())
        })
    }
}

impl<C: Chassis> Switchboard for Model<C> {
    fn advertise(&mut self, routes: &mut Routes) {
        let guid = self.chassis.with(|card| card.guid);
        routes.push(RouteKind::MELLANOX, &guid.to_be_bytes());
    }

    fn listen(&mut self, local: &Address) -> Result<()> {
        self.chassis
            .with(|card| card.calls.service = Some(local.id()));
        Ok(())
    }

    fn dial(&mut self, pair: u32, remote: &Address, private: &[u8; PRIVATE_LEN]) -> Result<()> {
        let mut routes = remote.routes().of(RouteKind::MELLANOX);
        let guid = routes.find_map(|route| route.try_into().ok().map(u64::from_be_bytes));
        let guid = guid.ok_or_else(|| error!(Unreachable, "the peer has no such card model"))?;
        self.chassis
            .with(|card| card.dial(pair, guid, remote.id(), private));
        Ok(())
    }

    fn accept(&mut self, request: u64, pair: u32) -> Result<()> {
        self.chassis.with(|card| card.accept(request as u32, pair));
        Ok(())
    }

    fn reject(&mut self, request: u64) {
        self.chassis.with(|card| card.reject(request as u32));
    }

    fn hang_up(&mut self, pair: u32) {
        self.chassis.with(|card| card.disconnect(pair));
    }

    fn next_signal(&mut self) -> Option<Signal> {
        self.chassis.with(|card| card.calls.next_signal())
    }
}
