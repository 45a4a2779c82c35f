//! A second socket on our port, connected to the peer that gets nearly all of our short packets.
//!
//! The kernel keeps the route of a connected socket, and without offload a plain `recvfrom` will
//! do. The peer sees no difference. A lane lasts only while we poll and its packets are short.

use std::io;
use std::mem::{MaybeUninit, replace};
use std::net::SocketAddr;
use std::time::Duration;

use socket2::Socket;
use tagwire_core::Instant;
use tagwire_core::datagram::{Inbox, Packet};
use tagwire_os_posix::udp::{Bound, canonical};

/// The longest packet that a lane serves. It is below any MTU that offload would cut packets to.
pub const SHORT: usize = 480;
/// By so many packets one peer must lead all others, which repays the calls that make a lane.
pub const LEAD: u32 = 1024;
/// While the main socket is quiet, one poll in this many looks at it.
const MAIN_PERIOD: u32 = 8;
/// For how many polls news on the main socket makes each of them look.
const EAGER_POLLS: u32 = 64;
const UNUSED_TIME: Duration = Duration::from_millis(20);

/// Finds the peer that gets more of our packets than all others together.
#[derive(Default)]
pub struct Favourite {
    peer: Option<SocketAddr>,
    lead: u32,
}

impl Favourite {
    #[inline]
    pub fn count(&mut self, to: SocketAddr) {
        if self.lead == 0 {
            self.peer = Some(to);
        }
        match self.peer == Some(to) {
            true => self.lead = self.lead.saturating_add(1),
            false => self.lead -= 1,
        }
    }

    #[inline]
    pub fn reset(&mut self) {
        self.lead = 0;
    }

    /// The peer, if it has earned a lane. The count then starts anew.
    #[inline]
    pub fn take(&mut self) -> Option<SocketAddr> {
        let peer = self.peer.filter(|_| self.lead >= LEAD)?;
        self.reset();
        Some(peer)
    }
}

pub struct Lane {
    socket: Socket,
    /// `None` once it is retired, and is only being emptied.
    peer: Option<SocketAddr>,
    polls: u32,
    eager_polls: u32,
    was_used: bool,
    next_review: Instant,
}

impl Lane {
    #[cold]
    pub fn open(bound: &Bound, peer: SocketAddr) -> io::Result<Self> {
        let socket = super::unbound(bound.local)?;
        // The peer may fill its window before we notice. The kernel doubles what it is asked for.
        socket.set_recv_buffer_size(bound.socket.recv_buffer_size()? / 2)?;
        super::forbid_fragments(&socket, bound.local)?;
        // The port is open to sharing for this moment only, and only to our own user.
        let share = |on| (bound.socket.set_reuse_port(on)).and(socket.set_reuse_port(on));
        let joined = share(true).and_then(|()| socket.bind(&bound.local.into()));
        share(false).and(joined)?;
        let connected = socket.connect(&bound.name(peer)).is_ok();
        let mut lane = Self {
            socket,
            peer: Some(peer),
            polls: 0,
            eager_polls: EAGER_POLLS,
            was_used: true,
            next_review: Instant(0),
        };
        if !connected {
            lane.retire();
        }
        Ok(lane)
    }

    /// Returns whether the packet has gone. If not, the main socket must take it.
    #[inline]
    pub fn send(&mut self, to: SocketAddr, packet: &[u8]) -> bool {
        if self.peer != Some(to) {
            return false;
        }
        self.was_used = true;
        // Only the main socket is told what went wrong, so it is left to meet the error.
        let sent = self.socket.send(packet);
        sent.inspect_err(|_| self.retire()).is_ok()
    }

    /// Hands over one packet, and returns whether there was news; `None` if the lane has ended.
    #[inline]
    pub fn receive(&mut self, slot: &mut [u8], inbox: &mut impl Inbox<SocketAddr>) -> Option<bool> {
        // SAFETY: the call stores only initialised bytes.
        let space = unsafe { &mut *(&raw mut *slot as *mut [MaybeUninit<u8>]) };
        match self.socket.recv_from(space) {
            Ok((len, from)) => {
                if len > SHORT {
                    self.retire();
                }
                // Others' packets may have come between the bind and the connect.
                if let Some(from) = from.as_socket() {
                    inbox.packet(canonical(from), Packet::whole(&slot[..len]));
                }
                Some(true)
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.peer.map(|_| false),
            // An ICMP error is told once, ahead of the packets that wait.
            Err(_) => {
                self.retire();
                Some(true)
            }
        }
    }

    /// Whether this poll should look at the main socket too. A retired lane is emptied first, as
    /// its packets are the older ones.
    #[inline]
    pub fn main_is_due(&mut self, had_news: bool) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.eager_polls = self.eager_polls.saturating_sub(1);
        let is_turn = self.polls.is_multiple_of(MAIN_PERIOD);
        self.peer.is_some() && (is_turn || !had_news && self.eager_polls > 0)
    }

    #[inline]
    pub fn main_had_news(&mut self) {
        self.eager_polls = EAGER_POLLS;
    }

    pub fn tick(&mut self, now: Instant) {
        // A caller that polls rarely must not find the main socket passed over.
        self.eager_polls = self.eager_polls.max(2);
        if now >= self.next_review {
            self.next_review = now + UNUSED_TIME;
            if !replace(&mut self.was_used, false) {
                self.retire();
            }
        }
    }

    /// Sends the peer's packets to the main socket again. Closing would lose those that wait
    /// here, so the lane connects to our own port instead, from which nothing comes.
    #[cold]
    pub fn retire(&mut self) {
        if self.peer.take().is_some() {
            // If this fails, a packet may be lost at the close, and is then sent again.
            _ = (self.socket.local_addr()).and_then(|ours| self.socket.connect(&ours));
        }
    }
}
