//! The sockets of the tcp device.

use std::io::{self, IoSlice};
use std::marker::PhantomData;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, TcpKeepalive, Type};
use tagwire_core::device::Device;
use tagwire_core::memory::Span;
use tagwire_core::settings::Settings;
use tagwire_core::{Descriptor, Error, ErrorKind, Platform, Result};
use tagwire_devices::tcp::{self, Activity, Await, Ready};

use crate::errno::{OrExplain, check, explain, retry};
use crate::interfaces;
use crate::readiness::{Event, Interest, Readiness, pollfd};

/// The most parts in one write. Linux and illumos take 1024.
const MAX_PARTS: usize = 256;
const KEEPALIVE_PROBES: u32 = 8;

/// Opens the tcp device: see [`tcp::open`].
pub fn open<K: Kernel>(
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Vec<Box<dyn Device>>> {
    let network = interfaces::network(settings)?;
    tcp::open(settings, network, platform, Sockets::<K>::new)
}

/// What a kernel offers beyond POSIX. Each method serves the one of [`tcp::Socket`] that has its
/// name, and has a portable default.
pub trait Kernel: Send + 'static {
    /// How to watch sockets.
    type Readiness: Readiness;

    /// Adjusts a connection whose ends are on one host.
    fn tune_within_host(_socket: &socket2::Socket) {}

    /// Adjusts a socket that is about to be bound to an address, and then connected.
    fn before_bind(_socket: &socket2::Socket) {}

    /// How much send buffer is free.
    fn room(socket: &socket2::Socket) -> usize {
        /// Room for one send, which is all that being writable can be taken to promise.
        const ONE_SEND: usize = 10 << 10;
        let mut entry = pollfd(socket.as_raw_fd(), Interest::BOTH);
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut entry, 1, 0) };
        if entry.revents & !libc::POLLIN != 0 {
            ONE_SEND
        } else {
            0
        }
    }

    /// Whether the peer's host has all that was written.
    fn delivered(_socket: &socket2::Socket, _within_host: bool) -> Option<bool> {
        None
    }

    /// How many bytes that were written the peer's host has not acknowledged, at most.
    fn unacknowledged(socket: &socket2::Socket) -> Option<usize> {
        let delivered = Self::delivered(socket, false)?;
        Some(if delivered { 0 } else { usize::MAX })
    }

    /// What the kernel has seen of the peer's host.
    #[doc(hidden)]
    fn activity(_socket: &socket2::Socket) -> Activity {
        Activity::default()
    }

    /// For how long the peer's host has left our bytes unanswered.
    fn unanswered_for(_socket: &socket2::Socket) -> Option<Duration> {
        None
    }
}

/// [`tcp::Sockets`] on the kernel `K`.
pub struct Sockets<K: Kernel>(K::Readiness);

impl<K: Kernel> Sockets<K> {
    /// A set that watches no socket yet.
    pub fn new() -> Result<Self> {
        K::Readiness::new().map(Self)
    }
}

/// A [`tcp::Socket`] on the kernel `K`.
pub struct Socket<K> {
    raw: socket2::Socket,
    watched: bool,
    kernel: PhantomData<K>,
}

impl<K> Socket<K> {
    fn open(domain: Domain) -> Result<Self> {
        let raw = socket2::Socket::new(domain, Type::STREAM, None);
        raw.and_then(Self::adopt).or_explain("open a tcp socket")
    }

    fn adopt(raw: socket2::Socket) -> io::Result<Self> {
        raw.set_nonblocking(true)?;
        Ok(Self {
            raw,
            watched: false,
            kernel: PhantomData,
        })
    }
}

impl<K: Kernel> tcp::Sockets for Sockets<K> {
    type Socket = Socket<K>;

    fn listen(&mut self, address: SocketAddr) -> Result<Option<Socket<K>>> {
        let socket = Socket::open(Domain::for_address(address))?;
        let listen = |raw: &socket2::Socket| {
            // The closed connections of an earlier server must not keep its port from us.
            raw.set_reuse_address(true)?;
            if address.is_ipv6() {
                raw.set_only_v6(false)?;
            }
            raw.bind(&address.into())?;
            // The kernel caps this, and queues callers for us while we compute.
            raw.listen(u16::MAX.into())
        };
        match listen(&socket.raw) {
            Ok(()) => Ok(Some(socket)),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(cause) => Err(explain(format_args!("listen on {address}"), cause)),
        }
    }

    fn dial(&mut self, from: Option<IpAddr>, to: SocketAddr) -> Result<Socket<K>> {
        let socket = Socket::open(Domain::for_address(to))?;
        if let Some(from) = from {
            K::before_bind(&socket.raw);
            let bound = socket.raw.bind(&SocketAddr::new(from, 0).into());
            bound.or_explain(format_args!("bind to {from}"))?;
        }
        match socket.raw.connect(&to.into()) {
            // An interrupted connect goes on by itself.
            Err(cause)
                if !matches!(cause.raw_os_error(), Some(libc::EINPROGRESS | libc::EINTR)) =>
            {
                Err(failure("connect", cause))
            }
            _ => Ok(socket),
        }
    }

    fn placeholder(&mut self) -> Result<Socket<K>> {
        Socket::open(Domain::UNIX)
    }

    fn watch(&mut self, socket: &mut Socket<K>, token: u64, what: Await) -> Result<()> {
        let interest = match what {
            Await::Input => Interest::READ,
            Await::InputOrRoom => Interest::BOTH,
        };
        if socket.watched {
            return self.0.modify(socket.raw.as_raw_fd(), token, interest);
        }
        self.0.add(socket.raw.as_raw_fd(), token, interest)?;
        socket.watched = true;
        Ok(())
    }

    fn forget(&mut self, socket: &mut Socket<K>) {
        if std::mem::take(&mut socket.watched) {
            self.0.remove(socket.raw.as_raw_fd());
        }
    }

    fn ready(&mut self, news: &mut [Ready]) -> usize {
        let mut events = [Event::default(); 64];
        let most = news.len().min(events.len());
        let events = self.0.ready(&mut events[..most]);
        for (news, event) in news.iter_mut().zip(events) {
            (news.token, news.room) = (event.token, event.writable);
        }
        events.len()
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.0.descriptor()
    }
}

impl<K: Kernel> tcp::Socket for Socket<K> {
    fn local(&self) -> Result<SocketAddr> {
        let address = self
            .raw
            .local_addr()
            .or_explain("read a socket's address")?;
        canonical(&address).ok_or(ErrorKind::Unsupported.into())
    }

    fn accept(&self) -> Result<Option<(Self, IpAddr)>> {
        use io::ErrorKind::{ConnectionAborted, WouldBlock};
        match retry(|| self.raw.accept()) {
            Ok((raw, from)) => Ok(Self::adopt(raw)
                .ok()
                .zip(canonical(&from).map(|from| from.ip()))),
            Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted) => Ok(None),
            Err(cause) => Err(explain("accept a tcp connection", cause)),
        }
    }

    fn tune(&self, timeout: Duration, within_host: bool) -> Result<()> {
        self.raw
            .set_tcp_nodelay(true)
            .or_explain("set TCP_NODELAY")?;
        if within_host {
            K::tune_within_host(&self.raw);
            return Ok(());
        }
        // Half of the time passes before the first probe. Kernels count in whole seconds.
        let second = Duration::from_secs(1);
        let probes = KEEPALIVE_PROBES.min((timeout.as_secs() / 2).max(2) as u32);
        let keepalive = TcpKeepalive::new()
            .with_time((timeout / 2).max(second))
            .with_interval((timeout / 2 / probes).max(second))
            .with_retries(probes);
        // illumos takes no time under 10 s, and then keeps its own.
        (self.raw.set_tcp_keepalive(&keepalive))
            .or_else(|_| self.raw.set_keepalive(true))
            .or_explain("turn keep-alive on")
    }

    #[inline]
    fn write(&self, parts: &[&[u8]]) -> Result<usize> {
        let written = match parts {
            [part] => retry(|| self.raw.send_with_flags(part, libc::MSG_NOSIGNAL)),
            _ => gather(&self.raw, parts),
        };
        written.or_else(|cause| match cause.raw_os_error() {
            // After a failed connect, illumos says this and keeps the real cause.
            Some(libc::EPIPE) => nothing_yet(
                "send",
                self.raw.take_error().ok().flatten().unwrap_or(cause),
            ),
            _ => nothing_yet("send", cause),
        })
    }

    #[inline]
    fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        let (fd, start) = (self.raw.as_raw_fd(), buffer.as_mut_ptr().cast());
        // SAFETY: the buffer is writable for its length.
        let read = || check(unsafe { libc::recv(fd, start, buffer.len(), 0) });
        received(retry(read))
    }

    unsafe fn read_into(&self, first: Span, rest: &mut [u8]) -> Result<usize> {
        let parts = [first.take(1 << 30), Span::of_mut(rest)].map(|span| libc::iovec {
            iov_base: span.start.cast(),
            iov_len: span.len,
        });
        let count = if parts[0].iov_len == first.len { 2 } else { 1 };
        // SAFETY: `rest` is writable, and `first` by the caller's promise.
        let read = || check(unsafe { libc::readv(self.raw.as_raw_fd(), parts.as_ptr(), count) });
        received(retry(read))
    }

    fn room(&self) -> usize {
        K::room(&self.raw)
    }

    fn delivered(&self, within_host: bool) -> Option<bool> {
        K::delivered(&self.raw, within_host)
    }

    fn unacknowledged(&self) -> Option<usize> {
        K::unacknowledged(&self.raw)
    }

    fn activity(&self) -> Activity {
        K::activity(&self.raw)
    }

    fn unanswered_for(&self) -> Option<Duration> {
        K::unanswered_for(&self.raw)
    }

    fn finish(&self) {
        // This fails only on a connection that has ended anyway.
        let _ = self.raw.shutdown(Shutdown::Write);
    }
}

fn gather(socket: &socket2::Socket, parts: &[&[u8]]) -> io::Result<usize> {
    let slices: heapless::Vec<_, MAX_PARTS> =
        (parts.iter().take(MAX_PARTS).map(|part| IoSlice::new(part))).collect();
    retry(|| socket.send_vectored_with_flags(&slices, libc::MSG_NOSIGNAL))
}

#[inline]
fn received(result: io::Result<isize>) -> Result<usize> {
    match result {
        Ok(0) => Err(Error::new(ErrorKind::Closed, "the other end closed it")),
        Ok(count) => Ok(count as usize),
        Err(cause) => nothing_yet("receive", cause),
    }
}

#[inline]
fn nothing_yet(what: &str, cause: io::Error) -> Result<usize> {
    match cause.raw_os_error() {
        // The second is what illumos says of a socket that is still connecting.
        Some(libc::EAGAIN | libc::ENOTCONN) => Ok(0),
        _ => Err(failure(what, cause)),
    }
}

#[cold]
fn failure(what: &str, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::ConnectionRefused => Error::new(ErrorKind::Refused, "connection refused"),
        _ => explain(what, cause),
    }
}

fn canonical(address: &socket2::SockAddr) -> Option<SocketAddr> {
    let address = address.as_socket()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}
