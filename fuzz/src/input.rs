//! The fuzzer's bytes, as a series of choices.

use tagwire_simulation::random::Choices;

/// Past its end, it gives zeros and empty slices.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, most: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(most.min(self.0.len()));
        self.0 = rest;
        taken
    }

    /// Up to `most` bytes, after their count.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.index(most + 1);
        self.take(len)
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, taken) = ([0; N], self.take(N));
        array[..taken.len()].copy_from_slice(taken);
        array
    }

    /// Any number, but mostly a small one or one next to a power of two.
    pub fn number(&mut self) -> u64 {
        match self.index(8) {
            0..=2 => self.below(4),
            3 | 4 => self.below(256),
            5 => self.below(1 << 16),
            6 => (1u64.unbounded_shl(self.below(65) as u32)).wrapping_sub(self.below(3)),
            _ => u64::from_le_bytes(self.array()),
        }
    }
}

impl Choices for Input<'_> {
    fn below(&mut self, bound: u64) -> u64 {
        let bits = u64::BITS - (bound - 1).leading_zeros();
        let bytes = self.take(bits.div_ceil(8) as usize).iter();
        bytes.fold(0, |word, byte| word << 8 | u64::from(*byte)) % bound
    }
}
