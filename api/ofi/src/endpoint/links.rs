//! How the queue and the counters of one direction reach an endpoint's engine.

use std::sync::Arc;

use tagwire::raw::memory::try_arc;
use tagwire::raw::{CounterId, Queue, Reporting};

use super::posting::Reports;
use crate::abi::*;
use crate::completion::counter::Counter;
use crate::completion::queue::CompletionQueue;
use crate::port::state::SharedPort;

/// What the application has bound to one direction.
#[derive(Clone, Default)]
pub struct Bound {
    pub queue: Option<Arc<CompletionQueue>>,
    pub selective: bool,
    /// For messages, reads and writes.
    pub counters: [Option<Arc<Counter>>; 3],
}

impl PartialEq for Bound {
    fn eq(&self, other: &Self) -> bool {
        let pointers = |bound: &Self| {
            let counters = bound.counters.each_ref();
            let counters = counters.map(|counter| counter.as_ref().map(Arc::as_ptr));
            (
                bound.queue.as_ref().map(Arc::as_ptr),
                bound.selective,
                counters,
            )
        };
        pointers(self) == pointers(other)
    }
}

/// One direction's bindings, in effect until this is dropped.
pub struct Links {
    pub bound: Bound,
    remote: Option<Arc<RemoteLink>>,
    queue: Option<Arc<QueueLink>>,
    counters: [Option<CounterLink>; 3],
}

impl Links {
    /// Shares the feed of any of `others` that has the same queue, so that its entries stay in
    /// order, and so that a later binding leaves pending operations alone.
    pub fn new(port: &SharedPort, bound: &Bound, others: [Option<&Self>; 2]) -> Result<Self> {
        let attach = |queue: &Arc<CompletionQueue>| {
            let mut links = others.iter().flatten().flat_map(|other| &other.queue);
            let shared = links.find(|link| Arc::ptr_eq(&link.reader, queue));
            shared
                .cloned()
                .map_or_else(|| QueueLink::new(port, queue), Ok)
        };
        let [messages, reads, writes] = bound.counters.each_ref().map(|counter| {
            counter
                .as_ref()
                .map(|counter| CounterLink::new(port, counter))
                .transpose()
        });
        Ok(Self {
            bound: bound.clone(),
            remote: None,
            queue: bound.queue.as_ref().map(attach).transpose()?,
            counters: [messages?, reads?, writes?],
        })
    }

    /// The links of a receive context, which also hear what peers do to the regions through it.
    /// They take over from `earlier`.
    pub fn receiving(
        port: &SharedPort,
        bound: &Bound,
        [earlier, transmit]: [Option<&Self>; 2],
        context: u16,
        source_marks: u16,
    ) -> Result<Self> {
        let mut links = Self::new(port, bound, [earlier, transmit])?;
        links.remote = Some(match earlier.and_then(|earlier| earlier.remote.clone()) {
            Some(remote) => remote,
            None => try_arc(RemoteLink {
                port: port.clone(),
                context,
            })?,
        });
        let Reports {
            queue,
            reads,
            writes,
            ..
        } = links.reports();
        let label = (FI_RMA | FI_REMOTE_WRITE) as u16 | source_marks;
        let reporting = Reporting {
            queue,
            label,
            reads,
            writes,
        };
        port.lock().engine.set_reporting(context, reporting)?;
        Ok(links)
    }

    pub fn reports(&self) -> Reports {
        let [messages, reads, writes] =
            self.counters.each_ref().map(|link| Some(link.as_ref()?.id));
        Reports {
            queue: self.queue.as_ref().map_or(Queue::NONE, |link| link.queue),
            feed: self.queue.as_ref().map(|link| link.feed),
            implied: if self.bound.selective {
                0
            } else {
                FI_COMPLETION
            },
            messages,
            reads,
            writes,
        }
    }
}

struct QueueLink {
    reader: Arc<CompletionQueue>,
    port: SharedPort,
    feed: usize,
    queue: Queue,
}

impl QueueLink {
    fn new(port: &SharedPort, reader: &Arc<CompletionQueue>) -> Result<Arc<Self>> {
        let (feed, queue) = reader.attach(port)?;
        let (reader, port) = (reader.clone(), port.clone());
        Ok(try_arc(Self {
            reader,
            port,
            feed,
            queue,
        })?)
    }
}

impl Drop for QueueLink {
    fn drop(&mut self) {
        self.reader.detach(&self.port, self.feed);
    }
}

struct CounterLink {
    counter: Arc<Counter>,
    port: SharedPort,
    id: CounterId,
}

impl CounterLink {
    fn new(port: &SharedPort, counter: &Arc<Counter>) -> Result<Self> {
        let id = port.lock().engine.attach(&counter.counts)?;
        counter.ports.add(port)?;
        counter.wait.wake();
        let (counter, port) = (counter.clone(), port.clone());
        Ok(Self { counter, port, id })
    }
}

impl Drop for CounterLink {
    fn drop(&mut self) {
        self.counter.ports.remove(&self.port);
        self.counter.wait.wake();
    }
}

/// Stops the reports of a receive context when it is dropped.
struct RemoteLink {
    port: SharedPort,
    context: u16,
}

impl Drop for RemoteLink {
    fn drop(&mut self) {
        let unheard = Reporting {
            queue: Queue::NONE,
            ..Reporting::default()
        };
        // This fails only if the context never had a place in the engine's table.
        let _ = self.port.lock().engine.set_reporting(self.context, unheard);
    }
}
