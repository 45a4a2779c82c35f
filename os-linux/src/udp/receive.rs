//! Receiving packets, runs that the kernel has joined, and ICMP errors.

use std::io;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use libc::c_int;
use memmap2::MmapMut;
use socket2::Socket;
use tagwire_core::Result;
use tagwire_core::datagram::{Fault, Inbox, Packet};
use tagwire_os_posix::errno::{OrExplain, check};
use tagwire_os_posix::udp::canonical;

use super::empty_message;

const SLOT: usize = 1 << 16;
const SLOTS: usize = 16;
/// Packets up to this length are worth batching. Longer ones gain more from using one slot, which
/// stays in the cache.
const SHORT: usize = 4096;

/// What the kernel tells of a packet beside its bytes.
#[repr(C)]
struct Envelope {
    part: libc::iovec,
    /// Zero at first, and large enough for IPv4 too.
    name: libc::sockaddr_in6,
    control: MaybeUninit<[usize; 16]>,
}

impl Envelope {
    #[inline]
    fn new(slot: &mut [u8]) -> Self {
        Self {
            part: libc::iovec {
                iov_base: slot.as_mut_ptr().cast(),
                iov_len: slot.len(),
            },
            // SAFETY: it holds only numbers.
            name: unsafe { std::mem::zeroed() },
            control: MaybeUninit::uninit(),
        }
    }

    /// A header that points into this envelope, which must stay where it is meanwhile.
    #[inline]
    fn message(&mut self) -> libc::msghdr {
        let mut message = empty_message();
        message.msg_name = (&raw mut self.name).cast();
        message.msg_namelen = size_of_val(&self.name) as _;
        (message.msg_iov, message.msg_iovlen) = (&raw mut self.part, 1);
        message.msg_control = self.control.as_mut_ptr().cast();
        message.msg_controllen = size_of_val(&self.control) as _;
        message
    }

    #[inline]
    fn address(&self) -> SocketAddr {
        let name = &self.name;
        let port = u16::from_be(name.sin6_port);
        if c_int::from(name.sin6_family) == libc::AF_INET {
            // A `sockaddr_in` has its port in the same place, and its address next.
            return (Ipv4Addr::from(name.sin6_flowinfo.to_ne_bytes()), port).into();
        }
        let ip = Ipv6Addr::from(name.sin6_addr.s6_addr);
        canonical(SocketAddrV6::new(ip, port, 0, name.sin6_scope_id).into())
    }
}

/// The value of the first control message of one of these `kinds`, each a level and a type.
///
/// # Safety
/// The kernel has filled `message` in, its buffers are still there, and those kinds hold a `T`.
#[inline]
unsafe fn control<T>(message: &libc::msghdr, kinds: &[(c_int, c_int)]) -> Option<T> {
    // SAFETY: the caller's promise; a message that was cut short is passed over.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = next.as_ref() {
            let is_whole = header.cmsg_len >= libc::CMSG_LEN(size_of::<T>() as u32) as _;
            if is_whole && kinds.contains(&(header.cmsg_level, header.cmsg_type)) {
                return Some(libc::CMSG_DATA(next).cast::<T>().read_unaligned());
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
        None
    }
}

/// Hands over what the kernel stored for `message`.
///
/// # Safety
/// `message` is that of `envelope`, and the kernel has filled it in.
#[inline]
unsafe fn deliver(
    message: &libc::msghdr,
    envelope: &Envelope,
    bytes: &[u8],
    inbox: &mut impl Inbox<SocketAddr>,
) {
    if message.msg_flags & libc::MSG_TRUNC != 0 {
        return;
    }
    // SAFETY: the caller's promise, and this kind holds an `int`.
    let joined = unsafe { control::<c_int>(message, &[(libc::SOL_UDP, libc::UDP_GRO)]) };
    let from = envelope.address();
    for packet in bytes.chunks(joined.map_or(SLOT, |size| size.max(1) as usize)) {
        inbox.packet(from, Packet::whole(packet));
    }
}

/// Room for a batch of packets. Only the pages that get used cost memory.
pub struct Slots {
    memory: MmapMut,
    /// Whether the last call found short packets, so that more are likely to wait.
    expects_many: bool,
}

impl Slots {
    pub fn new() -> Result<Self> {
        Ok(Self {
            memory: MmapMut::map_anon(SLOTS * SLOT).or_explain("map buffers for UDP packets")?,
            expects_many: false,
        })
    }

    /// Room for any one packet.
    #[inline]
    pub fn first(&mut self) -> &mut [u8] {
        &mut self.memory[..SLOT]
    }

    /// Makes one call, and returns the length of the last packet. Asking for a batch costs a second
    /// look at the socket, which the first packet after a pause should not wait for.
    #[inline]
    pub fn receive(
        &mut self,
        socket: &Socket,
        inbox: &mut impl Inbox<SocketAddr>,
    ) -> io::Result<usize> {
        let last_len = match std::mem::take(&mut self.expects_many) {
            true => self.receive_many(socket, inbox),
            false => self.receive_one(socket, inbox),
        }?;
        self.expects_many = last_len <= SHORT;
        Ok(last_len)
    }

    #[inline]
    fn receive_one(
        &mut self,
        socket: &Socket,
        inbox: &mut impl Inbox<SocketAddr>,
    ) -> io::Result<usize> {
        let mut envelope = Envelope::new(&mut self.memory[..SLOT]);
        let mut message = envelope.message();
        // SAFETY: the message points to the envelope and the slot, which outlive the call.
        let len = check(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, 0) })? as usize;
        // SAFETY: the call has filled it in.
        unsafe { deliver(&message, &envelope, &self.memory[..len], inbox) };
        Ok(len)
    }

    fn receive_many(
        &mut self,
        socket: &Socket,
        inbox: &mut impl Inbox<SocketAddr>,
    ) -> io::Result<usize> {
        let mut slots = self.memory.chunks_mut(SLOT);
        let mut envelopes: [_; SLOTS] =
            std::array::from_fn(|_| Envelope::new(slots.next().unwrap_or_default()));
        let mut messages = envelopes.each_mut().map(|envelope| libc::mmsghdr {
            msg_hdr: envelope.message(),
            msg_len: 0,
        });
        let (first, no_timeout) = (messages.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: the messages point to the envelopes and the slots, which outlive the call.
        let count = unsafe { libc::recvmmsg(socket.as_raw_fd(), first, SLOTS as _, 0, no_timeout) };
        let filled = messages.iter().take(check(count)? as usize);
        let mut len = 0;
        for ((message, envelope), slot) in filled.zip(&envelopes).zip(self.memory.chunks(SLOT)) {
            len = message.msg_len as usize;
            // SAFETY: the call has filled it in.
            unsafe { deliver(&message.msg_hdr, envelope, &slot[..len], inbox) };
        }
        Ok(len)
    }

    /// Hands over a batch of ICMP errors, and returns whether more may wait.
    #[cold]
    pub fn receive_errors(&mut self, socket: &Socket, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        const KINDS: [(c_int, c_int); 2] = [
            (libc::IPPROTO_IP, libc::IP_RECVERR),
            (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
        ];
        for _ in 0..SLOTS {
            let mut envelope = Envelope::new(&mut self.memory[..SLOT]);
            let mut message = envelope.message();
            // SAFETY: the message points to the envelope and the slot, which outlive the call.
            let len =
                unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) };
            let Ok(len) = usize::try_from(len) else {
                return false;
            };
            // SAFETY: the call has filled it in, and these kinds start with this structure.
            let error = unsafe { control::<libc::sock_extended_err>(&message, &KINDS) };
            // A local error has failed its own call already.
            if let Some(error) = error.filter(|error| error.ee_origin != libc::SO_EE_ORIGIN_LOCAL) {
                let fault = match error.ee_errno as c_int {
                    libc::ECONNREFUSED => Fault::Gone,
                    libc::EMSGSIZE => Fault::TooBig,
                    _ => Fault::Unreachable,
                };
                inbox.fault(envelope.address(), fault, Some(&self.memory[..len]));
            }
        }
        true
    }
}
