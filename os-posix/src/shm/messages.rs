//! Messages with descriptors, on a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use socket2::Socket;
use tagwire_devices::shm::MAX_ENCLOSED;

use crate::errno::{check, retry};

/// The descriptors that came with a message.
pub type Files = heapless::Vec<OwnedFd, MAX_ENCLOSED>;

/// Room for one control message, aligned for its header.
type Control = [u64; 8];

fn header(part: *mut libc::iovec, control: &mut Control, files: usize) -> libc::msghdr {
    // SAFETY: all zeros is an empty `msghdr`, whose fields differ between systems.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = part;
    header.msg_iovlen = 1;
    if files > 0 {
        header.msg_control = control.as_mut_ptr().cast();
        // SAFETY: it only computes.
        header.msg_controllen = unsafe { libc::CMSG_SPACE((files * size_of::<RawFd>()) as _) } as _;
    }
    header
}

pub fn send(socket: &Socket, parts: &[IoSlice<'_>], files: &[RawFd]) -> io::Result<()> {
    let (files, mut control) = (&files[..files.len().min(MAX_ENCLOSED)], Control::default());
    let mut header = header(parts.as_ptr().cast_mut().cast(), &mut control, files.len());
    header.msg_iovlen = parts.len() as _;
    // SAFETY: the control buffer has room for a header and `MAX_ENCLOSED` descriptors.
    unsafe {
        let rights = libc::CMSG_FIRSTHDR(&header);
        if !rights.is_null() {
            (*rights).cmsg_level = libc::SOL_SOCKET;
            (*rights).cmsg_type = libc::SCM_RIGHTS;
            (*rights).cmsg_len = libc::CMSG_LEN(size_of_val(files) as _) as _;
            let data = libc::CMSG_DATA(rights).cast::<RawFd>();
            data.copy_from_nonoverlapping(files.as_ptr(), files.len());
        }
    }
    // SAFETY: all that the header points to is alive, and an `IoSlice` is an `iovec`.
    retry(|| check(unsafe { libc::sendmsg(socket.as_raw_fd(), &header, libc::MSG_NOSIGNAL) }))
        .map(drop)
}

/// Returns the length of the text, and the descriptors unless the kernel had to drop some.
pub fn receive(
    socket: &Socket,
    text: &mut [u8],
    flags: i32,
) -> io::Result<(usize, io::Result<Files>)> {
    let (mut part, mut control) = (IoSliceMut::new(text), Control::default());
    let mut header = header((&raw mut part).cast(), &mut control, MAX_ENCLOSED);
    // SAFETY: all that the header points to is alive, and an `IoSliceMut` is an `iovec`.
    let len = retry(|| check(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, flags) }))?;
    let mut files = Files::new();
    // SAFETY: the kernel wrote the control message, and made its descriptors ours.
    unsafe {
        let rights = libc::CMSG_FIRSTHDR(&header);
        if !rights.is_null()
            && ((*rights).cmsg_level, (*rights).cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS)
        {
            let bytes = (*rights).cmsg_len as usize - libc::CMSG_LEN(0) as usize;
            let data = libc::CMSG_DATA(rights).cast::<RawFd>();
            for at in 0..bytes / size_of::<RawFd>() {
                drop(files.push(OwnedFd::from_raw_fd(data.add(at).read())));
            }
        }
    }
    let files = match header.msg_flags & libc::MSG_CTRUNC {
        0 => Ok(files),
        _ => Err(io::Error::from_raw_os_error(libc::EMFILE)),
    };
    Ok((len as usize, files))
}
