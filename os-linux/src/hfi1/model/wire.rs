//! The fabric between models: an abstract datagram socket for each context.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use tagwire_devices::hfi1::model::Port;

/// The kernel keeps the contexts before this one.
const FIRST_USER_CONTEXT: u8 = 3;
/// How long a packet may block the wire, as in a switch. Only a stopped process takes so long.
const LIFETIME: Duration = Duration::from_millis(200);

type Place = (u16, u8);

pub(super) struct Wire {
    socket: UnixDatagram,
    subnet: u64,
    blocked_since: Option<Instant>,
    /// Those that have outlasted a packet's lifetime, and are not waited for again.
    stopped: Vec<Place>,
}

fn name(subnet: u64, (lid, context): Place) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tagwire-hfi1-model/{subnet:x}/{lid}/{context}"))
}

impl Wire {
    /// Takes the first free context of `port`, if there is one.
    pub(super) fn attach(port: &Port) -> io::Result<(Self, Option<u8>)> {
        let mut bound = None;
        for context in (FIRST_USER_CONTEXT..).take(port.config.contexts as usize) {
            match UnixDatagram::bind_addr(&name(port.subnet, (port.lid, context))?) {
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => continue,
                socket => bound = Some((socket?, Some(context))),
            }
            break;
        }
        let (socket, context) = match bound {
            Some(bound) => bound,
            None => (UnixDatagram::unbound()?, None),
        };
        socket.set_nonblocking(true)?;
        let wire = Self {
            socket,
            subnet: port.subnet,
            blocked_since: None,
            stopped: Vec::new(),
        };
        Ok((wire, context))
    }

    /// Returns false if the packet must wait. One that no one is there to take is lost in silence.
    pub(super) fn send(&mut self, to: Place, packet: &[u8]) -> bool {
        match name(self.subnet, to).and_then(|name| self.socket.send_to_addr(packet, &name)) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                if !self.stopped.contains(&to) {
                    if self
                        .blocked_since
                        .get_or_insert_with(Instant::now)
                        .elapsed()
                        < LIFETIME
                    {
                        return false;
                    }
                    self.stopped.push(to);
                }
            }
            _ => self.stopped.retain(|place| *place != to),
        }
        self.blocked_since = None;
        true
    }

    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        self.socket.recv(buffer).ok().map(|len| &buffer[..len])
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
