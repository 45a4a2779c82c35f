//! An endpoint's last snapshot, in memory that `tagwire inspect` reads with no help from its owner.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use std::time::Duration;

use tagwire_core::diagnosis::Snapshot;
use tagwire_core::{Address, Instant};
use tagwire_os_posix::stderr;
use zerocopy::{FromZeros, TryFromBytes};

use super::Dialect;
use super::presence::Poller;

/// Changes with the layout, whose size is checked too.
const FORMAT: u64 = u64::from_be_bytes(*b"twboard1");
/// An endpoint that has not polled for this long is not in the library.
const ABSENCE: Duration = Duration::from_secs(1);
const MOST_READS: usize = 20;

/// What an endpoint shows of itself.
#[derive(FromZeros)]
#[repr(C)]
pub struct Board {
    /// Odd while the snapshot is being written.
    edition: AtomicU64,
    format: u64,
    /// When it last polled, and until when it has said that it may sleep.
    seen_at: u64,
    rests_until: u64,
    /// The endpoint's id.
    pub id: u64,
    pub(super) host: u32,
    /// The id of its process, as that knows it.
    pub process: u32,
    /// One more than the rank of that process, or 0.
    rank: u32,
    /// The API that it serves.
    pub dialect: Dialect,
    is_at_barrier: bool,
    /// Its state when it last looked.
    pub snapshot: Snapshot,
}

/// What the process of an endpoint is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It polls the endpoint, or sleeps on it.
    Polling,
    /// It does so only to serve its peers, from the launcher's barrier.
    AtBarrier,
    /// It has done neither for this long.
    Away(Duration),
    /// A signal or a debugger holds it.
    Stopped,
}

impl Board {
    pub(super) fn begin(&mut self, address: &Address, now: Instant) {
        (self.id, self.host) = (address.id(), address.host());
        (self.process, self.dialect) = (std::process::id(), Dialect::spoken());
        self.note_presence(Poller::Program, now, now);
        self.update(|snapshot| snapshot.taken_at = now.0);
        self.format = FORMAT;
    }

    pub(super) fn note_presence(&mut self, poller: Poller, now: Instant, rests_until: Instant) {
        match poller {
            Poller::Helper => self.rests_until = self.rests_until.min(now.0),
            _ => (self.seen_at, self.rests_until) = (now.0, rests_until.0),
        }
        self.is_at_barrier = poller == Poller::Barrier;
        self.rank = stderr::rank().map_or(0, |rank| rank + 1);
    }

    pub(super) fn update(&mut self, update: impl FnOnce(&mut Snapshot)) {
        self.edition.fetch_add(1, SeqCst);
        fence(SeqCst);
        update(&mut self.snapshot);
        self.edition.fetch_add(1, SeqCst);
    }

    /// Copies another process's board. `None` if it is of another version, or not ready yet.
    pub fn read(file: &File) -> io::Result<Option<Box<Self>>> {
        let mut bytes = vec![0; size_of::<Self>()];
        if file.metadata()?.len() != bytes.len() as u64 {
            return Ok(None);
        }
        let edition = || {
            let mut word = [0; 8];
            file.read_exact_at(&mut word, 0)
                .map(|()| u64::from_ne_bytes(word))
        };
        // One that was stopped as it wrote is shown as it is.
        for _ in 0..MOST_READS {
            let before = edition()?;
            file.read_exact_at(&mut bytes, 0)?;
            if before.is_multiple_of(2) && edition()? == before {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let board = Self::try_read_from_bytes(&bytes).ok();
        Ok(board.filter(|it| it.format == FORMAT).map(Box::new))
    }

    /// The rank of its process, if that is known.
    pub fn rank(&self) -> Option<u32> {
        self.rank.checked_sub(1)
    }

    /// What its process is doing, unless that is stopped.
    pub fn activity(&self, now: Instant) -> Activity {
        match now - Instant(self.seen_at.max(self.rests_until)) {
            absence if absence >= ABSENCE => Activity::Away(absence),
            _ if self.is_at_barrier => Activity::AtBarrier,
            _ => Activity::Polling,
        }
    }
}
