//! A call over several routes. They start a little apart, best first, and the first on which the
//! peer signs a challenge is the only one whose proof is sent.

use alloc::vec::Vec;
use core::fmt::{self, Display};
use core::time::Duration;

use super::{Caller, Greeting, Step};
use crate::link::Silence;
use crate::{Error, ErrorKind, Instant, Result};

/// For how long a route may lead nowhere, as while its interface is down, before it is given up.
const OUTAGE_LIMIT: Duration = Duration::from_secs(2);
/// The pause before a retry is 2^n ms, where n counts the failures up to these bounds.
const LONGEST_PAUSE: u64 = 10;
const LONGEST_OUTAGE_PAUSE: u64 = 7;

/// What to do about a route that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// Give it up.
    Never,
    /// Try again now, without counting this failure.
    AtOnce,
    /// Try again after a pause, unless it has been tried again so often.
    UpTo(u64),
    /// Try again after a pause, unless it has led nowhere for two seconds.
    DuringOutage,
}

/// What a reply means for the race.
pub enum Heard {
    /// This route is chosen. Send the proof.
    Prove(Greeting),
    /// The link is open.
    Accepted,
    /// The route leads to another endpoint.
    WrongRoute(Error),
    /// The peer itself said no, which ends the call.
    Refused(Error),
    /// It is forged or stale, or another route was challenged first.
    Ignored,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting(Instant),
    Running,
    GivenUp,
}

struct Attempt<R> {
    route: R,
    state: State,
    failures: u64,
    outage: Option<Silence>,
    last_error: Option<Error>,
}

/// The routes of one call, by number. `R` is what the device keeps for each.
///
/// | A route that is | After | Is |
/// |---|---|---|
/// | waiting | [`start_due`](Self::start_due), once its time has come | running |
/// | running | [`fail`](Self::fail) with a retry left | waiting |
/// | running | [`fail`](Self::fail) without one | given up |
/// | running | [`suspend`](Self::suspend) | waiting |
pub struct Race<R> {
    caller: Caller,
    attempts: Vec<Attempt<R>>,
    chosen: Option<usize>,
}

impl<R> Race<R> {
    /// Each route has a head start of `stagger` over the next.
    pub fn new(
        caller: Caller,
        routes: impl ExactSizeIterator<Item = R>,
        stagger: Duration,
        now: Instant,
    ) -> Result<Self> {
        let mut attempts = Vec::new();
        attempts.try_reserve_exact(routes.len())?;
        attempts.extend(routes.zip(0..).map(|(route, place)| Attempt {
            route,
            state: State::Waiting(now + stagger * place),
            failures: 0,
            outage: None,
            last_error: None,
        }));
        Ok(Self {
            caller,
            attempts,
            chosen: None,
        })
    }

    /// The call that the routes share.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// The numbers of the routes.
    pub fn numbers(&self) -> core::ops::Range<usize> {
        0..self.attempts.len()
    }

    /// The route of this number.
    pub fn route(&self, number: usize) -> &R {
        &self.attempts[number].route
    }

    /// The route of this number.
    pub fn route_mut(&mut self, number: usize) -> &mut R {
        &mut self.attempts[number].route
    }

    /// What to send first on a route. Its nonce has the route's number in it.
    pub fn request(&self, number: usize) -> Greeting {
        *self.caller.on_route(number).request()
    }

    /// The route that was challenged first.
    pub fn chosen(&self) -> Option<usize> {
        self.chosen
    }

    /// Lets the next route that is challenged win, because the chosen one's proof is void.
    pub fn clear_choice(&mut self) {
        self.chosen = None;
    }

    /// Whether a route has started, and has not failed since.
    pub fn is_running(&self, number: usize) -> bool {
        self.attempts[number].state == State::Running
    }

    /// Whether a route has failed for good.
    pub fn has_given_up(&self, number: usize) -> bool {
        self.attempts[number].state == State::GivenUp
    }

    /// Whether every route has.
    pub fn is_lost(&self) -> bool {
        self.numbers().all(|number| self.has_given_up(number))
    }

    /// Whether the last failure of some route was of this kind.
    pub fn has_met(&self, kind: ErrorKind) -> bool {
        let mut errors = self.attempts.iter().flat_map(|it| &it.last_error);
        errors.any(|error| error.kind() == kind)
    }

    /// Starts a route if its time has come, and returns whether it did.
    pub fn start_due(&mut self, number: usize, now: Instant) -> bool {
        let state = &mut self.attempts[number].state;
        let is_due = matches!(*state, State::Waiting(due) if due <= now);
        if is_due {
            *state = State::Running;
        }
        is_due
    }

    /// When the next route is due to start.
    pub fn next_start(&self) -> Instant {
        let starts = self.attempts.iter().map(|attempt| match attempt.state {
            State::Waiting(due) => due,
            State::Running | State::GivenUp => Instant::NEVER,
        });
        starts.min().unwrap_or(Instant::NEVER)
    }

    /// Stops a running route, which may start again at any time.
    pub fn suspend(&mut self, number: usize, now: Instant) {
        self.attempts[number].state = State::Waiting(now);
    }

    /// Takes a reply to the request or proof of a route.
    pub fn hear(&mut self, number: usize, reply: &Greeting) -> Heard {
        match self.caller.on_route(number).hear(reply) {
            Ok(Step::Prove(proof)) if *self.chosen.get_or_insert(number) == number => {
                Heard::Prove(proof)
            }
            Ok(Step::Prove(_)) => Heard::Ignored,
            Ok(Step::Accepted(_)) => Heard::Accepted,
            Err(error) => match error.kind() {
                ErrorKind::Protocol => Heard::Ignored,
                ErrorKind::Unreachable => Heard::WrongRoute(error),
                _ => Heard::Refused(error),
            },
        }
    }

    /// Notes that a route has failed. The next one then loses no more time to its head start.
    pub fn fail(&mut self, number: usize, error: Error, retry: Retry, now: Instant) {
        let attempt = &mut self.attempts[number];
        let pause = attempt.pause_before(retry, now);
        attempt.state = pause.map_or(State::GivenUp, |pause| State::Waiting(now + pause));
        attempt.last_error = Some(error);
        if let Some(next) = self.attempts.get_mut(number + 1)
            && let (State::Waiting(due), None) = (&mut next.state, &next.last_error)
        {
            *due = now;
        }
    }
}

impl<R> Attempt<R> {
    fn pause_before(&mut self, retry: Retry, now: Instant) -> Option<Duration> {
        let longest = match retry {
            Retry::AtOnce => return Some(Duration::ZERO),
            Retry::UpTo(retries) if self.failures < retries => LONGEST_PAUSE,
            Retry::DuringOutage if self.count_outage(now) < OUTAGE_LIMIT => LONGEST_OUTAGE_PAUSE,
            Retry::Never | Retry::UpTo(_) | Retry::DuringOutage => return None,
        };
        self.failures += 1;
        Some(Duration::from_millis(1 << longest.min(self.failures - 1)))
    }

    fn count_outage(&mut self, now: Instant) -> Duration {
        let outage = self.outage.get_or_insert(Silence::new(now));
        outage.count(now, OUTAGE_LIMIT / 2)
    }
}

/// Lists what was tried.
impl<R: Display> Display for Race<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, attempt) in self.attempts.iter().enumerate() {
            let lead = if number == 0 { "tried" } else { "," };
            match &attempt.last_error {
                Some(error) => write!(f, "{lead} {} ({error})", attempt.route)?,
                None => write!(f, "{lead} {} (no answer)", attempt.route)?,
            }
        }
        Ok(())
    }
}
