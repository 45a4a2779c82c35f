//! How further nodes share a context of the model: they map its memory, and send their ioctls to its
//! thread over a local socket.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use tagwire_devices::hfi1::model::{Access, Assignment, Card, Errno, Port};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// In place of an ioctl's number: where does a mapping lie?
const LOCATE: u32 = 0;

/// A request, its answer, or the welcome that comes before them.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    request: u32,
    error: Errno,
    /// The bytes of the argument, or of a mapping.
    len: u64,
    /// The argument. For a mapping: its offset, and whether it is to be read and written. In the
    /// welcome: the host's process, and its descriptor for the memory.
    words: [u64; 16],
}

impl Message {
    fn receive(mut socket: &UnixStream) -> io::Result<Self> {
        let mut message = Self::new_zeroed();
        socket.read_exact(message.as_mut_bytes()).map(|()| message)
    }

    fn checked(self) -> io::Result<Self> {
        match self.error {
            0 => Ok(self),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    fn answer(mut self, card: &mut Card, subcontext: u8) -> Self {
        let ([offset, read, write, ..], len) = (self.words, self.len as usize);
        let (read, write) = (read != 0, write != 0);
        let result = match (self.request, self.words.as_mut_bytes().get_mut(..len)) {
            (LOCATE, _) => (card.locate(subcontext, offset, len, Access { read, write }))
                .map(|place| self.words[0] = place as u64),
            (request, Some(argument)) => card.ioctl(subcontext, request, argument),
            (_, None) => Err(libc::EINVAL),
        };
        self.error = result.err().unwrap_or(0);
        self
    }
}

/// The host's side.
pub(super) struct Door {
    listener: UnixListener,
    guests: Vec<(u8, UnixStream)>,
}

impl Door {
    pub fn name(port: &Port, request: &Assignment) -> io::Result<SocketAddr> {
        let place = format!("tagwire-hfi1-model/{:x}/{}/", port.subnet, port.lid);
        SocketAddr::from_abstract_name([place.as_bytes(), &request.name].concat())
    }

    /// `None` if someone else has opened it.
    pub fn open(name: &SocketAddr) -> io::Result<Option<Self>> {
        let listener = match UnixListener::bind_addr(name) {
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => return Ok(None),
            other => other?,
        };
        listener.set_nonblocking(true)?;
        let guests = Vec::new();
        Ok(Some(Self { listener, guests }))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let guests = self.guests.iter().map(|(_, socket)| socket.as_raw_fd());
        guests.chain([self.listener.as_raw_fd()])
    }

    /// Answers the guests, sees off those that have closed, and lets a new one in.
    pub fn serve(&mut self, card: &mut Card, memory: &File) {
        // Taken first, so that whoever closed before it came has made room.
        let newcomer = self.listener.accept();
        self.guests.retain_mut(|(subcontext, socket)| {
            let is_there = match Message::receive(socket) {
                Ok(it) => socket
                    .write_all(it.answer(card, *subcontext).as_bytes())
                    .is_ok(),
                Err(cause) => cause.kind() == ErrorKind::WouldBlock,
            };
            if !is_there {
                card.leave(*subcontext);
            }
            is_there
        });
        if let Ok((mut socket, _)) = newcomer
            && socket.set_nonblocking(true).is_ok()
        {
            let (joined, mut welcome) = (card.join(), Message::new_zeroed());
            welcome.error = joined.err().unwrap_or(0);
            welcome.words[0] = std::process::id().into();
            welcome.words[1] = memory.as_raw_fd() as u64;
            // One that has gone already is seen off next time.
            _ = socket.write_all(welcome.as_bytes());
            self.guests.extend(joined.map(|it| (it, socket)));
        }
    }
}

/// A further node's side.
pub(super) struct Guest {
    socket: UnixStream,
    pub memory: File,
}

impl Guest {
    /// `None` if no one has that door.
    pub fn knock(name: &SocketAddr) -> io::Result<Option<Self>> {
        use ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof};
        let greet = |socket| Ok((Message::receive(&socket)?, socket));
        let (welcome, socket) = match UnixStream::connect_addr(name).and_then(greet) {
            Err(cause)
                if matches!(
                    cause.kind(),
                    ConnectionRefused | ConnectionReset | UnexpectedEof
                ) =>
            {
                return Ok(None);
            }
            other => other?,
        };
        let [process, descriptor, ..] = welcome.checked()?.words;
        let path = format!("/proc/{process}/fd/{descriptor}");
        let memory = File::options().read(true).write(true).open(path)?;
        Ok(Some(Self { socket, memory }))
    }

    fn ask(&self, request: u32, len: usize, bytes: &[u8]) -> io::Result<Message> {
        let mut message = Message::new_zeroed();
        (message.request, message.len) = (request, len as u64);
        message.words.as_mut_bytes().write_all(bytes)?;
        (&self.socket).write_all(message.as_bytes())?;
        Message::receive(&self.socket)?.checked()
    }

    pub fn ioctl(&self, request: u32, argument: &mut [u8]) -> io::Result<()> {
        let answer = self.ask(request, argument.len(), argument)?;
        answer.words.as_bytes().read_exact(argument)
    }

    pub fn locate(&self, offset: u64, len: usize, access: Access) -> io::Result<usize> {
        let words = [offset, access.read.into(), access.write.into()];
        Ok(self.ask(LOCATE, len, words.as_bytes())?.words[0] as usize)
    }
}
