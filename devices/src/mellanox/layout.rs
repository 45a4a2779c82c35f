//! The segments of a work request, and the completions, as the cards lay them out.

use tagwire_core::rings::{COMPLETION_LEN, Generation};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::rdma::{Completion, Outcome, Syndrome};

/// Writes the peer's memory.
pub const OPCODE_RDMA_WRITE: u8 = 0x08;
/// Sends, with an immediate word.
pub const OPCODE_SEND_IMMEDIATE: u8 = 0x0b;
/// Reads the peer's memory.
pub const OPCODE_RDMA_READ: u8 = 0x10;

/// In Hermon's control segment: make a completion.
pub const HERMON_SIGNALLED: u32 = 3 << 2;
/// The same on Tavor and Arbel.
pub const TAVOR_SIGNALLED: u32 = 1 << 3;
/// On Tavor and Arbel, every send sets this.
pub const TAVOR_SEND: u32 = 1;
/// Marks a byte count as that of an inline segment.
pub const INLINE: u32 = 1 << 31;

/// In the last byte of Hermon's completion: it is of the send queue.
pub const HERMON_IS_SEND: u8 = 0x40;
/// The bits of that byte that hold the opcode.
pub const HERMON_OPCODE_MASK: u8 = 0x1f;
/// The opcode of an error.
pub const HERMON_ERROR: u8 = 0x1e;
/// The opcode of a received send with an immediate word.
pub const HERMON_RECEIVED_IMMEDIATE: u8 = 2;
/// The bits of a word that hold a queue pair's number.
pub const PAIR_MASK: u32 = 0xff_ffff;

/// The first segment of a send request.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Control {
    /// The ring's own: the owner bit and size on Hermon, and else the link to the next request.
    pub ring: [U32; 2],
    /// Whether to make a completion, among others.
    pub flags: U32,
    /// What travels beside the bytes.
    pub immediate: U32,
}

/// Names the peer's memory.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct RemoteAddress {
    /// Its first byte.
    pub address: U64,
    /// The key of its registration.
    pub key: U32,
    /// Zero.
    pub reserved: U32,
}

/// Names our memory.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Data {
    /// Its length; 0 would mean 2 GiB.
    pub len: U32,
    /// The key of its registration.
    pub key: U32,
    /// Its first byte.
    pub address: U64,
}

/// A completion of Hermon.
#[derive(FromBytes)]
#[repr(C)]
pub struct HermonCompletion {
    /// The queue pair, below some flags.
    pub pair: U32,
    /// What travelled beside the bytes.
    pub immediate: U32,
    source: [U32; 3],
    /// How many bytes arrived.
    pub len: U32,
    counter: U16,
    /// In an error, the maker's detail.
    pub vendor: u8,
    /// In an error, the cause.
    pub syndrome: u8,
    reserved: [u8; 3],
    /// The owner bit, the queue and the opcode.
    pub kind: u8,
}

/// A completion of Tavor or Arbel.
#[derive(FromBytes)]
#[repr(C)]
struct TavorCompletion {
    pair: U32,
    source: [U32; 3],
    /// In an error, the syndrome and the maker's detail come first.
    immediate: [u8; 4],
    len: U32,
    request: U32,
    opcode: u8,
    queue: u8,
    reserved: u8,
    owner: u8,
}

fn failed(code: u8, vendor: u8) -> Outcome {
    let vendor = vendor.into();
    Outcome::Failed(Syndrome { code, vendor })
}

/// Reads a completion, whatever its bytes are. One that nothing we post can cause is a failure
/// whose vendor code is the opcode.
#[inline]
pub fn parse_completion(generation: Generation, bytes: [u8; COMPLETION_LEN]) -> Completion {
    let (pair, outcome) = match generation {
        Generation::Hermon => parse_hermon(zerocopy::transmute!(bytes)),
        Generation::Tavor | Generation::Arbel => parse_tavor(zerocopy::transmute!(bytes)),
    };
    let pair = pair.get() & PAIR_MASK;
    Completion { pair, outcome }
}

#[inline]
fn parse_hermon(entry: HermonCompletion) -> (U32, Outcome) {
    let is_send = entry.kind & HERMON_IS_SEND != 0;
    let outcome = match (entry.kind & HERMON_OPCODE_MASK, is_send) {
        (HERMON_RECEIVED_IMMEDIATE, false) => Outcome::Received {
            len: entry.len.get(),
            immediate: entry.immediate.get(),
        },
        (OPCODE_SEND_IMMEDIATE | OPCODE_RDMA_READ | OPCODE_RDMA_WRITE, true) => Outcome::Sent,
        (HERMON_ERROR, _) => failed(entry.syndrome, entry.vendor),
        (opcode, _) => failed(Syndrome::UNEXPECTED, opcode),
    };
    (entry.pair, outcome)
}

#[inline]
fn parse_tavor(entry: TavorCompletion) -> (U32, Outcome) {
    let is_send = entry.queue & 0x80 != 0;
    let outcome = match (entry.opcode, is_send) {
        // One such entry may stand for a chain of flushed requests, but the first ends the link.
        (0xfe | 0xff, _) => failed(entry.immediate[0], entry.immediate[1]),
        // A receive has the opcode of its last packet: the last or only one, with an immediate.
        (opcode, false) if matches!(opcode & 0x1f, 3 | 5) => Outcome::Received {
            len: entry.len.get(),
            immediate: u32::from_be_bytes(entry.immediate),
        },
        (OPCODE_SEND_IMMEDIATE | OPCODE_RDMA_READ | OPCODE_RDMA_WRITE, true) => Outcome::Sent,
        (opcode, _) => failed(Syndrome::UNEXPECTED, opcode),
    };
    (entry.pair, outcome)
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4096,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_are_a_completion_of_hermon(bytes: [u8; 32]) {
            let Completion { pair, outcome } = parse_completion(Generation::Hermon, bytes);
            prop_assert_eq!(pair.to_be_bytes(), [0, bytes[1], bytes[2], bytes[3]]);
            match outcome {
                Outcome::Sent => prop_assert!([0x48, 0x4b, 0x50].contains(&(bytes[31] & 0x5f))),
                Outcome::Received { len, immediate } => {
                    prop_assert_eq!(bytes[31] & 0x5f, 2);
                    prop_assert_eq!(len.to_be_bytes(), &bytes[20..24]);
                    prop_assert_eq!(immediate.to_be_bytes(), &bytes[4..8]);
                }
                Outcome::Failed(syndrome) => {
                    let code = if bytes[31] & 0x1f == 0x1e { bytes[27] } else { 0xff };
                    prop_assert_eq!(syndrome.code, code);
                }
            }
        }

        #[test]
        fn any_bytes_are_a_completion_of_tavor(bytes: [u8; 32]) {
            match parse_completion(Generation::Tavor, bytes).outcome {
                Outcome::Sent => prop_assert!(bytes[29] >= 0x80 && bytes[28] <= 0x10),
                Outcome::Received { len, immediate } => {
                    prop_assert!(bytes[29] < 0x80 && bytes[28] < 0xfe);
                    prop_assert_eq!(len.to_be_bytes(), &bytes[20..24]);
                    prop_assert_eq!(immediate.to_be_bytes(), &bytes[16..20]);
                }
                Outcome::Failed(syndrome) => {
                    let code = if bytes[28] >= 0xfe { bytes[16] } else { 0xff };
                    prop_assert_eq!(syndrome.code, code);
                }
            }
        }
    }

    #[test]
    fn an_error_names_its_syndrome() {
        let mut bytes = [0; 32];
        (bytes[26], bytes[27], bytes[31]) = (0x88, 0x13, 0x5e);
        let Outcome::Failed(syndrome) = parse_completion(Generation::Hermon, bytes).outcome else {
            panic!("it is an error");
        };
        let expected = "remote access error (syndrome 0x13, vendor code 0x88)";
        assert_eq!(syndrome.to_string(), expected);
    }
}
