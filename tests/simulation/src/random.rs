//! Seeds, and the numbers that follow from them.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// A test stops after so many of its seeds have failed.
const MOST_FAILURES: usize = 12;

/// The SplitMix64 generator. It is spelt out so that a seed means the same in every version.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let word = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }
}

impl Choices for Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.word() % bound
    }
}

/// Where decisions come from: a seed, or the input of a fuzzer.
pub trait Choices {
    fn below(&mut self, bound: u64) -> u64;

    fn index(&mut self, bound: usize) -> usize {
        self.below(bound as u64) as usize
    }

    fn chance(&mut self, percent: u64) -> bool {
        percent > 0 && self.below(100) < percent
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }
}

/// The size of a long test: `long`, or `short` if `SHORT` is set.
pub fn unless_short(long: u64, short: u64) -> u64 {
    match std::env::var_os("SHORT") {
        Some(value) if !value.is_empty() => short,
        _ => long,
    }
}

/// Runs `scenario` with `count` seeds, or `SEEDS` if that is set, starting from `SEED` or 0.
/// With `SEED` alone, it runs only that one.
pub fn for_seeds(count: u64, scenario: impl Fn(u64)) {
    let number = |name| {
        let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
        let number = text.parse::<u64>();
        Some(number.unwrap_or_else(|_| panic!("{name}={text:?} is not a whole number")))
    };
    let first = number("SEED");
    let count = number("SEEDS").unwrap_or(if first.is_some() { 1 } else { count });
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("");
    let fails = |seed: &u64| {
        let failed = catch_unwind(AssertUnwindSafe(|| scenario(*seed))).is_err();
        if failed {
            let command = format!("cargo test --workspace {test} -- --include-ignored");
            eprintln!("failed with seed {seed}; to repeat: SEED={seed} {command}");
        }
        failed
    };
    let seeds = (0..count).map(|step| first.unwrap_or(0).wrapping_add(step));
    let failed: Vec<_> = seeds.filter(fails).take(MOST_FAILURES).collect();
    assert!(failed.is_empty(), "failed with seeds {failed:?}");
}
