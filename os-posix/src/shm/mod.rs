//! The shm device's [`Fabric`] on a host: memory files, passed over Unix sockets.

mod lending;
mod listeners;
mod mapping;
mod messages;
mod name;
pub mod named;
mod sharing;

use std::io::{self, ErrorKind as IoKind, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use listeners::{LISTENER, Listeners, extended_id};
pub use mapping::Mapping;
#[cfg(target_os = "linux")]
pub(crate) use mapping::check_limits;
pub use mapping::longest_file;
pub use name::private_folder;
pub use sharing::{Credentials, Sharing};
use socket2::{Domain, Socket, Type};
use tagwire_core::device::{Direction, Link, MAX_HEADER, MAX_INJECT};
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::Span;
use tagwire_core::{Address, Descriptor, Error, ErrorKind, Result, error};
use tagwire_devices::shm::{CopyError, Fabric, Letter, MAX_ENCLOSED, RemoteRange, SoundMemory};
use zerocopy::IntoBytes;

use crate::errno::{OrExplain, explain};
use crate::readiness::{Event, Interest, Readiness, pollfd};

// The first byte of a message that is not a greeting. The first release knows only `EMPTY`.
/// Nothing follows. A message of no bytes would read as the end of the connection.
const EMPTY: u8 = 0;
/// A frame follows.
const FRAME: u8 = 1;
/// The names of memory files follow, and then any greeting.
const LENT: u8 = 2;
const LONGEST_FRAME: usize = MAX_HEADER + MAX_INJECT;

/// A control connection to a process of our own user.
pub struct Line {
    socket: Socket,
    process: Option<libc::pid_t>,
    /// It was made by the second name, so the peer knows `FRAME` and `LENT`.
    extended: bool,
    /// Our last memory went by name.
    lent: AtomicBool,
    /// Why it is not watched. It then serves only to refuse the request that it holds.
    fault: Option<Error>,
}

/// The fabric of one endpoint on the system `S`.
pub struct Sockets<S: Sharing> {
    readiness: S::Readiness,
    listeners: Listeners<S>,
    host: u32,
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

fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), IoKind::ConnectionRefused | IoKind::NotFound)
}

impl<S: Sharing> Sockets<S> {
    /// Opens the descriptors that an endpoint needs whatever its peers.
    pub fn new() -> Result<Self> {
        Ok(Self {
            listeners: Listeners::new()?,
            readiness: S::Readiness::new()?,
            host: 0,
        })
    }

    fn adopt(&mut self, socket: Socket, extended: bool, link: Link) -> Result<Line> {
        let Credentials { user, process } =
            S::credentials(socket.as_fd()).or_explain("ask who the peer is")?;
        // SAFETY: `geteuid` has no requirements.
        if user != unsafe { libc::geteuid() } {
            return Err(error!(
                Unreachable,
                "the peer runs as another user ({user})"
            ));
        }
        let watched = (self.readiness).add(socket.as_raw_fd(), link.into(), Interest::READ);
        Ok(Line {
            socket,
            process,
            extended,
            lent: AtomicBool::new(false),
            fault: watched.err(),
        })
    }

    /// The kernel limits the descriptors that all of a user's processes have in transit, and a
    /// peer that computes leaves ours there. Past that limit, the peer opens them by name.
    fn lend(line: &Line, files: &[RawFd], greeting: &[u8]) -> io::Result<()> {
        if !line.extended || !line.process.is_some_and(S::can_lend) {
            return Err(io::Error::from_raw_os_error(libc::ETOOMANYREFS));
        }
        let names = lending::Names::of(files)?;
        let parts = [&[LENT], names.as_bytes(), greeting].map(IoSlice::new);
        messages::send(&line.socket, &parts, &[])?;
        line.lent.store(true, Relaxed);
        Ok(())
    }
}

impl<S: Sharing> Fabric for Sockets<S> {
    type Memory = Mapping;
    type Line = Line;

    fn sound_memory() -> Option<SoundMemory<Self>> {
        // SAFETY: a `Mapping` is a mapping of its own, and its peer a process of our own user.
        Some(unsafe { SoundMemory::new() })
    }

    fn listen(&mut self, local: &Address) -> Result<()> {
        self.host = local.host();
        self.listeners.listen(local.id(), &mut self.readiness)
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
        let connect = |id| S::socket_address(id).and_then(|name| name::connect(&socket, &name));
        let connected = match S::DRAINS_AFTER_SHUTDOWN.then(|| connect(extended_id(remote.id()))) {
            Some(result) if !result.as_ref().is_err_and(is_absent) => result.map(|()| true),
            _ => connect(remote.id()).map(|()| false),
        };
        match connected {
            Ok(extended) => {
                let mut line = self.adopt(socket, extended, link)?;
                line.fault.take().map_or(Ok(Some(line)), Err)
            }
            Err(cause) if matches!(cause.kind(), IoKind::WouldBlock | IoKind::Interrupted) => {
                Ok(None)
            }
            Err(cause) if is_absent(&cause) => Err(error!(
                Unreachable,
                "the peer does not listen on this host: it is elsewhere, gone, or has shm off"
            )),
            Err(cause) => Err(explain("connect a Unix socket", cause)),
        }
    }

    fn pick_up(&mut self, link: Link) -> Option<Line> {
        // Strangers must not hide the peers behind them, nor keep us here.
        for _ in 0..listeners::BACKLOG {
            let (socket, extended) = self.listeners.accept(&mut self.readiness)?;
            match self.adopt(socket, extended, link) {
                Ok(line) => {
                    if line.fault.is_some() {
                        self.refuse_frames(&line);
                    }
                    return Some(line);
                }
                Err(error) => log::info!("shm: {error}"),
            }
        }
        None
    }

    fn hang_up(&mut self, line: Line) {
        self.readiness.remove(line.socket.as_raw_fd());
        // Closing alone would go unnoticed while a forked child holds a copy.
        let _ = line.socket.shutdown(Shutdown::Both);
        drop(line);
        self.listeners.keep_a_spare();
    }

    fn post(&mut self, line: &Line, greeting: Option<&Greeting>, handles: &[u64]) -> Result<bool> {
        let files: heapless::Vec<RawFd, MAX_ENCLOSED> = handles
            .iter()
            .take(MAX_ENCLOSED)
            .map(|handle| *handle as RawFd)
            .collect();
        let text = greeting.map_or(&[EMPTY][..], Greeting::as_bytes);
        line.lent.store(false, Relaxed);
        let sent = match messages::send(&line.socket, &[IoSlice::new(text)], &files) {
            Err(cause) if cause.raw_os_error() == Some(libc::ETOOMANYREFS) => {
                Self::lend(line, &files, text)
            }
            sent => sent,
        };
        let Err(cause) = sent else { return Ok(true) };
        match cause.raw_os_error() {
            Some(libc::EAGAIN | libc::ETOOMANYREFS | libc::ENOBUFS) => Ok(false),
            Some(libc::EPIPE | libc::ECONNRESET) => Err(gone()),
            _ => Err(explain("send on a Unix socket", cause)),
        }
    }

    fn is_lent(&self, line: &Line) -> bool {
        line.lent.load(Relaxed)
    }

    fn post_frame(&mut self, line: &Line, header: &[u8], payload: &[u8]) -> bool {
        let parts = [&[FRAME], header, payload].map(IoSlice::new);
        line.extended
            && header.len() + payload.len() <= LONGEST_FRAME
            && messages::send(&line.socket, &parts, &[]).is_ok()
    }

    fn refuse_frames(&mut self, line: &Line) {
        // This fails only on a connection that has ended anyway.
        let _ = line.socket.shutdown(Shutdown::Read);
    }

    fn collect(&mut self, line: &Line) -> Result<Option<Letter<Mapping>>> {
        self.collect_with_frames(line, &mut |_| ())
    }

    fn collect_with_frames(
        &mut self,
        line: &Line,
        frame: &mut dyn FnMut(&[u8]),
    ) -> Result<Option<Letter<Mapping>>> {
        let mut text = [0; 1 + LONGEST_FRAME];
        let mut receive = || messages::receive(&line.socket, &mut text, S::RECEIVE_FLAGS);
        let received = match receive() {
            // A reset is reported once, ahead of the messages that came before it.
            Err(cause) if cause.kind() == IoKind::ConnectionReset => receive(),
            received => received,
        };
        let (text, files) = match received {
            Ok((0, _)) => return Err(gone()),
            Ok((len, files)) => (&text[..len], files),
            Err(cause) if cause.kind() == IoKind::WouldBlock => return Ok(None),
            Err(cause) => return Err(explain("receive on a Unix socket", cause)),
        };
        let (text, files) = match text {
            [FRAME, bytes @ ..] => {
                frame(bytes);
                (&[][..], files)
            }
            [LENT, rest @ ..] => lending::borrow::<S>(line.process, rest),
            _ => (text, files),
        };
        let files = (line.fault.clone()).map_or(files.or_explain("receive a peer's memory"), Err);
        Ok(Some(Letter {
            greeting: Greeting::parse(text),
            enclosed: files.and_then(|files| files.into_iter().map(Mapping::adopt::<S>).collect()),
        }))
    }

    fn news(&mut self, lines: &mut heapless::Vec<Link, 64>) -> bool {
        let mut has_connections = !self.listeners.are_watched();
        for event in self.readiness.ready(&mut [Event::default(); 64]) {
            match event.token {
                LISTENER => has_connections = true,
                link => drop(lines.push(link as Link)),
            }
        }
        has_connections
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.readiness.descriptor()
    }

    fn wakes(&self) -> bool {
        self.listeners.are_watched() && self.descriptor().is_some()
    }

    fn wake(&mut self, line: &Line) {
        // A socket that is full has woken its peer already, and a broken one is news of its own.
        let _ = messages::send(&line.socket, &[IoSlice::new(&[EMPTY])], &[]);
    }

    fn restricts_copies(&self) -> bool {
        S::restricts_copies()
    }

    fn permit_copies(&mut self, line: &Line) {
        if let Some(process) = line.process {
            S::permit_copies(process);
        }
    }

    fn written_by_peer(&self, bytes: Span) {
        S::written_by_peer(bytes);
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
