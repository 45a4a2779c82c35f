//! What the shm device needs from the system under it.

use core::marker::PhantomData;
use core::sync::atomic::AtomicU64;

use tagwire_core::address::Routes;
use tagwire_core::device::{Direction, Link};
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Address, Descriptor, Result};

/// The most pieces of memory that come with one control message.
pub const MAX_ENCLOSED: usize = 2;

/// A control message: what [`Fabric::post`] sent.
pub struct Letter<M> {
    /// Its text, if that was a greeting.
    pub greeting: Option<Greeting>,
    /// The memory that came with it, in order, or why that could not be mapped.
    pub enclosed: Result<heapless::Vec<M, MAX_ENCLOSED>>,
}

/// A range of the peer's address space, laid out as a 64-bit `iovec`. It lies in shared memory so
/// that the peer can empty it, which disarms a copy that has not begun.
#[derive(Default)]
#[repr(C)]
pub struct RemoteRange {
    /// The first byte.
    pub address: AtomicU64,
    /// The number of bytes.
    pub len: AtomicU64,
}

/// Why [`Fabric::copy`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyError {
    /// These buffers cannot be copied so; others may.
    Buffer,
    /// The system does not let us reach this peer.
    Denied,
}

/// Evidence that the memory of the fabric `F` is what it claims to be.
pub struct SoundMemory<F: ?Sized>(PhantomData<fn(&F) -> &F>);

impl<F: ?Sized> SoundMemory<F> {
    /// # Safety
    /// Each [`Fabric::Memory`] that `F` hands out is as [`SharedMemory::span`] says, and nothing
    /// else in this process holds a reference into it. [`Fabric::TRUSTS_PEERS`] tells the truth.
    pub const unsafe fn new() -> Self {
        Self(PhantomData)
    }
}

/// Memory that endpoints can share, and a control connection between two of them to set it up
/// over: on a host, memory files and Unix sockets. No method blocks. Those with defaults are
/// optional. [`Shm::new_trusted`](super::Shm::new_trusted) says what memory safety rests on.
pub trait Fabric: Send {
    /// Memory from [`allocate`](Self::allocate), or from a peer.
    type Memory: SharedMemory + 'static;
    /// A reliable, ordered connection for control messages.
    type Line: Send;

    /// The device's name in `TAGWIRE_DEVICES`.
    const NAME: &'static str = "shm";

    /// Whether its memory also serves as windows, which needs any number of control messages.
    const HAS_WINDOWS: bool = true;

    /// Whether peers can be relied on to leave alone what they have written, until it is read.
    /// If not, the device copies all bytes out of shared memory before anything looks at them,
    /// and makes no single copies.
    const TRUSTS_PEERS: bool = true;

    /// What lets the safe [`Shm::new`](super::Shm::new) take this fabric.
    fn sound_memory() -> Option<SoundMemory<Self>> {
        None
    }

    /// The most bytes that [`allocate`](Self::allocate) can have out at once.
    fn capacity(&self) -> usize {
        usize::MAX
    }

    /// Adds what `dial` needs beyond the endpoint's id and host.
    fn advertise(&mut self, _routes: &mut Routes) {}

    /// Starts to listen for `local`.
    fn listen(&mut self, local: &Address) -> Result<()>;

    /// At least `len` bytes that can be touched without a fault, whatever a peer does.
    fn allocate(&mut self, len: usize) -> Result<Self::Memory>;

    /// Frees what only served to post `memory`, which will not be posted again.
    fn posted(&mut self, _memory: &mut Self::Memory) {}

    /// Opens a connection that `news` will report as `link`. `None` means "try again later".
    fn dial(&mut self, remote: &Address, link: Link) -> Result<Option<Self::Line>>;

    /// Accepts a connection, if one waits, that `news` will report as `link`.
    fn pick_up(&mut self, link: Link) -> Option<Self::Line>;

    /// Closes a connection. The peer still gets the messages that were posted.
    fn hang_up(&mut self, line: Self::Line);

    /// Sends a control message with the memory of these handles. `false` means "try again later".
    fn post(
        &mut self,
        line: &Self::Line,
        greeting: Option<&Greeting>,
        handles: &[u64],
    ) -> Result<bool>;

    /// Whether the memory in the last message must stay as it is until the peer has mapped it. The
    /// device then puts off [`posted`](Self::posted).
    fn is_lent(&self, _line: &Self::Line) -> bool {
        false
    }

    /// Sends a frame behind our request, if the peer is known to take such and there is room.
    fn post_frame(&mut self, _line: &Self::Line, _header: &[u8], _payload: &[u8]) -> bool {
        false
    }

    /// Makes the peer's `post_frame` fail from now on. What it has sent can still be collected.
    fn refuse_frames(&mut self, _line: &Self::Line) {}

    /// The next control message. After the last, an error if the peer has closed or died.
    fn collect(&mut self, line: &Self::Line) -> Result<Option<Letter<Self::Memory>>>;

    /// Like [`collect`](Self::collect), but a frame goes to `frame` and counts as an empty message.
    fn collect_with_frames(
        &mut self,
        line: &Self::Line,
        _frame: &mut dyn FnMut(&[u8]),
    ) -> Result<Option<Letter<Self::Memory>>> {
        self.collect(line)
    }

    /// Lists some of the connections on which `collect` has something to say, and returns whether
    /// `pick_up` may.
    fn news(&mut self, lines: &mut heapless::Vec<Link, 64>) -> bool;

    /// What is readable while there is [`news`](Self::news).
    fn descriptor(&self) -> Option<Descriptor> {
        None
    }

    /// Whether a sleeper can rely on the descriptor just now. If not, it wakes often to look.
    fn wakes(&self) -> bool {
        self.descriptor().is_some()
    }

    /// Makes the peer's descriptor readable, as an empty message does.
    fn wake(&mut self, _line: &Self::Line) {}

    #[doc(hidden)]
    #[deprecated = "the device needs no barriers"]
    fn has_barrier(&self) -> bool {
        false
    }

    #[doc(hidden)]
    #[deprecated = "the device needs no barriers"]
    fn barrier(&mut self) -> bool {
        false
    }

    /// Whether [`copy`](Self::copy) is worth a try. Such peers are trusted with our addresses.
    fn can_copy(&self, _line: &Self::Line) -> bool {
        false
    }

    /// Whether a peer may need [`permit_copies`](Self::permit_copies) before it can reach us.
    fn restricts_copies(&self) -> bool {
        false
    }

    /// Asks the system to let this peer copy to and from our memory.
    fn permit_copies(&mut self, _line: &Self::Line) {}

    /// Tells a memory checker that a peer may have stored these bytes, which it cannot have seen.
    fn written_by_peer(&self, _bytes: Span) {}

    /// Copies between `local` and the peer's `remote`, in one step that starts by reading `remote`
    /// and in which the caller cannot be [`halted`](Self::halted).
    ///
    /// # Safety
    /// `local` is valid for that use.
    unsafe fn copy(
        &mut self,
        _line: &Self::Line,
        _direction: Direction,
        _local: Span,
        _remote: &RemoteRange,
    ) -> Result<(), CopyError> {
        Err(CopyError::Denied)
    }

    /// Whether the peer is certainly not inside `copy`: it closed, died or is stopped.
    fn halted(&mut self, _line: &Self::Line) -> bool {
        true
    }
}
