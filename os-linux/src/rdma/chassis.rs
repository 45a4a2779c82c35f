//! Runs a card model: a thread that sleeps until packets come, and local sockets as the wire.
//!
//! Each card listens under its GUID, and writes to another through a connection of its own. A
//! packet is its length and its bytes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use socket2::SockRef;
use tagwire_core::{Descriptor, Result};
use tagwire_devices::mellanox::model::{Card, Chassis, Design};
use tagwire_os_posix::errno::{OrExplain, retry};
use tagwire_os_posix::platform::System;
use tagwire_os_posix::readiness::{Event, Interest, Readiness};
use tagwire_os_posix::shm::Sharing;
use tagwire_os_posix::wait;

use crate::{Epoll, Linux};

/// A [`Chassis`] whose card is reached from any process of this user on this host.
#[derive(Clone)]
pub struct Socketed(Arc<Running>);

struct Running {
    board: Arc<Mutex<Board>>,
    interrupt: Descriptor,
    thread: Option<JoinHandle<()>>,
}

struct Board {
    card: Card,
    listener: UnixListener,
    incoming: Vec<Line>,
    outgoing: HashMap<u64, Line>,
    /// Cards that were found to be gone, whose last packets may still wait to be read.
    gone: Vec<u64>,
    sockets: Epoll,
    interrupt: Flag,
    /// Wakes the thread.
    attention: Flag,
    stopping: bool,
}

/// A connection, with the bytes that are not yet written or not yet a whole packet.
struct Line {
    stream: UnixStream,
    bytes: Vec<u8>,
}

/// A descriptor that is readable while it is set.
struct Flag {
    counter: File,
    is_set: bool,
}

impl Flag {
    fn new() -> Result<Self> {
        let (counter, _) = Linux::waker().or_explain("create an event descriptor")?;
        Ok(Self {
            counter: counter.into(),
            is_set: false,
        })
    }

    fn set(&mut self, wanted: bool) {
        _ = match (std::mem::replace(&mut self.is_set, wanted), wanted) {
            (false, true) => self.counter.write(&1u64.to_ne_bytes()),
            (true, false) => self.counter.read(&mut [0; 8]),
            _ => return,
        };
    }
}

fn address(guid: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tagwire-mellanox-model-{guid:016x}"))
}

fn is_own_user(stream: &UnixStream) -> bool {
    // SAFETY: `geteuid` has no requirements.
    let user = unsafe { libc::geteuid() };
    Linux::credentials(stream.as_fd()).is_ok_and(|peer| peer.user == user)
}

fn lock(board: &Mutex<Board>) -> MutexGuard<'_, Board> {
    board.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Socketed {
    /// Starts a card that others reach as `guid`.
    pub fn new(design: Design, guid: u64) -> Result<Self> {
        let listener = address(guid).and_then(|name| UnixListener::bind_addr(&name));
        let listener = listener.and_then(|it| it.set_nonblocking(true).map(|()| it));
        let mut board = Board {
            card: Card::new(design, guid),
            listener: listener.or_explain("listen for other card models")?,
            incoming: Vec::new(),
            outgoing: HashMap::new(),
            gone: Vec::new(),
            sockets: Epoll::new()?,
            interrupt: Flag::new()?,
            attention: Flag::new()?,
            stopping: false,
        };
        for member in [
            board.listener.as_raw_fd(),
            board.attention.counter.as_raw_fd(),
        ] {
            board.sockets.add(member, 0, Interest::READ)?;
        }
        let (news, interrupt) = (
            board.sockets.descriptor(),
            board.interrupt.counter.as_raw_fd(),
        );
        let board = Arc::new(Mutex::new(board));
        let shared = board.clone();
        let serve = move || {
            while wait::readable([news.unwrap_or(-1)], None).is_ok() && lock(&shared).serve() {}
        };
        let thread = Some(tagwire_os_posix::thread::spawn("card model", serve)?);
        Ok(Self(Arc::new(Running {
            board,
            interrupt,
            thread,
        })))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut board = lock(&self.board);
        board.stopping = true;
        board.attention.set(true);
        drop(board);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Chassis for Socketed {
    fn with<T>(&self, action: impl FnOnce(&mut Card) -> T) -> T {
        let mut board = lock(&self.0.board);
        let result = action(&mut board.card);
        board.transmit();
        result
    }

    fn descriptor(&self) -> Option<Descriptor> {
        Some(self.0.interrupt)
    }
}

impl Board {
    /// One round of the thread. Returns whether to go on.
    fn serve(&mut self) -> bool {
        self.attention.set(false);
        // Only outgoing lines have a token. No one writes to them, so a readable one has ended.
        for event in self.sockets.ready(&mut [Event::default(); 32]) {
            match event {
                Event { token: 0, .. } => {}
                Event { readable: true, .. } => self.give_up(event.token),
                _ => self.write(event.token, true),
            }
        }
        let gone = std::mem::take(&mut self.gone);
        while let Ok((stream, _)) = self.listener.accept() {
            if is_own_user(&stream) {
                let line = self.adopt(stream, 0);
                self.incoming.extend(line);
            }
        }
        self.incoming.retain_mut(|line| {
            let is_open = line.read(&mut self.card);
            if !is_open {
                self.sockets.remove(line.stream.as_raw_fd());
            }
            is_open
        });
        gone.into_iter()
            .for_each(|guid| self.card.unreachable(guid));
        self.transmit();
        !self.stopping
    }

    fn adopt(&mut self, stream: UnixStream, token: u64) -> Option<Line> {
        stream.set_nonblocking(true).ok()?;
        self.sockets
            .add(stream.as_raw_fd(), token, Interest::READ)
            .ok()?;
        Some(Line {
            stream,
            bytes: Vec::new(),
        })
    }

    fn transmit(&mut self) {
        while let Some((guid, packet)) = self.card.next_packet() {
            if !self.outgoing.contains_key(&guid) {
                let stream =
                    address(guid).and_then(|name| retry(|| UnixStream::connect_addr(&name)));
                let stream = stream.ok().filter(is_own_user);
                let line = stream.and_then(|stream| self.adopt(stream, guid));
                self.outgoing.extend(line.map(|line| (guid, line)));
            }
            let Some(line) = self.outgoing.get_mut(&guid) else {
                self.give_up(guid);
                continue;
            };
            let was_waiting = !line.bytes.is_empty();
            line.bytes.extend((packet.len() as u32).to_ne_bytes());
            line.bytes.extend(packet);
            if !was_waiting {
                self.write(guid, false);
            }
        }
        self.interrupt.set(self.card.is_interrupting());
    }

    /// Writes what fits, and leaves the rest to the thread.
    fn write(&mut self, guid: u64, was_waiting: bool) {
        let Some(line) = self.outgoing.get_mut(&guid) else {
            return;
        };
        match retry(|| SockRef::from(&line.stream).send_with_flags(&line.bytes, libc::MSG_NOSIGNAL))
        {
            Ok(written) => drop(line.bytes.drain(..written)),
            Err(cause) if cause.kind() == WouldBlock => {}
            Err(_) => return self.give_up(guid),
        }
        let (descriptor, write) = (line.stream.as_raw_fd(), !line.bytes.is_empty());
        if write != was_waiting
            && self
                .sockets
                .modify(descriptor, guid, Interest { read: true, write })
                .is_err()
        {
            self.give_up(guid);
        }
    }

    fn give_up(&mut self, guid: u64) {
        if let Some(line) = self.outgoing.remove(&guid) {
            self.sockets.remove(line.stream.as_raw_fd());
        }
        self.gone.push(guid);
        self.attention.set(true);
    }
}

impl Line {
    /// Gives the card every whole packet that has come, and returns whether more may.
    fn read(&mut self, card: &mut Card) -> bool {
        // What was read before the stream ran dry is kept.
        let is_open = self
            .stream
            .read_to_end(&mut self.bytes)
            .is_err_and(|cause| cause.kind() == WouldBlock);
        let mut rest = &self.bytes[..];
        while let Some((len, after)) = rest.split_first_chunk()
            && let Some((packet, after)) = after.split_at_checked(u32::from_ne_bytes(*len) as usize)
        {
            card.receive(packet);
            rest = after;
        }
        self.bytes.drain(..self.bytes.len() - rest.len());
        is_open
    }
}
