//! A connection's timer, its probes, and its end.

use core::fmt::Display;
use core::mem;
use core::time::Duration;

use super::message::{self, Notice, Says};
use super::{Event, FIRST_RETRY, Manager, State, Transmit};
use crate::datagram::Fault;
use crate::device::Link;
use crate::handshake::Refusal;
use crate::settings::SILENCE_TIMEOUT;
use crate::{Error, ErrorKind, Instant, error};

/// For how long a disconnect is repeated. A peer that misses it finds out with its next probe.
const LINGER: Duration = Duration::from_millis(250);
/// Each connection adds this to the least time between probes, which bounds their total rate.
const PROBE_SPACING: Duration = Duration::from_millis(1);
/// Unanswered messages are repeated ever more slowly, down to once in so many probe intervals.
/// Where all of a job's ranks connect at once, repeats would otherwise crowd the answers out.
const SLOWEST_REPEAT: u32 = 8;
/// So many probes at least go unanswered before a peer counts as silent.
const PROBES_BEFORE_LOSS: u32 = 16;

/// The error for a peer whose host reported [`Fault::Gone`].
pub(in crate::datagram) fn gone(route: impl Display) -> Error {
    error!(PeerLost, "the peer is gone: nothing listens at {route}")
}

impl<R: Copy + Eq + Display> Manager<R> {
    /// Notes that the peer has shown life in some other way, which saves a probe.
    #[inline]
    pub fn heard(&mut self, link: Link) {
        if let Some(connection) = self.connections.get_mut(link) {
            connection.heard = true;
        }
    }

    /// Ends a connection in any state, and tells the peer. No event for it follows, and the link
    /// is no longer valid.
    pub fn disconnect(&mut self, now: Instant, link: Link) {
        self.events.retain(|event| event.link() != link);
        match self.connections.get(link).map(|found| &found.state) {
            None | Some(State::Closing) => {}
            Some(State::Requested(_)) => self.refuse(now, link, Refusal::Closing),
            Some(State::Lost) => self.retire(now, link, Refusal::Closing),
            Some(State::Connecting(connecting)) if connecting.proof.is_none() => self.remove(link),
            Some(State::Connecting(_) | State::Accepted(_) | State::Open) => {
                self.enter(now, link, State::Closing, FIRST_RETRY);
                self.notify(link, Says::Disconnect);
            }
        }
    }

    /// Drops what is left of a connection, or keeps just enough to refuse a copy of its proof.
    pub(super) fn retire(&mut self, now: Instant, link: Link, refusal: Refusal) {
        let end = self.connections[link].end;
        if end.is_caller || self.retired.insert(now, end, refusal).is_ok() {
            self.remove(link);
        } else {
            // Without memory for the note, a closing connection keeps the proof out as well.
            self.enter(now, link, State::Closing, LINGER);
        }
    }

    pub(super) fn probe_interval(&self) -> Duration {
        let spread = PROBE_SPACING * self.connections.len() as u32;
        let often_enough = self.silence_limit / PROBES_BEFORE_LOSS;
        self.keepalive.max(spread).min(often_enough)
    }

    /// The more peers there are, the longer each may take to get round to us.
    pub(super) fn first_retry(&self) -> Duration {
        let spread = PROBE_SPACING * self.connections.len() as u32;
        let longest = self.keepalive.min(self.probe_interval());
        spread.min(longest).max(FIRST_RETRY)
    }

    /// A wait is over.
    pub(super) fn expire(&mut self, now: Instant, link: Link) {
        let limit = self.silence_limit;
        let longest = (self.probe_interval() * SLOWEST_REPEAT).min(limit / PROBES_BEFORE_LOSS);
        let connection = &mut self.connections[link];
        let heard = mem::take(&mut connection.heard);
        let silence = connection.silence.count(now, connection.wait);
        let longer = longest.min(connection.wait * 2);
        let name = SILENCE_TIMEOUT.name;
        match &connection.state {
            State::Requested(_) | State::Lost => return,
            State::Closing if silence >= LINGER => return self.retire(now, link, Refusal::Closing),
            State::Closing => self.notify(link, Says::Disconnect),
            State::Connecting(connecting) if silence >= limit => {
                let tried = &connecting.race;
                let error = error!(TimedOut, "no answer in {limit:?} ({name}): {tried}");
                return self.lose(link, error);
            }
            State::Connecting(_) => self.repeat_step(now, link),
            State::Accepted(_) | State::Open if heard => return self.take_sign_of_life(now, link),
            State::Accepted(_) | State::Open if silence >= limit => {
                let route = connection.route;
                let error = error!(PeerLost, "{route} was silent for {limit:?} ({name})");
                return self.lose(link, error);
            }
            State::Accepted(_) | State::Open => self.notify(link, Says::Probe),
        }
        self.wait(now, link, longer);
    }

    pub(super) fn take_notice(&mut self, now: Instant, from: R, notice: &Notice) {
        let Some(says) = notice.says() else { return };
        let end = notice.sender().opposite();
        let found = self
            .find(end)
            .map(|link| (link, &self.connections[link].state));
        let answer = match (says, found) {
            (Says::Probe | Says::Alive, Some((link, State::Accepted(_) | State::Open))) => {
                self.take_sign_of_life(now, link);
                (says == Says::Probe).then_some(Says::Alive)
            }
            (Says::Probe, Some((_, State::Connecting(_) | State::Requested(_)))) => None,
            (Says::Probe, Some((_, State::Closing))) => Some(Says::Disconnect),
            (Says::Probe, None) if self.retired.get(end).is_some() => Some(Says::Disconnect),
            (Says::Unknown, Some((link, State::Accepted(_) | State::Open))) => {
                let why = "the peer no longer knows the connection: it has restarted or given up";
                self.lose(link, Error::new(ErrorKind::PeerLost, why));
                None
            }
            (Says::Unknown, Some((link, State::Closing))) => {
                self.retire(now, link, Refusal::Closing);
                None
            }
            (Says::Alive | Says::Unknown, _) => None,
            (Says::Probe, _)
            | (Says::Disconnect, None | Some((_, State::Lost | State::Closing))) => {
                Some(Says::Unknown)
            }
            (Says::Disconnect, Some((link, _))) => {
                let why = "the peer closed the connection";
                self.lose(link, Error::new(ErrorKind::Closed, why));
                Some(Says::Unknown)
            }
        };
        if let Some(answer) = answer {
            self.reply(from, message::plain(&Notice::new(answer, end)));
        }
    }

    /// Bad news about a route that has reached the peer before.
    pub(super) fn connection_faulted(&mut self, now: Instant, link: Link, route: R, fault: Fault) {
        match (fault, &self.connections[link].state) {
            (Fault::Gone, State::Accepted(_) | State::Open) => self.lose(link, gone(route)),
            (Fault::Gone, State::Closing) => self.retire(now, link, Refusal::Closing),
            _ => {}
        }
    }

    fn take_sign_of_life(&mut self, now: Instant, link: Link) {
        if matches!(self.connections[link].state, State::Accepted(_)) {
            self.events.push_back(Event::Acknowledged { link });
        }
        self.enter(now, link, State::Open, self.probe_interval());
    }

    fn notify(&mut self, link: Link, says: Says) {
        let connection = &self.connections[link];
        self.enqueue(Transmit {
            route: connection.route,
            bytes: message::plain(&Notice::new(says, connection.end)),
            is_probe: says == Says::Probe,
            link: Some(link),
        });
    }
}
