//! The calls on processes that the standard library lacks.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::{fmt, io, mem, ptr};

use tagwire_os_posix::errno::{check, retry};

/// How a process ended.
#[derive(Clone, Copy)]
pub enum Ending {
    Exited(u8),
    Killed(c_int),
}

impl Ending {
    /// The status as a shell gives it.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::Killed(signal) => 128 | signal as u8,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Killed(signal) => match signal_hook::low_level::signal_name(signal) {
                Some(name) => write!(f, "was killed by {name}"),
                None => write!(f, "was killed by signal {signal}"),
            },
        }
    }
}

/// Waits for a child to end but leaves it unreaped, so that its id is given to no one else.
pub fn await_ending(child: u32) -> io::Result<Ending> {
    // SAFETY: all zeros is a `siginfo_t`, which `waitid` fills in for a child that has ended.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        let options = libc::WEXITED | libc::WNOWAIT;
        retry(|| check(libc::waitid(libc::P_PID, child as _, &mut info, options)))?;
        Ok(match info.si_code {
            libc::CLD_EXITED => Ending::Exited(info.si_status() as u8),
            _ => Ending::Killed(info.si_status()),
        })
    }
}

/// Signals the process group that an unreaped child leads.
pub fn signal_group(leader: u32, signal: c_int) {
    // SAFETY: no memory is involved. It fails only if the group has no one left to signal.
    unsafe { libc::killpg(leader as _, signal) };
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a `sigaction`, and this call only reads the current one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Undoes a parent's choice to ignore `signal`.
pub fn restore_default(signal: c_int) {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

pub fn block_in_this_thread(signal: c_int) {
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
    }
}

/// The limit on open descriptors.
#[derive(Clone, Copy)]
pub struct DescriptorLimit(libc::rlimit);

impl DescriptorLimit {
    pub fn current() -> io::Result<Self> {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: the limit outlives the call.
        check(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) })?;
        Ok(Self(limit))
    }

    pub fn raised(mut self) -> Self {
        self.0.rlim_cur = self.0.rlim_max.min(1 << 20).max(self.0.rlim_cur);
        self
    }

    pub fn apply(self) -> io::Result<()> {
        // SAFETY: the limit outlives the call.
        check(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &self.0) }).map(drop)
    }
}

/// Waits until a write to `descriptor` would not block.
pub fn await_room(descriptor: RawFd) -> io::Result<()> {
    let mut member = libc::pollfd {
        fd: descriptor,
        events: libc::POLLOUT,
        revents: 0,
    };
    // SAFETY: there is one entry.
    retry(|| check(unsafe { libc::poll(&mut member, 1, -1) })).map(drop)
}
