//! Seeds, and the numbers that follow from them.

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

    pub fn below(&mut self, bound: u64) -> u64 {
        self.word() % bound
    }

    pub fn chance(&mut self, percent: u64) -> bool {
        percent > 0 && self.below(100) < percent
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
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
    for seed in (0..count).map(|step| first.unwrap_or(0).wrapping_add(step)) {
        let _blame = Blame(seed);
        scenario(seed);
    }
}

struct Blame(u64);

impl Drop for Blame {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let thread = std::thread::current();
            let (seed, test) = (self.0, thread.name().unwrap_or(""));
            eprintln!("failed with seed {seed}; to repeat: make simulate SEED={seed} ONLY={test}");
        }
    }
}
