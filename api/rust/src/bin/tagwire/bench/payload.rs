//! Payloads whose every word depends on its place and on the number of the message.

use tagwire::raw::error;
use tagwire::{Error, Result};

/// How much of each payload is written and checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coverage {
    /// The first and the last word, so that timed rounds measure the library and not the check.
    Ends,
    Whole,
}

/// `count` payloads of `size` bytes, already in memory so that no round meets a page fault.
pub fn buffers(count: usize, size: usize) -> Result<Vec<Vec<u8>>> {
    let buffer = |_| {
        let mut bytes = Vec::new();
        let reserved = bytes.try_reserve_exact(size);
        reserved.map_err(|_| error!(OutOfMemory, "no memory for a payload of {size} bytes"))?;
        bytes.resize(size, 0xff);
        Ok(bytes)
    };
    (0..count).map(buffer).collect()
}

#[inline]
fn word(number: u64, index: usize) -> [u8; 8] {
    let scatter = (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    number.wrapping_add(scatter).to_le_bytes()
}

impl Coverage {
    /// The distance between the words that count, among `count`.
    #[inline]
    pub fn stride(self, count: usize) -> usize {
        match self {
            Self::Ends => count.saturating_sub(1).max(1),
            Self::Whole => 1,
        }
    }

    #[inline]
    pub fn write(self, payload: &mut [u8], number: u64) {
        let (words, rest) = payload.as_chunks_mut();
        let mut index = 0;
        while index < words.len() {
            words[index] = word(number, index);
            index += self.stride(words.len());
        }
        if !rest.is_empty() {
            rest.copy_from_slice(&word(number, words.len())[..rest.len()]);
        }
    }

    #[inline]
    pub fn matches(self, payload: &[u8], number: u64) -> bool {
        let (words, rest) = payload.as_chunks();
        let mut index = 0;
        while index < words.len() {
            if words[index] != word(number, index) {
                return false;
            }
            index += self.stride(words.len());
        }
        rest.is_empty() || word(number, words.len()).starts_with(rest)
    }

    #[inline]
    pub fn check(self, payload: &[u8], number: u64) -> Result<()> {
        match self.matches(payload, number) {
            true => Ok(()),
            false => Err(wrong(number)),
        }
    }
}

#[cold]
pub fn wrong(number: u64) -> Error {
    error!(Protocol, "payload {number} is not what was sent")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_or_a_stale_payload_is_noticed() {
        for size in [1, 7, 8, 9, 16, 100] {
            let mut payload = vec![0; size];
            Coverage::Whole.write(&mut payload, 5);
            assert!(Coverage::Whole.matches(&payload, 5) && Coverage::Ends.matches(&payload, 5));
            assert!(!Coverage::Ends.matches(&payload, 6));
            for at in 0..size {
                payload[at] ^= 1;
                assert!(!Coverage::Whole.matches(&payload, 5));
                assert!(!Coverage::Ends.matches(&payload, 5) || (at != 0 && at != size - 1));
                payload[at] ^= 1;
            }
        }
    }
}
