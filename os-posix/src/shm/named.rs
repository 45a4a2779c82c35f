//! Memory that the processes of one user find by name. The name belongs to a socket, on which a
//! thread hands out the memory, so both vanish with a killed process.

use std::io::{self, ErrorKind as IoKind, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};
use tagwire_core::address::Secret;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{ErrorKind, Result, error};

use super::name::{Name, listen};
use super::{Mapping, Sharing, messages};
use crate::errno::{OrExplain, explain, retry};
use crate::wait;

const TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(1);

/// Maps the memory called `name`. If there is none, `create` is the length to make it with, and
/// the name lasts until the result is dropped.
pub fn open<S: Sharing>(name: &str, create: Option<usize>) -> Result<Box<dyn SharedMemory>> {
    let digest = Secret::NONE.sign(format!("{}/{name}", user()).as_bytes());
    let address =
        S::socket_address(u128::from_le_bytes(digest) as u64).or_explain("name a socket")?;
    let deadline = Instant::now() + TIMEOUT;
    loop {
        // Another process may be half way through creating the name, or through dropping it.
        let absent = match fetch::<S>(&address, name) {
            Err(cause) if matches!(cause.kind(), ErrorKind::Unreachable | ErrorKind::PeerLost) => {
                cause
            }
            fetched => return Ok(Box::new(fetched?)),
        };
        let Some(len) = create.filter(|_| Instant::now() < deadline) else {
            return Err(absent);
        };
        let listener = new_socket()?;
        match listen(&listener, &address) {
            Ok(held) => return Ok(Box::new(Offered::start::<S>(listener, held, len)?)),
            Err(cause) if cause.kind() == IoKind::AddrInUse => thread::sleep(PAUSE),
            Err(cause) => return Err(explain(format_args!("create {name:?}"), cause)),
        }
    }
}

fn user() -> libc::uid_t {
    // SAFETY: it has no requirements.
    unsafe { libc::geteuid() }
}

fn is_own_user<S: Sharing>(socket: &Socket) -> bool {
    S::credentials(socket.as_fd()).is_ok_and(|peer| peer.user == user())
}

fn new_socket() -> Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET, None).or_explain("open a Unix socket")
}

fn fetch<S: Sharing>(address: &SockAddr, name: &str) -> Result<Mapping> {
    let socket = new_socket()?;
    socket
        .set_read_timeout(Some(TIMEOUT))
        .and_then(|()| socket.set_write_timeout(Some(TIMEOUT)))
        .and_then(|()| retry(|| socket.connect(address)))
        .map_err(|cause| match cause.kind() {
            IoKind::NotFound => io::Error::from_raw_os_error(libc::ECONNREFUSED),
            _ => cause,
        })
        .or_explain(format_args!("find a process that shares {name:?}"))?;
    if !is_own_user::<S>(&socket) {
        return Err(error!(Denied, "another user has taken the name {name:?}"));
    }
    let file = messages::receive(&socket, &mut [0], S::RECEIVE_FLAGS)
        .and_then(|(_, files)| Ok(files?.pop()))
        .or_explain(format_args!("receive the memory of {name:?}"))?;
    Mapping::adopt::<S>(file.ok_or_else(|| error!(PeerLost, "{name:?} is no longer shared"))?)
}

/// The memory as its creator holds it.
struct Offered {
    mapping: Mapping,
    listener: Arc<Socket>,
    _name: Option<Name>,
    /// Shutting this down stops the server.
    stop: UnixStream,
    server: Option<JoinHandle<()>>,
    process: u32,
}

impl Offered {
    fn start<S: Sharing>(listener: Socket, name: Option<Name>, len: usize) -> Result<Self> {
        listener.set_nonblocking(true).or_explain("listen")?;
        let (stop, stopped) = UnixStream::pair().or_explain("open a Unix socket")?;
        let (mapping, listener) = (Mapping::create::<S>(len)?, Arc::new(listener));
        let (served, file) = (listener.clone(), mapping.handle() as RawFd);
        let serve: fn(&Socket, &UnixStream, RawFd) = serve::<S>;
        let server = crate::thread::spawn("tagwire-share", move || serve(&served, &stopped, file))?;
        Ok(Self {
            mapping,
            listener,
            _name: name,
            stop,
            server: Some(server),
            process: std::process::id(),
        })
    }
}

fn serve<S: Sharing>(listener: &Socket, stopped: &UnixStream, file: RawFd) {
    let watched = [listener.as_raw_fd(), stopped.as_raw_fd()];
    while !matches!(wait::readable(watched, None), Ok([_, true])) {
        match listener.accept() {
            // A client that has gone needs no answer.
            Ok((client, _)) if is_own_user::<S>(&client) => {
                let _ = messages::send(&client, &[IoSlice::new(&[0])], &[file]);
            }
            Ok(_) => {}
            Err(_) => thread::sleep(PAUSE),
        }
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        // A forked child has no thread, and must leave its parent's socket open.
        let server = self.server.take();
        if self.process == std::process::id() && self.stop.shutdown(Shutdown::Both).is_ok() {
            // Where a listener allows this, it turns clients away even if a child holds a copy.
            _ = self.listener.shutdown(Shutdown::Both);
            drop(server.map(JoinHandle::join));
        } else {
            std::mem::forget(server);
        }
    }
}

impl SharedMemory for Offered {
    fn span(&self) -> Span {
        self.mapping.span()
    }

    fn handle(&self) -> u64 {
        self.mapping.handle()
    }
}
