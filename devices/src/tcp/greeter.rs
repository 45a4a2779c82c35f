//! A connection that carries greetings, before it becomes a link.

use tagwire_core::handshake::{Caller, Greeting};
use tagwire_core::{Error, ErrorKind, Result};
use zerocopy::IntoBytes;

use super::Socket;

/// The caller's word for a connection that is a link by itself.
pub const STREAM: u64 = 0;
/// Its word for the first of several rails; the others count on from this.
pub const FIRST_RAIL: u64 = 1;

pub struct Greeter<K> {
    pub socket: K,
    incoming: [u8; Greeting::LEN],
    filled: usize,
}

impl<K: Socket> Greeter<K> {
    pub fn new(socket: K) -> Self {
        Self {
            socket,
            incoming: [0; Greeting::LEN],
            filled: 0,
        }
    }

    /// The next greeting, once it is whole. It reads no further, as the stream may follow.
    pub fn read(&mut self) -> Result<Option<Greeting>> {
        self.filled += self.socket.read(&mut self.incoming[self.filled..])?;
        if self.filled < Greeting::LEN {
            return Ok(None);
        }
        self.filled = 0;
        Greeting::parse(&self.incoming)
            .map(Some)
            .ok_or(Caller::NOT_THE_PEER)
    }
}

/// Sends a greeting, unless the socket is still connecting.
pub fn try_greet(socket: &impl Socket, greeting: &Greeting) -> Result<bool> {
    match socket.write(&[greeting.as_bytes()])? {
        0 => Ok(false),
        Greeting::LEN => Ok(true),
        _ => Err(NO_ROOM),
    }
}

/// Sends a greeting. Each waits for an answer to the last, so there is room between true peers.
pub fn greet(socket: &impl Socket, greeting: &Greeting) -> Result<()> {
    try_greet(socket, greeting)?.then_some(()).ok_or(NO_ROOM)
}

const NO_ROOM: Error = Error::new(ErrorKind::System, "a socket had no room for a greeting");
