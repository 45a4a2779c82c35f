//! Counts of what an endpoint has sent and received.

use alloc::vec::Vec;
use core::ops::{Add, AddAssign};
use core::sync::atomic::{Ordering, compiler_fence};

use zerocopy::FromZeros;

use crate::Peer;

/// A number of operations, and their bytes of payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[repr(C)]
pub struct Tally {
    /// How many.
    pub count: u64,
    /// Their lengths, added up.
    pub bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub(crate) fn note(&mut self, len: u64) {
        self.count = self.count.wrapping_add(1);
        // Else the compiler makes one vector addition of the two, which takes five instructions.
        compiler_fence(Ordering::SeqCst);
        self.bytes = self.bytes.wrapping_add(len);
    }
}

impl Add for Tally {
    type Output = Self;

    /// A peer may claim any length for its message, so the sum may wrap.
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self {
            count: self.count.wrapping_add(other.count),
            bytes: self.bytes.wrapping_add(other.bytes),
        }
    }
}

impl AddAssign for Tally {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// What has passed between an endpoint and some of its peers. A message counts as sent when it
/// begins to leave, and as received when its envelope has come.
///
/// Puts, gets and atomics on a window that is mapped here are plain loads and stores, and are not
/// counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct Traffic {
    /// Messages that we sent whole, before their receives were known.
    pub eager_sent: Tally,
    /// Messages whose payload stayed with us until a receive had matched them.
    pub rendezvous_sent: Tally,
    /// Messages that came whole.
    pub eager_received: Tally,
    /// Messages whose payload stayed with the peer until a receive had matched them.
    pub rendezvous_received: Tally,
    /// Our puts.
    pub puts: Tally,
    /// Our gets.
    pub gets: Tally,
    /// Our atomics.
    pub atomics: Tally,
    /// Messages that had to be kept, since they came before their receives.
    pub unexpected: u64,
    /// How often we ran out of credit, and had to ask for more.
    pub credit_waits: u64,
    /// Payloads that we moved by a single copy, straight between the two buffers.
    pub single_copies: u64,
    /// Payloads that were offered for a single copy, and had to go through the link after all.
    pub single_copies_refused: u64,
}

impl Traffic {
    /// The messages sent, by either protocol.
    pub fn sent(&self) -> Tally {
        self.eager_sent + self.rendezvous_sent
    }

    /// The messages received, by either protocol.
    pub fn received(&self) -> Tally {
        self.eager_received + self.rendezvous_received
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.eager_sent += other.eager_sent;
        self.rendezvous_sent += other.rendezvous_sent;
        self.eager_received += other.eager_received;
        self.rendezvous_received += other.rendezvous_received;
        self.puts += other.puts;
        self.gets += other.gets;
        self.atomics += other.atomics;
        self.unexpected += other.unexpected;
        self.credit_waits += other.credit_waits;
        self.single_copies += other.single_copies;
        self.single_copies_refused += other.single_copies_refused;
    }
}

/// The counts of an endpoint since it was opened.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Each of its devices, used or not.
    pub devices: Vec<DeviceStats>,
    /// Each peer that it has or had a link to. The traffic of a peer that was removed counts only
    /// for its device, and so may that of one which connected to us and has gone.
    pub peers: Vec<PeerStats>,
}

/// The counts of one device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceStats {
    /// Its name in `TAGWIRE_DEVICES`.
    pub name: &'static str,
    /// What it has carried.
    pub traffic: Traffic,
    /// Packets that it sent again. Those of the kernel's TCP, or of a card, are not seen.
    pub resends: u64,
}

/// The counts of one peer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PeerStats {
    /// Who it is.
    pub peer: Peer,
    /// The device of its last link.
    pub device: &'static str,
    /// What has passed between us.
    pub traffic: Traffic,
}

impl Stats {
    /// The traffic of all devices.
    pub fn total(&self) -> Traffic {
        let mut total = Traffic::default();
        self.devices.iter().for_each(|it| total += it.traffic);
        total
    }
}
