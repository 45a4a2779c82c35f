//! Relays the ranks' standard streams.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use tagwire_os_posix::errno::retry;
use tagwire_os_posix::wait::readable;

use super::sys;

/// How long half a line, such as a prompt, waits for its other half.
const PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_LINE: usize = 1 << 20;
const CHUNK: usize = 1 << 14;

/// Copies whole lines until `from` ends, or is empty after `job_over` has closed: a daemon that a
/// rank started may hold it open for ever.
pub fn relay_output(
    mut from: impl Read + AsRawFd,
    mut to: impl Write,
    job_over: &PipeReader,
) -> io::Result<()> {
    let (mut held, mut chunk) = (Vec::new(), [0; CHUNK]);
    loop {
        let patience = (!held.is_empty()).then_some(PATIENCE);
        let len = match readable([from.as_raw_fd(), job_over.as_raw_fd()], patience)? {
            [true, _] => retry(|| from.read(&mut chunk))?,
            [false, true] => 0,
            [false, false] => {
                pass_on(&std::mem::take(&mut held), &mut to)?;
                continue;
            }
        };
        let earlier = held.len();
        held.extend_from_slice(&chunk[..len]);
        let whole = match chunk[..len].iter().rposition(|byte| *byte == b'\n') {
            Some(newline) => earlier + newline + 1,
            None if len == 0 || held.len() >= LONGEST_LINE => held.len(),
            None => continue,
        };
        pass_on(held.drain(..whole).as_slice(), &mut to)?;
        if len == 0 {
            return Ok(());
        }
    }
}

fn pass_on(bytes: &[u8], to: &mut impl Write) -> io::Result<()> {
    // One lock for both streams, as they are often the same pipe.
    static WRITING: Mutex<()> = Mutex::new(());
    let _turn = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
    to.write_all(bytes)?;
    to.flush()
}

/// Copies what is typed at our terminal, whenever we are in the foreground.
pub fn relay_terminal(mut to: impl Write) {
    // Reading from the background then fails with EIO, rather than stopping the launcher.
    sys::block_in_this_thread(libc::SIGTTIN);
    while io::copy(&mut io::stdin(), &mut to).is_err_and(|e| e.raw_os_error() == Some(libc::EIO)) {
        thread::sleep(PATIENCE);
    }
}
