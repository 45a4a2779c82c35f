//! The names of listening Unix sockets, abstract or in the file system.
//!
//! A socket file outlives a killed process. So its owner holds a lock on a second file beside it,
//! and whoever listens next in that folder removes the names whose locks are free.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket};

use crate::errno::{check, retry};
use crate::readiness::{Interest, pollfd};

const LOCK: &str = "lock";
const TIMEOUT: Duration = Duration::from_secs(30);

/// Makes `folder` unless it exists, and checks that no other user can use it.
pub fn private_folder(folder: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
        _ => {}
    }
    let found = fs::symlink_metadata(folder)?;
    // SAFETY: `geteuid` has no requirements.
    if found.is_dir() && found.uid() == unsafe { libc::geteuid() } && found.mode() & 0o077 == 0 {
        return Ok(());
    }
    let complaint = format!("{folder:?} is not a folder private to this user; remove it");
    Err(io::Error::new(ErrorKind::PermissionDenied, complaint))
}

/// A name in the file system, which is removed when this is dropped.
pub(super) struct Name {
    path: PathBuf,
    _lock: File,
    process: u32,
}

/// Listens at `address`. An abstract name needs no [`Name`], as it vanishes with its socket.
pub(super) fn listen(socket: &Socket, address: &SockAddr) -> io::Result<Option<Name>> {
    let name = address.as_pathname().map(Name::take).transpose()?;
    socket.bind(address)?;
    socket.listen(i32::MAX)?;
    Ok(name)
}

/// Connects a nonblocking socket. illumos may finish that a moment later, unaided by the peer.
pub(super) fn connect(socket: &Socket, address: &SockAddr) -> io::Result<()> {
    match socket.connect(address) {
        Err(cause) if cause.raw_os_error() == Some(libc::EINPROGRESS) => {}
        result => return result,
    }
    let mut entry = pollfd(socket.as_raw_fd(), Interest::BOTH);
    // SAFETY: there is one entry.
    match retry(|| check(unsafe { libc::poll(&mut entry, 1, 100) }))? {
        0 => Err(ErrorKind::WouldBlock.into()),
        _ => socket.take_error()?.map_or(Ok(()), Err),
    }
}

impl Name {
    fn take(path: &Path) -> io::Result<Self> {
        sweep(path.parent().unwrap_or(path));
        let deadline = Instant::now() + TIMEOUT;
        loop {
            if let Some(name) = Self::try_take(path)? {
                return Ok(name);
            }
            // A lock without a socket is about to get one, or is being swept.
            if path.exists() || Instant::now() > deadline {
                return Err(ErrorKind::AddrInUse.into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Takes the name unless it is held, and removes any socket that was left there.
    fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let lock = File::create(path.with_extension(LOCK))?;
        // SAFETY: the call takes no pointer.
        match check(unsafe { libc::flock(lock.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) }) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
            locked => locked?,
        };
        // The last holder may have removed the file after we opened it.
        let ours = lock.metadata()?.ino();
        if !fs::metadata(path.with_extension(LOCK)).is_ok_and(|named| named.ino() == ours) {
            return Ok(None);
        }
        _ = fs::remove_file(path);
        Ok(Some(Self {
            path: path.into(),
            _lock: lock,
            process: std::process::id(),
        }))
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        // A forked child must leave its parent's name alone.
        if self.process == std::process::id() {
            _ = fs::remove_file(&self.path);
            _ = fs::remove_file(self.path.with_extension(LOCK));
        }
    }
}

fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if path.extension().is_some_and(|ending| ending == LOCK) {
            drop(Name::try_take(&path.with_extension("")));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use socket2::{Domain, Type};

    use super::*;

    fn folder(purpose: &str) -> PathBuf {
        let folder = std::env::temp_dir().join(format!("tagwire-{purpose}-{}", std::process::id()));
        private_folder(&folder).unwrap();
        folder
    }

    fn listen_at(path: PathBuf) -> io::Result<(Socket, Option<Name>)> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        listen(&socket, &SockAddr::unix(path)?).map(|name| (socket, name))
    }

    #[test]
    fn the_names_of_the_dead_are_removed_and_those_of_the_living_are_not() {
        let folder = folder("names");
        let living = listen_at(folder.join("living")).unwrap();
        for dead in ["dead", "reused"].map(|it| listen_at(folder.join(it)).unwrap()) {
            // As in a killed process, the lock is given up and nothing is removed.
            dead.1.unwrap().process = 0;
        }
        assert!(folder.join("dead").exists());

        let reused = listen_at(folder.join("reused")).unwrap();
        assert!(!folder.join("dead").exists() && folder.join("living").exists());
        let taken = listen_at(folder.join("living")).err().unwrap();
        assert_eq!(taken.kind(), ErrorKind::AddrInUse);

        drop((living, reused));
        fs::remove_dir(folder).expect("nothing is left in it");
    }

    #[test]
    fn a_folder_that_others_can_enter_is_refused() {
        let folder = folder("open");
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let refusal = private_folder(&folder).unwrap_err();
        fs::remove_dir(folder).unwrap();
        assert!(refusal.to_string().contains("private to this user"));
    }
}
