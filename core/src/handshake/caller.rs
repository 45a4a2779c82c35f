//! The side of the handshake that connects.

use super::{Greeting, Progress};
use crate::{Address, Error, ErrorKind, Result};

/// What a caller does after a reply.
pub enum Step {
    /// Send this proof.
    Prove(Greeting),
    /// The link is open; this is the callee's word.
    Accepted(u64),
}

/// One attempt to reach `remote`.
///
/// | Reply | Result |
/// |---|---|
/// | a signed challenge | [`Step::Prove`] |
/// | a signed acceptance | [`Step::Accepted`] |
/// | a refusal | an error that gives its reason; of kind `Unreachable` if another endpoint answers |
/// | anything else | an error of kind `Protocol` |
pub struct Caller {
    remote: Address,
    request: Greeting,
}

impl Caller {
    /// The error for a reply that is forged, or answers some other request.
    pub const NOT_THE_PEER: Error =
        Error::new(ErrorKind::Protocol, "another program answers there");

    /// `nonce` is random, and `word` is for the callee's device.
    pub fn new(local: &Address, remote: &Address, nonce: u64, word: u64) -> Self {
        Self {
            remote: *remote,
            request: Greeting::request(local, remote, nonce, word),
        }
    }

    /// Who is being called.
    pub fn remote(&self) -> &Address {
        &self.remote
    }

    /// What to send first.
    pub fn request(&self) -> &Greeting {
        &self.request
    }

    /// Puts another word in a request that has not been sent.
    pub fn set_word(&mut self, word: u64) {
        self.request.word = word.into();
        self.sign();
    }

    /// Takes the callee's reply.
    pub fn hear(&self, reply: &Greeting) -> Result<Step> {
        match self.request.advance(&self.remote, reply) {
            Progress::Send(proof) => Ok(Step::Prove(proof)),
            Progress::Accepted(word) => Ok(Step::Accepted(word)),
            Progress::Refused(error) => Err(error),
            Progress::Ignore => Err(Self::NOT_THE_PEER),
        }
    }

    /// The same call with the number of a route mixed into its nonce.
    pub(super) fn on_route(&self, number: usize) -> Self {
        let mut caller = Self { ..*self };
        caller.request.nonce ^= number as u64;
        caller.sign();
        caller
    }

    fn sign(&mut self) {
        self.request = self.request.next(super::REQUEST, self.remote.secret());
    }
}
