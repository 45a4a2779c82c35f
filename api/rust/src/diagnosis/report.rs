//! A board in words.

use std::collections::BTreeMap;
use std::time::Duration;

use tagwire_core::diagnosis::{Action, Class, LinkPhase, LinkRow, Message, Party, Step, Wait};
use tagwire_core::{Instant, Tally};

use super::board::{Activity, Board};
use super::dialect::{Span, counted, place};

/// The most lines that one list gets.
const MOST_LINES: usize = 8;

/// An endpoint, at one moment.
#[derive(Clone, Copy)]
pub struct Report<'a> {
    /// What it shows.
    pub board: &'a Board,
    /// What its process is doing.
    pub activity: Activity,
    /// The endpoints that can be seen from here, by id. They know their own ranks best.
    pub neighbours: &'a BTreeMap<u64, (&'a Board, Activity)>,
    /// The present time.
    pub now: Instant,
}

impl<'a> Report<'a> {
    /// What to call the endpoint.
    pub fn name(&self) -> String {
        match self.board.rank() {
            Some(rank) => format!("rank {rank}"),
            None => format!("process {}", self.board.process),
        }
    }

    /// The report of a peer, if that can be seen from here.
    pub(super) fn of(&self, peer: &Party) -> Option<Self> {
        let &(board, activity) = self.neighbours.get(&peer.id)?;
        Some(Self {
            board,
            activity,
            ..*self
        })
    }

    /// What to call a peer.
    pub fn name_of(&self, peer: &Party) -> String {
        match self.of(peer) {
            _ if peer.id == self.board.id => self.name(),
            Some(seen) if seen.board.rank().is_some() || peer.number().is_none() => seen.name(),
            _ => self.board.dialect.peer(peer).to_string(),
        }
    }

    /// The same, and where it is.
    pub(super) fn name_and_place_of(&self, peer: &Party) -> String {
        format!("{}{}", self.name_of(peer), place(peer, self.board.host))
    }

    /// For how long an operation has been pending, at least.
    pub fn age_of(&self, wait: &Wait) -> Duration {
        self.now - Instant(wait.since)
    }

    /// What its process is doing, to follow its name.
    pub fn doing(&self) -> String {
        match self.activity {
            Activity::Polling => "is in the library".into(),
            Activity::AtBarrier => "waits for the other ranks in Job::barrier".into(),
            Activity::Stopped => "is stopped, by a signal or a debugger".into(),
            Activity::Away(time) => format!(
                "has not polled for {}: it computes, or waits for something else",
                Span(time)
            ),
        }
    }

    /// "has waited 3 s for tag 8 from rank 0", or the like.
    pub fn describe_wait(&self, wait: &Wait) -> String {
        let (age, peer) = (Span(self.age_of(wait)), self.name_of(&wait.peer));
        let bytes = counted(wait.len, "byte");
        let dialect = self.board.dialect;
        let (label, marking) = (dialect.label(&wait.label), dialect.marking(&wait.label));
        let sought = match wait.label.class {
            Class::Tagged => label.to_string(),
            _ => format!("a message {marking}"),
        };
        let what = match wait.action {
            Action::MultiReceive if wait.label.class == Class::Group => {
                return "has left a group, and discards its messages".into();
            }
            Action::MultiReceive => {
                return format!("has a buffer posted for messages {marking} from {peer}");
            }
            Action::Receive if wait.label.class == Class::Group => format!("in {label} for {peer}"),
            Action::Receive => format!("for {sought} from {peer}"),
            Action::Probe => format!("in a probe for {sought} from {peer}"),
            Action::Send => format!("to send {bytes} {marking} to {peer}"),
            Action::Put => format!("to put {bytes} to {peer}"),
            Action::Get => format!("to get {bytes} from {peer}"),
            Action::Atomic => format!("for an atomic at {peer}"),
            Action::Connect => format!("to connect to {peer}"),
            Action::Flush => format!("for a flush to {peer}"),
        };
        let why = match wait.step {
            Step::Message => "",
            Step::Link if wait.action == Action::Connect => "",
            Step::Trigger => " (its trigger has not fired)",
            Step::Payload => " (matched, and the payload has yet to come)",
            Step::Link => " (there is no link yet)",
            Step::Room => " (held back, for lack of credit or of room on the link)",
            Step::Match => " (no receive has taken it)",
            Step::Answer => " (sent, and not answered)",
        };
        format!("has waited {age} {what}{why}")
    }

    pub(super) fn describe_message(&self, message: &Message) -> String {
        let marking = self.board.dialect.marking(&message.label);
        format!("a message {marking} from {}", self.name_of(&message.source))
    }

    fn describe_link(&self, link: &LinkRow) -> String {
        let (device, cause) = (&*link.device, &*link.cause);
        let tally = |it: Tally| format!("{} ({})", it.count, counted(it.bytes, "byte"));
        let state = match link.phase {
            LinkPhase::Open => {
                let (sent, received) = (tally(link.sent), tally(link.received));
                format!("open over {device}; messages sent {sent}, received {received}")
            }
            LinkPhase::Dialing if cause.is_empty() => format!("dialling over {device}"),
            LinkPhase::Dialing => format!("dialling over {device}, after {cause}"),
            LinkPhase::Closed => "closed".into(),
            LinkPhase::Failed => format!("failed: {cause}"),
        };
        format!("link to {}: {state}", self.name_and_place_of(&link.peer))
    }

    /// Its links. Many open ones are only counted.
    pub fn link_lines(&self) -> Vec<String> {
        let links = &self.board.snapshot.links;
        let is_counted =
            |link: &&LinkRow| links.len() > MOST_LINES && link.phase == LinkPhase::Open;
        let mut by_device = BTreeMap::new();
        for link in links.iter().filter(is_counted) {
            *by_device.entry(&*link.device).or_insert(0) += 1;
        }
        let open = |(device, count)| format!("{} open over {device}", counted(count, "link"));
        let single = links.iter().filter(|link| !is_counted(link));
        let single = single.map(|link| self.describe_link(link));
        let lines = by_device.into_iter().map(open).chain(single);
        shortened(lines, links.left_out(), "link")
    }

    /// What it waits for, longest first, and what lies unmatched.
    pub fn wait_lines(&self) -> Vec<String> {
        let (waits, unmatched) = (&self.board.snapshot.waits, &self.board.snapshot.unmatched);
        let mut sorted: Vec<_> = waits.iter().collect();
        sorted.sort_by_key(|it| (it.action == Action::MultiReceive, it.since));
        let described = sorted.into_iter().map(|it| self.describe_wait(it));
        let mut lines = shortened(described, waits.left_out(), "operation");
        let described = unmatched.iter().map(|it| {
            format!(
                "unmatched: {}, of {}",
                self.describe_message(it),
                counted(it.len, "byte")
            )
        });
        lines.extend(shortened(
            described,
            unmatched.left_out(),
            "unmatched message",
        ));
        lines
    }
}

/// Folds equal lines into one, and counts those past the first few.
fn shortened(lines: impl Iterator<Item = String>, mut left_out: u64, noun: &str) -> Vec<String> {
    let mut kept: Vec<(String, u64)> = Vec::new();
    for line in lines {
        match kept.iter().position(|(known, _)| *known == line) {
            Some(place) => kept[place].1 += 1,
            None if kept.len() < MOST_LINES => kept.push((line, 1)),
            None => left_out += 1,
        }
    }
    let folded = kept.into_iter().map(|(line, count)| match count {
        1 => line,
        _ => format!("{line} ({count} times)"),
    });
    let rest =
        (left_out > 0).then(|| format!("and {}", counted(left_out, &format!("more {noun}"))));
    folded.chain(rest).collect()
}
