//! How every device admits a peer: four fixed-size greetings, signed with the secret of the
//! endpoint that is being called.
//!
//! The caller sends a request, and the callee answers with a challenge that it need not remember.
//! The caller's proof repeats the challenge, which shows that it is no replay. The callee then
//! accepts or refuses. Either side may put a word of its own in each greeting, to agree on sizes.

mod callee;
mod caller;
mod race;
#[cfg(test)]
mod tests;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use callee::{Callee, Verdict};
pub use caller::{Caller, Step};
pub use race::{Heard, Race, Retry};

use crate::address::Secret;
use crate::{Address, Error, ErrorKind, Instant, error};

/// The version of everything that crosses a link. Peers whose versions differ refuse each other.
pub const WIRE_VERSION: u16 = 1;

const MAGIC: [u8; 4] = *b"tagw";
/// A challenge is good in its own period of 2^36 ns (69 s) and the next.
const PERIOD_BITS: u32 = 36;

/// The period in which a challenge made `now` lies, and when that ends.
pub(crate) fn period(now: Instant) -> (u64, Instant) {
    let end = (now.0 | ((1 << PERIOD_BITS) - 1)).saturating_add(1);
    (now.0 >> PERIOD_BITS, Instant(end))
}

const REQUEST: u8 = 1;
const CHALLENGE: u8 = 2;
const PROOF: u8 = 3;
const ACCEPT: u8 = 4;
const REFUSE: u8 = 5;

/// Why a callee turns a caller down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Refusal {
    /// The wire versions differ.
    Version = 1,
    /// Another endpoint answers on this route.
    WrongEndpoint,
    /// The signature is wrong.
    WrongSecret,
    /// The callee has a link to the caller already, or is making the one to keep.
    Crossed,
    /// The callee is closing.
    Closing,
    /// The callee lacks descriptors, or whatever else its system limits links by.
    Exhausted,
    /// The two devices cannot agree on sizes.
    Sizes,
    /// The callee could not allocate.
    OutOfMemory,
    /// The callee's budget for shared memory is used up.
    NoRing,
}

/// What to tell a caller for whom this went wrong.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Protocol => Self::Sizes,
            ErrorKind::OutOfMemory => Self::OutOfMemory,
            _ => Self::Exhausted,
        }
    }
}

impl Refusal {
    fn explain(code: u8, version: u16) -> Error {
        const ALL: [Refusal; 9] = {
            use Refusal::*;
            [
                Version,
                WrongEndpoint,
                WrongSecret,
                Crossed,
                Closing,
                Exhausted,
                Sizes,
                OutOfMemory,
                NoRing,
            ]
        };
        let refused = |why| Error::new(ErrorKind::Refused, why);
        match ALL.into_iter().find(|refusal| *refusal as u8 == code) {
            Some(Self::Version) => {
                error!(
                    Refused,
                    "the peer speaks wire version {version} and we {WIRE_VERSION}"
                )
            }
            Some(Self::WrongEndpoint) => {
                Error::new(ErrorKind::Unreachable, "another endpoint answers there")
            }
            Some(Self::WrongSecret) => refused("the peer has another job key or secret"),
            Some(Self::Crossed) => ErrorKind::Crossed.into(),
            Some(Self::Closing) => Error::new(ErrorKind::Closed, "the peer is closing"),
            Some(Self::Exhausted) => {
                refused("the peer has reached a limit on links, such as descriptors (ulimit -n)")
            }
            Some(Self::OutOfMemory) => refused("the peer is out of memory (see its ulimit -v)"),
            Some(Self::NoRing) => refused("the peer's rings have used up its TAGWIRE_SHM_MEMORY"),
            Some(Self::Sizes) => refused("the peer's device uses sizes that ours cannot"),
            None => error!(Refused, "the peer refused, for unknown reason {code}"),
        }
    }
}

/// One step of the handshake. Every version keeps its length and the fields up to `nonce`, so
/// that a refusal is always understood. No answer is longer than what it answers.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Greeting {
    magic: [u8; 4],
    version: U16,
    step: u8,
    refusal: u8,
    nonce: U64,
    challenge: U64,
    callee: U64,
    word: U64,
    /// Without its secret.
    caller: Address,
    signature: [u8; 16],
}

/// What a callee does about a greeting.
pub enum Answer {
    /// Send this back, and keep no state.
    Reply(Greeting),
    /// The caller holds the secret. Ask [`Sink::accept`](crate::device::Sink::accept), then send
    /// [`Greeting::accept`] or [`Greeting::refuse`].
    Proved,
    /// It was not meant for a callee.
    Ignore,
}

/// What a caller does about a greeting.
pub enum Progress {
    /// Send this next.
    Send(Greeting),
    /// The link is open; this is the callee's word.
    Accepted(u64),
    /// The callee refused.
    Refused(Error),
    /// It answers some other request, or is forged.
    Ignore,
}

impl Greeting {
    /// The length of every greeting.
    pub const LEN: usize = size_of::<Self>();

    /// Copies a greeting out of `bytes`, if they are one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes)
            .ok()
            .filter(|greeting| greeting.magic == MAGIC)
    }

    /// The first step. `nonce` is random, and new for each attempt.
    pub fn request(local: &Address, remote: &Address, nonce: u64, word: u64) -> Self {
        let unsigned = Self {
            magic: MAGIC,
            version: WIRE_VERSION.into(),
            step: REQUEST,
            refusal: 0,
            nonce: nonce.into(),
            challenge: 0.into(),
            callee: remote.id().into(),
            word: word.into(),
            caller: local.with_secret(Secret::NONE),
            signature: [0; 16],
        };
        unsigned.next(REQUEST, remote.secret())
    }

    /// Who is calling.
    pub fn caller(&self) -> &Address {
        &self.caller
    }

    /// The id of the endpoint that is being called.
    pub fn callee(&self) -> u64 {
        self.callee.get()
    }

    /// What tells this attempt from any other.
    pub fn nonce(&self) -> u64 {
        self.nonce.get()
    }

    /// The word that the sender's device put in.
    pub fn word(&self) -> u64 {
        self.word.get()
    }

    /// Whether it travels from caller to callee.
    pub fn is_call(&self) -> bool {
        matches!(self.step, REQUEST | PROOF)
    }

    /// The callee's step. A proof that comes too late gets a new challenge.
    pub fn answer(&self, local: &Address, now: Instant) -> Answer {
        let verdict = self.answer_at_once(local);
        if !matches!(verdict, Answer::Proved) {
            return verdict;
        }
        let (period, _) = period(now);
        let fresh = [period, period.wrapping_sub(1)].map(|period| self.challenge_in(period, local));
        if self.step == PROOF && fresh.contains(&self.challenge) {
            return Answer::Proved;
        }
        let challenge = Self {
            challenge: fresh[0],
            ..*self
        };
        Answer::Reply(challenge.next(CHALLENGE, local.secret()))
    }

    /// The callee's step on a channel where no one can record a request: it takes the request as
    /// the proof, which saves a round trip.
    pub fn answer_at_once(&self, local: &Address) -> Answer {
        let refusal = if !self.is_call() {
            return Answer::Ignore;
        } else if self.version != WIRE_VERSION {
            Refusal::Version
        } else if self.callee != local.id() {
            Refusal::WrongEndpoint
        } else if !self.is_signed_by(local.secret()) {
            Refusal::WrongSecret
        } else {
            return Answer::Proved;
        };
        Answer::Reply(self.refuse(refusal))
    }

    /// The last step, in answer to this proof.
    pub fn accept(&self, local: &Address, word: u64) -> Self {
        Self {
            word: word.into(),
            ..*self
        }
        .next(ACCEPT, local.secret())
    }

    /// A refusal of this greeting. It is not signed, as the caller may lack the secret; the nonce
    /// shows that it comes from someone who saw the request.
    pub fn refuse(&self, refusal: Refusal) -> Self {
        let (version, refusal) = (WIRE_VERSION.into(), refusal as u8);
        Self {
            version,
            step: REFUSE,
            refusal,
            signature: [0; 16],
            ..*self
        }
    }

    /// The caller's step, given what came back for this request.
    pub fn advance(&self, remote: &Address, reply: &Self) -> Progress {
        match reply.step {
            _ if reply.nonce != self.nonce => Progress::Ignore,
            REFUSE => Progress::Refused(Refusal::explain(reply.refusal, reply.version.get())),
            _ if !reply.is_signed_by(remote.secret()) => Progress::Ignore,
            CHALLENGE => {
                let proof = Self {
                    challenge: reply.challenge,
                    ..*self
                };
                Progress::Send(proof.next(PROOF, remote.secret()))
            }
            ACCEPT => Progress::Accepted(reply.word()),
            _ => Progress::Ignore,
        }
    }

    fn challenge_in(&self, period: u64, local: &Address) -> U64 {
        let facts: [U64; 3] = [period.into(), self.nonce, self.caller.id().into()];
        let [challenge, _]: [U64; 2] = zerocopy::transmute!(local.secret().sign(facts.as_bytes()));
        challenge
    }

    fn next(mut self, step: u8, secret: &Secret) -> Self {
        self.step = step;
        self.signature = secret.sign(self.signed_part());
        self
    }

    fn is_signed_by(&self, secret: &Secret) -> bool {
        secret.signed(self.signed_part(), &self.signature)
    }

    fn signed_part(&self) -> &[u8] {
        &self.as_bytes()[..core::mem::offset_of!(Self, signature)]
    }
}
