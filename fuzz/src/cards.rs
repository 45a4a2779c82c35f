//! What cards write: the header queue of hfi1, and the completions of Mellanox cards and of verbs.

use tagwire_core::header_queue;
use tagwire_core::rings::Generation;
use tagwire_devices::hfi1::packet;
use tagwire_devices::mellanox::layout;
use tagwire_devices::rdma::Outcome;
use tagwire_devices::verbs::{self, abi::ibv_wc};
use tagwire_simulation::random::Choices;

use crate::Reach;
use crate::input::Input;

/// The size of an eager buffer in [`header_queue::replay`].
const BUFFER: usize = 1024;

/// The first byte picks the parser.
pub fn run(bytes: &[u8]) -> Reach {
    let input = &mut Input(bytes);
    input.pick(&[headers, mellanox, verbs])(input)
}

fn headers(input: &mut Input<'_>) -> Reach {
    let mut count = 0;
    let replayed = header_queue::replay(input.0, |entry| {
        let Ok(arrived) = entry else { return };
        // Reading every byte lets the sanitizer see one that is out of bounds.
        assert!(std::hint::black_box(arrived.payload.to_vec()).len() <= BUFFER);
        if let Some((_, inline, body)) = packet::parse(arrived.header, arrived.payload) {
            assert!(inline.bytes().len() <= packet::INLINE);
            assert!(arrived.payload.starts_with(body) && arrived.payload.len() - body.len() < 4);
        }
        count += 1;
    });
    replayed.unwrap();
    count
}

fn mellanox(input: &mut Input<'_>) -> Reach {
    let generation = input.pick(&[Generation::Tavor, Generation::Arbel, Generation::Hermon]);
    let bytes = input.array();
    let completion = layout::parse_completion(generation, bytes);
    let pair = [0, bytes[1], bytes[2], bytes[3]];
    assert_eq!(completion.pair.to_be_bytes(), pair);
    let is_error = match generation {
        Generation::Hermon => bytes[31] & 0x1f == 0x1e,
        Generation::Tavor | Generation::Arbel => bytes[28] >= 0xfe,
    };
    let len = u32::from_be_bytes([bytes[20], bytes[21], bytes[22], bytes[23]]);
    check(completion.outcome, is_error, len)
}

fn verbs(input: &mut Input<'_>) -> Reach {
    let entry: ibv_wc = zerocopy::transmute!(input.array::<{ size_of::<ibv_wc>() }>());
    let outcome = verbs::parse_completion(&entry).outcome;
    check(outcome, entry.status != 0, entry.byte_len)
}

/// An error never passes for a success.
fn check(outcome: Outcome, is_error: bool, reported: u32) -> Reach {
    match outcome {
        Outcome::Sent => assert!(!is_error),
        Outcome::Received { len, .. } => assert!(!is_error && len == reported),
        Outcome::Failed(syndrome) => assert!(syndrome.to_string().contains("syndrome")),
    }
    usize::from(!matches!(outcome, Outcome::Failed(_)))
}
