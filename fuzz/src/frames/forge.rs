//! Frames of the right shape, with any values.

use tagwire_simulation::random::Choices;

use crate::input::Input;

/// The fields after each first byte from 1 on. A digit is a number of so many bytes, `t` a ticket,
/// `k` the key of a region and `x` an exposure. The field after `*` counts the payload.
const LAYOUTS: [&str; 16] = [
    "*18",
    "84418*4",
    "844188tx",
    "tt8",
    "t*4",
    "t1",
    "t",
    "81",
    "8",
    "tk8*8218",
    "tk88218x",
    "tk882x",
    "tk882111*2",
    "1444",
    "1",
    "xx2",
];
const LONGEST_PAYLOAD: u64 = 9000;

/// `tickets` are those of the endpoint's own operations.
pub fn frame(input: &mut Input<'_>, tickets: &[u64]) -> Vec<u8> {
    let kind = input.index(LAYOUTS.len());
    let (mut bytes, mut payload, mut counts) = (vec![kind as u8 + 1], 0, false);
    for field in LAYOUTS[kind].bytes() {
        match field {
            b'*' => counts = true,
            b'x' => bytes.extend([input.pick(&[0, 1]); 24]),
            b'k' => bytes.extend(input.below(4).to_le_bytes()),
            b't' => bytes.extend(ticket(input, tickets).to_le_bytes()),
            digit => {
                let width = usize::from(digit - b'0');
                let value = input.number() & u64::MAX >> (64 - 8 * width);
                bytes.extend(&value.to_le_bytes()[..width]);
                if std::mem::take(&mut counts) {
                    payload = value.min(LONGEST_PAYLOAD) as usize;
                }
            }
        }
    }
    bytes.resize(bytes.len() + payload, input.below(256) as u8);
    bytes
}

fn ticket(input: &mut Input<'_>, known: &[u64]) -> u64 {
    match input.index(8) {
        0 => u64::MAX,
        1 => input.number(),
        // The endpoint also makes records of its own, in the first slots that are free.
        2 | 3 => input.below(4) << 32 | input.below(8),
        _ if known.is_empty() => 0,
        _ => input.pick(known),
    }
}
