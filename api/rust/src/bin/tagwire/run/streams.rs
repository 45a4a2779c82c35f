//! Relays the ranks' standard streams.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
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
pub struct Output {
    file: Arc<File>,
    turn: Arc<Mutex<()>>,
}

impl Output {
    pub fn of(stream: impl AsFd) -> io::Result<Self> {
        let file = Arc::new(stream.as_fd().try_clone_to_owned()?.into());
        let turn = Arc::default();
        Ok(Self { file, turn })
    }

    /// Takes turns with `other` if both are one file, and else is not held up when that is blocked.
    pub fn beside(mut self, other: &Self) -> Self {
        let identity = |it: &Self| it.file.metadata().ok().map(|it| (it.dev(), it.ino()));
        if identity(&self) == identity(other) {
            self.turn = other.turn.clone();
        }
        self
    }

    /// Writes all of `bytes`, even if another holder of the stream has made it non-blocking.
    pub fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        while !bytes.is_empty() {
            match retry(|| (&*self.file).write(bytes)) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    sys::await_room(self.file.as_raw_fd())?;
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}

/// One rank's use of an [`Output`].
struct Labelled {
    to: Output,
    label: Option<String>,
    is_within_line: bool,
}

impl Labelled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(label) = &self.label else {
            return self.to.write(bytes);
        };
        let mut labelled = Vec::new();
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            if !self.is_within_line {
                labelled.extend_from_slice(label.as_bytes());
            }
            labelled.extend_from_slice(line);
            self.is_within_line = !line.ends_with(b"\n");
        }
        self.to.write(&labelled)
    }

    /// Ends a labelled last line, or another rank's would be taken for the rest of it.
    fn end(&mut self) -> io::Result<()> {
        self.write(if self.is_within_line { b"\n" } else { b"" })
    }
}

/// Copies whole lines until `from` ends, or is empty after `job_over` has closed: a daemon that a
/// rank started may hold it open for ever.
pub fn relay_output(
    mut from: impl Read + AsRawFd,
    to: Output,
    label: Option<usize>,
    job_over: &PipeReader,
) -> io::Result<()> {
    let mut to = Labelled {
        to,
        label: label.map(|rank| format!("[{rank}] ")),
        is_within_line: false,
    };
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
            return to.end();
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
