//! What the manager puts on the wire: greetings, sealed greetings and notices.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::address::Secret;
use crate::handshake::Greeting;

/// The most private data that either side can pass while connecting.
pub const MAX_PRIVATE: usize = 64;
/// The longest message of a [`Manager`](super::Manager).
pub const MAX_MESSAGE: usize = Greeting::LEN + MAX_PRIVATE + SEAL;
/// The most routes that one call tries.
pub const MAX_ROUTES: usize = 16;

const SEAL: usize = 16;
/// A request has the number of its route in these bits of its nonce, so that an answer names the
/// route whatever address it comes from.
const ROUTE_BITS: u64 = MAX_ROUTES as u64 - 1;

/// What one side's device tells the other's while connecting. It is signed, but not secret.
pub type Private = heapless::Vec<u8, MAX_PRIVATE>;
pub(super) type Bytes = heapless::Vec<u8, MAX_MESSAGE>;

/// One end of a connection. The two ends share a nonce, which others cannot guess.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct End {
    pub nonce: u64,
    pub is_caller: bool,
}

impl End {
    pub fn new(nonce: u64, is_caller: bool) -> Self {
        let nonce = nonce & !ROUTE_BITS;
        Self { nonce, is_caller }
    }

    pub fn opposite(self) -> Self {
        Self::new(self.nonce, !self.is_caller)
    }

    pub fn hash(self) -> u64 {
        crate::hash::fold(self.nonce, 0)
    }

    /// A key that only the two ends have.
    pub fn session_key(self, secret: &Secret) -> [u8; 16] {
        secret.sign(&self.nonce.to_le_bytes())
    }

    /// The end that sent the message which starts with `quoted`, and whether it was a greeting.
    pub fn quoted_in(quoted: &[u8]) -> Option<(Self, bool)> {
        let (start, _) = Notice::read_from_prefix(quoted).ok()?;
        match start.says() {
            Some(_) => Some((start.sender(), false)),
            // A greeting has its nonce in the same place, and only a caller's are of interest.
            None => Some((Self::new(start.nonce.get(), true), true)),
        }
    }
}

/// The number of the route that a greeting with this nonce was first sent on.
pub(super) fn route_number(nonce: u64) -> usize {
    (nonce & ROUTE_BITS) as usize
}

/// What a [`Notice`] says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Says {
    /// Are you there?
    Probe = 1,
    /// I am, and the connection is open.
    Alive,
    /// I know no such connection.
    Unknown,
    /// I have ended the connection.
    Disconnect,
}

/// A word about a connection that is past its handshake.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Notice {
    says: u8,
    from_caller: u8,
    zero: [u8; 6],
    nonce: U64,
}

impl Notice {
    pub fn new(says: Says, sender: End) -> Self {
        Self {
            says: says as u8,
            from_caller: sender.is_caller.into(),
            zero: [0; 6],
            nonce: sender.nonce.into(),
        }
    }

    pub fn says(&self) -> Option<Says> {
        [Says::Probe, Says::Alive, Says::Unknown, Says::Disconnect]
            .into_iter()
            .find(|says| *says as u8 == self.says)
    }

    pub fn sender(&self) -> End {
        End::new(self.nonce.get(), self.from_caller != 0)
    }
}

/// A greeting or a notice, as it is sent.
pub(super) fn plain(message: &(impl IntoBytes + Immutable)) -> Bytes {
    message.as_bytes().iter().copied().collect()
}

/// A greeting, private data, and a signature over both.
pub(super) fn seal(greeting: &Greeting, private: &Private, secret: &Secret) -> Bytes {
    let mut bytes = plain(greeting);
    bytes.extend(private.iter().copied());
    let signature = secret.sign(&bytes);
    bytes.extend(signature);
    bytes
}

/// The private data of a message that [`seal`] made.
pub(super) fn unseal(message: &[u8], secret: &Secret) -> Option<Private> {
    let (signed, signature) = message.split_last_chunk::<SEAL>()?;
    let private = Private::from_slice(signed.get(Greeting::LEN..)?).ok()?;
    secret.signed(signed, signature).then_some(private)
}
