//! Memory that a group keeps between calls, so that a call like an earlier one allocates nothing.

use alloc::vec::Vec;

use crate::memory::try_vec;
use crate::{ErrorKind, Result, error};

const CACHE_LINE: usize = 64;

#[derive(Default)]
pub(super) struct Scratch(Vec<u8>);

impl Scratch {
    /// `len` bytes with any content, at a multiple of `align`.
    #[inline]
    pub fn bytes(&mut self, len: usize, align: usize) -> Result<&mut [u8]> {
        let align = align.max(CACHE_LINE);
        if self.0.len() < len + align {
            self.0 = try_vec(0, len + align)?;
        }
        let start = self.0.as_ptr().addr().wrapping_neg() & (align - 1);
        Ok(&mut self.0[start..start + len])
    }
}

/// Where parts of varying length start, in bytes.
#[derive(Default)]
pub(super) struct Offsets(Vec<usize>);

impl Offsets {
    /// Lays out `counts` in `values`, after checking that there is one for each of `members`, and
    /// that they fill it.
    pub fn of<T>(&mut self, counts: &[usize], members: usize, values: &[T]) -> Result<&[usize]> {
        let (given, len) = (counts.len(), values.len());
        if given != members {
            return Err(error!(
                Invalid,
                "a group of {members} needs {members} counts, not {given}"
            ));
        }
        let total = total(counts)?;
        if total != len {
            return Err(error!(
                Invalid,
                "the counts add up to {total} elements, and their buffer has {len}"
            ));
        }
        self.0.clear();
        self.0.try_reserve(members + 1)?;
        self.0.push(0);
        self.0.extend(counts.iter().scan(0, |end, count| {
            *end += count * size_of::<T>();
            Some(*end)
        }));
        Ok(&self.0)
    }
}

pub(super) fn total(counts: &[usize]) -> Result<usize> {
    let sum = (counts.iter()).try_fold(0usize, |sum, count| sum.checked_add(*count));
    sum.ok_or_else(|| crate::Error::new(ErrorKind::Invalid, "the sum of the counts overflows"))
}

#[derive(Default)]
pub(super) struct Room {
    pub scratch: Scratch,
    pub sent: Offsets,
    pub received: Offsets,
}
