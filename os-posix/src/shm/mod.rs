//! The shm device's [`Fabric`] on a host: memory files, passed over Unix sockets.

mod letters;
mod mapping;
mod name;
pub mod named;

use std::io::{self, ErrorKind as IoKind};
use std::marker::PhantomData;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

pub use mapping::Mapping;
pub use name::private_folder;
use socket2::{Domain, SockAddr, Socket, Type};
use tagwire_core::device::{Direction, Link};
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::Span;
use tagwire_core::{Address, Descriptor, Error, ErrorKind, Result, error};
use tagwire_devices::shm::{CopyError, Fabric, Letter, MAX_ENCLOSED, RemoteRange};
use zerocopy::IntoBytes;

use crate::errno::{OrExplain, explain, retry};
use crate::platform::System;
use crate::readiness::{Event, Interest, Readiness, pollfd};

const LISTENER: u64 = u64::MAX;

/// Who is at the other end of a socket, as the kernel tells it.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its effective user.
    pub user: libc::uid_t,
    /// Its process, unless that has no id where we are.
    pub process: Option<libc::pid_t>,
}

/// What [`Sockets`] needs of an operating system. The methods with defaults only add speed, and
/// are described at their namesakes in [`Fabric`].
pub trait Sharing: System {
    /// Where the endpoint with this id listens. A path must lie in a [`private_folder`] that holds
    /// nothing else, and have no extension.
    fn socket_address(id: u64) -> io::Result<SockAddr>;

    /// Who is at the other end of `socket`.
    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials>;

    /// A nameless file of `len` bytes whose pages are all there.
    fn memory_file(len: u64) -> io::Result<OwnedFd>;

    /// Whether a file from a peer can never shrink, which would fault a mapping of it.
    fn is_stable(file: BorrowedFd<'_>) -> bool;

    /// Flags for `recvmsg`, to close the descriptors that it brings on `exec`.
    const RECEIVE_FLAGS: libc::c_int = 0;

    /// Whether [`copy`](Self::copy) exists.
    const COPIES: bool = false;

    /// Prepares this process for barriers, and returns whether it has them.
    fn join_barriers() -> bool {
        false
    }

    /// See [`Fabric::barrier`].
    fn barrier() -> bool {
        false
    }

    /// See [`Fabric::copy`].
    ///
    /// # Safety
    /// `local` is valid for that use.
    unsafe fn copy(
        _process: libc::pid_t,
        _direction: Direction,
        _local: Span,
        _remote: &RemoteRange,
    ) -> Result<(), CopyError> {
        Err(CopyError::Denied)
    }

    /// Whether every thread of `process` is stopped or gone.
    fn is_halted(_process: libc::pid_t) -> bool {
        false
    }
}

/// A connection to a process of our own user.
pub struct Line {
    socket: Socket,
    process: Option<libc::pid_t>,
}

/// The fabric of one endpoint on the system `S`.
pub struct Sockets<S: Sharing> {
    readiness: S::Readiness,
    listener: Socket,
    name: Option<name::Name>,
    /// Given up when descriptors run out, to take a call and tell the caller so.
    spare: Option<Socket>,
    /// The listener has a call that we cannot take, so it is out of the set.
    deaf: bool,
    host: u32,
    barriers: bool,
    system: PhantomData<fn() -> S>,
}

fn new_socket() -> Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None);
    socket.or_explain("open a Unix socket")
}

fn gone() -> Error {
    Error::new(
        ErrorKind::PeerLost,
        "the peer's process ended, or dropped its link to us",
    )
}

impl<S: Sharing> Sockets<S> {
    /// Opens the descriptors that an endpoint needs whatever its peers.
    pub fn new() -> Result<Self> {
        let listener = new_socket()?;
        Ok(Self {
            readiness: S::Readiness::new()?,
            spare: listener.try_clone().ok(),
            listener,
            name: None,
            deaf: false,
            host: 0,
            barriers: S::join_barriers(),
            system: PhantomData,
        })
    }

    fn adopt(&mut self, socket: Socket, link: Link) -> Result<Line> {
        let Credentials { user, process } =
            S::credentials(socket.as_fd()).or_explain("ask who the peer is")?;
        // SAFETY: `geteuid` has no requirements.
        if user != unsafe { libc::geteuid() } {
            return Err(error!(
                Unreachable,
                "the peer runs as another user ({user})"
            ));
        }
        self.readiness
            .add(socket.as_raw_fd(), link.into(), Interest::READ)?;
        Ok(Line { socket, process })
    }

    fn accept(&mut self) -> io::Result<Socket> {
        let accept = || {
            retry(|| {
                self.listener
                    .accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)
            })
        };
        let accepted = match accept() {
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) && self.spare.is_some() => {
                self.spare = None;
                accept()
            }
            accepted => accepted,
        };
        accepted.map(|(socket, _)| socket)
    }

    fn hear(&mut self) -> Result<()> {
        self.readiness
            .add(self.listener.as_raw_fd(), LISTENER, Interest::READ)
    }

    fn keep_a_spare(&mut self) {
        if self.spare.is_none() {
            self.spare = self.listener.try_clone().ok();
        }
    }
}

impl<S: Sharing> Fabric for Sockets<S> {
    type Memory = Mapping;
    type Line = Line;

    fn listen(&mut self, local: &Address) -> Result<()> {
        self.host = local.host();
        self.name = S::socket_address(local.id())
            .and_then(|address| name::listen(&self.listener, &address))
            .or_explain("listen on a Unix socket")?;
        self.hear()
    }

    fn allocate(&mut self, len: usize) -> Result<Mapping> {
        Mapping::create::<S>(len)
    }

    fn posted(&mut self, memory: &mut Mapping) {
        memory.close_file();
    }

    fn dial(&mut self, remote: &Address, link: Link) -> Result<Option<Line>> {
        if remote.host() != self.host && remote.host() != 0 && self.host != 0 {
            return Err(error!(
                Unreachable,
                "the peer has another host or network namespace"
            ));
        }
        let socket = new_socket()?;
        match S::socket_address(remote.id()).and_then(|address| name::connect(&socket, &address)) {
            Ok(()) => self.adopt(socket, link).map(Some),
            Err(cause) if matches!(cause.kind(), IoKind::WouldBlock | IoKind::Interrupted) => {
                Ok(None)
            }
            Err(cause) if matches!(cause.kind(), IoKind::ConnectionRefused | IoKind::NotFound) => {
                Err(error!(
                    Unreachable,
                    "the peer does not listen on this host: it is elsewhere, gone, or has shm off"
                ))
            }
            Err(cause) => Err(explain("connect a Unix socket", cause)),
        }
    }

    fn pick_up(&mut self, link: Link) -> Option<Line> {
        let refused = match self.accept() {
            Ok(socket) => {
                return self
                    .adopt(socket, link)
                    .inspect_err(|error| log::info!("shm: {error}"))
                    .ok();
            }
            Err(cause) => cause,
        };
        if refused.kind() == IoKind::WouldBlock {
            self.keep_a_spare();
            self.deaf = self.deaf && self.hear().is_err();
        } else if !std::mem::replace(&mut self.deaf, true) {
            log::warn!("shm: {}", explain("take a peer's call", refused));
            self.readiness.remove(self.listener.as_raw_fd());
        }
        None
    }

    fn hang_up(&mut self, line: Line) {
        self.readiness.remove(line.socket.as_raw_fd());
        // Closing alone would go unnoticed while a forked child holds a copy.
        let _ = line.socket.shutdown(Shutdown::Both);
        drop(line);
        self.keep_a_spare();
    }

    fn post(&mut self, line: &Line, greeting: Option<&Greeting>, handles: &[u64]) -> Result<bool> {
        let files: heapless::Vec<RawFd, MAX_ENCLOSED> = handles
            .iter()
            .take(MAX_ENCLOSED)
            .map(|handle| *handle as RawFd)
            .collect();
        // An empty message would read as the end of the line.
        let text = greeting.map_or(&[0][..], Greeting::as_bytes);
        let Err(cause) = letters::send(&line.socket, text, &files) else {
            return Ok(true);
        };
        match cause.raw_os_error() {
            // A user's descriptors in transit are limited, but their receivers will take them.
            Some(libc::EAGAIN | libc::ETOOMANYREFS | libc::ENOBUFS) => Ok(false),
            Some(libc::EPIPE | libc::ECONNRESET) => Err(gone()),
            _ => Err(explain("send on a Unix socket", cause)),
        }
    }

    fn collect(&mut self, line: &Line) -> Result<Option<Letter<Mapping>>> {
        let mut text = [0; Greeting::LEN];
        let mut receive = || letters::receive(&line.socket, &mut text, S::RECEIVE_FLAGS);
        let received = match receive() {
            // A reset is reported once, ahead of the letters that came before it.
            Err(cause) if cause.kind() == IoKind::ConnectionReset => receive(),
            received => received,
        };
        match received {
            Ok((0, _)) => Err(gone()),
            Ok((len, files)) => Ok(Some(Letter {
                greeting: Greeting::parse(&text[..len]),
                enclosed: files
                    .or_explain("receive a peer's memory")
                    .and_then(|files| files.into_iter().map(Mapping::adopt::<S>).collect()),
            })),
            Err(cause) if cause.kind() == IoKind::WouldBlock => Ok(None),
            Err(cause) => Err(explain("receive on a Unix socket", cause)),
        }
    }

    fn news(&mut self, lines: &mut heapless::Vec<Link, 64>) -> bool {
        let mut calls = self.deaf;
        for event in self.readiness.ready(&mut [Event::default(); 64]) {
            match event.token {
                LISTENER => calls = true,
                link => drop(lines.push(link as Link)),
            }
        }
        calls
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.readiness.descriptor()
    }

    fn wakes(&self) -> bool {
        !self.deaf && self.descriptor().is_some()
    }

    fn wake(&mut self, line: &Line) {
        // A line that is full has woken its peer already, and a broken one is news of its own.
        let _ = self.post(line, None, &[]);
    }

    fn has_barrier(&self) -> bool {
        self.barriers
    }

    fn barrier(&mut self) -> bool {
        S::barrier()
    }

    fn can_copy(&self, _: &Line) -> bool {
        // A peer that we cannot name may still be able to name us.
        S::COPIES
    }

    unsafe fn copy(
        &mut self,
        line: &Line,
        direction: Direction,
        local: Span,
        remote: &RemoteRange,
    ) -> Result<(), CopyError> {
        // SAFETY: the caller's promise.
        unsafe {
            S::copy(
                line.process.ok_or(CopyError::Denied)?,
                direction,
                local,
                remote,
            )
        }
    }

    fn halted(&mut self, line: &Line) -> bool {
        let mut socket = pollfd(line.socket.as_raw_fd(), Interest::READ);
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut socket, 1, 0) };
        socket.revents & libc::POLLHUP != 0 || line.process.is_some_and(S::is_halted)
    }
}
