//! The process's one connection to its launcher, which its `Job`s use in turn.
//!
//! A dropped `Job` cannot tell whether `main` is about to return an error, and a launcher takes no
//! second greeting. So the launcher hears of our end only when the process exits:
//!
//! | Exit status | The last `Job` | The launcher is told |
//! |---|---|---|
//! | 0 | was dropped | that we ended well |
//! | 0 | is alive, or was dropped by a panic | nothing, which MPI's launchers take for a failure |
//! | other | | to end the job, unless that is meant to keep going |

use std::io::{self, Write};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{process, thread};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tagwire_core::settings::Settings;
use tagwire_core::{Result, error};

use super::exit;
use super::launcher::{self, Launcher, Place};

static CONNECTION: Mutex<Option<Connection>> = Mutex::new(None);

struct Connection {
    launcher: Box<dyn Launcher>,
    /// A forked child has a copy of the connection, and must not speak for the rank.
    process: u32,
    jobs_begun: usize,
    last_job: LastJob,
}

#[derive(Clone, Copy, PartialEq)]
enum LastJob {
    Alive,
    Dropped,
    Panicked,
}

/// One `Job`'s use of the connection.
pub struct Session {
    key_suffix: String,
}

impl Session {
    /// `None` if no launcher started this process.
    pub fn open(settings: &Settings) -> Result<Option<Self>> {
        let mut slot = CONNECTION.lock();
        let connection = match &mut *slot {
            Some(connection) if connection.process == process::id() => connection,
            slot => {
                let Some(launcher) = launcher::connect(settings)? else {
                    return Ok(None);
                };
                exit::watch()?;
                slot.insert(Connection {
                    launcher,
                    process: process::id(),
                    jobs_begun: 0,
                    last_job: LastJob::Dropped,
                })
            }
        };
        // Two at once would take each other's replies.
        if connection.last_job == LastJob::Alive {
            return Err(error!(
                Invalid,
                "this rank has a Job already; open further endpoints with Options"
            ));
        }
        connection.last_job = LastJob::Alive;
        connection.jobs_begun += 1;
        let key_suffix = match connection.jobs_begun {
            1 => String::new(),
            nth => format!("-{nth}"),
        };
        Ok(Some(Self { key_suffix }))
    }

    fn connection(&self) -> MappedMutexGuard<'static, Connection> {
        MutexGuard::map(CONNECTION.lock(), |slot| {
            slot.as_mut().expect("the connection is never taken away")
        })
    }

    pub fn place(&self) -> Place {
        self.connection().launcher.place()
    }

    pub fn publish(&mut self, address: &str) -> Result<()> {
        let mut connection = self.connection();
        connection.launcher.publish(&self.key_suffix, address)
    }

    pub fn look_up(&mut self, rank: usize) -> Result<String> {
        self.connection().launcher.look_up(&self.key_suffix, rank)
    }

    pub fn enter_barrier(&mut self) -> Result<RawFd> {
        self.connection().launcher.enter_barrier()
    }

    pub fn leave_barrier(&mut self) -> Result<()> {
        self.connection().launcher.leave_barrier()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.connection().last_job = match thread::panicking() {
            true => LastJob::Panicked,
            false => LastJob::Dropped,
        };
    }
}

/// Ends the job and this process.
pub fn abort(status: u8) -> ! {
    let _ = io::stdout().flush();
    tell_launcher(status, true);
    process::exit(status.into())
}

/// Tells the launcher, once, that the process is exiting with `status`.
pub fn take_leave(status: u8) {
    tell_launcher(status, false);
}

fn tell_launcher(status: u8, is_abort: bool) {
    static TOLD: AtomicBool = AtomicBool::new(false);
    // The lock may be with a thread that waits for the launcher, or that a fork left behind.
    let Some(mut slot) = CONNECTION.try_lock() else {
        return;
    };
    let Some(connection) = slot.as_mut().filter(|it| it.process == process::id()) else {
        return;
    };
    if TOLD.swap(true, Ordering::Relaxed) {
        return;
    }
    let told = match (status, connection.last_job) {
        (0, LastJob::Dropped) => connection.launcher.finish(),
        (0, _) => Ok(()),
        _ if !is_abort && connection.launcher.keeps_going() => Ok(()),
        _ => {
            exit::hand_over_output();
            connection.launcher.abort(status)
        }
    };
    if let Err(error) = told {
        tagwire_core::warn!("{error}");
    }
}
