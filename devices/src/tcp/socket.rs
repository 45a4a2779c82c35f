//! What the tcp device needs from the system. No call blocks or raises a signal.

use core::mem::MaybeUninit;
use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use tagwire_core::memory::Span;
use tagwire_core::{Descriptor, Instant, Result};

use super::liveness::HostWatch;

/// A TCP socket. Dropping it closes it.
///
/// Its errors have the kind `Closed` at the end of the stream, `PeerLost` after a reset, `Refused`
/// where nothing listens, and `Exhausted` for lack of descriptors.
///
/// The device relies on it for memory safety in one way, and only once the device has been added with
/// [`push_trusted`](tagwire_core::Devices::push_trusted): `read_into` has initialised as many bytes
/// as it returns.
pub trait Socket: Send + Sized + 'static {
    /// Our end, with IPv4 never mapped into IPv6.
    fn local(&self) -> Result<SocketAddr>;

    /// Takes a connection off a listener, and tells where it comes from.
    fn accept(&self) -> Result<Option<(Self, IpAddr)>>;

    /// Sends small writes at once, and breaks if the peer's host is silent for `timeout`.
    fn tune(&self, timeout: Duration, within_host: bool) -> Result<()>;

    /// Writes what there is room for, in one call. A socket that is still connecting has none.
    fn write(&self, parts: &[&[u8]]) -> Result<usize>;

    /// Reads what has arrived, which may be nothing.
    fn read(&self, buffer: &mut [u8]) -> Result<usize>;

    /// [`read`](Self::read) into `first` and then `rest`, in one call.
    ///
    /// # Safety
    /// `first` is writable. It need not be initialised.
    unsafe fn read_into(&self, first: Span, rest: &mut [u8]) -> Result<usize>;

    /// How much send buffer is free; `usize::MAX` if nothing is queued.
    fn room(&self) -> usize;

    /// Whether the peer's host has all that was written, if the system tells.
    fn delivered(&self, within_host: bool) -> Option<bool>;

    /// How many bytes that were written the peer's host has not acknowledged, at most, if the
    /// system tells.
    fn unacknowledged(&self) -> Option<usize> {
        let delivered = self.delivered(false)?;
        Some(if delivered { 0 } else { usize::MAX })
    }

    /// What the kernel has seen of the peer's host. The default says nothing.
    #[doc(hidden)]
    fn activity(&self) -> Activity {
        Activity::default()
    }

    /// For how long the peer's host has left bytes that we sent unanswered, if the system tells.
    fn unanswered_for(&self) -> Option<Duration>;

    /// Ends our direction of the stream, after what was written.
    fn finish(&self);
}

/// What a kernel has seen of the host at the other end of a connection.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// How many packets have arrived, keep-alives included. It wraps round.
    pub packets_in: u32,
    /// Whether a keep-alive, or a probe of a shut window, is waiting for its answer.
    pub is_probing: bool,
}

/// Tunes a socket that is connected to `far`, and starts to watch that host unless it is ours.
pub fn tune(
    socket: &impl Socket,
    far: IpAddr,
    timeout: Duration,
    now: Instant,
) -> Result<Option<HostWatch>> {
    let within_host = far.is_loopback() || socket.local().is_ok_and(|near| near.ip() == far);
    socket.tune(timeout, within_host)?;
    Ok(HostWatch::new(within_host, now))
}

/// Reads into `place` and then `rest`, in one call.
#[inline]
pub fn read_in_place(
    socket: &impl Socket,
    place: &mut [MaybeUninit<u8>],
    rest: &mut [u8],
) -> Result<usize> {
    let (start, len) = (place.as_mut_ptr().cast(), place.len());
    // SAFETY: the span is a slice that we have borrowed for writing.
    unsafe { socket.read_into(Span { start, len }, rest) }
}

/// What to wait for. An error or a hang-up is news in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Await {
    /// Bytes, or a connection to accept.
    Input,
    /// That, or room, which a connecting socket has once it is connected.
    InputOrRoom,
}

/// News of a socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ready {
    /// What it is watched with.
    pub token: u64,
    /// Whether it has room.
    pub room: bool,
}

/// Makes sockets and watches them.
pub trait Sockets: Send + 'static {
    /// What it makes.
    type Socket: Socket;

    /// Listens on `address`, or gives `None` if that is in use. The IPv6 wildcard takes IPv4 too.
    fn listen(&mut self, address: SocketAddr) -> Result<Option<Self::Socket>>;

    /// Starts to connect.
    fn dial(&mut self, from: Option<IpAddr>, to: SocketAddr) -> Result<Self::Socket>;

    /// A socket that only takes up a descriptor.
    fn placeholder(&mut self) -> Result<Self::Socket>;

    /// Reports `socket` with `token` for as long as it is ready, in place of any earlier watch.
    fn watch(&mut self, socket: &mut Self::Socket, token: u64, what: Await) -> Result<()>;

    /// Ends the watch on `socket`, if there is one. This must come before it is closed.
    fn forget(&mut self, socket: &mut Self::Socket);

    /// Fills the start of `news`, and returns how much of it.
    fn ready(&mut self, news: &mut [Ready]) -> usize;

    /// What is readable while any watched socket is ready.
    fn descriptor(&self) -> Option<Descriptor>;

    /// Forgets and closes `socket`.
    fn close(&mut self, mut socket: Self::Socket) {
        self.forget(&mut socket);
    }
}
