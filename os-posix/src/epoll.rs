//! [`Readiness`] through epoll, whose cost does not grow with the number of idle descriptors.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use tagwire_core::{Descriptor, Result};
use tagwire_devices::rdma::Watch;

use crate::errno::{OrExplain, check, own, retry};
use crate::readiness::{Event, Interest, Readiness};

const BATCH: usize = 64;

/// An epoll instance. illumos has them too.
pub struct Epoll(OwnedFd);

impl Epoll {
    fn control(&self, verb: i32, fd: RawFd, token: u64, interest: Interest) -> io::Result<()> {
        let flag = |wanted, flag| if wanted { flag as u32 } else { 0 };
        let mut event = libc::epoll_event {
            events: flag(interest.read, libc::EPOLLIN) | flag(interest.write, libc::EPOLLOUT),
            u64: token,
        };
        // SAFETY: `event` outlives the call.
        check(unsafe { libc::epoll_ctl(self.0.as_raw_fd(), verb, fd, &mut event) }).map(drop)
    }
}

impl Readiness for Epoll {
    fn new() -> Result<Self> {
        // SAFETY: the descriptor is new.
        let epoll = unsafe { own(libc::epoll_create1(libc::EPOLL_CLOEXEC)) };
        epoll.map(Self).or_explain("open an epoll descriptor")
    }

    fn add(&mut self, descriptor: RawFd, token: u64, interest: Interest) -> Result<()> {
        self.control(libc::EPOLL_CTL_ADD, descriptor, token, interest)
            .or_explain("watch a descriptor")
    }

    fn modify(&mut self, descriptor: RawFd, token: u64, interest: Interest) -> Result<()> {
        self.control(libc::EPOLL_CTL_MOD, descriptor, token, interest)
            .or_explain("watch a descriptor")
    }

    fn remove(&mut self, descriptor: RawFd) {
        // This fails only for a descriptor that is not in the set.
        let _ = self.control(libc::EPOLL_CTL_DEL, descriptor, 0, Interest::READ);
    }

    fn ready<'a>(&mut self, events: &'a mut [Event]) -> &'a [Event] {
        let mut raw = [libc::epoll_event { events: 0, u64: 0 }; BATCH];
        let (epoll, most) = (self.0.as_raw_fd(), events.len().min(BATCH) as i32);
        // SAFETY: `raw` has room for `most` events.
        let wait = || check(unsafe { libc::epoll_wait(epoll, raw.as_mut_ptr(), most, 0) });
        let count = retry(wait).unwrap_or(0) as usize;
        for (event, raw) in events.iter_mut().zip(&raw[..count]) {
            let flags = raw.events as i32;
            *event = Event {
                token: raw.u64,
                readable: flags & !libc::EPOLLOUT != 0,
                writable: flags & !libc::EPOLLIN != 0,
            };
        }
        &events[..count]
    }

    fn descriptor(&self) -> Option<Descriptor> {
        Some(self.0.as_raw_fd())
    }
}

impl Watch for Epoll {
    fn add(&mut self, member: Descriptor) -> Result<()> {
        Readiness::add(self, member, 0, Interest::READ)
    }

    fn descriptor(&self) -> Option<Descriptor> {
        Readiness::descriptor(self)
    }
}
