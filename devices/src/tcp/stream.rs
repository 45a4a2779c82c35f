//! An open connection.

use alloc::vec::Vec;
use core::net::IpAddr;
use core::time::Duration;

use tagwire_core::device::{Flow, MAX_HEADER, MAX_INJECT, Sink};
use tagwire_core::{Error, ErrorKind, Instant, Peer, Result};

use super::liveness::HostWatch;
use super::socket::read_in_place;
use super::{Await, Socket};

/// The most reads of one link in one poll.
const READS: usize = 16;
/// After a payload this long, another is likely, and belongs in its own place too.
const LONG: usize = 8 << 10;
/// How far to read past a long payload: enough for the next header.
const LOOKAHEAD: usize = 2 * MAX_HEADER;

/// The most send buffer that a write of `len` bytes takes up, with the kernel's bookkeeping.
const fn cost(len: usize) -> usize {
    len.saturating_mul(2).saturating_add(1024)
}

pub struct Stream<K> {
    pub socket: K,
    /// The peer's end.
    pub far: IpAddr,
    /// What the socket is watched for.
    pub watched: Option<Await>,
    host: Option<HostWatch>,
    /// Send buffer that is surely free. Asking again only when it is used up keeps a small send
    /// to one system call, and yet the kernel takes all of it.
    room: usize,
    /// The end of a message that the kernel cut nonetheless, as it may when short of memory.
    remainder: Vec<u8>,
    /// Why writing failed. It is reported once all that arrived has been read.
    broken: Option<Error>,
}

impl<K: Socket> Stream<K> {
    /// Takes a socket that is watched for input.
    pub fn new(socket: K, far: IpAddr, host: Option<HostWatch>) -> Self {
        Self {
            socket,
            far,
            watched: Some(Await::Input),
            host,
            room: 0,
            remainder: Vec::new(),
            broken: None,
        }
    }

    /// Writes all of `message` or none.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> bool {
        const LARGEST: usize = cost(MAX_HEADER + MAX_INJECT);
        if self.room < cost(message.len()) {
            let room = self.socket.room();
            self.room = if room == usize::MAX {
                4 * LARGEST
            } else {
                room
            };
            if self.room < cost(message.len()) {
                return false;
            }
        }
        let written = self.write(&[message]);
        if written != 0 && written < message.len() {
            self.keep(&message[written..]);
        }
        written != 0 || message.is_empty()
    }

    #[cold]
    fn keep(&mut self, rest: &[u8]) {
        if self.remainder.try_reserve(rest.len()).is_ok() {
            self.remainder.extend_from_slice(rest);
        } else {
            self.broken = Some(ErrorKind::OutOfMemory.into());
            self.socket.finish();
        }
    }

    #[inline]
    pub fn write(&mut self, parts: &[&[u8]]) -> usize {
        if !self.flush() {
            return 0;
        }
        let result = self.socket.write(parts);
        self.account(result)
    }

    #[inline]
    fn account(&mut self, result: Result<usize>) -> usize {
        let written = result.unwrap_or_else(|error| {
            self.broken.get_or_insert(error);
            0
        });
        self.room = self.room.saturating_sub(cost(written));
        written
    }

    /// Writes the remainder, and returns whether the way is clear for more.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if self.has_remainder() {
            let result = self.socket.write(&[&self.remainder]);
            let written = self.account(result);
            self.remainder.drain(..written);
        }
        !self.has_remainder() && !self.is_broken()
    }

    /// The system says that there is room, so the next send is tried whatever our own count says.
    pub fn trust_room(&mut self) {
        self.room = self.room.max(cost(MAX_HEADER + MAX_INJECT));
    }

    #[inline]
    pub fn has_remainder(&self) -> bool {
        !self.remainder.is_empty()
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// How many bytes that were accepted the peer's host has not acknowledged, if the system tells.
    pub fn undelivered(&mut self) -> Option<usize> {
        self.flush();
        match self.socket.unacknowledged() {
            Some(queued) => Some(queued.saturating_add(self.remainder.len())),
            None => self.has_remainder().then_some(self.remainder.len()),
        }
    }

    /// Fails if the peer's host has left us unanswered for `limit`.
    pub fn check_host(&mut self, limit: Duration, now: Instant) -> Result<()> {
        let host = self.host.as_mut();
        host.map_or(Ok(()), |host| host.check(&self.socket, limit, now))
    }

    /// Gives `sink` what has arrived, and returns whether there was any.
    #[inline]
    pub fn deliver(&mut self, peer: Peer, buffer: &mut [u8], sink: &mut dyn Sink) -> Result<bool> {
        for round in 0..READS {
            let (mut read, mut placed, mut asked) = (Ok(0), 0, buffer.len());
            let in_place = sink.fill(peer, &mut |place| {
                let lookahead = if place.len() < LONG {
                    buffer.len()
                } else {
                    LOOKAHEAD
                };
                read = read_in_place(&self.socket, place, &mut buffer[..lookahead]);
                asked = place.len() + lookahead;
                placed = place.len().min(*read.as_ref().unwrap_or(&0));
                placed
            });
            if !in_place {
                read = self.socket.read(buffer);
            }
            let read = match read {
                Ok(0) if !self.is_broken() => return Ok(round > 0),
                Ok(0) => return Err(self.cause(ErrorKind::PeerLost.into())),
                Ok(read) => read,
                Err(error) => return Err(self.cause(error)),
            };
            let enough =
                read > placed && sink.receive(peer, &buffer[..read - placed]) == Flow::Enough;
            if enough || read < asked {
                break;
            }
        }
        Ok(true)
    }

    /// The kernel tells why a socket broke only once, and a write may have been told.
    fn cause(&mut self, otherwise: Error) -> Error {
        self.broken.take().unwrap_or(otherwise)
    }

    /// Throws away what has arrived: closing over unread bytes resets the connection, and that
    /// loses what we have yet to deliver. Returns whether the connection lives.
    pub fn discard_input(&mut self, buffer: &mut [u8]) -> bool {
        let mut reads = core::iter::repeat_with(|| self.socket.read(buffer)).take(1024);
        !matches!(
            reads.find(|read| matches!(read, Ok(0) | Err(_))),
            Some(Err(_))
        )
    }
}
