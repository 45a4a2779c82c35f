//! Starts one rank.

#![allow(unsafe_code)]

use std::env;
use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use tagwire::raw::affinity;
use tagwire_os_posix::errno::check;

use super::Arguments;
use super::guard::Roll;
use super::sys::DescriptorLimit;

pub const LOOPBACK: &str = if cfg!(target_os = "linux") {
    "lo"
} else {
    "lo0"
};

/// Where tagwire, and the transports that MPICH may use instead, learn their interface.
const INTERFACE_VARIABLES: [&str; 4] = [
    "TAGWIRE_INTERFACES",
    "UCX_NET_DEVICES",
    "FI_TCP_IFACE",
    "FI_SOCKETS_IFACE",
];

/// Starts a rank in a process group of its own. Returns it, and our end of its PMI socket.
pub fn spawn(
    job: &Arguments,
    rank: usize,
    cpu: Option<usize>,
    roll: Roll,
    limit: DescriptorLimit,
) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let socket = theirs.as_raw_fd();
    let mut command = Command::new(&job.command[0]);
    command
        .args(&job.command[1..])
        .process_group(0)
        .stdin(input(rank))
        .stdout(output(io::stdout(), job.label))
        .stderr(output(io::stderr(), job.label))
        .env("PMI_FD", socket.to_string())
        .env("PMI_RANK", rank.to_string())
        .env("PMI_SIZE", job.ranks.to_string())
        .env("MPI_LOCALRANKID", rank.to_string())
        .env("MPI_LOCALNRANKS", job.ranks.to_string());
    for name in INTERFACE_VARIABLES {
        if env::var_os(name).is_none_or(|value| value.is_empty()) {
            command.env(name, LOOPBACK);
        }
    }
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            roll.enrol()?;
            limit.apply()?;
            check(libc::fcntl(socket, libc::F_SETFD, 0))?;
            cpu.map_or(Ok(()), |cpu| affinity::pin_this_thread(&[cpu]))
        });
    }
    Ok((command.spawn()?, ours))
}

/// Rank 0 gets our input. Only the foreground group may read a terminal, so that is relayed.
fn input(rank: usize) -> Stdio {
    match rank {
        0 if io::stdin().is_terminal() => Stdio::piped(),
        0 => Stdio::inherit(),
        _ => Stdio::null(),
    }
}

/// Programs write whole lines to a terminal; elsewhere we must keep their lines apart.
fn output(ours: impl IsTerminal, is_labelled: bool) -> Stdio {
    if ours.is_terminal() && !is_labelled {
        Stdio::inherit()
    } else {
        Stdio::piped()
    }
}
