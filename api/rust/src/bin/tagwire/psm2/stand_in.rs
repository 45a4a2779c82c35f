//! The files by which Open MPI and libfabric look for a card before they call libpsm2.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_ulong};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io, ptr};

use libc::{CLONE_NEWNS, CLONE_NEWUSER, MS_BIND, MS_MOVE, MS_NOSUID, MS_RDONLY, MS_REC};
use tagwire::Result;
use tagwire::raw::error;
use tagwire_os_posix::errno::{OrExplain, check};

const NODE: &str = "/dev/hfi1_0";
const PORT: &str = "/sys/class/infiniband/hfi1_0/ports/1/state";
/// Where a copy of a folder is put together. It always exists, and holds no folder that we copy.
const WORKBENCH: &str = "/proc";
/// The name under which a copy keeps its original.
const ORIGINAL: &str = ".host";

/// Gives this process a private view of the file system with a card in it, unless it has one.
pub fn provide() -> Result<()> {
    let files = [(Path::new(NODE), ""), (Path::new(PORT), "4: ACTIVE\n")];
    let missing: Vec<_> = files.iter().filter(|(path, _)| !path.exists()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    isolate().map_err(|cause| {
        error!(
            System,
            "there is no Omni-Path card, and the system refuses the mount namespace that its \
             stand-ins need: {cause}. Allow user namespaces (the sysctls user.max_user_namespaces, \
             kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns; in \
             a container, its seccomp and AppArmor profiles), or run with CAP_SYS_ADMIN"
        )
    })?;
    missing.into_iter().try_for_each(|(path, text)| {
        add_file(path, text).or_explain(format_args!("make a stand-in for {}", path.display()))
    })
}

fn isolate() -> io::Result<()> {
    if unshare(CLONE_NEWNS).is_err() {
        // SAFETY: they have no requirements.
        let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
        unshare(CLONE_NEWUSER | CLONE_NEWNS)?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    // Our mounts stay here, while those of an automounter still reach us.
    mount(Path::new("none"), Path::new("/"), MS_REC | libc::MS_SLAVE)
}

/// Covers the deepest folder of `path` that exists with a copy that also has the file.
fn add_file(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.ancestors().find(|folder| folder.is_dir());
    let folder = folder.filter(|folder| folder.parent().is_some());
    let (folder, copy) = (folder.ok_or(io::ErrorKind::NotFound)?, Path::new(WORKBENCH));
    mount(Path::new("tmpfs"), copy, MS_NOSUID)?;
    bind_folder(folder, &copy.join(ORIGINAL))?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (name, kind) = (entry.file_name(), entry.file_type()?);
        if name == ORIGINAL {
            continue;
        } else if kind.is_dir() {
            bind_folder(&entry.path(), &copy.join(name))?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy.join(name))?;
        } else {
            // Mounted by itself, /dev/ptmx would not find the /dev/pts beside it.
            symlink(Path::new(ORIGINAL).join(&name), copy.join(name))?;
        }
    }
    let file = copy.join(path.strip_prefix(folder).map_err(io::Error::other)?);
    fs::create_dir_all(file.parent().unwrap_or(copy))?;
    fs::write(file, text)?;
    let read_only = libc::MS_REMOUNT | MS_RDONLY | MS_NOSUID;
    mount(Path::new("none"), copy, read_only)?;
    mount(copy, folder, MS_MOVE)
}

fn bind_folder(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir(target)?;
    mount(source, target, MS_BIND | MS_REC)
}

fn unshare(namespaces: c_int) -> io::Result<()> {
    // SAFETY: it takes no pointer.
    check(unsafe { libc::unshare(namespaces) }).map(drop)
}

/// A new file system is a tmpfs.
fn mount(source: &Path, target: &Path, flags: c_ulong) -> io::Result<()> {
    let text = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let (source, target, kind) = (text(source)?, text(target)?, c"tmpfs".as_ptr());
    // SAFETY: the strings outlive the call.
    check(unsafe { libc::mount(source.as_ptr(), target.as_ptr(), kind, flags, ptr::null()) })?;
    Ok(())
}
