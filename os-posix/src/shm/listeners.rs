//! The listening sockets of one endpoint.
//!
//! A peer must know that we take frames behind its request before we have said anything, so we
//! listen under a second name too. The first release knows only the first.

use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::AsRawFd;

use socket2::Socket;
use tagwire_core::Result;

use super::name::{self, Name};
use super::{Sharing, new_socket};
use crate::errno::{OrExplain, explain, retry};
use crate::readiness::{Interest, Readiness};

/// The token of both sockets.
pub const LISTENER: u64 = u64::MAX;
/// How many connections Linux lets wait, by default.
pub const BACKLOG: usize = 4096;

/// The id that gives an endpoint its second name. The mask is arbitrary, and too irregular to turn
/// one PSM2 id into another.
pub fn extended_id(id: u64) -> u64 {
    id ^ 0x9d3c_5e71_b24a_86f2
}

struct Listener {
    socket: Socket,
    name: Option<Name>,
    extended: bool,
}

pub struct Listeners<S> {
    listeners: heapless::Vec<Listener, 2>,
    /// Given up when descriptors run out, to accept a connection and tell its peer so.
    spare: Option<Socket>,
    /// False while a connection waits that we cannot accept, as it would end every sleep.
    watched: bool,
    system: PhantomData<fn() -> S>,
}

impl<S: Sharing> Listeners<S> {
    pub fn new() -> Result<Self> {
        let open = |extended| {
            let name = None;
            new_socket().map(|socket| Listener {
                socket,
                name,
                extended,
            })
        };
        let kinds = [true, false].into_iter();
        let kinds = kinds.filter(|extended| S::DRAINS_AFTER_SHUTDOWN || !extended);
        let mut this = Self {
            listeners: kinds.map(open).collect::<Result<_>>()?,
            spare: None,
            watched: true,
            system: PhantomData,
        };
        this.keep_a_spare();
        Ok(this)
    }

    pub fn listen(&mut self, id: u64, readiness: &mut S::Readiness) -> Result<()> {
        for it in &mut self.listeners {
            it.name = S::socket_address(if it.extended { extended_id(id) } else { id })
                .and_then(|address| name::listen(&it.socket, &address))
                .or_explain("listen on a Unix socket")?;
        }
        self.watch(readiness)
    }

    pub fn are_watched(&self) -> bool {
        self.watched
    }

    /// A waiting connection, and whether it came by the second name.
    pub fn accept(&mut self, readiness: &mut S::Readiness) -> Option<(Socket, bool)> {
        let mut accepted = self.accept_any();
        let is_spent = |cause: &io::Error| cause.raw_os_error() == Some(libc::EMFILE);
        if accepted.as_ref().is_err_and(is_spent) && self.spare.take().is_some() {
            accepted = self.accept_any();
        }
        match accepted {
            Ok(Some(connection)) => return Some(connection),
            Ok(None) => {
                self.keep_a_spare();
                self.watched = self.watched || self.watch(readiness).is_ok();
            }
            Err(cause) if self.watched => {
                tagwire_core::warn!("shm: {}", explain("accept a peer's connection", cause));
                self.unwatch(readiness);
                self.watched = false;
            }
            Err(_) => {}
        }
        None
    }

    fn accept_any(&self) -> io::Result<Option<(Socket, bool)>> {
        for it in &self.listeners {
            match retry(|| it.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                accepted => return accepted.map(|(socket, _)| Some((socket, it.extended))),
            }
        }
        Ok(None)
    }

    pub fn keep_a_spare(&mut self) {
        if self.spare.is_none() {
            self.spare = self.listeners[0].socket.try_clone().ok();
        }
    }

    fn watch(&self, readiness: &mut S::Readiness) -> Result<()> {
        (self.listeners.iter())
            .try_for_each(|it| readiness.add(it.socket.as_raw_fd(), LISTENER, Interest::READ))
            .inspect_err(|_| self.unwatch(readiness))
    }

    fn unwatch(&self, readiness: &mut S::Readiness) {
        for it in &self.listeners {
            readiness.remove(it.socket.as_raw_fd());
        }
    }
}
