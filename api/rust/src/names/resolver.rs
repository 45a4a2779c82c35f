//! Look-ups for callers that must not wait. A thread makes them, and ends when none is left.
//!
//! | A service is | Until | It is then |
//! |---|---|---|
//! | `Idle` | it is prefetched or needed | `Asking` |
//! | `Asking` | it answers | `Settled`, with that answer |
//! | | time is up, and it answered once before | `Settled`, with the old answer |
//! | | time is up, and a caller needs it | `Failed` |
//! | | time is up for a prefetch | `Idle` |
//! | `Settled` | its endpoint fails or closes | `Asking` |
//! | `Failed` | a caller has heard of it | `Idle` |

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tagwire_core::{Address, Error, Result};
use tagwire_os_posix::thread;

use super::server::{ip_addresses, names_of};
use super::{Lookup, Names};
use crate::Options;

/// How long a service that is needed may take to appear.
const FIRST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a prefetch asks, or a search for the successor of an endpoint that has gone.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(1);
/// Each look-up has a socket, so only this many run at once, each for one turn at a time.
const MOST_AT_ONCE: usize = 64;
const TURN: Duration = Duration::from_millis(250);
/// How long the thread waits for one answer before it looks at the others.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Finds the endpoints of services in the background, and remembers them.
pub struct Resolver(Arc<Shared>);

struct Shared {
    options: Options,
    table: Mutex<Table>,
    answered: Condvar,
}

#[derive(Default)]
struct Table {
    services: HashMap<SocketAddr, Service>,
    /// The service that gave each endpoint id as its answer.
    by_id: HashMap<u64, SocketAddr>,
    /// The services that wait for a turn.
    queue: VecDeque<SocketAddr>,
    has_thread: bool,
}

#[derive(Default)]
struct Service {
    answer: Option<Address>,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Asking {
        deadline: Instant,
        is_needed: bool,
    },
    /// `fruitless` is when the last look-up ended, if it had no answer.
    Settled {
        fruitless: Option<Instant>,
    },
    Failed(Error),
}

impl Resolver {
    /// It uses the job key, the interfaces and the ports that `options` choose.
    pub fn new(options: Options) -> Self {
        Self(Arc::new(Shared {
            options,
            table: Mutex::default(),
            answered: Condvar::new(),
        }))
    }

    /// Asks for a service briefly, ahead of need.
    pub fn prefetch(&self, service: SocketAddr) {
        let table = &mut *self.0.table();
        if !matches!(
            table.services.entry(service).or_default().state,
            State::Asking { .. }
        ) {
            self.ask(table, service, BRIEF_TIMEOUT, false);
        }
    }

    /// Waits until none of `services` is being asked for, or `timeout` has passed.
    pub fn wait_for(&self, mut services: &[SocketAddr], timeout: Duration) {
        let any_left = |table: &mut Table| {
            let done = services
                .iter()
                .take_while(|service| !table.is_asking(service));
            services = &services[done.count()..];
            !services.is_empty()
        };
        drop(
            self.0
                .answered
                .wait_timeout_while(self.0.table(), timeout, any_left),
        );
    }

    /// The endpoint of a service, or `None` while it is being looked up. A failure is reported
    /// once, and the next call starts again.
    pub fn get(&self, service: SocketAddr) -> Result<Option<Address>> {
        let table = &mut *self.0.table();
        let entry = table.services.entry(service).or_default();
        match &entry.state {
            State::Settled { .. } => return Ok(entry.answer),
            State::Failed(error) => {
                let error = error.clone();
                entry.state = State::Idle;
                return Err(error);
            }
            State::Asking { is_needed, .. } if *is_needed || entry.answer.is_some() => {}
            State::Asking { .. } | State::Idle => self.ask(table, service, FIRST_TIMEOUT, true),
        }
        Ok(None)
    }

    /// Looks a service up again because the endpoint `id` has gone, unless it has another endpoint
    /// by now, or was asked for in vain less than `pause` ago.
    pub fn doubt(&self, service: SocketAddr, id: u64, pause: Duration) {
        let table = &mut *self.0.table();
        if let Some(Service {
            answer: Some(answer),
            state: State::Settled { fruitless },
        }) = table.services.get(&service)
            && answer.id() == id
            && fruitless.is_none_or(|then| then.elapsed() >= pause)
        {
            self.ask(table, service, BRIEF_TIMEOUT, true);
        }
    }

    /// The endpoint that last answered for a service.
    pub fn last_answer(&self, service: SocketAddr) -> Option<Address> {
        self.0.table().services.get(&service)?.answer
    }

    /// Drops all that is known of a service.
    pub fn forget(&self, service: SocketAddr) {
        let table = &mut *self.0.table();
        if let Some(answer) = table
            .services
            .remove(&service)
            .and_then(|entry| entry.answer)
        {
            table.by_id.remove(&answer.id());
        }
    }

    /// Which of the services that were ever asked for is the endpoint at `address`. It `is_local`
    /// if it is on this host.
    pub fn service_of(&self, address: &Address, is_local: bool) -> Option<SocketAddr> {
        let table = self.0.table();
        let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let nodes = ip_addresses(address).chain(loopback.into_iter().filter(|_| is_local));
        let mut own = nodes.map(|node| SocketAddr::new(node, address.id() as u16));
        let answered = table.by_id.get(&address.id()).copied();
        answered.or_else(|| own.find(|service| table.services.contains_key(service)))
    }

    fn ask(&self, table: &mut Table, service: SocketAddr, timeout: Duration, is_needed: bool) {
        if !table.is_asking(&service) {
            table.queue.push_back(service);
        }
        let deadline = Instant::now() + timeout;
        table.services.entry(service).or_default().state = State::Asking {
            deadline,
            is_needed,
        };
        if !table.has_thread {
            let shared = self.0.clone();
            match thread::spawn("tagwire-lookup", move || shared.run()) {
                Ok(_) => table.has_thread = true,
                Err(error) => table.settle(service, Err(error)),
            }
        }
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.0.table().services.clear();
    }
}

impl Table {
    fn is_asking(&self, service: &SocketAddr) -> bool {
        self.deadline(service).is_some()
    }

    fn deadline(&self, service: &SocketAddr) -> Option<Instant> {
        match self.services.get(service)?.state {
            State::Asking { deadline, .. } => Some(deadline),
            _ => None,
        }
    }

    fn settle(&mut self, service: SocketAddr, outcome: Result<Address>) {
        let Some(entry) = self.services.get_mut(&service) else {
            return;
        };
        entry.state = match (outcome, &entry.state) {
            (Ok(address), _) => {
                if let Some(earlier) = entry.answer.replace(address) {
                    self.by_id.remove(&earlier.id());
                }
                self.by_id.insert(address.id(), service);
                State::Settled { fruitless: None }
            }
            (Err(_), _) if entry.answer.is_some() => State::Settled {
                fruitless: Some(Instant::now()),
            },
            (
                Err(error),
                State::Asking {
                    is_needed: true, ..
                },
            ) => State::Failed(error),
            (Err(_), _) => State::Idle,
        };
    }
}

/// One service's turn at being asked for.
struct Turn {
    service: SocketAddr,
    lookup: Result<Lookup>,
    ends: Instant,
}

impl Shared {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let (names, mut turns) = (names_of(&self.options), Vec::new());
        while let Some(services) = self.next_services(turns.len()) {
            turns.extend(
                services
                    .into_iter()
                    .map(|service| Turn::start(&names, service)),
            );
            let mut timeout = POLL_INTERVAL;
            turns.retain_mut(|turn| self.continue_turn(turn, std::mem::take(&mut timeout)));
        }
    }

    /// The services that can start beside those that are `running`, or `None` if all is done.
    fn next_services(&self, running: usize) -> Option<Vec<SocketAddr>> {
        let table = &mut *self.table();
        let count = table.queue.len().min(MOST_AT_ONCE - running);
        let mut next: Vec<_> = table.queue.drain(..count).collect();
        next.retain(|service| table.is_asking(service));
        table.has_thread = running + count > 0;
        table.has_thread.then_some(next)
    }

    /// Waits up to `timeout` for an answer, and returns whether the turn goes on.
    fn continue_turn(&self, turn: &mut Turn, timeout: Duration) -> bool {
        let lookup = turn.lookup.as_mut().map_err(|error| error.clone());
        let outcome = lookup.and_then(|lookup| lookup.wait(timeout)).transpose();
        let (table, service, now) = (&mut *self.table(), turn.service, Instant::now());
        let Some(deadline) = table.deadline(&service) else {
            return false;
        };
        let silence = || {
            Err(super::silence(
                &service.ip().to_string(),
                service.port().into(),
                FIRST_TIMEOUT,
            ))
        };
        match outcome {
            Some(outcome) => table.settle(service, outcome),
            None if now < turn.ends => return true,
            None if now < deadline => table.queue.push_back(service),
            None => table.settle(service, silence()),
        }
        self.answered.notify_all();
        false
    }
}

impl Turn {
    fn start(names: &Result<Names>, service: SocketAddr) -> Self {
        let (host, number) = (service.ip().to_string(), service.port().into());
        let names = names.as_ref().map_err(Error::clone);
        Self {
            service,
            lookup: names.and_then(|names| names.lookup(&host, number)),
            ends: Instant::now() + TURN,
        }
    }
}
