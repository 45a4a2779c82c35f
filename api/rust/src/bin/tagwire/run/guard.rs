//! A process that kills every rank, and all that the ranks started, when the launcher goes.
//!
//! It waits for the end of a pipe that only the launcher holds open, so it acts even after
//! SIGKILL. It is a shell, so that it also survives those who kill the launcher by name.

#![allow(unsafe_code)]

use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};

use tagwire::Result;
use tagwire_os_posix::errno::{OrExplain, check, retry};

const SCRIPT: &str = r#"
trap '' HUP INT QUIT TERM
while read -r leader; do groups="$groups -$leader"; done
kill -s KILL -- $groups
"#;

/// Dropping it kills whatever is left of the job.
pub struct Guard {
    shell: Child,
    roll: Roll,
}

/// The guard's list of process groups.
#[derive(Clone, Copy)]
pub struct Roll(RawFd);

impl Guard {
    pub fn start() -> Result<Self> {
        let shell = Command::new("/bin/sh")
            .args(["-c", SCRIPT])
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .or_explain("start /bin/sh to guard the job")?;
        let roll = Roll(shell.stdin.as_ref().map_or(-1, AsRawFd::as_raw_fd));
        Ok(Self { shell, roll })
    }

    pub fn roll(&self) -> Roll {
        self.roll
    }

    /// Kills whatever is left of the job.
    pub fn sweep(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.shell.wait();
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.sweep();
    }
}

impl Roll {
    /// Adds the group that the calling process leads. A rank does this itself, between fork and
    /// exec, so that it is never unguarded; nothing here allocates.
    pub fn enrol(self) -> io::Result<()> {
        let mut line = io::Cursor::new([0; 16]);
        writeln!(line, "{}", process::id())?;
        let (bytes, len) = (line.get_ref().as_ptr().cast(), line.position() as usize);
        // SAFETY: `line` holds `len` bytes.
        retry(|| check(unsafe { libc::write(self.0, bytes, len) })).map(drop)
    }
}
