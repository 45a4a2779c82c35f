//! The patterns of collectives, in which every rank of the job takes part.

use tagwire::raw::memory::try_vec;
use tagwire::reduction::Sum;
use tagwire::{Group, Result};

use super::payload::{Coverage, buffers, wrong};
use super::sampler::{Pair, Pattern};

/// Enough calls in a round to hide the reading of the clock.
fn calls_for(size: usize) -> usize {
    ((16 << 10) / size.max(1)).clamp(1, 16)
}

pub struct Barrier(pub Group);

impl Pattern for Barrier {
    fn operations(&self) -> usize {
        calls_for(0)
    }

    fn round(&mut self, pair: &mut Pair<'_>, _: Coverage) -> Result<()> {
        (0..calls_for(0)).try_for_each(|_| pair.endpoint.group(&mut self.0).barrier())
    }
}

/// A sum of `f64`s that are whole numbers, and so is exact.
pub struct AllReduce {
    group: Group,
    from: Vec<f64>,
    into: Vec<f64>,
    number: usize,
}

impl AllReduce {
    pub fn new(group: Group, size: usize) -> Result<Self> {
        let buffer = || try_vec(1.0, size / size_of::<f64>());
        Ok(Self {
            group,
            from: buffer()?,
            into: buffer()?,
            number: 0,
        })
    }
}

impl Pattern for AllReduce {
    fn operations(&self) -> usize {
        calls_for(size_of_val(&self.from[..]))
    }

    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        let (rank, size, count) = (self.group.rank(), self.group.size(), self.from.len());
        let stride = coverage.stride(count);
        for _ in 0..self.operations() {
            self.number += 1;
            let mut index = 0;
            while index < count {
                self.from[index] = (self.number + index + rank) as f64;
                index += stride;
            }
            let mut world = pair.endpoint.group(&mut self.group);
            world.all_reduce_into(&self.from, &mut self.into, Sum)?;
            index = 0;
            while index < count {
                let sum = size * (self.number + index) + size * (size - 1) / 2;
                if self.into[index] != sum as f64 {
                    return Err(wrong(self.number as u64));
                }
                index += stride;
            }
        }
        Ok(())
    }
}

/// `size` bytes from each rank to each.
pub struct AllToAll {
    group: Group,
    size: usize,
    buffers: Vec<Vec<u8>>,
    number: u64,
}

impl AllToAll {
    pub fn new(group: Group, size: usize) -> Result<Self> {
        Ok(Self {
            buffers: buffers(2, size.saturating_mul(group.size()))?,
            group,
            size,
            number: 0,
        })
    }
}

impl Pattern for AllToAll {
    fn operations(&self) -> usize {
        calls_for(self.size)
    }

    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        let (me, ranks, size) = (self.group.rank(), self.group.size(), self.size);
        let part = |rank: usize| rank * size..(rank + 1) * size;
        for _ in 0..self.operations() {
            self.number += (ranks * ranks) as u64;
            let number = |from: usize, to: usize| self.number + (from * ranks + to) as u64;
            let (from, into) = self.buffers.split_at_mut(1);
            let (from, into) = (&mut from[0], &mut into[0]);
            (0..ranks).for_each(|to| coverage.write(&mut from[part(to)], number(me, to)));
            pair.endpoint
                .group(&mut self.group)
                .all_to_all(from, into)?;
            (0..ranks).try_for_each(|from| coverage.check(&into[part(from)], number(from, me)))?;
        }
        Ok(())
    }
}
