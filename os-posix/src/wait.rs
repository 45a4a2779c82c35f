//! Waits for a few descriptors.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::errno::{check, retry};
use crate::readiness::{Interest, pollfd};

/// Waits until a read from any of `descriptors` would not block, and says for which. A negative
/// descriptor is never ready. The timeout is rounded up to milliseconds.
pub fn readable<const N: usize>(
    descriptors: [RawFd; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut members = descriptors.map(|descriptor| pollfd(descriptor, Interest::READ));
    let millis = |span: Duration| span.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32;
    let timeout = timeout.map_or(-1, millis);
    // SAFETY: `members` holds `N` entries.
    retry(|| check(unsafe { libc::poll(members.as_mut_ptr(), N as _, timeout) }))?;
    Ok(members.map(|member| member.revents != 0))
}
