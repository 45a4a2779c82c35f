//! The hash of our tables. Their keys come from admitted peers, so it is quick and not secret.

/// 2^64 divided by the golden ratio: an odd number without a pattern in its bits.
pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Multiplies, and folds the halves of the product. The check of a datagram is made with this, so
/// it is part of the wire format.
#[inline]
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// Mixes two words, so that every bit of each reaches every bit of the result.
#[inline]
pub fn fold(a: u64, b: u64) -> u64 {
    mix(a ^ GOLDEN, b ^ 0xd6e8_feb8_6659_fd93)
}
