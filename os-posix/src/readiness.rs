//! Asking which of many descriptors can be used without blocking.

use std::os::fd::RawFd;

use tagwire_core::memory::try_push;
use tagwire_core::{Descriptor, Result};

use crate::errno::{check, retry};

/// What to report about a descriptor. An error or a hang-up is reported in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest {
    /// That it has bytes or a connection to take.
    pub read: bool,
    /// That it has room, or has finished connecting.
    pub write: bool,
}

impl Interest {
    /// Reading only.
    pub const READ: Self = Self {
        read: true,
        write: false,
    };
    /// Reading and writing.
    pub const BOTH: Self = Self {
        read: true,
        write: true,
    };
}

/// News of one descriptor. An error or a hang-up sets both flags: the next call tells which.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// What the descriptor was added with.
    pub token: u64,
    /// A read would not block.
    pub readable: bool,
    /// A write would not block.
    pub writable: bool,
}

/// A set of descriptors. Each is reported for as long as it is ready, and none starves another.
pub trait Readiness: Send + Sized + 'static {
    /// An empty set.
    fn new() -> Result<Self>;

    /// Adds a descriptor, which must be removed before it is closed.
    fn add(&mut self, descriptor: RawFd, token: u64, interest: Interest) -> Result<()>;

    /// Changes what was given to `add`.
    fn modify(&mut self, descriptor: RawFd, token: u64, interest: Interest) -> Result<()>;

    /// Removes a descriptor, if it is there.
    fn remove(&mut self, descriptor: RawFd);

    /// Fills the start of `events` without blocking, and returns that part.
    fn ready<'a>(&mut self, events: &'a mut [Event]) -> &'a [Event];

    /// What is readable while any member is ready. Without one, a sleeper must wake to look.
    fn descriptor(&self) -> Option<Descriptor>;
}

/// [`Readiness`] through `poll`, which every system has. Its cost grows with the set.
#[derive(Default)]
pub struct PollSet {
    members: Vec<libc::pollfd>,
    tokens: Vec<u64>,
    /// Where the next report starts.
    turn: usize,
}

impl PollSet {
    fn position(&self, descriptor: RawFd) -> Option<usize> {
        self.members.iter().position(|held| held.fd == descriptor)
    }
}

pub(crate) fn pollfd(fd: RawFd, interest: Interest) -> libc::pollfd {
    let flag = |wanted, flag| if wanted { flag } else { 0 };
    libc::pollfd {
        fd,
        events: flag(interest.read, libc::POLLIN) | flag(interest.write, libc::POLLOUT),
        revents: 0,
    }
}

impl Readiness for PollSet {
    fn new() -> Result<Self> {
        Ok(Self::default())
    }

    fn add(&mut self, descriptor: RawFd, token: u64, interest: Interest) -> Result<()> {
        self.tokens.try_reserve(1)?;
        try_push(&mut self.members, pollfd(descriptor, interest))?;
        self.tokens.push(token);
        Ok(())
    }

    fn modify(&mut self, descriptor: RawFd, token: u64, interest: Interest) -> Result<()> {
        self.remove(descriptor);
        self.add(descriptor, token, interest)
    }

    fn remove(&mut self, descriptor: RawFd) {
        if let Some(at) = self.position(descriptor) {
            self.members.swap_remove(at);
            self.tokens.swap_remove(at);
        }
    }

    fn ready<'a>(&mut self, events: &'a mut [Event]) -> &'a [Event] {
        let len = self.members.len();
        // SAFETY: the vector holds `len` entries.
        let poll = || check(unsafe { libc::poll(self.members.as_mut_ptr(), len as _, 0) });
        if retry(poll).unwrap_or(0) == 0 {
            return &[];
        }
        let first = self.turn % len;
        let ready = (first..len)
            .chain(0..first)
            .filter(|at| self.members[*at].revents != 0);
        let mut count = 0;
        for (event, at) in events.iter_mut().zip(ready) {
            let flags = self.members[at].revents;
            *event = Event {
                token: self.tokens[at],
                readable: flags & !libc::POLLOUT != 0,
                writable: flags & !libc::POLLIN != 0,
            };
            self.turn = at + 1;
            count += 1;
        }
        &events[..count]
    }

    fn descriptor(&self) -> Option<Descriptor> {
        None
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn ready_members_take_turns() {
        let (left, right) = UnixStream::pair().unwrap();
        let mut set = PollSet::new().unwrap();
        set.add(left.as_raw_fd(), 1, Interest::READ).unwrap();
        let mut events = [Event::default()];
        assert!(set.ready(&mut events).is_empty());

        set.modify(left.as_raw_fd(), 1, Interest::BOTH).unwrap();
        set.add(right.as_raw_fd(), 2, Interest::BOTH).unwrap();
        assert_eq!([(); 3].map(|()| set.ready(&mut events)[0].token), [1, 2, 1]);
    }
}
