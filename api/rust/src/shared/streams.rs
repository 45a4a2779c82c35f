//! What a server waits for: messages, and news of its peers.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::{Pending, PendingWhole, SharedEndpoint};
use crate::{ErrorKind, Filter, FromMessage, Peer, PeerEvent, Result, Status};

/// The most messages that a stream fetches beside its first, each from another sender.
const MOST_OVERTAKING: usize = 64;

/// A stream of messages, each with its status. Dropping its `next` loses none: the stream keeps a
/// receive posted, and what that takes until it is polled again. Dropping the stream gives that back.
///
/// Each sender's messages come in order. One that stalls within a long message holds up no other.
///
/// A message that is no `M` gives an error, and the stream goes on. It ends when the endpoint
/// closes, or when the one peer that it listens to has closed or, after an error, is lost.
#[must_use = "a stream does nothing until it is polled"]
#[derive(Debug)]
pub struct Incoming<M> {
    shared: SharedEndpoint,
    source: Option<Peer>,
    filter: Filter,
    /// Receives from named senders, each of which has matched. They are given back before `first`,
    /// which may have a later message of the same sender.
    overtaking: Vec<(Peer, PendingWhole<M>)>,
    first: Option<PendingWhole<M>>,
    has_ended: bool,
}

impl<M: FromMessage> Incoming<M> {
    pub(super) fn new(shared: SharedEndpoint, source: Option<Peer>, filter: Filter) -> Self {
        Self {
            shared,
            source,
            filter,
            overtaking: Vec::new(),
            first: None,
            has_ended: false,
        }
    }

    /// The next message, or `None` at the end.
    pub async fn next(&mut self) -> Option<Result<(Status, M)>> {
        poll_fn(|task| Pin::new(&mut *self).poll_next(task)).await
    }

    fn poll_bytes(&mut self, task: &Context<'_>) -> Poll<Result<(Status, Vec<u8>)>> {
        let mut lost = Vec::new();
        loop {
            let has_ended = |it: &(Peer, PendingWhole<M>)| it.1.poll_end(task).is_ready();
            while let Some(place) = self.overtaking.iter().position(has_ended) {
                let (sender, mut receive) = self.overtaking.swap_remove(place);
                match receive.bytes() {
                    Err(error) if error.kind() != ErrorKind::OutOfMemory => lost.push(sender),
                    whole => return Poll::Ready(whole),
                }
            }
            if self.overtaking.is_empty() && self.first.is_none() {
                self.first = Some(self.shared.recv_whole(self.source, self.filter));
            }
            if self.is_first_due(task)
                && let Some(mut first) = self.first.take()
            {
                return Poll::Ready(first.bytes());
            }
            if self.source.is_some() || !self.overtake(&lost, task) {
                return Poll::Pending;
            }
        }
    }

    /// If the first receive loses its sender it takes another's message, which must wait its turn.
    fn is_first_due(&self, task: &Context<'_>) -> bool {
        let Some(first) = self
            .first
            .as_ref()
            .filter(|it| it.poll_end(task).is_ready())
        else {
            return false;
        };
        let op = first.id().filter(|_| !self.overtaking.is_empty());
        let sender = op.and_then(|op| self.shared.0.host.lock().raw().sender_of(op));
        !self.overtaking.iter().any(|it| Some(it.0) == sender)
    }

    /// Starts a receive for the oldest message whose sender has none under way, if there is one.
    fn overtake(&mut self, lost: &[Peer], task: &Context<'_>) -> bool {
        let mut state = self.shared.0.host.lock();
        state.look_on(task.waker());
        let first = (self.first.as_ref()).map(|it| state.raw().sender_of(it.id()?));
        // A receive that has not matched shows that no message waits.
        if first == Some(None) || self.overtaking.len() == MOST_OVERTAKING {
            return false;
        }
        let is_free = |sender: &Peer| {
            first != Some(Some(*sender))
                && !lost.contains(sender)
                && !self.overtaking.iter().any(|it| it.0 == *sender)
        };
        let Some(sender) = state.raw().senders(self.filter).find(is_free) else {
            return false;
        };
        let started = state.endpoint.start_whole(Some(sender), self.filter);
        drop(state);
        let receive = PendingWhole::new(Pending::new(self.shared.clone(), started));
        self.overtaking.push((sender, receive));
        true
    }
}

impl<M: FromMessage> Stream for Incoming<M> {
    type Item = Result<(Status, M)>;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.has_ended {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(this.poll_bytes(task)) {
            Ok(whole) => Some(Status::decode(whole)),
            Err(error) => {
                this.has_ended = error.kind() != ErrorKind::OutOfMemory;
                let is_orderly = matches!(error.kind(), ErrorKind::Closed | ErrorKind::Cancelled);
                (!is_orderly).then_some(Err(error))
            }
        })
    }
}

/// A stream of [`PeerEvent`]s, which ends when the endpoint closes. Dropping its `next` loses none.
#[must_use = "events pile up unless they are read"]
#[derive(Debug)]
pub struct PeerEvents(SharedEndpoint);

impl PeerEvents {
    pub(super) fn new(shared: SharedEndpoint) -> Self {
        Self(shared)
    }

    /// The next event, or `None` at the end.
    pub async fn next(&mut self) -> Option<PeerEvent> {
        poll_fn(|task| Pin::new(&mut *self).poll_next(task)).await
    }
}

impl Stream for PeerEvents {
    type Item = PeerEvent;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        let (mut state, waker) = (self.0.0.host.lock(), task.waker());
        if state.is_closing() {
            return Poll::Ready(None);
        }
        if let Some(event) = state.endpoint.next_event() {
            return Poll::Ready(Some(event));
        }
        let is_first = !state.has_tasks();
        if !state.listeners.iter().any(|it| it.will_wake(waker)) {
            state.listeners.push(waker.clone());
        }
        drop(state);
        // With no thread, the task itself must keep making progress.
        if self.0.serve_tasks(is_first).is_err() {
            self.0.with(|endpoint| endpoint.progress());
            waker.wake_by_ref();
        }
        Poll::Pending
    }
}
