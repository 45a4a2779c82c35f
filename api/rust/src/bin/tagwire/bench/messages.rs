//! The patterns of tagged messages.

use tagwire::raw::MAX_INJECT;
use tagwire::{Filter, Request, Result};

use super::payload::{Coverage, buffers};
use super::sampler::{Pair, Pattern};

const DATA: u64 = 1 << 62;
const ACKNOWLEDGEMENT: u64 = 1 << 61;

/// A message there and back.
pub struct PingPong {
    buffers: Vec<Vec<u8>>,
    number: u64,
}

impl PingPong {
    pub fn new(size: usize) -> Result<Self> {
        let buffers = buffers(2, size)?;
        Ok(Self { buffers, number: 0 })
    }
}

impl Pattern for PingPong {
    fn operations(&self) -> usize {
        2
    }

    /// The leader sends last, so that it reads the clock while its message is on the way.
    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        self.number += 1;
        coverage.write(&mut self.buffers[0], self.number);
        if !pair.leads {
            pair.endpoint.send(pair.peer, DATA, &self.buffers[0][..])?;
        }
        pair.endpoint
            .recv(pair.peer, DATA, &mut self.buffers[1][..])?;
        if pair.leads {
            pair.endpoint.send(pair.peer, DATA, &self.buffers[0][..])?;
        }
        coverage.check(&self.buffers[1], self.number)
    }
}

/// Messages in one direction, a window at a time, and then an acknowledgement.
pub struct Stream {
    window: Vec<Vec<u8>>,
    windows: usize,
    number: u64,
    requests: Vec<Request<Vec<u8>>>,
}

impl Stream {
    pub fn new(size: usize) -> Result<Self> {
        let fitting = |bytes: usize, most| (bytes / size.max(1)).clamp(1, most);
        let window = fitting(4 << 20, 256);
        Ok(Self {
            window: buffers(window, size)?,
            windows: fitting(16 << 20, 16_384) / window,
            number: 0,
            requests: Vec::with_capacity(window),
        })
    }

    fn send_window(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        // An inject leaves at once, so on a socket it would not share the batch's system call.
        let injects = pair.endpoint.shares_memory(pair.peer)?;
        pair.endpoint.batch(|endpoint| {
            // A buffer whose message left at once serves the next one too.
            for _ in 0..self.window.len() {
                let Some(buffer) = self.window.last_mut() else {
                    break;
                };
                self.number += 1;
                coverage.write(buffer, self.number);
                let may_inject = injects && buffer.len() <= MAX_INJECT;
                if !(may_inject && endpoint.inject(pair.peer, DATA, &buffer[..])?) {
                    let buffer = self.window.pop().unwrap_or_default();
                    self.requests.push(endpoint.isend(pair.peer, DATA, buffer)?);
                }
            }
            Result::<()>::Ok(())
        })?;
        for request in self.requests.drain(..) {
            self.window.push(pair.endpoint.wait(request)?.1);
        }
        Ok(())
    }

    fn receive_window(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        self.post_window(pair)?;
        self.await_window(pair, coverage)
    }

    fn post_window(&mut self, pair: &mut Pair<'_>) -> Result<()> {
        for buffer in self.window.drain(..) {
            self.requests
                .push(pair.endpoint.irecv(pair.peer, DATA, buffer)?);
        }
        Ok(())
    }

    fn await_window(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        for request in self.requests.drain(..) {
            let (_, buffer) = pair.endpoint.wait(request)?;
            self.number += 1;
            coverage.check(&buffer, self.number)?;
            self.window.push(buffer);
        }
        Ok(())
    }
}

impl Pattern for Stream {
    fn operations(&self) -> usize {
        self.windows * self.window.len()
    }

    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        if pair.leads {
            (0..self.windows).try_for_each(|_| self.send_window(pair, coverage))?;
            pair.endpoint
                .recv(pair.peer, ACKNOWLEDGEMENT, &mut ())
                .map(drop)
        } else {
            (0..self.windows).try_for_each(|_| self.receive_window(pair, coverage))?;
            pair.endpoint.send(pair.peer, ACKNOWLEDGEMENT, &())
        }
    }
}

/// A stream in each direction at once.
pub struct Duplex {
    outgoing: Stream,
    incoming: Stream,
}

impl Duplex {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self {
            outgoing: Stream::new(size)?,
            incoming: Stream::new(size)?,
        })
    }
}

impl Pattern for Duplex {
    fn operations(&self) -> usize {
        2 * self.outgoing.operations()
    }

    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        (0..self.outgoing.windows).try_for_each(|_| {
            self.incoming.post_window(pair)?;
            self.outgoing.send_window(pair, coverage)?;
            self.incoming.await_window(pair, coverage)
        })
    }
}

/// Many receives with a tag each, whose messages come in the worst order for a list.
pub struct DeepQueue {
    buffers: Vec<Vec<u8>>,
    requests: Vec<Request<Vec<u8>>>,
    depth: u64,
    number: u64,
}

impl DeepQueue {
    /// MPI keeps protocol flags in the tag, and so never matches on all of it.
    const IGNORED: u64 = 3 << 32;

    pub fn new(size: usize, depth: usize) -> Result<Self> {
        Ok(Self {
            buffers: buffers(depth, size)?,
            requests: Vec::with_capacity(depth),
            depth: depth as u64,
            number: 0,
        })
    }

    fn receive(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        for (tag, buffer) in (0..).zip(self.buffers.drain(..)) {
            let filter = Filter::tagged(tag).ignoring(Self::IGNORED);
            self.requests
                .push(pair.endpoint.irecv(pair.peer, filter, buffer)?);
        }
        pair.endpoint.send(pair.peer, ACKNOWLEDGEMENT, &())?;
        for (tag, request) in (0..).zip(self.requests.drain(..)) {
            let (_, buffer) = pair.endpoint.wait(request)?;
            coverage.check(&buffer, self.number + tag)?;
            self.buffers.push(buffer);
        }
        Ok(())
    }

    fn send(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        pair.endpoint.recv(pair.peer, ACKNOWLEDGEMENT, &mut ())?;
        for tag in (0..self.depth).rev() {
            coverage.write(&mut self.buffers[0], self.number + tag);
            pair.endpoint.send(pair.peer, tag, &self.buffers[0][..])?;
        }
        Ok(())
    }
}

impl Pattern for DeepQueue {
    fn operations(&self) -> usize {
        self.depth as usize
    }

    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()> {
        self.number += self.depth;
        match pair.leads {
            true => self.receive(pair, coverage),
            false => self.send(pair, coverage),
        }
    }
}
