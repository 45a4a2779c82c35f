//! The `udp` device on Linux: batched calls, segmentation offload, and ICMP from the error queue.

mod lane;
mod receive;
mod send;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP, c_int};
use tagwire_core::datagram::{Capacity, Inbox, Packet};
use tagwire_core::settings::Settings;
use tagwire_core::{Descriptor, Instant, Platform, Result};
use tagwire_devices::ip::Network;
use tagwire_devices::udp::{self, MAX_PAYLOAD, OFFLOAD, Socket, Udp};
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::interfaces;
use tagwire_os_posix::udp::{Bound, SocketSet, unbound};

use crate::Epoll;
use crate::sockopt::{self, set_option};
use lane::{Favourite, Lane};
use receive::Slots;

/// What every IPv6 path carries, for when the kernel cannot be asked.
const SAFE_MTU: usize = 1232;
const UDP_HEADER: usize = 8;

/// The sockets of one device.
pub type Sockets = SocketSet<LinuxSocket, Epoll>;

/// Opens the `udp` device.
pub fn open(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Udp<Sockets>> {
    let network = interfaces::network(settings)?;
    udp::open(bind(&network, settings)?, network, settings, platform)
}

/// Binds a UDP port on the addresses of `network`.
pub fn bind(network: &Network, settings: &Settings) -> Result<Sockets> {
    let offload = settings.switch(&OFFLOAD)?;
    SocketSet::bind(network, settings, |bound| LinuxSocket::new(bound, offload))
}

/// A UDP socket with what Linux adds to POSIX.
pub struct LinuxSocket {
    bound: Bound,
    slots: Slots,
    favourite: Favourite,
    lane: Option<Lane>,
    /// Whether the kernel cuts a run of packets up for us.
    segments: bool,
    /// Whether a call has failed since the error queue was last empty.
    errors_wait: bool,
    /// The last answer of `mtu`, since the ranks of a host tend to connect together.
    known_mtu: Option<(IpAddr, usize)>,
}

impl LinuxSocket {
    fn new(bound: Bound, offload: bool) -> Result<Self> {
        let socket = &bound.socket;
        let errors = [libc::IP_RECVERR, libc::IPV6_RECVERR].map(|name| (name, 1));
        set_ip_options(socket, bound.local, errors).or_explain("ask for ICMP errors")?;
        forbid_fragments(socket, bound.local).or_explain("turn IP fragments off")?;
        if offload {
            // An old kernel hands the packets over one by one instead.
            _ = set_option(socket, SOL_UDP, libc::UDP_GRO, 1);
        }
        Ok(Self {
            slots: Slots::new()?,
            favourite: Favourite::default(),
            lane: None,
            segments: offload && option(socket, SOL_UDP, libc::UDP_SEGMENT).is_ok(),
            errors_wait: false,
            known_mtu: None,
            bound,
        })
    }

    fn ask_mtu(&self, to: SocketAddr) -> io::Result<usize> {
        let twin = self.bound.connected_twin(to)?;
        let mtu = match self.bound.local {
            SocketAddr::V4(_) => option(&twin, IPPROTO_IP, libc::IP_MTU),
            SocketAddr::V6(_) => option(&twin, IPPROTO_IPV6, libc::IPV6_MTU),
        }?;
        let headers = UDP_HEADER + if to.is_ipv4() { 20 } else { 40 };
        Ok((mtu as usize).saturating_sub(headers).min(MAX_PAYLOAD))
    }
}

impl Socket for LinuxSocket {
    fn port(&self) -> u16 {
        self.bound.local.port()
    }

    fn capacity(&self) -> Capacity {
        self.bound.capacity()
    }

    fn mtu(&mut self, to: SocketAddr) -> usize {
        if self.known_mtu.is_none_or(|(ip, _)| ip != to.ip()) {
            self.known_mtu = self.ask_mtu(to).ok().map(|mtu| (to.ip(), mtu));
        }
        self.known_mtu.map_or(SAFE_MTU, |(_, mtu)| mtu)
    }

    #[inline]
    fn send(&mut self, to: SocketAddr, packets: &[Packet<'_>]) -> usize {
        let mut buffer = [0; lane::SHORT];
        let short = match packets {
            [packet] => packet.gather(&mut buffer),
            _ => None,
        };
        match (short, &mut self.lane) {
            (Some(packet), Some(lane)) => {
                if lane.send(to, packet) {
                    return 1;
                }
            }
            (Some(_), None) => self.favourite.count(to),
            (None, _) => self.favourite.reset(),
        }
        let (socket, name) = (&self.bound.socket, self.bound.name(to));
        let sent = match short {
            // A copy is cheaper than having the kernel fetch a list of parts.
            Some(packet) => socket.send_to(packet, &name).map(|_| 1),
            None => send::some(socket, &name, packets, self.segments),
        };
        match sent {
            Ok(count) if count == packets.len() => count,
            first => self.send_rest(to, packets, first),
        }
    }

    #[inline]
    fn receive(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let mut any = false;
        if let Some(lane) = &mut self.lane {
            match lane.receive(self.slots.first(), inbox) {
                Some(news) if !lane.main_is_due(news) && !self.errors_wait => return news,
                Some(news) => any = news,
                None => self.lane = None,
            }
        }
        let news = self.receive_on_main(inbox);
        match &mut self.lane {
            Some(lane) if news => lane.main_had_news(),
            // Only while nothing waits, which the lane's packets would overtake.
            None if !news => {
                if let Some(peer) = self.favourite.take() {
                    self.lane = Lane::open(&self.bound, peer).ok();
                }
            }
            _ => {}
        }
        any || news
    }

    fn tick(&mut self, now: Instant) {
        if let Some(lane) = &mut self.lane {
            lane.tick(now);
        }
    }

    fn arm(&mut self) -> Option<Instant> {
        self.favourite.reset();
        if let Some(lane) = &mut self.lane {
            // It is not our descriptor, so it cannot wake us.
            lane.retire();
            return None;
        }
        (!self.errors_wait).then_some(Instant::NEVER)
    }

    fn descriptor(&self) -> Option<Descriptor> {
        Some(self.bound.descriptor())
    }
}

impl LinuxSocket {
    #[inline]
    fn receive_on_main(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let had_errors = self.errors_wait;
        if had_errors {
            self.known_mtu = None;
            self.bound.report_faults(inbox);
            self.errors_wait = self.slots.receive_errors(&self.bound.socket, inbox);
        }
        match self.slots.receive(&self.bound.socket, inbox) {
            Ok(last_len) => {
                if last_len > lane::SHORT {
                    self.favourite.reset();
                }
                true
            }
            Err(cause) if cause.raw_os_error() == Some(libc::EAGAIN) => had_errors,
            Err(_) => {
                self.errors_wait = true;
                true
            }
        }
    }

    /// Goes on after a call that did not send everything.
    #[cold]
    fn send_rest(
        &mut self,
        to: SocketAddr,
        packets: &[Packet<'_>],
        first: io::Result<usize>,
    ) -> usize {
        // A call also fails, once, for an ICMP error that some earlier packet met.
        const TRIES: usize = 4;
        let name = self.bound.name(to);
        let (mut outcome, mut done, mut failures) = (first, 0, 0);
        let mut offload_failed = false;
        loop {
            match outcome {
                Ok(count) => {
                    // The same packets went out one by one, so the card cannot cut them.
                    self.segments &= !offload_failed;
                    (done, failures) = (done + count, 0);
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return done,
                Err(cause) => {
                    (self.errors_wait, failures) = (true, failures + 1);
                    let code = cause.raw_os_error();
                    offload_failed |= matches!(code, Some(libc::EIO | libc::EINVAL));
                    // Trying again would defeat a firewall that drops packets at random.
                    if failures == TRIES || code == Some(libc::EPERM) {
                        return match self.bound.refused(to, &cause) {
                            true => done,
                            false => packets.len(),
                        };
                    }
                }
            }
            if done == packets.len() {
                return done;
            }
            let segments = self.segments && !offload_failed;
            outcome = send::some(&self.bound.socket, &name, &packets[done..], segments);
        }
    }
}

fn forbid_fragments(socket: &socket2::Socket, local: SocketAddr) -> io::Result<()> {
    let v4 = (libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO);
    let v6 = (libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO);
    set_ip_options(socket, local, [v4, v6])
}

/// Takes a name and a value for each family. An IPv6 socket carries IPv4 too.
fn set_ip_options(
    socket: &socket2::Socket,
    local: SocketAddr,
    [v4, v6]: [(c_int, c_int); 2],
) -> io::Result<()> {
    if local.is_ipv6() {
        set_option(socket, IPPROTO_IPV6, v6.0, v6.1)?;
    }
    set_option(socket, IPPROTO_IP, v4.0, v4.1)
}

fn option(socket: &socket2::Socket, level: c_int, name: c_int) -> io::Result<c_int> {
    // SAFETY: any bytes are an int.
    unsafe { sockopt::option(socket, level, name) }
}

/// A message header without name, parts or control data.
#[inline]
fn empty_message() -> libc::msghdr {
    // SAFETY: it holds only pointers and numbers, for which zero is valid.
    unsafe { std::mem::zeroed() }
}
