//! Single copy under Yama's `ptrace_scope` of 1, where a process may reach only its descendants and
//! those that name it, or an ancestor of it, as their tracer.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, PoisonError};

use libc::pid_t;
use tagwire_os_posix::errno::check;

use super::procfs;

/// A process has one tracer for all its endpoints, so each choice must cover the one before.
static TRACER: Mutex<Option<pid_t>> = Mutex::new(None);

pub fn is_restricting() -> bool {
    let mut scope = [0];
    let read = File::open("/proc/sys/kernel/yama/ptrace_scope")
        .and_then(|mut file| file.read_exact(&mut scope));
    read.is_ok() && scope == *b"1"
}

/// Lets `peer` reach our memory, by naming the nearest ancestor that we share with it.
pub fn admit(peer: pid_t) {
    let us = std::process::id() as pid_t;
    if peer == us || !procfs::is_dumpable() {
        return;
    }
    let mut named = TRACER.lock().unwrap_or_else(PoisonError::into_inner);
    let chosen = choose(
        &procfs::ancestors(us),
        peer,
        &procfs::ancestors(peer),
        *named,
    );
    let Some(tracer) = chosen.filter(|tracer| *tracer != 1 || is_own_user(1)) else {
        return;
    };
    match name_tracer(tracer) {
        Ok(()) => *named = Some(tracer),
        Err(cause) => log::info!("shm: cannot name process {tracer} as our tracer: {cause}"),
    }
}

/// The nearest of our ancestors that covers both the peer and the tracer that was `named` before.
/// There is none to name for a peer that is our ancestor.
fn choose(ours: &[pid_t], peer: pid_t, theirs: &[pid_t], named: Option<pid_t>) -> Option<pid_t> {
    if ours.contains(&peer) {
        return None;
    }
    let shared = ours.iter().position(|it| theirs.contains(it))?;
    let before = ours.iter().position(|it| Some(*it) == named);
    Some(ours[shared.max(before.unwrap_or(0))])
}

/// Naming the system's first process would admit every other. In a container it may be a launcher.
fn is_own_user(process: pid_t) -> bool {
    // SAFETY: `geteuid` has no requirements.
    let user = unsafe { libc::geteuid() };
    fs::metadata(format!("/proc/{process}")).is_ok_and(|found| found.uid() == user)
}

fn name_tracer(tracer: pid_t) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::prctl(libc::PR_SET_PTRACER, tracer as libc::c_ulong, 0, 0, 0) }).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tracer_is_the_nearest_ancestor_that_covers_every_peer() {
        let (wrapper, launcher, shell) = (30, 20, 10);
        let ours = [wrapper, launcher, shell, 1];
        let cousin = [31, launcher, shell, 1];
        assert_eq!(choose(&ours, 41, &ours, None), Some(wrapper));
        assert_eq!(choose(&ours, 42, &cousin, Some(wrapper)), Some(launcher));
        assert_eq!(choose(&ours, 41, &ours, Some(launcher)), Some(launcher));
        assert_eq!(choose(&ours, launcher, &[shell, 1], None), None);
        assert_eq!(choose(&ours, 43, &[], None), None);
    }

    #[test]
    fn a_child_s_ancestors_are_we_and_ours() {
        let us = std::process::id() as pid_t;
        let mut child = std::process::Command::new("sleep")
            .arg("60")
            .spawn()
            .unwrap();
        let theirs = procfs::ancestors(child.id() as pid_t);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(theirs, [&[us], &procfs::ancestors(us)[..]].concat());
    }
}
