//! The observer of an engine on a host.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use tagwire_core::diagnosis::{Label, Observer, Party, Snapshot};
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Address, Error, Instant, Peer, Result, Stats};
use tagwire_os_posix::platform::now;
use tagwire_os_posix::sheet::Sheet;
use tagwire_os_posix::stderr;

use super::board::{Activity, Board};
use super::causes::is_awaited;
use super::dialect::{Dialect, Span, place};
use super::presence::{self, Poller};
use super::report::Report;
use super::summary::Summary;

pub(super) static STALL_WARNING: Setting = Setting {
    name: "TAGWIRE_STALL_WARNING",
    kind: Kind::Time(Duration::ZERO, Duration::from_secs(30 * 24 * 3600)),
    default: "",
    help: "When an operation has waited this long, the endpoint prints what `tagwire inspect` \
           would say of it. Unset or 0, it never does.",
};

pub(super) static INSPECT: Setting = Setting {
    name: "TAGWIRE_INSPECT",
    kind: Kind::Switch,
    default: "on",
    help: "Whether `tagwire inspect` can see the endpoint, which takes one descriptor.",
};

pub(super) struct Monitor {
    /// It has no secret.
    address: Address,
    is_public: bool,
    board: Option<Sheet<Board>>,
    /// The board is to be made at the next look.
    needs_board: bool,
    stall: Option<Stall>,
    summary: Option<Summary>,
}

/// When to warn. Time that the program spends away from the library is no wait.
struct Stall {
    patience: Duration,
    present_since: Instant,
    expected_back: Instant,
    /// Waits that began by then have had their warning.
    warned_up_to: Instant,
    quiet_until: Instant,
}

impl Monitor {
    pub fn new(settings: &Settings, address: &Address) -> Result<Self> {
        let patience = settings
            .chosen(&STALL_WARNING)
            .map(|_| settings.time(&STALL_WARNING));
        let stall = patience
            .transpose()?
            .filter(|it| !it.is_zero())
            .map(|patience| Stall {
                patience,
                present_since: Instant(0),
                expected_back: Instant(0),
                warned_up_to: Instant(0),
                quiet_until: Instant(0),
            });
        let mut monitor = Self {
            address: address.with_secret(tagwire_core::address::Secret::NONE),
            is_public: settings.switch(&INSPECT)?,
            board: None,
            needs_board: true,
            stall,
            summary: Summary::chosen(settings)?,
        };
        monitor.summary.as_ref().map_or(Ok(()), Summary::try_file)?;
        monitor.make_board(now());
        Ok(monitor)
    }

    /// Who and where a peer is.
    fn introduce(&self, peer: &Party) -> impl fmt::Display {
        let (name, place) = (
            Dialect::spoken().peer(peer),
            place(peer, self.address.host()),
        );
        fmt::from_fn(move |f| write!(f, "{name}{place}"))
    }

    /// An endpoint works as well without one.
    fn make_board(&mut self, now: Instant) {
        self.needs_board = false;
        let public = self
            .is_public
            .then(Sheet::<Board>::public)
            .and_then(|made| {
                made.inspect_err(|cause| {
                    log::info!("`tagwire inspect` cannot see us: {}", cause.kind())
                })
                .ok()
            });
        self.board = public.or_else(|| self.stall.as_ref().and_then(|_| Sheet::private().ok()));
        if let Some(board) = &mut self.board {
            board.begin(&self.address, now);
        }
    }
}

impl Observer for Monitor {
    fn note_presence(&mut self, now: Instant, rests_until: Instant) {
        let poller = presence::poller();
        if let Some(board) = &mut self.board {
            board.note_presence(poller, now, rests_until);
        }
        if let Some(stall) = &mut self.stall {
            let is_waiting = poller == Poller::Program;
            if !is_waiting || now > stall.expected_back + stall.patience / 2 {
                stall.present_since = now;
            }
            stall.expected_back = if is_waiting { rests_until } else { now };
        }
    }

    fn look(&mut self, now: Instant, update: &mut dyn FnMut(&mut Snapshot)) -> Instant {
        if self.needs_board {
            self.make_board(now);
        }
        let Some(board) = &mut self.board else {
            return Instant::NEVER;
        };
        board.update(update);
        (self.stall.as_mut()).map_or(Instant::NEVER, |stall| stall.warn_if_due(board, now))
    }

    fn explain(&self, error: Error, peer: &Party, unmatched: Option<&Label>) -> Error {
        // A Rust caller knows its own `Peer`, and libpsm2 has better names than ours.
        let dialect = Dialect::spoken();
        let is_named =
            peer.number().is_some() || matches!(dialect, Dialect::OpenMpi | Dialect::Libfabric);
        if !is_named && unmatched.is_none() {
            return error;
        }
        let text = fmt::from_fn(|f| {
            if is_named {
                write!(f, "{}: ", self.introduce(peer))?;
            }
            write!(f, "{error}")?;
            let unmatched = unmatched.map(|label| dialect.marking(label));
            unmatched.map_or(Ok(()), |it| {
                write!(f, "; a message {it} from it is unmatched")
            })
        });
        Error::format(error.kind(), format_args!("{text}"))
    }

    fn warn(&self, peer: &Party, message: fmt::Arguments<'_>) {
        tagwire_core::warn!("{}: {message}", self.introduce(peer));
    }

    fn suspend(&mut self) {
        (self.board, self.needs_board) = (None, true);
        if let Some(stall) = &mut self.stall {
            (stall.expected_back, stall.warned_up_to, stall.quiet_until) = Default::default();
        }
    }

    fn close(
        &mut self,
        stats: &mut dyn FnMut() -> Result<Stats>,
        party_of: &dyn Fn(Peer) -> Party,
    ) {
        if let Some(summary) = &self.summary
            && let Err(error) = stats().and_then(|it| summary.write(&self.address, &it, party_of))
        {
            tagwire_core::warn!("the summary of the traffic is lost: {error}");
        }
    }
}

impl Stall {
    /// Returns when the next warning would be due.
    fn warn_if_due(&mut self, board: &Board, now: Instant) -> Instant {
        if self.next_warning(board) <= now {
            let report = Report {
                board,
                activity: Activity::Polling,
                neighbours: &BTreeMap::new(),
                now,
            };
            let (patience, setting) = (Span(self.patience), STALL_WARNING.name);
            stderr::print(format_args!("still waiting after {patience} ({setting}):"));
            for line in report.link_lines().iter().chain(&report.wait_lines()) {
                stderr::print(format_args!("  {line}"));
            }
            for cause in report.causes(self.patience) {
                stderr::print(format_args!("likely cause: {cause}"));
            }
            self.warned_up_to = Instant(now.0.saturating_sub(self.patience.as_nanos() as u64));
            self.quiet_until = now + self.patience;
        }
        self.next_warning(board)
    }

    fn next_warning(&self, board: &Board) -> Instant {
        let waits = board.snapshot.waits.iter().filter(|it| is_awaited(it));
        let starts = waits.map(|it| Instant(it.since));
        let first = starts.filter(|it| *it > self.warned_up_to).min();
        first.map_or(Instant::NEVER, |first| {
            (first.max(self.present_since) + self.patience).max(self.quiet_until)
        })
    }
}
