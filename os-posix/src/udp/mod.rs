//! UDP sockets for the `udp` device: binding them, and a form that needs only POSIX.

mod portable;
mod set;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use socket2::{Domain, SockAddr, Type};
use tagwire_core::datagram::{Capacity, Fault, Inbox};
use tagwire_core::memory::try_push;
use tagwire_core::settings::Settings;
use tagwire_core::{Descriptor, Platform, Result};
use tagwire_devices::udp::{self, MAX_PAYLOAD, SOCKET_BUFFER, Udp};

pub use portable::PortableSocket;
pub use set::SocketSet;

use crate::errno::OrExplain;
use crate::interfaces;
use crate::readiness::PollSet;

/// Opens the `udp` device with the calls that every POSIX system has.
pub fn open(
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Udp<SocketSet<PortableSocket, PollSet>>> {
    let network = interfaces::network(settings)?;
    let sockets = SocketSet::bind(&network, settings, PortableSocket::new)?;
    udp::open(sockets, network, settings, platform)
}

/// A bound socket that does not block, with what any way of using it needs.
pub struct Bound {
    /// The socket.
    pub socket: socket2::Socket,
    /// What it is bound to.
    pub local: SocketAddr,
    /// What our own kernel said of routes while we were sending.
    faults: Vec<(SocketAddr, Fault)>,
}

impl Bound {
    /// Binds to `local`, unless that is in use.
    pub fn new(local: SocketAddr, settings: &Settings) -> Result<Option<Self>> {
        let socket = unbound(local).or_explain("open a UDP socket")?;
        // Some systems refuse a size beyond their limit, where Linux grants what it can.
        let wanted = settings.size(&SOCKET_BUFFER)?;
        for resize in [
            socket2::Socket::set_recv_buffer_size,
            socket2::Socket::set_send_buffer_size,
        ] {
            (0..8).any(|halvings| resize(&socket, wanted >> halvings).is_ok());
        }
        match socket.bind(&local.into()) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound.or_explain(format_args!("bind a UDP socket to {local}"))?,
        }
        let named = socket.local_addr().or_explain("name a UDP socket")?;
        Ok(Some(Self {
            socket,
            local: named.as_socket().unwrap_or(local),
            faults: Vec::new(),
        }))
    }

    /// A second socket from our address to `to` alone. It hears of errors that an unconnected one
    /// does not, and knows its path.
    pub fn connected_twin(&self, to: SocketAddr) -> io::Result<socket2::Socket> {
        let twin = unbound(self.local)?;
        twin.bind(&SocketAddr::new(self.local.ip(), 0).into())?;
        twin.connect(&self.name(to))?;
        Ok(twin)
    }

    /// `to` in the address family of this socket.
    #[inline]
    pub fn name(&self, to: SocketAddr) -> SockAddr {
        match (self.local, to.ip()) {
            (SocketAddr::V6(_), IpAddr::V4(ip)) => {
                SocketAddr::new(ip.to_ipv6_mapped().into(), to.port()).into()
            }
            _ => to.into(),
        }
    }

    /// What it can take in. Half of the buffer is left for the system's own bookkeeping.
    pub fn capacity(&self) -> Capacity {
        Capacity {
            packet: MAX_PAYLOAD,
            queue: self.socket.recv_buffer_size().unwrap_or(0) / 2,
        }
    }

    /// What to sleep on.
    pub fn descriptor(&self) -> Descriptor {
        self.socket.as_raw_fd()
    }

    /// Judges why a packet to `to` was not sent. Returns whether it is worth offering again; if
    /// not, it is lost, and any fault is kept for [`report_faults`](Self::report_faults).
    #[cold]
    pub fn refused(&mut self, to: SocketAddr, cause: &io::Error) -> bool {
        let fault = match cause.raw_os_error().unwrap_or(0) {
            libc::EAGAIN | libc::ENOMEM | libc::EINTR => return true,
            // The interface dropped it: its queue is full, or the packet is too long for the other
            // end of a veth. As a loss, it slows the sender down or shortens its packets.
            libc::ENOBUFS => return false,
            // A firewall dropped this packet, or the error belongs to an earlier one.
            libc::EPERM | libc::ECONNREFUSED => return false,
            libc::EMSGSIZE => Fault::TooBig,
            _ => Fault::Unreachable,
        };
        log::debug!("cannot send to UDP {to}: {cause}");
        if !self.faults.contains(&(to, fault)) {
            // Without memory, the route is merely silent.
            _ = try_push(&mut self.faults, (to, fault));
        }
        false
    }

    /// Whether `report_faults` has any.
    #[inline]
    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }

    /// Hands over the faults that sending met.
    #[cold]
    pub fn report_faults(&mut self, inbox: &mut impl Inbox<SocketAddr>) {
        for (to, fault) in self.faults.drain(..) {
            inbox.fault(to, fault, None);
        }
    }
}

/// An address from the system, with IPv4 in its own form.
#[inline]
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// A socket that does not block, of the family of `local`.
pub fn unbound(local: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(local), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    if local.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}
