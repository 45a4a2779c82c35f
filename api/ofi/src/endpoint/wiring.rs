//! Binding and enabling: how an endpoint's queues, counters and vector reach its engine.

use std::sync::Arc;

use tagwire::raw::{CounterId, Queue, Reporting};
use tagwire_core::memory::try_arc;

use super::side::Reports;
use super::{Endpoint, Lease, Ties};
use crate::abi::*;
use crate::completion::{CompletionQueue, Counter, EventQueue};
use crate::domain::Domain;
use crate::error::{Errno, Result, only, refuse};
use crate::port::SharedPort;
use crate::vector::Vector;

const DIRECTIONS: [u64; 2] = [FI_SEND, FI_RECV];
/// What may be counted, in each direction: messages, reads and writes.
const EVENTS: [[u64; 3]; 2] = [
    [FI_SEND, FI_READ, FI_WRITE],
    [FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE],
];

/// What the application has bound to an endpoint.
#[derive(Clone, Default)]
pub struct Bindings {
    sides: [Bound; 2],
    vector: Option<Arc<Vector>>,
}

#[derive(Clone, Default)]
struct Bound {
    queue: Option<Arc<CompletionQueue>>,
    selective: bool,
    counters: [Option<Arc<Counter>>; 3],
}

impl Bound {
    fn has_same_queue(&self, other: &Self) -> bool {
        self.queue.as_ref().map(Arc::as_ptr) == other.queue.as_ref().map(Arc::as_ptr)
    }

    fn is_same(&self, other: &Self) -> bool {
        let counters = |bound: &Self| {
            bound
                .counters
                .each_ref()
                .map(|counter| counter.as_ref().map(Arc::as_ptr))
        };
        self.has_same_queue(other)
            && self.selective == other.selective
            && counters(self) == counters(other)
    }
}

/// One direction's bindings, in effect until this is dropped.
pub struct Wiring {
    bound: Bound,
    reports: Reports,
    /// Its receive context, if it is for receiving.
    context: Option<u16>,
    /// The other direction's, if both use one queue, whose entries then stay in order.
    owner: Option<Arc<Wiring>>,
    port: SharedPort,
}

impl Wiring {
    fn new(port: &SharedPort, bound: &Bound, other: Option<&Arc<Self>>) -> Result<Self> {
        let owner = other
            .filter(|other| other.bound.has_same_queue(bound))
            .cloned();
        let attach = |counter: &Option<Arc<Counter>>| -> Result<Option<CounterId>> {
            Ok(counter
                .as_ref()
                .map(|counter| port.borrow_mut().engine.attach(&counter.counts))
                .transpose()?)
        };
        let [messages, reads, writes] = bound.counters.each_ref().map(attach);
        let reports = Reports {
            implied: if bound.selective { 0 } else { FI_COMPLETION },
            messages: messages?,
            reads: reads?,
            writes: writes?,
            queue: match (&owner, &bound.queue) {
                (Some(owner), _) => owner.reports.queue,
                (None, Some(queue)) => queue.attach(port)?,
                (None, None) => Queue::NONE,
            },
        };
        Ok(Self {
            bound: bound.clone(),
            reports,
            context: None,
            owner,
            port: port.clone(),
        })
    }

    /// Has it hear what peers do to the regions through a receive context.
    fn for_receiving(mut self, context: u16, source_marks: u64) -> Result<Self> {
        let Reports {
            queue,
            reads,
            writes,
            ..
        } = self.reports;
        let label = (FI_RMA | FI_REMOTE_WRITE | source_marks) as u16;
        self.port.borrow_mut().engine.set_reporting(
            context,
            Reporting {
                queue,
                label,
                reads,
                writes,
            },
        )?;
        self.context = Some(context);
        Ok(self)
    }
}

impl Drop for Wiring {
    fn drop(&mut self) {
        if let Some(context) = self.context {
            let unheard = Reporting {
                queue: Queue::NONE,
                ..Reporting::default()
            };
            // Its place in the engine's table exists, so this cannot fail.
            let _ = self
                .port
                .borrow_mut()
                .engine
                .set_reporting(context, unheard);
        }
        if let (None, Some(queue)) = (&self.owner, &self.bound.queue) {
            queue.detach(&self.port, self.reports.queue);
        }
    }
}

/// Fills a place that takes one object.
fn bind_once<T>(place: &mut Option<Arc<T>>, object: Arc<T>) -> Result {
    match Arc::ptr_eq(place.get_or_insert_with(|| object.clone()), &object) {
        true => Ok(()),
        false => Err(refuse!(
            FI_EINVAL,
            "another object of that kind is bound there already"
        )),
    }
}

impl Endpoint {
    pub(super) fn bind_to(&self, other: Object, flags: u64) -> Result {
        let ties = &mut *self.ties.borrow_mut();
        let ours = |domain: &Arc<Domain>| {
            Arc::ptr_eq(domain, &self.domain)
                .then_some(())
                .ok_or(Errno(FI_EDOMAIN))
        };
        if self.port.get().is_some() {
            return Err(refuse!(FI_EOPBADSTATE, "the endpoint is enabled already"));
        } else if let Some(vector) = other.downcast::<Vector>() {
            ours(&vector.domain)?;
            bind_once(&mut ties.bindings.vector, vector.share())?;
            ties.pass_vector_on()?;
        } else if let Some(queue) = other.downcast::<CompletionQueue>() {
            ours(&queue.domain)?;
            only(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
            for (bound, _) in ties
                .bindings
                .sides
                .iter_mut()
                .zip(DIRECTIONS)
                .filter(|side| flags & side.1 != 0)
            {
                bind_once(&mut bound.queue, queue.share())?;
                bound.selective = flags & FI_SELECTIVE_COMPLETION != 0;
            }
        } else if let Some(counter) = other.downcast::<Counter>() {
            ours(&counter.domain)?;
            only(flags, EVENTS.as_flattened().iter().sum())?;
            let places = ties
                .bindings
                .sides
                .iter_mut()
                .flat_map(|bound| &mut bound.counters);
            for (place, _) in places
                .zip(EVENTS.as_flattened())
                .filter(|place| flags & place.1 != 0)
            {
                bind_once(place, counter.share())?;
            }
        } else if let Some(context) = other.downcast::<Self>() {
            ours(&context.domain)?;
            match context.head.fid.fclass {
                FI_CLASS_STX_CTX => bind_once(&mut ties.parent, context.share())?,
                FI_CLASS_SRX_CTX => ties.join(context)?,
                _ => {
                    return Err(refuse!(
                        FI_EINVAL,
                        "only a shared context binds to an endpoint"
                    ));
                }
            }
        } else {
            other.expect::<EventQueue>()?;
        }
        Ok(())
    }

    pub(super) fn enable(&self) -> Result {
        let class = self.head.fid.fclass;
        if self.port.get().is_some()
            || [FI_CLASS_SEP, FI_CLASS_STX_CTX, FI_CLASS_SRX_CTX].contains(&class)
        {
            return Ok(());
        }
        let ties = &mut *self.ties.borrow_mut();
        let lease = ties
            .lease
            .clone()
            .ok_or_else(|| refuse!(FI_EOPBADSTATE, "no shared receive context is bound"))?;
        if class == FI_CLASS_EP && ties.bindings.vector.is_none() {
            return Err(refuse!(FI_ENOAV, "no address vector is bound"));
        }
        let (port, [transmit, receive]) = (&lease.port, &ties.bindings.sides);
        let mut wiring = [None, None];
        if let Some(shared) = &ties.shared_receive {
            wiring[1] = Some(shared.share_wiring(port, receive)?);
        } else if class != FI_CLASS_TX_CTX {
            wiring[1] = Some(self.wire_receiving(port, receive)?);
        }
        if class != FI_CLASS_RX_CTX {
            wiring[0] = Some(try_arc(Wiring::new(port, transmit, wiring[1].as_ref())?)?);
        }
        for (side, wiring) in [&self.transmit, &self.receive].into_iter().zip(&wiring) {
            side.set_reports(
                wiring
                    .as_ref()
                    .map_or(Reports::NONE, |wiring| wiring.reports),
            );
        }
        ties.wiring = wiring;
        self.port.get_or_init(|| port.clone());
        Ok(())
    }

    fn wire_receiving(&self, port: &SharedPort, bound: &Bound) -> Result<Arc<Wiring>> {
        Ok(try_arc(
            Wiring::new(port, bound, None)?.for_receiving(self.index, self.source_marks)?,
        )?)
    }

    /// The first endpoint that is enabled on this shared receive context enables it too.
    fn share_wiring(&self, port: &SharedPort, bound: &Bound) -> Result<Arc<Wiring>> {
        let ties = &mut *self.ties.borrow_mut();
        match ties.members.1.upgrade() {
            Some(wiring) if wiring.bound.is_same(bound) => Ok(wiring),
            Some(_) => Err(refuse!(
                FI_EINVAL,
                "endpoints that share a receive context must share its queue and counters"
            )),
            None => {
                let wiring = self.wire_receiving(port, bound)?;
                ties.members.1 = Arc::downgrade(&wiring);
                self.receive.set_reports(wiring.reports);
                self.port.get_or_init(|| port.clone());
                Ok(wiring)
            }
        }
    }

    /// Where the completions of its receives go.
    pub fn receive_queue(&self) -> Result<Arc<CompletionQueue>> {
        let ties = self.ties.borrow();
        let wiring = ties.wiring[1].clone().or_else(|| ties.members.1.upgrade());
        wiring
            .and_then(|wiring| wiring.bound.queue.clone())
            .ok_or(Errno(FI_ENOCQ))
    }
}

impl Ties {
    fn pass_vector_on(&self) -> Result {
        match (&self.lease, &self.bindings.vector) {
            (Some(lease), Some(vector)) => {
                bind_once(&mut lease.port.borrow_mut().vector, vector.clone())
            }
            _ => Ok(()),
        }
    }

    /// Takes the port of a shared receive context, which its first endpoint opens.
    fn join(&mut self, shared: Handle<Endpoint>) -> Result {
        let place = self
            .place
            .ok_or_else(|| refuse!(FI_EINVAL, "rx_ctx_cnt is not FI_SHARED_CONTEXT"))?;
        let members = &mut shared.ties.borrow_mut().members;
        let lease = match members.0.upgrade() {
            Some(lease) => lease.publish(place).map(|()| lease)?,
            None if shared.port.get().is_none() => Lease::open(&shared.domain, place)?,
            None => {
                return Err(refuse!(
                    FI_EOPBADSTATE,
                    "the shared context ended with its last endpoint"
                ));
            }
        };
        members.0 = Arc::downgrade(&lease);
        (self.place, self.lease, self.shared_receive) = (None, Some(lease), Some(shared.share()));
        self.pass_vector_on()
    }
}
