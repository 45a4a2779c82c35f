//! The three ways to send: one packet, a run that the kernel cuts up, and a batch.

use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;

use socket2::{SockAddr, Socket};
use tagwire_core::datagram::{MAX_BURST, Packet};
use tagwire_devices::udp::MAX_PAYLOAD;
use tagwire_os_posix::errno::check;

use super::empty_message;

/// Sends at least the first packet, if there is one, and returns how many.
#[inline]
pub fn some(
    socket: &Socket,
    to: &SockAddr,
    packets: &[Packet<'_>],
    segments: bool,
) -> io::Result<usize> {
    match packets {
        [] => Ok(0),
        [packet] => socket.send_to_vectored(&parts(packet), to).map(|_| 1),
        _ => several(
            socket,
            to,
            &packets[..packets.len().min(MAX_BURST)],
            segments,
        ),
    }
}

fn parts<'a>(packet: &Packet<'a>) -> [IoSlice<'a>; 2] {
    [packet.head, packet.body].map(IoSlice::new)
}

fn several(
    socket: &Socket,
    to: &SockAddr,
    packets: &[Packet<'_>],
    segments: bool,
) -> io::Result<usize> {
    let mut all = [parts(&Packet::default()); MAX_BURST];
    for (place, packet) in all.iter_mut().zip(packets) {
        *place = parts(packet);
    }
    match run_length(packets) {
        count @ 2.. if segments => {
            run(socket, to, all[..count].as_flattened(), packets[0].size()).map(|()| count)
        }
        _ => batch(socket, to, &all[..packets.len()]),
    }
}

/// How many of the first packets can be cut from one: all of one size, but for a shorter last.
fn run_length(packets: &[Packet<'_>]) -> usize {
    let size = packets[0].size();
    let equal = packets.iter().take_while(|it| it.size() == size).count();
    let tail = packets
        .get(equal)
        .filter(|it| (1..size).contains(&it.size()));
    (equal + usize::from(tail.is_some())).min(MAX_PAYLOAD.checked_div(size).unwrap_or(0))
}

/// A header for `parts`, which must outlive its use, as must `to`.
fn message(to: &SockAddr, parts: &[IoSlice<'_>]) -> libc::msghdr {
    let mut message = empty_message();
    (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
    // An `IoSlice` is laid out as an `iovec`.
    (message.msg_iov, message.msg_iovlen) = (parts.as_ptr().cast_mut().cast(), parts.len() as _);
    message
}

fn run(socket: &Socket, to: &SockAddr, parts: &[IoSlice<'_>], size: usize) -> io::Result<()> {
    const LEN: u32 = size_of::<u16>() as u32;
    let mut control = [0usize; 8];
    let mut message = message(to, parts);
    message.msg_control = control.as_mut_ptr().cast();
    // SAFETY: `control` is aligned for a control message and has room for this one, and all that
    // `message` points to outlives the call.
    check(unsafe {
        message.msg_controllen = libc::CMSG_SPACE(LEN) as _;
        let header = libc::CMSG_FIRSTHDR(&message);
        (*header).cmsg_level = libc::SOL_UDP;
        (*header).cmsg_type = libc::UDP_SEGMENT;
        (*header).cmsg_len = libc::CMSG_LEN(LEN) as _;
        libc::CMSG_DATA(header).cast::<u16>().write(size as u16);
        libc::sendmsg(socket.as_raw_fd(), &message, 0)
    })
    .map(drop)
}

fn batch(socket: &Socket, to: &SockAddr, packets: &[[IoSlice<'_>; 2]]) -> io::Result<usize> {
    let mut messages: [_; MAX_BURST] = std::array::from_fn(|at| libc::mmsghdr {
        msg_hdr: message(to, packets.get(at).map_or(&[], |parts| parts)),
        msg_len: 0,
    });
    let (first, count) = (messages.as_mut_ptr(), packets.len() as _);
    // SAFETY: there are `count` messages, and all that they point to outlives the call.
    check(unsafe { libc::sendmmsg(socket.as_raw_fd(), first, count, 0) }).map(|sent| sent as usize)
}
