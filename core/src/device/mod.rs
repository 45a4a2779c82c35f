//! The contract between an endpoint and what moves its bytes.
//!
//! A [`Device`] offers links. A link is a reliable, ordered stream of bytes in each direction, to
//! one peer. Framing, matching, credits and every protocol live above it, once. The endpoint calls
//! the device; the device answers through a [`Sink`], only inside `poll` and `tick`.

mod list;
mod reach;
mod run;
mod sink;

use alloc::boxed::Box;

pub(crate) use list::DeviceList;
pub use list::Devices;
pub use reach::{Action, Reach};
pub use run::{Run, RunSink};
pub use sink::{Flow, Sink};

pub use crate::region::Lasting;

use crate::address::{Address, Routes};
use crate::memory::{SharedMemory, Span};
use crate::{Descriptor, ErrorKind, Instant, Result};

/// The most bytes that [`Device::send`] is given as a header.
pub const MAX_HEADER: usize = 64;
/// The most bytes that [`Device::send`] is given as a payload. A trusted device that shares memory
/// is also offered longer ones, up to its eager limit, and may refuse those.
pub const MAX_INJECT: usize = 4096;
/// The most bytes that [`Device::write_ahead`] sends without taking them, in one call.
pub(crate) const AHEAD: usize = 128 << 10;

/// Another endpoint, as this one knows it. The handle means nothing to any other endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub(crate) u32);

impl Peer {
    /// Stands for any source inside the engine. No peer has this number.
    pub(crate) const ANY: Self = Self(u32::MAX);
    /// In a group, a member that was removed from the endpoint. No call accepts it.
    pub(crate) const REMOVED: Self = Self(u32::MAX - 1);

    /// Peers are numbered from 0, in the order in which the endpoint learnt of them.
    pub const fn index(self) -> u32 {
        self.0
    }

    /// The peer with this [`index`](Self::index).
    pub const fn from_index(index: u32) -> Self {
        Self(index)
    }
}

/// A device's own number for a link. It stays valid until [`Device::disconnect`].
pub type Link = u32;

/// What a peer's device needs in order to reach an exposed buffer. It comes from the network, so
/// [`Device::transfer`] checks it. All zeros means "not exposed".
pub type Exposure = [u8; 24];

/// Which way a direct transfer moves bytes, seen from the side that calls [`Device::transfer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's exposed buffer into ours.
    Read,
    /// From our buffer into the peer's exposed one.
    Write,
}

/// The sizes at which a device does best.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest message to send before the receiver has asked for it.
    pub eager: usize,
    /// The smallest buffer worth exposing for a direct transfer; `usize::MAX` if there are none.
    pub direct: usize,
    /// Whether links of this device run through memory that both sides share.
    pub shares_memory: bool,
}

/// Moves bytes between endpoints.
///
/// Anyone may implement it, so an endpoint relies on it for memory safety only if it was added
/// with [`Devices::push_trusted`], which says what is then relied on.
pub trait Device: Send {
    /// Its name in `TAGWIRE_DEVICES`.
    fn name(&self) -> &'static str;

    /// The sizes at which it does best.
    fn limits(&self) -> Limits;

    /// Whether what it accepts may need further polls to arrive, as it has to be sent again.
    fn is_lossy(&self) -> bool {
        false
    }

    /// How many packets it has sent again.
    fn resends(&self) -> u64 {
        0
    }

    /// Adds what peers need in order to reach it. Called once, before `start`.
    fn advertise(&mut self, _routes: &mut Routes) {}

    /// Tells the device the address that it serves, secret included. It accepts links from now on.
    fn start(&mut self, local: &Address) -> Result<()>;

    /// Starts to connect, without blocking. [`Sink::connected`] or [`Sink::lost`] follows. After
    /// an error, here or there, the endpoint tries its next device; the error says what was tried.
    /// The endpoint keeps the deadline, since a peer that only computes may answer very late.
    fn connect(&mut self, peer: Peer, remote: &Address) -> Result<Link>;

    /// Ends a link in any state; the endpoint calls it once for each, a lost one too. The peer
    /// still gets what a lossless device accepted before. The link's exposures and transfers end
    /// unreported, and once this returns neither side touches their buffers.
    fn disconnect(&mut self, link: Link);

    /// Appends `header` and `payload` to the stream, wholly or not at all. An idle link always
    /// comes to have room for [`MAX_HEADER`] and [`MAX_INJECT`] bytes.
    ///
    /// What a lossless device accepts, here or in `write`, reaches the peer without a further
    /// call. A broken link accepts nothing, and is reported by the next `poll`.
    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool;

    /// Appends as much of `parts` as there is room for, and returns how many bytes that was.
    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize;

    /// [`write`](Self::write), for a caller that offers again all that is not taken, unchanged and
    /// before anything else. So a device that would have to keep a copy may send the start of a
    /// long part from where it lies, and take it once it has arrived.
    #[doc(hidden)]
    fn write_ahead(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        self.write(link, parts)
    }

    /// Like [`send`](Self::send) for one whole message, on a link that may still be opening, or
    /// whose peer has given no credit yet. What it accepts on an opening link goes to the peer's
    /// [`Sink::early`] with no further call, whether or not that link comes to open, and before any
    /// byte that we put on an open link. It refuses unless the peer is known to expect this.
    fn send_early(&mut self, _link: Link, _header: &[u8], _payload: &[u8]) -> bool {
        false
    }

    /// Whether `disconnect` would now lose nothing that the link accepted.
    fn drained(&mut self, _link: Link) -> bool {
        true
    }

    /// How many of the last bytes that the link accepted `disconnect` could still lose, at most.
    fn undelivered(&mut self, link: Link) -> usize {
        if self.drained(link) { 0 } else { usize::MAX }
    }

    /// Delivers a bounded amount of what has arrived, and returns whether it did any work. This is
    /// the inner loop of every wait, so its cost must not grow with the number of idle links.
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// `poll`, compiled together with its sink. The endpoint calls this on its primary device.
    #[inline]
    fn poll_inline<S: Sink>(&mut self, sink: &mut S) -> bool
    where
        Self: Sized,
    {
        self.poll(sink)
    }

    /// `poll`, for a sink that takes runs. The endpoint calls this on its primary device.
    #[doc(hidden)]
    #[inline]
    fn poll_runs(&mut self, sink: &mut impl RunSink) -> bool
    where
        Self: Sized,
    {
        self.poll(sink.plain())
    }

    /// Like [`send`](Self::send), but it may also refuse what is not at its quickest.
    #[doc(hidden)]
    #[inline]
    fn send_short(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool
    where
        Self: Sized,
    {
        self.send(link, header, payload)
    }

    /// Shows `take` the next bytes of a link's stream, if they are at hand without a poll, and
    /// consumes as many as it returns. The endpoint calls this on its primary device.
    #[inline]
    fn read_ahead(&mut self, _link: Link, _take: impl FnOnce(&[u8]) -> usize)
    where
        Self: Sized,
    {
    }

    /// Looks at one link, up to `looks` times, until [`read_ahead`](Self::read_ahead) has
    /// something. Returns whether it looked in vain.
    #[inline]
    fn is_silent(&mut self, _link: Link, _looks: u32) -> bool {
        false
    }

    /// Does what is too dear for every poll: accepts links, notices deaths, runs slow timers. It
    /// is called every few milliseconds, and first thing after each `arm`. Returns whether the
    /// device has any use for `poll` before the next `tick`, `connect` or use of a link.
    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> bool;

    /// Prepares for sleep, and returns when the device must next be polled even if nothing
    /// happens, or `None` if it has work now. Until the next `tick`, its descriptor becomes
    /// readable on any news: bytes, a link, a death, or room on a link that turned bytes down.
    fn arm(&mut self) -> Option<Instant>;

    /// What to sleep on. It does not change after `start`.
    fn descriptor(&self) -> Option<Descriptor> {
        None
    }

    /// Lets the peer move bytes directly out of `buffer` ([`Direction::Read`]) or into it. With
    /// `None`, the bytes go through the stream.
    ///
    /// # Safety
    /// `buffer` stays valid for that use until `conceal` or `disconnect`.
    #[allow(unsafe_code)]
    unsafe fn expose(
        &mut self,
        _link: Link,
        _buffer: Span,
        _direction: Direction,
    ) -> Option<Exposure> {
        None
    }

    /// Ends an exposure, which the peer has finished with or will never use.
    fn conceal(&mut self, _link: Link, _exposure: &Exposure) {}

    /// Starts to move `local.len` bytes between `local` and the start of a buffer that the peer
    /// exposed, whether or not the peer makes progress. If it returns true, [`Sink::transferred`]
    /// follows with `ticket`; if false, the bytes go through the stream.
    ///
    /// # Safety
    /// `local` stays valid for that use until `transferred` or `disconnect`.
    #[allow(unsafe_code)]
    unsafe fn transfer(
        &mut self,
        _link: Link,
        _direction: Direction,
        _local: Span,
        _remote: &Exposure,
        _ticket: u64,
    ) -> bool {
        false
    }

    /// Its part that works on regions, if its card can. Only a trusted device is asked.
    fn reach(&mut self) -> Option<&mut dyn Reach> {
        None
    }

    /// Allocates at least `len` bytes that [`share`](Self::share) can pass to peers.
    fn allocate(&mut self, _len: usize) -> Result<Box<dyn SharedMemory>> {
        Err(ErrorKind::Unsupported.into())
    }

    /// Offers the peer memory from this device's `allocate`. The peer's device calls
    /// [`Sink::mapped`] before it delivers any byte sent after this. It may fail to: the peer then
    /// reaches the memory through the stream.
    fn share(&mut self, _link: Link, _memory: &dyn SharedMemory) {}
}
