//! A UDP socket that needs only POSIX: one call for each packet.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::time::Duration;

use tagwire_core::datagram::{Capacity, Fault, Inbox, Packet};
use tagwire_core::memory::{try_push, try_vec};
use tagwire_core::{Descriptor, Instant, Result};
use tagwire_devices::udp::{MAX_PAYLOAD, Socket};

use super::{Bound, canonical};

/// POSIX cannot tell a path's MTU. This fits an Ethernet frame, and a path that takes less either
/// cuts packets up or is found out by their loss.
const ASSUMED_MTU: usize = 1452;
const LOOPBACK_MTU: usize = 8192;
/// The most descriptors to spend on waiting for bad news.
const MAX_PORT_CHECKS: usize = 8;
/// How long bad news takes at most to come back, and how often we look for it meanwhile.
const ERROR_WAIT: Duration = Duration::from_millis(50);
const LOOK_EVERY: Duration = Duration::from_millis(2);
/// As much of a probe as identifies it.
const QUOTE: usize = 16;

/// POSIX reports a closed port only to a connected socket. So beside each probe, an empty packet
/// goes out from one that is made for the purpose.
struct PortCheck {
    twin: socket2::Socket,
    to: SocketAddr,
    quote: [u8; QUOTE],
    /// Set by the first tick.
    until: Option<Instant>,
}

/// See the module.
pub struct PortableSocket {
    bound: Bound,
    buffer: Vec<MaybeUninit<u8>>,
    port_checks: Vec<PortCheck>,
    /// Those that were answered with "port unreachable".
    refused: Vec<PortCheck>,
    last_tick: Instant,
}

impl PortableSocket {
    /// Takes a socket over.
    pub fn new(bound: Bound) -> Result<Self> {
        Ok(Self {
            bound,
            buffer: try_vec(MaybeUninit::uninit(), MAX_PAYLOAD)?,
            port_checks: Vec::new(),
            refused: Vec::new(),
            last_tick: Instant(0),
        })
    }
}

impl Socket for PortableSocket {
    fn port(&self) -> u16 {
        self.bound.local.port()
    }

    fn capacity(&self) -> Capacity {
        self.bound.capacity()
    }

    fn mtu(&mut self, to: SocketAddr) -> usize {
        match to.ip().is_loopback() {
            true => LOOPBACK_MTU,
            false => ASSUMED_MTU,
        }
    }

    fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> usize {
        let name = self.bound.name(to);
        let is_taken = |packet: &&Packet<'_>| {
            let parts = [packet.head, packet.body].map(IoSlice::new);
            let sent = self.bound.socket.send_to_vectored(&parts, &name);
            !sent.is_err_and(|cause| self.bound.refused(to, &cause))
        };
        packets.iter().take_while(is_taken).count()
    }

    fn probe(&mut self, to: SocketAddr, packet: &[u8]) {
        self.send(to, &[Packet::whole(packet)]);
        if self.port_checks.len() < MAX_PORT_CHECKS
            && let Some(&quote) = packet.first_chunk()
            && let Ok(twin) = self.bound.connected_twin(to)
            && twin.send(&[]).is_ok()
        {
            let check = PortCheck {
                twin,
                to,
                quote,
                until: None,
            };
            // The next probe is another chance.
            _ = try_push(&mut self.port_checks, check);
        }
    }

    fn receive(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let had_faults = self.bound.has_faults() || !self.refused.is_empty();
        if had_faults {
            self.bound.report_faults(inbox);
            for PortCheck { to, quote, .. } in self.refused.drain(..) {
                inbox.fault(to, Fault::Gone, Some(&quote));
            }
        }
        let (len, from) = match self.bound.socket.recv_from(&mut self.buffer) {
            Ok(received) => received,
            Err(cause) => return had_faults || cause.kind() == io::ErrorKind::Interrupted,
        };
        // SAFETY: the system has written that many bytes.
        let bytes = unsafe { self.buffer[..len].assume_init_ref() };
        if let Some(from) = from.as_socket() {
            inbox.packet(canonical(from), Packet::whole(bytes));
        }
        true
    }

    fn tick(&mut self, now: Instant) {
        self.last_tick = now;
        let was_refused = |check: &mut PortCheck| {
            let error = check.twin.take_error().ok().flatten();
            error.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        };
        for check in self.port_checks.extract_if(.., was_refused) {
            _ = try_push(&mut self.refused, check);
        }
        (self.port_checks).retain_mut(|check| now < *check.until.get_or_insert(now + ERROR_WAIT));
    }

    fn arm(&mut self) -> Option<Instant> {
        let is_idle = !self.bound.has_faults() && self.refused.is_empty();
        is_idle.then(|| match self.port_checks.is_empty() {
            true => Instant::NEVER,
            false => self.last_tick + LOOK_EVERY,
        })
    }

    fn descriptor(&self) -> Option<Descriptor> {
        Some(self.bound.descriptor())
    }
}
