//! Starts processes with a clean environment and a deadline.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

pub const TAGWIRE: &str = env!("CARGO_BIN_EXE_tagwire");
const DEADLINE: Duration = Duration::from_secs(120);

/// A command that sees none of the tester's settings, and stays on loopback.
pub fn program(path: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(path);
    for (name, _) in env::vars_os() {
        let ours = ["TAGWIRE_", "PMI", "SLURM_", "OMPI_COMM"];
        if ours
            .iter()
            .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        {
            command.env_remove(name);
        }
    }
    command
        .env("TAGWIRE_INTERFACES", "lo")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// The command, with the words of `arguments`.
pub fn tagwire(arguments: &str) -> Command {
    let mut command = program(TAGWIRE);
    command.args(arguments.split_whitespace());
    command
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Outcome {
    /// The output of a process that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.status, Some(0), "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn fails_with(&self, status: i32, message: &str) {
        assert_eq!(self.status, Some(status), "{self:?}");
        assert!(self.err.contains(message), "no {message:?} in {self:?}");
    }
}

pub trait Finish {
    /// Waits until the process has ended and nothing holds its output open.
    fn finish(self) -> Outcome;
}

impl Finish for &mut Command {
    fn finish(self) -> Outcome {
        self.spawn().unwrap().finish()
    }
}

impl Finish for Child {
    fn finish(self) -> Outcome {
        let id = self.id();
        let Some(output) = in_time(|| self.wait_with_output().unwrap()) else {
            signal(id, libc::SIGKILL);
            panic!("the process did not end in {DEADLINE:?}");
        };
        Outcome {
            status: output.status.code(),
            out: String::from_utf8_lossy(&output.stdout).into(),
            err: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

pub fn in_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(DEADLINE).ok()
}

/// Waits for the first `count` lines of a running process, after which it must be quiet.
pub fn await_lines(child: &mut Child, count: usize) {
    let mut out = BufReader::new(child.stdout.take().unwrap());
    child.stdout = in_time(move || {
        let lines: io::Result<Vec<_>> = (&mut out).lines().take(count).collect();
        assert_eq!(lines.unwrap().len(), count);
        out.into_inner()
    });
    assert!(child.stdout.is_some(), "{count} lines did not come");
}

pub fn signal(child: u32, signal: i32) {
    // SAFETY: no memory is involved, and the child has not been reaped.
    assert_eq!(unsafe { libc::kill(child as i32, signal) }, 0);
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

pub fn json_lines(text: &str) -> Vec<serde_json::Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

/// The path of an example, which a `cargo test` of all targets builds.
pub fn example(name: &str) -> PathBuf {
    let path = Path::new(TAGWIRE).with_file_name("examples").join(name);
    assert!(path.exists(), "first run `cargo build --examples`");
    path
}

/// An empty folder, which goes when this does.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(name: &str) -> Self {
        let name = format!("{name}-{}", std::process::id());
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl std::ops::Deref for Folder {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = std::fs::remove_dir_all(&self.0);
    }
}
