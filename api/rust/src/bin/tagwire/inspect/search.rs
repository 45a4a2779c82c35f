//! Finds the boards of live endpoints through `/proc`, which the kernel closes to other users.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tagwire::Result;
use tagwire::diagnosis::Board;
use tagwire::raw::error;
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::sheet;

#[derive(Clone)]
pub struct Process {
    pub id: u32,
    pub name: String,
    pub group: u32,
    pub is_ours: bool,
    pub is_stopped: bool,
    /// Its id in its own PID namespace.
    inner_id: u32,
}

pub struct Found {
    pub process: Process,
    pub board: Box<Board>,
}

/// The endpoints of the wanted processes, in order of rank. Processes may end at any moment, so
/// one that cannot be read is passed over.
pub fn search(is_wanted: impl Fn(&Process) -> bool) -> Result<Vec<Found>> {
    if !cfg!(target_os = "linux") {
        let advice = "set TAGWIRE_STALL_WARNING to have each rank say what it waits for";
        return Err(error!(
            Unsupported,
            "only Linux shows a process's endpoints: {advice}"
        ));
    }
    let user = fs::metadata("/proc/self").or_explain("read /proc")?.uid();
    let entries = fs::read_dir("/proc").or_explain("read /proc")?.flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut found = Vec::new();
    for process in ids.filter_map(|id| describe(id, user)).filter(is_wanted) {
        let boards = sheets_of(process.id).filter_map(|path| read_board(&path));
        // A forked child has its parent's descriptors.
        let own = boards.filter(|board| board.process == process.inner_id);
        found.extend(own.map(|board| Found {
            process: process.clone(),
            board,
        }));
    }
    found.sort_by_key(|it| (it.board.rank(), it.process.id));
    Ok(found)
}

/// A descriptor may have been reused since we read its link, and opening a pipe would wait.
fn read_board(path: &Path) -> Option<Box<Board>> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path);
    Board::read(&file.ok()?).ok()?
}

/// Why a process shows no endpoint.
pub fn why_not(id: u32) -> &'static str {
    match fs::read_dir(format!("/proc/{id}/fd")).map_err(|cause| cause.kind()) {
        Err(ErrorKind::NotFound) => "there is no such process",
        Err(_) => "it belongs to another user, or lets no one look into it",
        Ok(_) if sheets_of(id).next().is_some() => {
            "it runs another version of tagwire, or was forked from the endpoint's process"
        }
        Ok(_) => "it has none open, runs with TAGWIRE_INSPECT=off, or lets no one look into it",
    }
}

/// Opening anything but our own memory files, such as a device, might have effects.
fn sheets_of(id: u32) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(format!("/proc/{id}/fd")).into_iter().flatten();
    entries.flatten().map(|entry| entry.path()).filter(|path| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().starts_with(sheet::LINK))
    })
}

fn describe(id: u32, user: u32) -> Option<Process> {
    let status = fs::read(format!("/proc/{id}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name: &str| {
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    };
    let numbers = |name| {
        field(name)
            .split_whitespace()
            .filter_map(|it| it.parse::<u32>().ok())
    };
    Some(Process {
        id,
        name: field("Name").into(),
        group: numbers("NSpgid").next().unwrap_or(id),
        is_ours: numbers("Uid").nth(1) == Some(user),
        is_stopped: field("State").starts_with(['T', 't']),
        inner_id: numbers("NSpid").next_back().unwrap_or(id),
    })
}
