//! Questions to Linux about its links, routes and neighbours.

use std::io::{self, IoSlice, Read};

use socket2::{Domain, Socket, Type};

use crate::errno::retry;

/// The length of `ifinfomsg`, which comes before the attributes of a link.
pub const LINK_HEADER: usize = 16;
/// The lengths of `nlmsghdr` and `rtattr`.
const MESSAGE_HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;
/// The kernel fills no more than this with one part of its answer.
const LONGEST_ANSWER: usize = 32 << 10;

/// A socket for questions about the network namespace in which it was opened. The kernel answers
/// each within the call that asks it.
pub struct Netlink {
    socket: Socket,
    answer: Vec<u8>,
}

impl Netlink {
    /// Needs no privilege.
    pub fn open() -> io::Result<Self> {
        let route = Some(libc::NETLINK_ROUTE.into());
        let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, route)?;
        let answer = tagwire_core::memory::try_vec(0, LONGEST_ANSWER);
        let answer = answer.map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
        Ok(Self { socket, answer })
    }

    /// Asks for one thing, by a fixed `header` and `attributes`. The answer has the same form.
    pub fn get(
        &mut self,
        kind: u16,
        header: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<&[u8]> {
        // The buffer of the answer serves for the question first.
        let mut len = header.len();
        self.answer[..len].copy_from_slice(header);
        for &(name, value) in attributes {
            let size = ATTRIBUTE_HEADER + value.len();
            let place = &mut self.answer[len..][..size];
            place[..2].copy_from_slice(&(size as u16).to_ne_bytes());
            place[2..4].copy_from_slice(&name.to_ne_bytes());
            place[4..].copy_from_slice(value);
            len += size.next_multiple_of(4);
        }
        self.ask(kind, 0, &self.answer[..len])?;
        let len = retry(|| self.socket.read(&mut self.answer))?;
        let (body, _) = next_message(&self.answer[..len])?.ok_or(io::ErrorKind::NotFound)?;
        Ok(body)
    }

    /// Asks for all things of a kind, and gives `visit` each.
    pub fn list(
        &mut self,
        kind: u16,
        header: &[u8],
        mut visit: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.ask(kind, libc::NLM_F_DUMP, header)?;
        loop {
            let len = retry(|| self.socket.read(&mut self.answer))?;
            let mut rest = &self.answer[..len];
            while !rest.is_empty() {
                let Some((body, after)) = next_message(rest)? else {
                    return Ok(());
                };
                visit(body);
                rest = after;
            }
        }
    }

    fn ask(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        let mut header = [0; MESSAGE_HEADER];
        header[..4].copy_from_slice(&((MESSAGE_HEADER + body.len()) as u32).to_ne_bytes());
        header[4..6].copy_from_slice(&kind.to_ne_bytes());
        header[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
        retry(|| {
            self.socket
                .send_vectored(&[&header, body].map(IoSlice::new))
        })
        .map(drop)
    }
}

/// The body of the first message and the bytes after it, or `None` at the end of a list.
fn next_message(bytes: &[u8]) -> io::Result<Option<(&[u8], &[u8])>> {
    let &[a, b, c, d, e, f] = bytes.first_chunk().ok_or(io::ErrorKind::InvalidData)?;
    let len = u32::from_ne_bytes([a, b, c, d]) as usize;
    let body = (bytes.get(MESSAGE_HEADER..len)).ok_or(io::ErrorKind::InvalidData)?;
    let rest = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
    match (u16::from_ne_bytes([e, f]).into(), body.first_chunk()) {
        (libc::NLMSG_DONE, _) => Ok(None),
        (libc::NLMSG_ERROR, Some(code)) => {
            Err(io::Error::from_raw_os_error(-i32::from_ne_bytes(*code)))
        }
        _ => Ok(Some((body, rest))),
    }
}

/// The value of the first attribute of a kind.
pub fn attribute(mut bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(ATTRIBUTE_HEADER..len)?;
        if u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        bytes = bytes.get(len.next_multiple_of(4)..)?;
    }
}
