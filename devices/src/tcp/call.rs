//! Connecting to a peer. Its routes start a little apart and then race; the first on which the
//! peer signs a challenge is the only one to be given the proof.

use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use tagwire_core::handshake::{Greeting, Progress};
use tagwire_core::{Address, Error, ErrorKind, Instant, Result, error};

use super::greeter::{Greeter, NOT_OURS, greet, try_greet};
use super::{Await, HOST_TIMEOUT, Patience, Sockets};
use crate::ip::Route;

/// The head start of each route over the next.
const STAGGER: Duration = Duration::from_millis(50);
/// How long the other routes may go unanswered once the best has failed for good.
const AFTERTHOUGHT: Duration = Duration::from_secs(4);
/// A request sent this long after dialling may find that the peer took us for a stranger.
const LATE: Duration = Duration::from_millis(100);

pub struct Call<S: Sockets> {
    remote: Address,
    request: Greeting,
    token: u64,
    patience: Patience,
    attempts: Vec<Attempt<S::Socket>>,
    /// The attempt that was given the proof. The others rest while it lives.
    chosen: Option<usize>,
}

struct Attempt<K> {
    route: Route,
    step: Step<K>,
    failures: u64,
    error: Option<Error>,
}

enum Step<K> {
    Due(Instant),
    Dialling { socket: K, since: Instant },
    Greeting { greeter: Greeter<K>, late: bool },
    Failed,
}

/// Why an attempt ended.
enum Setback {
    /// Try again, as often as the setting allows.
    Passing(Error),
    /// Try again; the fault was ours.
    Forgiven(Error),
    /// Give this route up.
    Final(Error),
    /// The peer itself said no.
    Answer(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Protocol | ErrorKind::TimedOut => Self::Final(error),
            _ => Self::Passing(error),
        }
    }
}

impl Setback {
    fn of(error: Error, late: bool) -> Self {
        match error.kind() {
            ErrorKind::Closed | ErrorKind::PeerLost if late => Self::Forgiven(error),
            _ => error.into(),
        }
    }
}

impl<S: Sockets> Call<S> {
    pub fn new(
        remote: &Address,
        request: Greeting,
        routes: &[Route],
        token: u64,
        patience: Patience,
        now: Instant,
    ) -> Result<Self> {
        let mut attempts = Vec::new();
        attempts.try_reserve_exact(routes.len())?;
        attempts.extend(routes.iter().zip(0..).map(|(&route, place)| Attempt {
            route,
            step: Step::Due(now + STAGGER * place),
            failures: 0,
            error: None,
        }));
        Ok(Self {
            remote: *remote,
            request,
            token,
            patience,
            attempts,
            chosen: None,
        })
    }

    /// Moves every attempt on, and gives the socket that the peer accepted.
    pub fn advance(&mut self, sockets: &mut S, now: Instant) -> Result<Option<(S::Socket, Route)>> {
        for at in 0..self.attempts.len() {
            if self.chosen.is_some_and(|chosen| chosen != at) {
                continue;
            }
            match self.step(sockets, at, now) {
                Ok(None) => {}
                Ok(Some(socket)) => return Ok(Some((socket, self.attempts[at].route))),
                Err(setback) => self.suffer(sockets, at, setback, now)?,
            }
        }
        self.check_routes_left().map(|()| None)
    }

    fn check_routes_left(&self) -> Result<()> {
        if (self.attempts.iter()).any(|attempt| !matches!(attempt.step, Step::Failed)) {
            return Ok(());
        }
        let kind = match self.lacks_descriptors() {
            true => ErrorKind::Exhausted,
            false => ErrorKind::Unreachable,
        };
        Err(Error::format(
            kind,
            format_args!("no tcp route reaches the peer: {self}"),
        ))
    }

    /// Sends the first request, if it can go at once. Nothing that the peer says is read here.
    pub fn begin(&mut self, sockets: &mut S, now: Instant) -> Result<()> {
        if let Err(setback) = self.dial(sockets, 0, now) {
            self.suffer(sockets, 0, setback, now)?;
        }
        self.check_routes_left()
    }

    fn step(
        &mut self,
        sockets: &mut S,
        at: usize,
        now: Instant,
    ) -> Result<Option<S::Socket>, Setback> {
        match self.attempts[at].step {
            Step::Due(due) if due <= now => self.dial(sockets, at, now)?,
            Step::Dialling { .. } => self.request(sockets, at, now)?,
            Step::Greeting { .. } => return self.listen(sockets, at, now),
            Step::Due(_) | Step::Failed => {}
        }
        Ok(None)
    }

    fn dial(&mut self, sockets: &mut S, at: usize, now: Instant) -> Result<(), Setback> {
        let attempt = &mut self.attempts[at];
        let mut socket = sockets.dial(attempt.route.local, attempt.route.remote)?;
        sockets.watch(&mut socket, self.token, Await::InputOrRoom)?;
        attempt.step = Step::Dialling { socket, since: now };
        self.request(sockets, at, now)
    }

    fn request(&mut self, sockets: &mut S, at: usize, now: Instant) -> Result<(), Setback> {
        let limit = self.dialling_limit();
        let step = &mut self.attempts[at].step;
        let Step::Dialling { socket, since } = step else {
            return Ok(());
        };
        let late = now - *since >= LATE;
        if try_greet(socket, &self.request).map_err(|error| Setback::of(error, late))? {
            sockets.watch(socket, self.token, Await::Input)?;
            if let Some(greeter) = step.take_socket().map(Greeter::new) {
                *step = Step::Greeting { greeter, late };
            }
        } else if now - *since >= limit {
            let name = HOST_TIMEOUT.name;
            return Err(error!(
                TimedOut,
                "no answer in {limit:?}; see any firewall, and {name}"
            )
            .into());
        }
        Ok(())
    }

    fn listen(
        &mut self,
        sockets: &mut S,
        at: usize,
        now: Instant,
    ) -> Result<Option<S::Socket>, Setback> {
        let step = &mut self.attempts[at].step;
        let Step::Greeting { greeter, late } = step else {
            return Ok(None);
        };
        let Some(reply) = greeter.hear().map_err(|error| Setback::of(error, *late))? else {
            return Ok(None);
        };
        match self.request.advance(&self.remote, &reply) {
            Progress::Accepted(_) => return Ok(step.take_socket()),
            Progress::Send(proof) => greet(&greeter.socket, &proof)?,
            Progress::Refused(error) if error.kind() == ErrorKind::Unreachable => {
                return Err(Setback::Final(error));
            }
            Progress::Refused(error) => return Err(Setback::Answer(error)),
            Progress::Ignore => return Err(Setback::Final(NOT_OURS)),
        }
        self.chosen = Some(at);
        for (_, other) in (self.attempts.iter_mut().enumerate()).filter(|(other, _)| *other != at) {
            if let Some(socket) = other.step.take_socket() {
                sockets.close(socket);
                other.step = Step::Due(now);
            }
        }
        Ok(None)
    }

    fn suffer(&mut self, sockets: &mut S, at: usize, setback: Setback, now: Instant) -> Result<()> {
        let attempt = &mut self.attempts[at];
        if let Some(socket) = attempt.step.take_socket() {
            sockets.close(socket);
        }
        let pause = Duration::from_millis(1 << attempt.failures.min(10));
        let (step, error) = match setback {
            Setback::Answer(error) => return Err(error),
            Setback::Forgiven(error) => (Step::Due(now), error),
            Setback::Passing(error) if attempt.failures < self.patience.retries => {
                attempt.failures += 1;
                (Step::Due(now + pause), error)
            }
            Setback::Passing(error) | Setback::Final(error) => (Step::Failed, error),
        };
        (attempt.step, attempt.error, self.chosen) = (step, Some(error), None);
        // A route that has failed needs no head start.
        if let Some(next) = self.attempts.get_mut(at + 1)
            && let (Step::Due(due), None) = (&mut next.step, &next.error)
        {
            *due = now;
        }
        Ok(())
    }

    /// Short of the endpoint's own deadline, whose error could not say what was tried.
    fn dialling_limit(&self) -> Duration {
        let limit = self.patience.host.min(self.patience.peer * 3 / 4);
        match self.attempts[0].step {
            Step::Failed => limit.min(AFTERTHOUGHT),
            _ => limit,
        }
    }

    /// When to [`advance`](Self::advance) even if no socket has news.
    pub fn deadline(&self) -> Instant {
        let deadlines = self.attempts.iter().map(|attempt| match attempt.step {
            Step::Due(due) if self.chosen.is_none() => due,
            Step::Dialling { since, .. } => since + self.dialling_limit(),
            _ => Instant::NEVER,
        });
        deadlines.min().unwrap_or(Instant::NEVER)
    }

    pub fn lacks_descriptors(&self) -> bool {
        self.met(ErrorKind::Exhausted)
    }

    fn met(&self, kind: ErrorKind) -> bool {
        let mut errors = self
            .attempts
            .iter()
            .filter_map(|attempt| attempt.error.as_ref());
        errors.any(|error| error.kind() == kind)
    }

    pub fn hang_up(&mut self, sockets: &mut S) {
        let open = self
            .attempts
            .iter_mut()
            .filter_map(|attempt| attempt.step.take_socket());
        open.for_each(|socket| sockets.close(socket));
    }
}

impl<K> Step<K> {
    /// Leaves a step that had a socket as failed.
    fn take_socket(&mut self) -> Option<K> {
        match core::mem::replace(self, Self::Failed) {
            Self::Dialling { socket, .. } => Some(socket),
            Self::Greeting { greeter, .. } => Some(greeter.socket),
            idle => {
                *self = idle;
                None
            }
        }
    }
}

/// What was tried.
impl<S: Sockets> fmt::Display for Call<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (attempt, place) in self.attempts.iter().zip(0..) {
            let lead = if place == 0 { "tried" } else { "," };
            write!(f, "{lead} {}", attempt.route.remote)?;
            if let Some(error) = &attempt.error {
                write!(f, " ({error})")?;
            }
        }
        Ok(())
    }
}
