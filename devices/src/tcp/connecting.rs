//! Connecting to a peer: a socket for each route of a [`Race`].
//!
//! | Stage of a route | Event | Next stage |
//! |---|---|---|
//! | idle | its time comes, and no route is chosen | dialling |
//! | dialling | the socket connects, and takes our request | greeting |
//! | dialling | the host answers, though not on this port | idle, and due at once |
//! | greeting | a challenge | greeting; the other routes are idle until this one fails |
//! | greeting | an acceptance or a refusal | the call is over |
//! | greeting | the host goes silent | idle, and due at once for a short last try |
//! | dialling, greeting | any other failure | idle, and due if it has a retry left |
//!
//! A kernel whose listen backlog is full ignores callers, as a dead host does. The two are told
//! apart by dialling port 0, on which nothing can listen: a living host refuses that.

use core::fmt;
use core::net::SocketAddr;
use core::time::Duration;

use tagwire_core::handshake::{Caller, Heard, Race, Retry};
use tagwire_core::link::Silence;
use tagwire_core::{Error, ErrorKind, Instant, Platform, Result, error};

use super::greeter::{Greeter, greet, try_greet};
use super::liveness::HostWatch;
use super::socket::tune;
use super::{Await, HOST_TIMEOUT, Socket, Sockets, Timeouts};
use crate::ip::Route;

/// The head start of each route over the next.
const STAGGER: Duration = Duration::from_millis(50);
/// How long to dial when the call has probably failed already.
const LAST_TRY: Duration = Duration::from_secs(4);
/// A request sent this long after dialling may find that the peer has stopped waiting for it.
const LATE: Duration = Duration::from_millis(100);
/// An unanswered socket is looked at so many times before it is given up.
const LOOKS: u32 = 8;
/// The user is told when a port has ignored so many dials, of two looks each.
const IGNORED_DIALS: u32 = LOOKS / 2;

const PORT_IGNORES_US: Error = Error::new(
    ErrorKind::Busy,
    "the host answers and the port does not: the peer computes with its listen backlog full \
     (net.core.somaxconn), or a firewall is in the way",
);

pub struct Connecting<S: Sockets> {
    race: Race<Attempt<S::Socket>>,
    token: u64,
    timeouts: Timeouts,
}

struct Attempt<K> {
    route: Route,
    stage: Stage<K>,
    /// When to look at the socket even without news.
    next_look: Instant,
    /// An earlier socket timed out, and the host has not answered since.
    host_seems_dead: bool,
    ignored_dials: u32,
}

enum Stage<K> {
    Idle,
    Dialling {
        socket: K,
        since: Instant,
        silence: Silence,
        /// What came of dialling port 0.
        host_check: Option<Result<K>>,
    },
    Greeting {
        greeter: Greeter<K>,
        was_late: bool,
        host: Option<HostWatch>,
    },
}

/// Why an attempt ended.
enum Setback {
    /// The socket failed.
    Socket(Error),
    /// The route failed, and it is clear what to do about that.
    Route(Error, Retry),
    /// The peer itself said no.
    Refused(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Socket(error)
    }
}

impl Setback {
    /// If we were late, it is our own fault that the peer has closed the connection.
    fn of(error: Error, was_late: bool) -> Self {
        match error.kind() {
            ErrorKind::Closed | ErrorKind::PeerLost if was_late => {
                Self::Route(error, Retry::AtOnce)
            }
            _ => Self::Socket(error),
        }
    }
}

impl<S: Sockets> Connecting<S> {
    /// Sends the first request, if it can go at once. Nothing that the peer says is read here.
    pub fn begin(
        sockets: &mut S,
        caller: Caller,
        routes: &[Route],
        token: u64,
        timeouts: Timeouts,
        now: Instant,
    ) -> Result<Self> {
        let attempts = routes.iter().map(|&route| Attempt {
            route,
            stage: Stage::Idle,
            next_look: Instant::NEVER,
            host_seems_dead: false,
            ignored_dials: 0,
        });
        let mut this = Self {
            race: Race::new(caller, attempts, STAGGER, now)?,
            token,
            timeouts,
        };
        if let Err(setback) = this.dial_if_due(sockets, 0, now) {
            this.fail(sockets, 0, setback, now)?;
        }
        this.check_routes_left().map(|()| this)
    }

    /// Moves every attempt on, and gives the socket that the peer accepted.
    pub fn advance(
        &mut self,
        sockets: &mut S,
        platform: &dyn Platform,
        now: Instant,
    ) -> Result<Option<(S::Socket, Route)>> {
        for at in self.race.numbers() {
            let ignored_before = self.race.route(at).ignored_dials;
            let outcome = match self.race.route(at).stage {
                Stage::Idle => self.dial_if_due(sockets, at, now).map(|()| None),
                Stage::Dialling { .. } => self.send_request(sockets, at, now).map(|()| None),
                Stage::Greeting { .. } => self.read_reply(sockets, at, now),
            };
            let attempt = self.race.route(at);
            if (ignored_before, attempt.ignored_dials) == (IGNORED_DIALS - 1, IGNORED_DIALS) {
                platform.report(format_args!(
                    "still dialling tcp {attempt}: {PORT_IGNORES_US}"
                ));
            }
            match outcome {
                Ok(None) => {}
                Ok(Some(socket)) => return Ok(Some((socket, attempt.route))),
                Err(setback) => self.fail(sockets, at, setback, now)?,
            }
        }
        self.check_routes_left().map(|()| None)
    }

    fn check_routes_left(&self) -> Result<()> {
        if !self.race.is_lost() {
            return Ok(());
        }
        let kind = if self.lacks_descriptors() {
            ErrorKind::Exhausted
        } else {
            ErrorKind::Unreachable
        };
        let tried = &self.race;
        Err(Error::format(
            kind,
            format_args!("no tcp route reaches the peer: {tried}"),
        ))
    }

    fn dial_if_due(&mut self, sockets: &mut S, at: usize, now: Instant) -> Result<(), Setback> {
        if self.race.chosen().is_some() || !self.race.start_due(at, now) {
            return Ok(());
        }
        let attempt = self.race.route_mut(at);
        let mut socket = sockets.dial(attempt.route.local, attempt.route.remote)?;
        sockets.watch(&mut socket, self.token, Await::InputOrRoom)?;
        attempt.stage = Stage::Dialling {
            socket,
            since: now,
            silence: Silence::new(now),
            host_check: None,
        };
        self.send_request(sockets, at, now)
    }

    fn send_request(&mut self, sockets: &mut S, at: usize, now: Instant) -> Result<(), Setback> {
        let (request, limit) = (self.race.request(at), self.dialling_limit(at));
        let attempt = self.race.route_mut(at);
        let Stage::Dialling { socket, since, .. } = &mut attempt.stage else {
            return Ok(());
        };
        let was_late = now - *since >= LATE;
        if !try_greet(socket, &request).map_err(|error| Setback::of(error, was_late))? {
            return attempt.keep_dialling(sockets, limit, now);
        }
        sockets.watch(socket, self.token, Await::Input)?;
        let host = tune(socket, attempt.route.remote.ip(), self.timeouts.host, now)?;
        if let Some(greeter) = attempt.stage.take_socket().map(Greeter::new) {
            attempt.host_seems_dead = false;
            attempt.next_look = now + HostWatch::interval(self.timeouts.host);
            attempt.stage = Stage::Greeting {
                greeter,
                was_late,
                host,
            };
        }
        Ok(())
    }

    fn read_reply(
        &mut self,
        sockets: &mut S,
        at: usize,
        now: Instant,
    ) -> Result<Option<S::Socket>, Setback> {
        let attempt = self.race.route_mut(at);
        let Stage::Greeting {
            greeter,
            was_late,
            host,
        } = &mut attempt.stage
        else {
            return Ok(None);
        };
        let reply = greeter.read();
        let Some(reply) = reply.map_err(|error| Setback::of(error, *was_late))? else {
            if attempt.next_look <= now {
                attempt.next_look = now + HostWatch::interval(self.timeouts.host);
                if let Some(host) = host {
                    host.check(&greeter.socket, self.timeouts.host, now)?;
                }
            }
            return Ok(None);
        };
        let proof = match self.race.hear(at, &reply) {
            Heard::Prove(proof) => proof,
            Heard::Accepted => return Ok(self.race.route_mut(at).stage.take_socket()),
            Heard::WrongRoute(error) => return Err(Setback::Route(error, Retry::Never)),
            Heard::Refused(error) => return Err(Setback::Refused(error)),
            Heard::Ignored => return Err(Caller::NOT_THE_PEER.into()),
        };
        for other in self.race.numbers().filter(|other| *other != at) {
            if self.race.is_running(other) {
                self.race.route_mut(other).close(sockets);
                self.race.suspend(other, now);
            }
        }
        if let Stage::Greeting { greeter, .. } = &self.race.route(at).stage {
            greet(&greeter.socket, &proof)?;
        }
        Ok(None)
    }

    fn fail(&mut self, sockets: &mut S, at: usize, setback: Setback, now: Instant) -> Result<()> {
        let attempt = self.race.route_mut(at);
        attempt.close(sockets);
        let (error, retry) = match setback {
            Setback::Refused(error) => return Err(error),
            Setback::Route(error, retry) => (error, retry),
            Setback::Socket(error) => {
                let retry = attempt.retry_after(&error, self.timeouts.retries);
                (error, retry)
            }
        };
        self.race.clear_choice();
        self.race.fail(at, error, retry, now);
        Ok(())
    }

    /// Short of the endpoint's own deadline, whose error could not say what was tried.
    fn dialling_limit(&self, at: usize) -> Duration {
        let limit = self.timeouts.host.min(self.timeouts.peer * 3 / 4);
        if self.race.has_given_up(0) || self.race.route(at).host_seems_dead {
            limit.min(LAST_TRY)
        } else {
            limit
        }
    }

    /// When to [`advance`](Self::advance) even if no socket has news.
    pub fn deadline(&self) -> Instant {
        let start = match self.race.chosen() {
            Some(_) => Instant::NEVER,
            None => self.race.next_start(),
        };
        let looks = self.race.numbers().map(|at| self.race.route(at).next_look);
        looks.fold(start, Instant::min)
    }

    pub fn lacks_descriptors(&self) -> bool {
        self.race.has_met(ErrorKind::Exhausted)
    }

    pub fn close(&mut self, sockets: &mut S) {
        for at in self.race.numbers() {
            self.race.route_mut(at).close(sockets);
        }
    }
}

impl<K: Socket> Attempt<K> {
    /// The socket has not connected yet.
    fn keep_dialling(
        &mut self,
        sockets: &mut impl Sockets<Socket = K>,
        limit: Duration,
        now: Instant,
    ) -> Result<(), Setback> {
        let Stage::Dialling {
            silence,
            host_check,
            ..
        } = &mut self.stage
        else {
            return Ok(());
        };
        let step = limit / LOOKS;
        let waited = silence.count(now, step);
        self.next_look = now + step;
        let Some(check) = host_check else {
            if waited >= step {
                let nowhere = SocketAddr::new(self.route.remote.ip(), 0);
                *host_check = Some(sockets.dial(self.route.local, nowhere));
            }
            return Ok(());
        };
        let answer = match check {
            Ok(socket) => socket.read(&mut [0]).map_err(|error| error.kind()),
            Err(error) => Err(error.kind()),
        };
        if answer == Err(ErrorKind::Refused) {
            // A new socket does not have the old one's long pauses between its tries.
            self.host_seems_dead = false;
            self.ignored_dials = self.ignored_dials.saturating_add(1);
            return Err(Setback::Route(PORT_IGNORES_US, Retry::AtOnce));
        }
        if waited >= limit {
            let name = HOST_TIMEOUT.name;
            let error = error!(
                TimedOut,
                "no answer in {limit:?}; see any firewall, and {name}"
            );
            return Err(Setback::Route(error, Retry::Never));
        }
        Ok(())
    }

    fn retry_after(&mut self, error: &Error, retries: u64) -> Retry {
        match error.kind() {
            // A full backlog can also swallow the end of TCP's own handshake.
            ErrorKind::TimedOut if !self.host_seems_dead => {
                self.host_seems_dead = true;
                Retry::AtOnce
            }
            ErrorKind::TimedOut | ErrorKind::Protocol => Retry::Never,
            ErrorKind::Unreachable if retries > 0 => Retry::DuringOutage,
            _ => Retry::UpTo(retries),
        }
    }

    fn close(&mut self, sockets: &mut impl Sockets<Socket = K>) {
        self.next_look = Instant::NEVER;
        if let Some(socket) = self.stage.take_socket() {
            sockets.close(socket);
        }
    }
}

impl<K> Stage<K> {
    fn take_socket(&mut self) -> Option<K> {
        match core::mem::replace(self, Self::Idle) {
            Self::Idle => None,
            Self::Dialling { socket, .. } => Some(socket),
            Self::Greeting { greeter, .. } => Some(greeter.socket),
        }
    }
}

impl<K> fmt::Display for Attempt<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.route.remote.fmt(f)
    }
}
