//! The one datagram of the name service. An answer is as long as its question, so a forged
//! sender gains nothing.

use tagwire_core::address::Secret;
use tagwire_core::{Address, JobKey, Result};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const QUESTION: [u8; 4] = *b"twn?";
const ANSWER: [u8; 4] = *b"twn!";
/// Stands in for an endpoint's id when the signing secret is derived from the job key.
const SIGNER: u64 = u64::from_le_bytes(*b"tw-names");

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    magic: [u8; 4],
    service: U32,
    nonce: U64,
    /// Zeros in a question, and without its secret in an answer.
    address: [u8; Address::LEN],
    signature: [u8; 16],
}

impl Message {
    /// Room for one, and for telling that a datagram is longer.
    pub const BUFFER: usize = size_of::<Self>() + 1;

    fn signed_part(&self) -> &[u8] {
        &self.as_bytes()[..std::mem::offset_of!(Self, signature)]
    }
}

/// A service number under a job key.
#[derive(Clone, Copy)]
pub struct Service {
    /// What its server chose.
    pub number: u32,
    key: JobKey,
    signer: Secret,
}

impl Service {
    /// The service `number` of the job that has `key`.
    pub fn new(key: JobKey, number: u32) -> Self {
        let signer = key.secret_of(SIGNER);
        Self {
            number,
            key,
            signer,
        }
    }

    /// A number that spreads the services of all jobs over the ports.
    pub fn scatter(&self) -> u32 {
        let [a, b, c, d, ..] = self.signer.sign(&self.number.to_le_bytes());
        u32::from_le_bytes([a, b, c, d])
    }

    /// What a client sends. `nonce` is random.
    pub fn question(&self, nonce: u64) -> Message {
        self.sign(QUESTION, nonce, [0; Address::LEN])
    }

    /// The answer to `datagram`, if that is a question for this service.
    pub fn answer(&self, datagram: &[u8], address: &Address) -> Option<Message> {
        let nonce = self.check(QUESTION, datagram)?.nonce.get();
        Some(self.sign(ANSWER, nonce, address.with_secret(Secret::NONE).to_bytes()))
    }

    /// The address in `datagram`, if that answers our question.
    pub fn read_answer(&self, datagram: &[u8], nonce: u64) -> Option<Result<Address>> {
        let answer = self
            .check(ANSWER, datagram)
            .filter(|answer| answer.nonce == nonce)?;
        let address = Address::from_bytes(&answer.address);
        Some(address.map(|address| address.with_secret(self.key.secret_of(address.id()))))
    }

    fn sign(&self, magic: [u8; 4], nonce: u64, address: [u8; Address::LEN]) -> Message {
        let mut message = Message {
            magic,
            service: self.number.into(),
            nonce: nonce.into(),
            address,
            signature: [0; 16],
        };
        message.signature = self.signer.sign(message.signed_part());
        message
    }

    fn check(&self, magic: [u8; 4], datagram: &[u8]) -> Option<Message> {
        let message = Message::read_from_bytes(datagram).ok()?;
        let is_ours = message.magic == magic && message.service == self.number;
        (is_ours
            && self
                .signer
                .signed(message.signed_part(), &message.signature))
        .then_some(message)
    }
}
