//! Making calls on a thread of their own. The kernel asks the subnet manager for a path before it
//! returns, which can take seconds, and progress must go on meanwhile.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use tagwire_core::memory::try_arc;
use tagwire_core::{Result, error};
use tagwire_os_posix::thread;

use super::abi::Connect;
use super::file::File;
use super::switchboard::Call;
use crate::Calls;

/// A call that is still queued when this is dropped is not made.
pub type Ticket = Arc<()>;

type Request = (Call, Connect, Weak<()>);

pub struct Dialler {
    requests: Sender<Request>,
    /// The lock only keeps its owner `Sync`.
    outcomes: Mutex<Receiver<(Call, Result<()>)>>,
    thread: JoinHandle<()>,
}

impl Dialler {
    /// The thread does not own `file`, or a forked child could never close that.
    pub fn start<C: Calls>(file: Weak<File<C>>) -> Result<Self> {
        let ((requests, waiting), (report, outcomes)) = (channel::<Request>(), channel());
        let thread = thread::spawn("tagwire-dial", move || {
            for (call, request, ticket) in waiting {
                let file = file.upgrade().filter(|_| ticket.strong_count() > 0);
                let outcome = file.map_or(Ok(()), |file| file.control(request).map(drop));
                _ = report.send((call, outcome));
            }
        })?;
        Ok(Self {
            requests,
            outcomes: Mutex::new(outcomes),
            thread,
        })
    }

    /// Queues a call.
    pub fn dial(&self, call: Call, request: Connect) -> Result<Ticket> {
        let ticket = try_arc(())?;
        let queued = self.requests.send((call, request, Arc::downgrade(&ticket)));
        queued.map_err(|_| error!(System, "the thread that makes calls has ended"))?;
        Ok(ticket)
    }

    /// A call that it is done with, and why if the kernel refused it. The rest comes as events.
    pub fn next_outcome(&self) -> Option<(Call, Result<()>)> {
        self.outcomes.lock().ok()?.try_recv().ok()
    }

    /// Waits for the calls that still have a ticket, and for the one that the kernel has.
    pub fn stop(self) {
        drop(self.requests);
        _ = self.thread.join();
    }
}
