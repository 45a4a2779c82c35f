//! What `/proc` tells of a peer's process.

use std::fs::{self, File};
use std::io;
use std::os::fd::{OwnedFd, RawFd};

use libc::pid_t;

/// A `/proc` from another PID namespace would describe other processes.
fn is_ours() -> bool {
    let own = std::process::id().to_string();
    fs::read_link("/proc/self").is_ok_and(|found| found.as_os_str() == own.as_str())
}

/// Whether `process` may follow the links in our `/proc/PID/fd`. The kernel asks the same of us
/// before we may read its namespaces, and the two of us are alike if those are the same.
pub fn can_open_our_files(process: pid_t) -> bool {
    let is_shared = |kind| {
        let [ours, theirs] = [std::process::id() as pid_t, process]
            .map(|process| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok());
        ours.is_some() && ours == theirs
    };
    is_ours() && is_dumpable() && is_shared("pid") && is_shared("user")
}

/// Whether the program lets other processes of its user look into this one at all.
pub fn is_dumpable() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_DUMPABLE) == 1 }
}

pub fn open_memory_file(process: pid_t, file: RawFd) -> io::Result<OwnedFd> {
    let path = format!("/proc/{process}/fd/{file}");
    // Opening anything else, such as a device, might have effects.
    let target = fs::read_link(&path)?;
    if !is_ours() || !target.to_string_lossy().starts_with("/memfd:tagwire") {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(File::options().read(true).write(true).open(path)?.into())
}

/// The fields of a `stat` file that follow the name, which is in parentheses and may hold more.
fn fields_after_name(status: &[u8]) -> impl Iterator<Item = &[u8]> {
    let rest = status.rsplit(|byte| *byte == b')').next().unwrap_or(&[]);
    rest.trim_ascii().split(|byte| *byte == b' ')
}

/// The parent of `process`, its parent, and so on.
pub fn ancestors(process: pid_t) -> Vec<pid_t> {
    let parent = |process: &pid_t| {
        let status = fs::read(format!("/proc/{process}/stat")).ok()?;
        let field = fields_after_name(&status).nth(1)?;
        let parent = str::from_utf8(field).ok()?.parse().ok()?;
        (parent > 0).then_some(parent)
    };
    let first = parent(&process).filter(|_| is_ours());
    // Reused ids could make a loop of it.
    std::iter::successors(first, parent).take(256).collect()
}

pub fn all_threads_halted(process: pid_t) -> io::Result<bool> {
    if !is_ours() {
        return Ok(false);
    }
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let status = fs::read(thread?.path().join("stat"))?;
        let state = fields_after_name(&status).next();
        if !matches!(state, Some(b"T" | b"t" | b"Z" | b"X")) {
            return Ok(false);
        }
    }
    Ok(true)
}
