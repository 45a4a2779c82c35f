//! Memory for the copies that the engine makes, so that the steady state allocates none.

use alloc::vec::Vec;

use crate::Result;

/// Vectors that were used before, by capacity, which is a power of two.
pub(super) struct Pool {
    classes: [Vec<Vec<u8>>; 21],
    /// How many more bytes may be kept idle.
    room: usize,
}

impl Pool {
    pub fn new(room: usize) -> Self {
        Self {
            classes: Default::default(),
            room,
        }
    }

    /// An empty vector with room for `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        let capacity = len.checked_next_power_of_two().unwrap_or(len);
        let class = self.classes.get_mut(capacity.ilog2() as usize);
        let capacity = if class.is_some() { capacity } else { len };
        if let Some(bytes) = class.and_then(Vec::pop) {
            self.room += bytes.capacity();
            return Ok(bytes);
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(capacity)?;
        Ok(bytes)
    }

    pub fn give(&mut self, mut bytes: Vec<u8>) {
        let capacity = bytes.capacity();
        if (1..=self.room).contains(&capacity)
            && let Some(class) = self.classes.get_mut(capacity.ilog2() as usize)
            && class.try_reserve(1).is_ok()
        {
            bytes.clear();
            class.push(bytes);
            self.room -= capacity;
        }
    }
}
