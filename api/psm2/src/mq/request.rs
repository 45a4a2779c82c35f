//! Requests, and how the engine's completions reach them.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use tagwire::raw::memory::try_box;
use tagwire::raw::{Completion, Post, Queue, Span};
use tagwire::{ErrorKind, Peer, Tag};

use super::statistics::Tally;
use super::words_of;
use crate::abi::*;
use crate::endpoint::Open;
use crate::error::{Outcome, code_of, tell};
use crate::{Endpoint, Epaddr};

/// How many receives one progress ends with no entry in the queue.
const MOST_FRESH: usize = 16;

/// The context of a send that completed when it was copied. Only its failure is heard of.
pub(super) const NO_REQUEST: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Free,
    Sending,
    Receiving,
    /// A probe took its message out of matching.
    Claimed,
    /// On the list of completed requests.
    Done,
    /// Off that list, until the program gives it back.
    Dequeued,
}

/// What `psm2_mq_req_t` points to. It never moves, so lists and operations refer to it by address.
#[repr(C)]
pub struct Request {
    pub(super) user: RequestUser,
    pub(super) state: Cell<State>,
    pub(super) is_send: Cell<bool>,
    /// The engine's name for its receive, or for its claimed message.
    pub(super) ticket: Cell<u64>,
    previous: Cell<Req>,
    /// The next completed request, or the next free one.
    next: Cell<Req>,
    endpoint: AtomicPtr<Endpoint>,
}

// SAFETY: its cells are used under its endpoint's lock, or by the one thread that holds the
// request while no operation refers to it.
unsafe impl Sync for Request {}

impl Request {
    #[inline(always)]
    pub(super) fn describe_send(
        &self,
        to: &'static Epaddr,
        tag: TagWords,
        buffer: *const c_void,
        len: u32,
        context: *mut c_void,
    ) {
        let bytes = Span {
            start: buffer.cast_mut().cast(),
            len: len as usize,
        };
        self.user.describe(Some(to), tag, bytes, context);
        self.user.send_msglen.set(len);
    }

    /// Asked under the endpoint's lock.
    #[inline(always)]
    pub(super) fn is_pending(&self) -> bool {
        matches!(self.state.get(), State::Sending | State::Receiving)
    }

    #[inline(always)]
    pub(super) fn endpoint(&self) -> &'static Endpoint {
        // SAFETY: it was made from such a reference.
        unsafe { &*self.endpoint.load(Relaxed) }
    }
}

/// The requests of closed endpoints, for others to use.
static ORPHANS: Mutex<Vec<&'static Request>> = Mutex::new(Vec::new());

/// The requests of one endpoint.
pub(crate) struct Requests {
    endpoint: &'static Endpoint,
    pub(super) queue: Queue,
    all: Vec<&'static Request>,
    first_free: Req,
    first_done: Req,
    last_done: Req,
    pub(super) tally: Tally,
}

impl Requests {
    pub fn new(endpoint: &'static Endpoint, queue: Queue) -> Self {
        Self {
            endpoint,
            queue,
            all: Vec::new(),
            first_free: None,
            first_done: None,
            last_done: None,
            tally: Tally::default(),
        }
    }

    /// A request for `begin`. It stays free if its operation cannot be posted.
    #[inline(always)]
    pub(super) fn next(&mut self) -> Outcome<&'static Request> {
        self.first_free.map_or_else(|| self.grow(), Ok)
    }

    /// The same, if that takes no allocation.
    #[inline(always)]
    pub(super) fn spare(&self) -> Req {
        self.first_free
    }

    /// Takes the request that `next` gave.
    #[inline(always)]
    pub(super) fn begin(&mut self, request: &Request, state: State) {
        self.first_free = request.next.get();
        request.is_send.set(state == State::Sending);
        request.state.set(state);
    }

    #[cold]
    fn grow(&mut self) -> Outcome<&'static Request> {
        self.all.try_reserve(1).map_err(tagwire::Error::from)?;
        let endpoint = ptr::from_ref(self.endpoint).cast_mut();
        let orphan = ORPHANS.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let request = match orphan {
            Some(request) => request,
            None => Box::leak(try_box(Request {
                user: RequestUser::default(),
                state: Cell::new(State::Free),
                is_send: Cell::new(false),
                ticket: Cell::new(0),
                previous: Cell::new(None),
                next: Cell::new(None),
                endpoint: AtomicPtr::default(),
            })?),
        };
        request.endpoint.store(endpoint, Relaxed);
        self.all.push(request);
        self.list_as_free(request);
        Ok(request)
    }

    /// What the operation of `request` is posted with.
    #[inline(always)]
    pub(super) fn post_for(&self, request: &'static Request) -> Post {
        Post {
            context: ptr::from_ref(request).expose_provenance() as u64,
            queue: self.queue,
            ..Post::default()
        }
    }

    #[inline(always)]
    fn list_as_free(&mut self, request: &'static Request) {
        request.state.set(State::Free);
        request.next.set(self.first_free.replace(request));
    }

    #[inline(always)]
    pub(super) fn list_as_done(&mut self, request: &'static Request) {
        let last = self.last_done.replace(request);
        request.state.set(State::Done);
        request.previous.set(last);
        request.next.set(None);
        match last {
            Some(last) => last.next.set(Some(request)),
            None => self.first_done = Some(request),
        }
    }

    #[inline(always)]
    pub(super) fn oldest_done(&self) -> Req {
        self.first_done
    }

    /// Takes a request off the list of completed ones, on which it is.
    #[inline(always)]
    pub(super) fn dequeue(&mut self, request: &Request) {
        let (previous, next) = (request.previous.get(), request.next.get());
        match previous {
            Some(previous) => previous.next.set(next),
            None => self.first_done = next,
        }
        match next {
            Some(next) => next.previous.set(previous),
            None => self.last_done = previous,
        }
        request.state.set(State::Dequeued);
    }

    /// Frees a request that is on the list of completed ones.
    #[inline(always)]
    pub(super) fn release_done(&mut self, request: &'static Request) {
        self.dequeue(request);
        self.list_as_free(request);
    }

    /// Frees a request if it has completed, and returns whether it had.
    #[inline(always)]
    pub(super) fn release(&mut self, request: &'static Request) -> bool {
        match request.state.get() {
            State::Done => self.dequeue(request),
            State::Dequeued => {}
            _ => return false,
        }
        self.list_as_free(request);
        true
    }

    /// The peers that sends are pending to.
    pub fn destinations(&self) -> HashSet<Peer> {
        let requests = self.all.iter();
        let sending = requests.filter(|request| request.state.get() == State::Sending);
        let addresses = sending.filter_map(|request| request.user.peer.get());
        addresses.map(|address| address.peer).collect()
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        let mut orphans = ORPHANS.lock().unwrap_or_else(PoisonError::into_inner);
        if orphans.try_reserve(self.all.len()).is_ok() {
            orphans.append(&mut self.all);
        }
    }
}

#[inline(always)]
fn request_of(completion: &Completion) -> &'static Request {
    // SAFETY: the context of every operation on our queue but a copied send comes from `post_for`.
    unsafe { &*ptr::with_exposed_provenance(completion.context as usize) }
}

impl Open {
    /// Makes progress, completes what has ended, and returns whether there was anything to do.
    #[inline(always)]
    pub(crate) fn progress_requests(&mut self) -> bool {
        let (fresh, peers) = (&[const { Cell::new(None) }; MOST_FRESH], &self.peers);
        let (count, worked) = self.engine.progress_into(
            self.requests.queue,
            MOST_FRESH,
            #[inline(always)]
            move |index, completion| {
                let request = request_of(completion);
                let named = request.user.peer.get();
                let Some(source) = named.or_else(|| peers.known(completion.peer?)) else {
                    return false;
                };
                request.user.peer.set(Some(source));
                request.user.note_stored(completion.tag, completion.stored);
                fresh[index % MOST_FRESH].set(Some(request));
                true
            },
        );
        for request in fresh.iter().take(count).filter_map(Cell::get) {
            let (source, len) = (request.user.peer.get(), request.user.recv_msglen.get());
            self.requests.tally.received(source, len as usize, false);
            self.requests.list_as_done(request);
        }
        worked | self.collect()
    }

    /// Completes the requests whose operations have ended, and returns whether there were any.
    #[inline(always)]
    pub(crate) fn collect(&mut self) -> bool {
        self.collect_after(None)
    }

    /// The same, just after `newest` was posted: if that has ended, its message was waiting.
    #[inline(always)]
    pub(super) fn collect_after(&mut self, newest: Req) -> bool {
        let any = self.engine.peek(self.requests.queue).is_some();
        if any {
            self.collect_all(newest.map_or(0, |request| ptr::from_ref(request).addr() as u64));
        }
        any
    }

    #[inline(never)]
    fn collect_all(&mut self, newest: u64) {
        while let Some(completion) = self.engine.pop(self.requests.queue) {
            match completion.context {
                NO_REQUEST => self.report_loss(completion),
                context => self.complete(completion, context == newest),
            }
        }
    }

    /// `was_waiting` says that the message was here before its receive.
    #[inline(always)]
    fn complete(&mut self, completion: Completion, was_waiting: bool) {
        let request = request_of(&completion);
        let user = &request.user;
        match completion.error {
            None if request.is_send.get() => {}
            None | Some(ErrorKind::Truncated) => {
                let message = (completion.peer, completion.tag, completion.len);
                self.note_message(user, message, completion.stored, was_waiting);
            }
            // As in the real library, it looks like a success that filled the buffer.
            Some(ErrorKind::Cancelled) => {}
            Some(kind) => {
                user.error_code.set(code_of(kind));
                user.recv_msglen.set(0);
                self.report_loss(completion);
            }
        }
        self.requests.list_as_done(request);
    }

    /// Fills in a receive that has `stored` some or all of a message. Its error code is `PSM2_OK`.
    #[inline(always)]
    pub(super) fn note_message(
        &mut self,
        user: &RequestUser,
        (source, tag, len): (Option<Peer>, Tag, u64),
        stored: usize,
        was_waiting: bool,
    ) {
        // A receive that named its source has the address already.
        if user.peer.get().is_none() {
            user.peer
                .set(source.and_then(|peer| self.peers.address(&self.engine, peer).ok()));
            if user.peer.get().is_none() {
                user.error_code.set(PSM2_NO_MEMORY);
            }
        }
        user.note_stored(tag, stored);
        if len > stored as u64 {
            std::hint::cold_path();
            user.send_msglen.set(len.min(u32::MAX.into()) as u32);
            user.error_code.set(PSM2_MQ_TRUNCATION);
        }
        (self.requests.tally).received(user.peer.get(), stored, was_waiting);
    }

    /// A status has no room for the cause, so the user is told, once for each peer.
    #[cold]
    fn report_loss(&self, completion: Completion) {
        if let Some(address) = completion.peer.and_then(|peer| self.peers.known(peer))
            && let Some(cause) = self.engine.explain(completion)
            && !matches!(cause.kind(), ErrorKind::Closed | ErrorKind::Cancelled)
            && !address.loss_reported.swap(true, Relaxed)
        {
            tell(format_args!("lost {}: {cause}", address.name()));
        }
    }
}

impl RequestUser {
    #[inline(always)]
    fn note_stored(&self, tag: Tag, stored: usize) {
        self.tag.0.set(words_of(tag));
        self.send_msglen.set(stored as u32);
        self.recv_msglen.set(stored as u32);
    }

    /// Notes what was asked for. Until it completes, it counts as a success of the full length.
    #[inline(always)]
    pub(super) fn describe(&self, peer: Addr, tag: TagWords, buffer: Span, context: *mut c_void) {
        self.peer.set(peer);
        self.tag.0.set(tag);
        self.buf.set(buffer.start);
        self.buf_len.set(buffer.len as u32);
        self.error_code.set(PSM2_OK);
        self.recv_msglen.set(buffer.len as u32);
        self.send_msglen.set(0);
        self.context.set(context);
    }
}
