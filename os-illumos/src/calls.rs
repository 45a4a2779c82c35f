//! The seam between this crate and illumos.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use tagwire_core::Result;
use tagwire_core::memory::Span;
use tagwire_core::mmio::{Region, Uncached, WriteCombining, WriteOnly};
use tagwire_core::rings::{Bus, Page};
use tagwire_os_posix::shm::Credentials;

/// The calls that only illumos can answer, each as thin as it can be. Every descriptor that they
/// make is closed on `exec` from the start, so that no other thread's child can inherit it.
///
/// # Safety
/// `map` gives memory that can be read and written until `unmap`, and `ioctl` writes nothing but
/// what the request is defined to write.
pub unsafe trait Calls: Clone + Send + Sync + 'static {
    /// The way to a card's pages.
    type Bus: Bus;
    /// An open handle of libdladm.
    type Links: Links;

    /// `getpeerucred`.
    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials>;

    /// Facts that cannot fail to be known.
    fn process(&self) -> Process;

    /// `gethostname`.
    fn host_name(&self) -> io::Result<String>;

    /// The names of the IP interfaces that are up, once for each address.
    fn interfaces(&self) -> Result<Vec<String>>;

    /// `dladm_open`.
    fn links(&self) -> io::Result<Self::Links>;

    /// The whole of a file.
    fn read(&self, path: &str) -> io::Result<Vec<u8>>;

    /// `open`, for reading or for both.
    fn open(&self, path: &str, writable: bool) -> io::Result<RawFd>;

    /// A datagram `socket` for IPv4 or IPv6.
    fn socket(&self, ipv6: bool) -> io::Result<RawFd>;

    /// A copy of `file` whose number is at least `least`.
    fn duplicate(&self, file: RawFd, least: RawFd) -> io::Result<RawFd>;

    /// `close`.
    ///
    /// # Safety
    /// The caller owns `file`.
    unsafe fn close(&self, file: RawFd);

    /// `ioctl`. A result above 0 is a failure too: an InfiniBand status, which sets no `errno`.
    ///
    /// # Safety
    /// `argument`, and all that it points to, is what `request` takes.
    unsafe fn ioctl(&self, file: RawFd, request: u32, argument: Span) -> io::Result<i32>;

    /// A shared `mmap`, for reading and writing.
    fn map(&self, file: RawFd, offset: u64, len: usize) -> io::Result<Span>;

    /// `munmap`.
    ///
    /// # Safety
    /// `span` came from `map`, and is not used again.
    unsafe fn unmap(&self, span: Span);

    /// Puts a card's pages behind a bus.
    fn page(&self, doorbells: Doorbells) -> Result<Page<Self::Bus>>;
}

/// The calling process.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// Its id.
    pub id: u32,
    /// The size of its pages.
    pub page_size: usize,
    /// Whether it is a 32-bit one, whose `stdio` can use no descriptor above 255.
    pub is_narrow: bool,
}

/// The pages through which a process reaches a card.
pub struct Doorbells {
    /// The UAR.
    pub uar: Region<Uncached, WriteOnly>,
    /// The BlueFlame page, and the length of each of its two buffers.
    pub blueflame: Option<(Region<WriteCombining, WriteOnly>, usize)>,
}

/// The system's data links. Dropping this closes the handle.
pub trait Links {
    /// The InfiniBand partition called `name`, or `None` if no link or another kind is called so.
    fn partition(&self, name: &str) -> io::Result<Option<Partition>>;
}

/// A partition on one port of a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    /// The GUID of the card.
    pub card: u64,
    /// The number of the port, from 1.
    pub port: u32,
    /// The partition key.
    pub key: u16,
}
