//! What the shm device needs from the system under it.

use core::sync::atomic::AtomicU64;

use tagwire_core::address::Routes;
use tagwire_core::device::{Direction, Link};
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Address, Descriptor, Result};

/// The most pieces of memory that come with one letter.
pub const MAX_ENCLOSED: usize = 2;

/// What [`Fabric::post`] sent.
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

/// Memory that endpoints can share, and a slow line between two of them to set it up over: on a
/// host, memory files and Unix sockets. No method blocks. Those with defaults only add speed.
pub trait Fabric: Send {
    /// Memory from [`allocate`](Self::allocate), or from a peer.
    type Memory: SharedMemory + 'static;
    /// A reliable, ordered connection for letters.
    type Line: Send;

    /// The device's name in `TAGWIRE_DEVICES`.
    const NAME: &'static str = "shm";

    /// Whether its memory also serves as windows, which needs any number of letters on a line.
    const HAS_WINDOWS: bool = true;

    /// The most bytes that [`allocate`](Self::allocate) can have out at once.
    fn capacity(&self) -> usize {
        usize::MAX
    }

    /// Adds what `dial` needs beyond the endpoint's id and host.
    fn advertise(&mut self, _routes: &mut Routes) {}

    /// Starts to take calls for `local`.
    fn listen(&mut self, local: &Address) -> Result<()>;

    /// At least `len` bytes that can be touched without a fault, whatever a peer does.
    fn allocate(&mut self, len: usize) -> Result<Self::Memory>;

    /// Frees what only served to post `memory`, which will not be posted again.
    fn posted(&mut self, _memory: &mut Self::Memory) {}

    /// Opens a line that `news` will report as `link`. `None` means "try again later".
    fn dial(&mut self, remote: &Address, link: Link) -> Result<Option<Self::Line>>;

    /// Takes a call, if one waits, on a line that `news` will report as `link`.
    fn pick_up(&mut self, link: Link) -> Option<Self::Line>;

    /// Ends a line. The peer still gets the letters that were posted.
    fn hang_up(&mut self, line: Self::Line);

    /// Sends a letter with the memory of these handles. `false` means "try again later".
    fn post(
        &mut self,
        line: &Self::Line,
        greeting: Option<&Greeting>,
        handles: &[u64],
    ) -> Result<bool>;

    /// The next letter. After the last, an error if the peer has hung up or died.
    fn collect(&mut self, line: &Self::Line) -> Result<Option<Letter<Self::Memory>>>;

    /// Lists some of the lines on which `collect` has something to say, and returns whether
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

    /// Makes the peer's descriptor readable, as an empty letter does.
    fn wake(&mut self, _line: &Self::Line) {}

    /// Whether this side can call [`barrier`](Self::barrier), and is reached by its peers' calls.
    fn has_barrier(&self) -> bool {
        false
    }

    /// Runs a full memory fence on the CPU of each peer that has barriers. Returns whether it did.
    fn barrier(&mut self) -> bool {
        false
    }

    /// Whether [`copy`](Self::copy) is worth a try. Such peers are trusted with our addresses.
    fn can_copy(&self, _line: &Self::Line) -> bool {
        false
    }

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

    /// Whether the peer is certainly not inside `copy`: it hung up, died or is stopped.
    fn halted(&mut self, _line: &Self::Line) -> bool {
        true
    }
}
