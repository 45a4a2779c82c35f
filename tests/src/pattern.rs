//! Payloads that show a misplaced byte.

/// Bytes that differ with their place and with `seed`, and repeat at no power of two.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let words = (0..len.div_ceil(8) as u64)
        .map(|at| (at + (seed << 40) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mut bytes: Vec<u8> = words
        .map(u64::to_le_bytes)
        .collect::<Vec<_>>()
        .into_flattened();
    bytes.truncate(len);
    bytes
}
