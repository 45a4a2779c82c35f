//! One UDP port that has both a socket and rings, and when to look at which.
//!
//! A look at the rings is a load, and one at the socket a system call. So the socket is read only
//! while it has news or the program has counted a packet for it, and now and then for what comes
//! by other interfaces. While the program is detached, every poll reads it.

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use tagwire_core::datagram::{Capacity, Fault, Inbox, Packet};
use tagwire_core::{Descriptor, Instant};

use super::bulk::Bulk;
use super::queue::{LONGEST_FRAME, Receiver, Transmitter};
use super::ways::Ways;
use crate::ethernet::{IpPacket, Way};
use crate::udp::Socket;

/// A longer burst is cheaper as one write to the socket, which has segmentation offload.
const LONGEST_BURST: usize = 2;
/// The most frames that a poll takes from one queue.
const BATCH: u32 = 64;
/// While the socket is quiet, one poll in this many looks at it.
const SOCKET_PERIOD: u32 = 256;
/// For how many polls news of the socket makes each of them look.
const EAGER_POLLS: u32 = 32;
/// A watch slows every arrival down. So many frames with no sleep between them repay ending it.
const STREAK: u32 = 64;
/// How soon a sleeper must look at what cannot wake it.
const NAP: Duration = Duration::from_millis(1);
/// The least that a packet counts for in [`Capacity::queue`], though it takes a whole frame.
const LEAST_LOAD: usize = 512;

/// What the rings need of the system. Queues are numbered as their receivers are.
pub trait Kernel: Send {
    /// The way to `host`, if it leads out through our interface to a neighbour that is known.
    fn way_to(&mut self, host: IpAddr) -> Option<Way>;

    /// How many packets for our port the program has left to the socket. It wraps round.
    fn passed(&self) -> u32;

    /// Chooses whether the program is attached, and returns whether it now is. It stays where it
    /// costs the socket nothing.
    fn steer(&mut self, is_wanted: bool) -> bool;

    /// Whether the driver leaves its work to our calls of `wake_transmitter` and `wake_receiver`.
    fn is_busy_polled(&self) -> bool;

    /// Has the transmit ring sent. Returns false if the interface is down.
    fn wake_transmitter(&mut self) -> bool;

    /// Has the driver look for frames on a queue.
    fn wake_receiver(&mut self, queue: usize);

    /// Chooses whether frames make the descriptor readable, and returns whether they now do.
    fn watch(&mut self, is_wanted: bool) -> bool;

    /// What is readable while the socket is, or a watched queue has frames.
    fn descriptor(&self) -> Option<Descriptor>;
}

/// See the module.
pub struct XdpSocket<S, K> {
    queues: Queues,
    transmitter: Transmitter,
    /// It comes before the socket, so that the program goes before the port is free again.
    kernel: K,
    socket: S,
    ways: Ways,
    backlog: Backlog,
    bulk: Bulk,
    is_steering: bool,
    /// Polls until the next look at the socket, and how many more then follow at once.
    countdown: u32,
    eager_polls: u32,
    passed: u32,
    now: Instant,
}

/// Whether frames wait in the transmit ring.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Backlog {
    None,
    /// The kernel had no room for them yet.
    Waiting,
    /// The interface is down, so only ticks try again.
    Stuck,
}

struct Queues {
    receivers: Vec<Receiver>,
    port: u16,
    /// The one that last had a frame.
    busy: usize,
    /// The frames since the last sleep.
    streak: u32,
    /// The bytes that this poll has handed over, from the socket too.
    bytes: usize,
}

impl Queues {
    /// Hands over the datagrams in up to `most` frames of each, and returns whether there were any.
    #[inline]
    fn deliver(&mut self, most: u32, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let mut any = false;
        for (number, receiver) in self.receivers.iter_mut().enumerate() {
            let count = receiver.receive(most, |frame| {
                if let Some(datagram) = IpPacket::read(frame).and_then(|it| it.datagram())
                    && datagram.to.port() == self.port
                {
                    self.bytes += datagram.payload.len();
                    inbox.packet(datagram.from, Packet::whole(datagram.payload));
                }
            });
            if count > 0 {
                (any, self.busy) = (true, number);
                self.streak = self.streak.saturating_add(count);
            }
        }
        any
    }
}

/// Empties the rings before it hands over anything from the socket, which may have been sent after
/// what they hold.
struct RingsFirst<'a, I> {
    queues: &'a mut Queues,
    are_emptied: bool,
    inbox: &'a mut I,
}

impl<I: Inbox<SocketAddr>> RingsFirst<'_, I> {
    #[inline]
    fn inbox(&mut self) -> &mut I {
        if !core::mem::replace(&mut self.are_emptied, true) {
            self.queues.deliver(u32::MAX, self.inbox);
        }
        self.inbox
    }
}

impl<I: Inbox<SocketAddr>> Inbox<SocketAddr> for RingsFirst<'_, I> {
    #[inline]
    fn packet(&mut self, from: SocketAddr, packet: Packet<'_>) {
        self.queues.bytes += packet.size();
        self.inbox().packet(from, packet);
    }

    fn fault(&mut self, to: SocketAddr, fault: Fault, quotes: Option<&[u8]>) {
        self.inbox().fault(to, fault, quotes);
    }
}

impl<S: Socket, K: Kernel> XdpSocket<S, K> {
    /// Joins `socket` with the rings that `kernel` steers its port to.
    pub fn new(socket: S, kernel: K, receivers: Vec<Receiver>, transmitter: Transmitter) -> Self {
        Self {
            queues: Queues {
                receivers,
                port: socket.port(),
                busy: 0,
                streak: 0,
                bytes: 0,
            },
            transmitter,
            kernel,
            socket,
            ways: Ways::default(),
            backlog: Backlog::None,
            bulk: Bulk::default(),
            is_steering: true,
            countdown: 0,
            eager_polls: 0,
            passed: 0,
            now: Instant(0),
        }
    }

    #[inline]
    fn flush(&mut self) {
        let needs_call = self.kernel.is_busy_polled() || self.transmitter.needs_wakeup();
        let is_up = !needs_call || self.kernel.wake_transmitter();
        self.transmitter.reclaim();
        self.backlog = match (self.transmitter.is_flushed(), is_up) {
            (true, _) => Backlog::None,
            (false, true) => Backlog::Waiting,
            (false, false) => Backlog::Stuck,
        };
    }

    fn wake_receivers(&mut self) {
        for (number, receiver) in self.queues.receivers.iter().enumerate() {
            if receiver.needs_wakeup() {
                self.kernel.wake_receiver(number);
            }
        }
    }

    #[inline]
    fn socket_is_due(&mut self) -> bool {
        let passed = self.kernel.passed();
        // The program counts a packet a moment before the socket has it.
        if core::mem::replace(&mut self.passed, passed) != passed {
            self.eager_polls = EAGER_POLLS;
        }
        if self.eager_polls == 0 && self.countdown > 0 {
            self.countdown -= 1;
            return false;
        }
        self.eager_polls = self.eager_polls.saturating_sub(1);
        self.countdown = SOCKET_PERIOD;
        true
    }
}

impl<S: Socket, K: Kernel> Socket for XdpSocket<S, K> {
    const NAME: &str = "xdp";
    const HAS_EXPRESS: bool = true;

    fn port(&self) -> u16 {
        self.queues.port
    }

    fn capacity(&self) -> Capacity {
        let Capacity { packet, queue } = self.socket.capacity();
        let rings = self.queues.receivers.iter();
        let queue = rings.fold(queue, |least, it| least.min(it.depth() * LEAST_LOAD));
        Capacity { packet, queue }
    }

    fn mtu(&mut self, to: SocketAddr) -> usize {
        self.socket.mtu(to)
    }

    #[inline]
    fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> usize {
        self.socket.send(to, packets)
    }

    #[inline]
    fn send_express(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> bool {
        if packets.len() > LONGEST_BURST || self.backlog == Backlog::Stuck {
            return false;
        }
        let Some(way) = (self.ways).to(to.ip(), self.now, || self.kernel.way_to(to.ip())) else {
            return false;
        };
        if self.transmitter.room() < packets.len() {
            self.transmitter.reclaim();
        }
        let fits = |packet: &Packet<'_>| way.frame_len(*packet) <= LONGEST_FRAME;
        if self.transmitter.room() < packets.len() || !packets.iter().all(fits) {
            return false;
        }
        let ports = [self.queues.port, to.port()];
        for &packet in packets {
            let write = |frame: &mut [u8]| way.write(frame, ports, packet);
            self.transmitter.push(way.frame_len(packet), write);
        }
        self.flush();
        true
    }

    fn probe(&mut self, to: SocketAddr, packet: &[u8]) {
        self.socket.probe(to, packet);
    }

    #[inline]
    fn receive(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        if self.backlog == Backlog::Waiting {
            self.flush();
        }
        let mut any = self.queues.deliver(BATCH, inbox);
        if self.socket_is_due() || !self.is_steering {
            let mut inbox = RingsFirst {
                queues: &mut self.queues,
                are_emptied: false,
                inbox,
            };
            if self.socket.receive(&mut inbox) {
                (self.eager_polls, any) = (EAGER_POLLS, true);
            }
            self.wake_receivers();
        }
        if any {
            self.bulk.count(core::mem::take(&mut self.queues.bytes));
        } else if self.kernel.is_busy_polled() {
            self.kernel.wake_receiver(self.queues.busy);
        }
        any
    }

    fn tick(&mut self, now: Instant) {
        (self.now, self.countdown) = (now, 0);
        self.socket.tick(now);
        self.is_steering = self.kernel.steer(!self.bulk.dominates());
        if self.backlog == Backlog::Stuck {
            self.flush();
        }
        if self.queues.streak >= STREAK {
            self.kernel.watch(false);
        }
    }

    fn arm(&mut self) -> Option<Instant> {
        let deadline = self.socket.arm()?;
        self.wake_receivers();
        self.queues.streak = 0;
        let needs_look = !self.kernel.watch(true) || self.backlog == Backlog::Waiting;
        match (
            self.queues.receivers.iter().any(Receiver::has_frames),
            needs_look,
        ) {
            (true, _) => None,
            (false, true) => Some(deadline.min(self.now + NAP)),
            (false, false) => Some(deadline),
        }
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.kernel.descriptor()
    }
}
