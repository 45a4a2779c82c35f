//! The patterns of puts, gets and atomics, on windows that the library allocates.

use std::hint::black_box;
use std::time::Duration;

use tagwire::{Region, RegionOptions, Remote, Result};

use super::payload::{Coverage, buffers, wrong};
use super::sampler::{Pair, Pattern};

const KEY: u64 = 1 << 60;
/// Gets and atomics take less than a reading of the clock, so a round has this many.
const REPEATS: usize = 64;
/// A put that is not whole after this long never will be.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

/// A window on each rank.
struct Windows {
    own: Region,
    theirs: Remote,
}

impl Windows {
    fn new(pair: &mut Pair<'_>, content: &[u8]) -> Result<Self> {
        let own = pair
            .endpoint
            .allocate(content.len(), &RegionOptions::default())?;
        own.write(0, content)?;
        let mut key = 0u64;
        pair.endpoint.send(pair.peer, KEY, &own.key())?;
        pair.endpoint.recv(pair.peer, KEY, &mut key)?;
        Ok(Self {
            own,
            theirs: Remote::new(key, 0),
        })
    }
}

/// A put there and back. Each side polls its own window.
pub struct PutPong {
    windows: Windows,
    buffers: Vec<Vec<u8>>,
    number: u64,
}

impl PutPong {
    pub fn new(pair: &mut Pair<'_>, size: usize) -> Result<Self> {
        let mut buffers = buffers(2, size)?;
        Coverage::Whole.write(&mut buffers[0], 0);
        let windows = Windows::new(pair, &buffers[0])?;
        Ok(Self {
            windows,
            buffers,
            number: 0,
        })
    }

    /// The bytes of one put arrive in any order, so all that count are compared until they are right.
    fn await_put(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        let (window, number, seen) = (&self.windows.own, self.number, &mut self.buffers[1]);
        let arrived = |seen: &mut [u8]| {
            let read = match coverage {
                Coverage::Ends if seen.len() > 32 => {
                    let tail = seen.len() - 16;
                    window
                        .read(0, &mut seen[..8])
                        .and(window.read(tail, &mut seen[tail..]))
                }
                _ => window.read(0, seen),
            };
            read.is_ok() && coverage.matches(seen, number)
        };
        pair.endpoint
            .watch_until(PATIENCE, |_| arrived(seen))
            .map_err(|_| wrong(number))
    }
}

impl Pattern for PutPong {
    fn operations(&self) -> usize {
        2
    }

    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        self.number += 1;
        coverage.write(&mut self.buffers[0], self.number);
        if pair.leads {
            self.await_put(pair, coverage)?;
        }
        pair.endpoint
            .inject_put(pair.peer, self.windows.theirs, &self.buffers[0][..])?;
        if !pair.leads {
            self.await_put(pair, coverage)?;
        }
        Ok(())
    }
}

/// The leader reads the other's window. The other only makes progress, as it waits for the next
/// word from the leader.
pub struct Get {
    windows: Windows,
    buffer: Vec<u8>,
}

impl Get {
    const CONTENT: u64 = 1;

    pub fn new(pair: &mut Pair<'_>, size: usize) -> Result<Self> {
        let mut buffer = buffers(1, size)?.concat();
        Coverage::Whole.write(&mut buffer, Self::CONTENT);
        let windows = Windows::new(pair, &buffer)?;
        Ok(Self { windows, buffer })
    }
}

impl Pattern for Get {
    fn operations(&self) -> usize {
        REPEATS
    }

    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        if !pair.leads {
            return Ok(());
        }
        coverage.write(&mut self.buffer, !Self::CONTENT);
        for _ in 0..REPEATS {
            pair.endpoint.get(
                pair.peer,
                self.windows.theirs,
                black_box(&mut self.buffer[..]),
            )?;
        }
        coverage.check(&self.buffer, Self::CONTENT)
    }
}

/// The leader counts in the other's window.
pub struct FetchAdd {
    windows: Windows,
    count: u64,
}

impl FetchAdd {
    pub fn new(pair: &mut Pair<'_>) -> Result<Self> {
        let windows = Windows::new(pair, &[0; 8])?;
        Ok(Self { windows, count: 0 })
    }
}

impl Pattern for FetchAdd {
    fn operations(&self) -> usize {
        REPEATS
    }

    fn round(&mut self, pair: &mut Pair<'_>, _: Coverage) -> Result<()> {
        for _ in 0..if pair.leads { REPEATS } else { 0 } {
            if pair
                .endpoint
                .fetch_add(pair.peer, self.windows.theirs, 1u64)?
                != self.count
            {
                return Err(wrong(self.count));
            }
            self.count += 1;
        }
        Ok(())
    }
}
