//! What the device needs from a card: memory, queue pairs and one completion queue.

use alloc::boxed::Box;

use bitflags::bitflags;
use tagwire_core::device::Direction;
use tagwire_core::memory::Span;
use tagwire_core::{Descriptor, Error, ErrorKind, Result};

use super::Syndrome;

bitflags! {
    /// What a card may do to registered memory besides reading it for us. The values are Linux's.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Write it for us.
        const LOCAL_WRITE = 1;
        /// Write it for a peer. This needs `LOCAL_WRITE` too.
        const REMOTE_WRITE = 2;
        /// Read it for a peer.
        const REMOTE_READ = 4;
        /// Update its words for a peer. This needs `LOCAL_WRITE` too.
        const REMOTE_ATOMIC = 8;
    }
}

/// Memory that a card knows.
#[derive(Debug)]
pub struct Registration {
    /// Whatever `deregister` needs.
    pub handle: u64,
    /// Names it in our own work.
    pub local_key: u32,
    /// Names it in a peer's.
    pub remote_key: u32,
}

/// Makes memory known to a card, by its virtual addresses.
///
/// Any `Registration` may be passed to `deregister`, since anyone can build one. So an
/// implementation checks the handle, or leaves that to its kernel. See also [`Adapter`].
pub trait Registrar: Send {
    /// Pins `span`, which is not empty.
    ///
    /// # Safety
    /// `span` stays valid for `access` until `deregister`.
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration>;

    /// Once this returns, the card no longer touches the memory.
    fn deregister(&mut self, registration: Registration);

    /// The most bytes that one request may move.
    fn largest_request(&self) -> usize;
}

/// A range of registered memory, ours or a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its first byte.
    pub address: u64,
    /// Its length, from 1 to [`Registrar::largest_request`].
    pub len: u32,
    /// The key of its registration.
    pub key: u32,
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// Sends bytes that are copied now: at most [`PairFacts::inline`], and maybe none.
    Inline {
        /// Travels beside the bytes.
        immediate: u32,
        /// The bytes, in two parts.
        parts: [&'a [u8]; 2],
    },
    /// Sends registered memory.
    Send {
        /// Travels beside the bytes.
        immediate: u32,
        /// The bytes.
        local: Piece,
    },
    /// An RDMA read or write.
    Transfer {
        /// Which of the two.
        direction: Direction,
        /// Our memory.
        local: Piece,
        /// The peer's, of the same length.
        remote: Piece,
    },
    /// An RDMA write of no bytes. The peer's card answers it, and the peer never knows.
    Probe,
}

/// The end of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The number of its queue pair.
    pub pair: u32,
    /// How it ended.
    pub outcome: Outcome,
}

/// How a request ended. Each queue ends its requests in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The oldest signalled request of the send queue is done, and so are those before it.
    Sent,
    /// The oldest receive buffer holds a message.
    Received {
        /// Its length, as the card claims.
        len: u32,
        /// What travelled beside it.
        immediate: u32,
    },
    /// The queue pair is broken.
    Failed(Syndrome),
}

/// A batch of completions.
pub type Completions = heapless::Deque<Completion, 16>;

/// A completion, and the buffer of the shared receive queue that it has used up, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reported {
    /// What ended. Its pair is 0 if that has been destroyed.
    pub completion: Completion,
    /// The index that [`Adapter::post_shared`] was given.
    pub buffer: Option<u32>,
}

/// A batch of those.
pub type Batch = heapless::Deque<Reported, 16>;

/// A request that changes a peer's memory.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    /// Writes bytes that are copied now: from 1 to [`PairFacts::inline`].
    Inline(&'a [u8]),
    /// Writes registered memory.
    Write(Piece),
    /// Adds to a 64-bit word.
    Add {
        /// What to add.
        operand: u64,
        /// Where its old value goes.
        old: Piece,
    },
    /// Replaces a 64-bit word if it has the expected value.
    Swap {
        /// That value.
        expected: u64,
        /// The replacement.
        new: u64,
        /// Where its old value goes.
        old: Piece,
    },
}

/// A registration that any thread may end.
pub struct Pin {
    /// Names it in our own work.
    pub local_key: u32,
    /// Names it in a peer's.
    pub remote_key: u32,
    /// Once this is dropped, the card no longer touches the memory.
    pub owner: Box<dyn Send>,
}

/// What a card can do beyond the methods that every [`Adapter`] has. By default, nothing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Abilities {
    /// Whether `create_pair` itself finds room for all the pair's completions, or else fails.
    pub grows: bool,
    /// The buffers that its shared receive queue holds. With any, it `grows` and has `post_change`.
    pub shared_slots: u32,
    /// With a shared receive queue, the size of the completion queue.
    pub completions: u32,
    /// Whether it has `pin`.
    pub pins: bool,
    /// Whether it does atomics.
    pub atomics: bool,
    /// Whether those are atomic with the CPU's and other cards' too.
    pub global_atomics: bool,
    /// The local and the remote key of all our memory, if it pages on demand, and what they allow.
    pub on_demand: Option<([u32; 2], Access)>,
    /// Whether it cannot do a [`Work::Probe`], and must write a byte instead.
    pub needs_spot: bool,
}

/// What a new queue pair is like.
#[derive(Clone, Copy, Debug)]
pub struct PairFacts {
    /// Its number, which is never 0.
    pub number: u32,
    /// The most bytes of a [`Work::Inline`].
    pub inline: usize,
}

/// A card, with a completion queue of [`Tuning::completions`](super::Tuning::completions) entries.
///
/// # What is relied on
/// The device gives an adapter memory only through its `unsafe` methods. Each says until which call
/// or completion that memory may be used, and the device keeps it valid until then. An adapter that
/// lets a card use it needs `unsafe` code, and that code answers for the safe methods below. One
/// that only lies can lose or garble messages, but the device checks whatever it uses as an index.
///
/// | Method | What the adapter's own `unsafe` code must make true |
/// |---|---|
/// | `deregister` | The card no longer touches that memory. The device may then free it. |
/// | `destroy_pair` | The pair no longer touches any memory that was posted to it. |
/// | `poll` | A request is reported only once the card has finished with its memory. The device then reads or reuses that. |
/// | `create_pair`, `largest_request` | The sizes are true. The device keeps to them, and to `depth`, when it posts. |
/// | `poll_shared`, `pin`, `abilities` | The same as for `poll`, `deregister` and the sizes. |
/// | `announce`, `arm`, `descriptor`, `failure` | Nothing. |
///
/// An endpoint takes the word of `poll` that an RDMA read has filled a buffer. So it offers its
/// buffers only to a device from [`push_trusted`](tagwire_core::Devices::push_trusted).
pub trait Adapter: Registrar {
    /// A reliable-connected queue pair.
    type Pair: Send;

    /// Makes a pair whose queues hold `depth` requests each, ready to take receives.
    fn create_pair(&mut self, depth: u32) -> Result<(Self::Pair, PairFacts)>;

    /// Once this returns the pair touches no memory, and no later pair gets its completions.
    fn destroy_pair(&mut self, pair: Self::Pair);

    /// Adds a receive buffer. If the card will not have it, a completion says so.
    ///
    /// # Safety
    /// The card may write `buffer` until the completion or `destroy_pair`. The queue has room,
    /// and the pair is this adapter's.
    unsafe fn post_receive(&mut self, pair: &mut Self::Pair, buffer: Piece);

    /// Adds a request, which need not start before `announce`. It gets a completion if it is
    /// `signalled` or fails.
    ///
    /// # Safety
    /// The card may use the memory that it names until it ends. The queue has room, and the pair
    /// is this adapter's.
    unsafe fn post(&mut self, pair: &mut Self::Pair, work: Work<'_>, signalled: bool);

    /// Starts what was posted.
    fn announce(&mut self, _pair: &mut Self::Pair) {}

    /// Fills an empty batch. If it stays empty, so is the completion queue.
    fn poll(&mut self, completions: &mut Completions);

    /// Clears the descriptor, and has the next completion make it readable. One that is there
    /// already may not.
    fn arm(&mut self);

    /// What to sleep on. Without one, `arm` is not called and a sleeper wakes to look.
    fn descriptor(&self) -> Option<Descriptor>;

    /// Why the card as a whole has stopped working, if it has and can tell.
    fn failure(&mut self) -> Option<Error> {
        None
    }

    /// Which of the methods below it has, and its quirks.
    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    /// Like `create_pair`, for a pair that receives into the shared queue.
    fn create_sharing_pair(&mut self, _depth: u32) -> Result<(Self::Pair, PairFacts)> {
        Err(ErrorKind::Unsupported.into())
    }

    /// Like `create_sharing_pair`, for a pair that receives nothing.
    fn create_side_pair(&mut self, depth: u32) -> Result<(Self::Pair, PairFacts)> {
        self.create_pair(depth)
    }

    /// Says that no deregistration will cut the pair off from a user's buffer, so `destroy_pair`
    /// must not leave it to end later, however long that takes.
    fn insist_on_end(&mut self, _pair: &Self::Pair) {}

    /// Adds a buffer to the shared queue. Its completion names `index`, even if its pair is gone.
    ///
    /// # Safety
    /// The card may write `buffer` until that completion, or until no pair shares the queue. The
    /// queue has room.
    unsafe fn post_shared(&mut self, _index: u32, _buffer: Piece) {}

    /// [`poll`](Self::poll), for a card that may have a shared queue.
    #[inline]
    fn poll_shared(&mut self, batch: &mut Batch) {
        let mut completions = Completions::new();
        self.poll(&mut completions);
        for &completion in &completions {
            let buffer = None;
            _ = batch.push_back(Reported { completion, buffer });
        }
    }

    /// Adds a signalled request, which starts only when the pair's earlier reads and atomics have
    /// ended.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn post_change(&mut self, _pair: &mut Self::Pair, _change: Change<'_>, _remote: Piece) {}

    /// Like [`register`](Registrar::register). If `in_order`, peers' writes land as they were sent.
    ///
    /// # Safety
    /// Any part of `span` that the card is asked to use, by us or by a peer, is valid for `access`.
    unsafe fn pin(&mut self, _span: Span, _access: Access, _in_order: bool) -> Result<Pin> {
        Err(ErrorKind::Unsupported.into())
    }
}
