//! Relays the ranks' standard streams.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use tagwire_os_posix::errno::retry;
use tagwire_os_posix::wait::readable;

use super::sys;

/// How long half a line, such as a prompt, waits for its other half.
const PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_LINE: usize = 1 << 20;
const CHUNK: usize = 1 << 14;

/// One of our own output streams.
#[derive(Clone)]
pub struct Output(Arc<File>);

impl Output {
    pub fn of(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self(Arc::new(stream.as_fd().try_clone_to_owned()?.into())))
    }

    /// Writes all of `bytes`, even if another holder of the stream has made it non-blocking.
    pub fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        // One lock for both streams, as they are often the same pipe.
        static WRITING: Mutex<()> = Mutex::new(());
        let _turn = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
        while !bytes.is_empty() {
            match retry(|| (&*self.0).write(bytes)) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    sys::await_room(self.0.as_raw_fd())?;
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}

/// Copies whole lines until `from` ends, or is empty after `job_over` has closed: a daemon that a
/// rank started may hold it open for ever.
pub fn relay_output(
    mut from: impl Read + AsRawFd,
    to: Output,
    job_over: &PipeReader,
) -> io::Result<()> {
    let (mut held, mut chunk) = (Vec::new(), [0; CHUNK]);
    loop {
        let patience = (!held.is_empty()).then_some(PATIENCE);
        let len = match readable([from.as_raw_fd(), job_over.as_raw_fd()], patience)? {
            [true, _] => retry(|| from.read(&mut chunk))?,
            [false, true] => 0,
            [false, false] => {
                to.write(&std::mem::take(&mut held))?;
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
        to.write(held.drain(..whole).as_slice())?;
        if len == 0 {
            return Ok(());
        }
    }
}

/// Copies what is typed at our terminal, whenever we are in the foreground.
pub fn relay_terminal(mut to: impl Write) {
    // Reading from the background then fails with EIO, rather than stopping the launcher.
    sys::block_in_this_thread(libc::SIGTTIN);
    while io::copy(&mut io::stdin(), &mut to).is_err_and(|e| e.raw_os_error() == Some(libc::EIO)) {
        thread::sleep(PATIENCE);
    }
}
