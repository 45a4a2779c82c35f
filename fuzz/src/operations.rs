//! Series of operations and faults on a small cluster, checked against the simulation's ledger:
//! messages, puts, gets, atomics, counters, triggers, cancels, checkpoints and deaths.

use tagwire_simulation::cluster::{Scale, Story};
use tagwire_simulation::random::Choices;

use crate::Reach;
use crate::input::Input;

/// The first bytes pick the weather and the settings, and the others a step each few.
pub fn run(bytes: &[u8]) -> Reach {
    let input = &mut Input(bytes);
    let scale = Scale {
        processes: input.pick(&[2, 3]),
        longest: 20_000,
    };
    let mut story = Story::new(input, scale);
    while !input.is_empty() {
        story.step(input);
    }
    story.finish().succeeded
}
