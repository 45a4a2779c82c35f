//! Taking snapshots for the observer. None of this is on the path of a message: the age of an
//! operation is counted from the first snapshot that lists it.

use core::fmt::{self, Write};
use core::time::Duration;

use super::arrivals::Body;
use super::outgoing::{Outgoing, Stage, Work};
use super::receives::Receive;
use super::state::State;
use super::watch::Fingerprint;
use crate::device::DeviceList;
use crate::diagnosis::{
    Action, Label, LinkPhase, LinkRow, Message, Observer, Party, Snapshot, Step, Text, Wait,
};
use crate::envelope::Key;
use crate::hash::fold;
use crate::{Envelope, Error, ErrorKind, Filter, Instant, Peer};

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// A look may pass every record and peer. This much more time for each keeps its share below 1%.
const INTERVAL_PER_RECORD: Duration = Duration::from_micros(4);
/// Receives leave half of the list to the other operations.
const MOST_RECEIVES: usize = 32;
/// How far the unmatched messages are searched for one from a peer that has failed.
const MOST_SEARCHED: usize = 64;

fn exactly(key: Key) -> Label {
    let mask = u128::MAX;
    Label::new(Filter { key, mask })
}

impl State {
    #[inline(always)]
    pub fn observer(&mut self) -> Option<&mut (dyn Observer + 'static)> {
        self.watch.get_mut()?.observer.as_deref_mut()
    }

    /// Runs `work` with the observer set aside, so that it can be shown the rest.
    fn with_observer(&mut self, work: impl FnOnce(&Self, &mut dyn Observer)) {
        if let Some(mut observer) = self.watch.get_mut().and_then(|it| it.observer.take()) {
            work(self, &mut *observer);
            self.watch.update(|it| it.observer = Some(observer));
        }
    }

    /// Part of each tick, before its news is forgotten.
    pub fn show_if_due(&mut self, now: Instant) {
        let Some(watch) = self.watch.get_mut() else {
            return;
        };
        let Some(observer) = &mut watch.observer else {
            return;
        };
        observer.note_presence(now, now);
        watch.has_news |= self.local.has_news;
        if now >= watch.next_look {
            self.show(now);
        }
    }

    #[cold]
    pub fn show(&mut self, now: Instant) {
        let mut wanted_by = Instant::NEVER;
        self.with_observer(|this, observer| {
            wanted_by = observer.look(now, &mut |snapshot| this.survey(now, snapshot));
        });
        self.tables.completions.flush_trace();
        let records = self.tables.size() + self.peers.count() as usize;
        let extra = INTERVAL_PER_RECORD * u32::try_from(records).unwrap_or(u32::MAX);
        let fingerprint = self.fingerprint();
        self.watch.update(|watch| {
            watch.next_look = now + LOOK_INTERVAL + extra;
            (watch.wanted_by, watch.fingerprint) = (wanted_by, fingerprint);
            (watch.has_news, watch.probed) = (false, None);
        });
    }

    /// Shortens a sleep that would leave the observer with an old snapshot.
    pub fn limit_sleep(&mut self, until: Instant) -> Instant {
        let (fingerprint, local) = (self.fingerprint(), &self.local);
        let Some(watch) = self.watch.get_mut() else {
            return until;
        };
        let Some(observer) = &mut watch.observer else {
            return until;
        };
        let until = match watch.has_news || local.has_news || watch.fingerprint != fingerprint {
            true => until.min(watch.next_look),
            false => until.min(watch.wanted_by.max(watch.next_look)),
        };
        observer.note_presence(local.platform.coarse_now(), until);
        until
    }

    fn fingerprint(&self) -> Fingerprint {
        let tables = &self.tables;
        [
            tables.receives.posted_so_far(),
            tables.receives.records().pending_count() as u64,
            tables.backlog.records().pending_count() as u64,
            tables.arrivals.len() as u64,
            self.peers.connected() as u64,
            (self.watch.get().is_some_and(|it| it.probed.is_some())).into(),
        ]
    }

    /// Gives the observer its last look, and lets it go.
    pub fn dismiss_observer(&mut self, devices: &mut dyn DeviceList) {
        self.with_observer(|this, observer| {
            observer.close(&mut || this.stats(devices), &|peer| this.party(peer));
        });
        self.watch.update(|it| it.observer = None);
        self.tables.completions.flush_trace();
    }

    pub fn party(&self, peer: Peer) -> Party {
        let address = self.peers.known_address(peer);
        address.map_or(Party::ANYONE, |it| Party::new(it, self.peers.number(peer)))
    }

    /// How the last connection to a peer ended, until a new one begins.
    #[inline(always)]
    pub fn error_of(&self, peer: Peer) -> Option<Error> {
        Some(self.explained(peer, self.peers.error(peer)?, false))
    }

    /// Has the observer say whose failure `error` is. A receive that `sought` a message may have
    /// missed one, which is then named too.
    #[cfg_attr(target_os = "none", inline(always))]
    pub fn explained(&self, peer: Peer, error: Error, sought: bool) -> Error {
        let Some(observer) = self.watch.get().and_then(|it| it.observer.as_ref()) else {
            return error;
        };
        let mut searched = self.tables.arrivals.unmatched().take(MOST_SEARCHED);
        let unmatched = searched.find(|it| sought && it.source == peer);
        let unmatched = unmatched.map(|it| exactly(it.envelope.key));
        let error = observer.explain(error, &self.party(peer), unmatched.as_ref());
        error.about(Some(peer), None)
    }

    pub fn warn_about(&self, peer: Peer, message: fmt::Arguments<'_>) {
        match self.watch.get().and_then(|it| it.observer.as_ref()) {
            Some(observer) => observer.warn(&self.party(peer), message),
            None => crate::warn!("{message}"),
        }
    }

    fn survey(&self, now: Instant, snapshot: &mut Snapshot) {
        snapshot.taken_at = now.0;
        let names = self.poller.kinds().iter().map(|it| it.name);
        snapshot.devices = listed(names);
        self.survey_waits(now, snapshot);

        let arrivals = &self.tables.arrivals;
        snapshot.unmatched.clear();
        snapshot.unmatched.total = arrivals.len() as u64;
        snapshot
            .unmatched
            .extend(arrivals.unmatched().map(|it| Message {
                source: self.party(it.source),
                label: exactly(it.envelope.key),
                len: it.len,
                is_offered: matches!(it.body, Body::Offered(_)),
            }));

        let phases = || (self.peers.all()).filter_map(|it| Some((it, self.phase_of(it)?)));
        snapshot.links.clear();
        snapshot.links.total = phases().count() as u64;
        use LinkPhase::{Closed, Dialing, Failed, Open};
        for wanted in [Dialing, Failed, Open, Closed] {
            let peers = phases().filter(|(_, phase)| *phase == wanted);
            (snapshot.links).extend(peers.map(|(peer, phase)| self.link_row(peer, phase)));
        }
    }

    fn survey_waits(&self, now: Instant, snapshot: &mut Snapshot) {
        let mut earlier = heapless::Vec::<(u64, u64), 64>::new();
        earlier.extend(snapshot.waits.iter().map(|it| (it.id, it.since)));
        let aged = |wait: Wait| {
            let known = earlier.iter().find(|(id, _)| *id == wait.id);
            let since = known.map_or(now.0, |(_, since)| *since);
            Wait { since, ..wait }
        };
        let (receives, backlog) = (
            self.tables.receives.records(),
            self.tables.backlog.records(),
        );
        let (posted, outgoing) = (receives.pending_count(), backlog.pending_count());
        let probe = self.probe_wait();
        snapshot.waits.clear();
        snapshot.waits.total = (posted + outgoing + usize::from(probe.is_some())) as u64;
        let posted = receives.pending().take(posted.min(MOST_RECEIVES));
        let posted = posted.map(|(index, it)| self.receive_wait(receives.id(index).0, it));
        let outgoing = backlog.pending().take(outgoing);
        let outgoing = outgoing.map(|(index, it)| self.outgoing_wait(backlog.id(index).0, it));
        (snapshot.waits).extend(probe.into_iter().chain(posted).chain(outgoing).map(aged));
        for wait in self.peers.all().filter_map(|peer| self.connect_wait(peer)) {
            snapshot.waits.total += 1;
            snapshot.waits.extend([aged(wait)]);
        }
    }

    /// A caller that only connects has no operation to show for its wait.
    fn connect_wait(&self, peer: Peer) -> Option<Wait> {
        let connection = self.peers.get(peer)?;
        let is_bare = connection.tx.is_idle() && connection.rx.peek_posted().is_empty();
        (is_bare && connection.link.purpose().is_some()).then(|| Wait {
            id: fold(peer.0.into(), connection.rx.epoch().into()),
            since: 0,
            len: 0,
            peer: self.party(peer),
            label: exactly(Envelope::untagged().key),
            action: Action::Connect,
            step: Step::Link,
        })
    }

    /// A probe is no operation. It counts as the same wait for as long as no message comes.
    fn probe_wait(&self) -> Option<Wait> {
        let (source, filter) = self.watch.get()?.probed?;
        let counts = self.peers.all().filter_map(|it| self.counts_of(it));
        let received = counts.fold(0, |sum, it| it.traffic.received().count.wrapping_add(sum));
        Some(Wait {
            id: fold(filter.key.0 as u64 ^ u64::from(source.0) << 32, received),
            since: 0,
            len: 0,
            peer: self.party(source),
            label: Label::new(filter),
            action: Action::Probe,
            step: Step::Message,
        })
    }

    fn receive_wait(&self, id: u64, receive: &Receive) -> Wait {
        let directed = self
            .peers
            .get(receive.source())
            .map(|it| it.rx.peek_posted());
        let (filter, step) = self.tables.receives.standing_of(receive, directed);
        Wait {
            id,
            since: 0,
            len: receive.capacity() as u64,
            peer: self.party(receive.source()),
            label: Label::new(filter),
            action: match receive.is_multi() {
                true => Action::MultiReceive,
                false => Action::Receive,
            },
            step,
        }
    }

    fn outgoing_wait(&self, id: u64, op: &Outgoing) -> Wait {
        let action = match op.work {
            Work::Send(_) => Action::Send,
            Work::Put { .. } => Action::Put,
            Work::Get(_) => Action::Get,
            Work::Atomic(_) => Action::Atomic,
            Work::Flush => Action::Flush,
        };
        let step = match (op.stage, action) {
            (Stage::Held, _) => Step::Trigger,
            _ if self.phase_of(op.peer) != Some(LinkPhase::Open) => Step::Link,
            (Stage::Offered, Action::Send) => Step::Match,
            (Stage::Offered | Stage::Awaiting { .. }, _) | (_, Action::Flush) => Step::Answer,
            _ => Step::Room,
        };
        Wait {
            id,
            since: 0,
            len: op.len as u64,
            peer: self.party(op.peer),
            label: exactly(op.key()),
            action,
            step,
        }
    }

    fn phase_of(&self, peer: Peer) -> Option<LinkPhase> {
        match (self.peers.failure(peer), self.peers.get(peer)) {
            (Some(failure), _) if failure.kind == ErrorKind::Closed => Some(LinkPhase::Closed),
            (Some(_), _) => Some(LinkPhase::Failed),
            (_, Some(it)) if it.link.open_path().is_some() => Some(LinkPhase::Open),
            (_, Some(it)) => it.link.purpose().map(|_| LinkPhase::Dialing),
            (None, None) => None,
        }
    }

    fn link_row(&self, peer: Peer, phase: LinkPhase) -> LinkRow {
        let (counts, link) = (
            self.counts_of(peer),
            self.peers.get(peer).map(|it| &it.link),
        );
        let traffic = counts.map(|it| it.traffic).unwrap_or_default();
        let attempts = link.iter().flat_map(|it| it.attempts());
        let dialling = attempts.map(|it| self.poller.kind(it.device).name);
        let cause = self
            .peers
            .story(peer)
            .or(link.and_then(|it| it.dead_ends()));
        LinkRow {
            peer: self.party(peer),
            sent: traffic.sent(),
            received: traffic.received(),
            phase,
            device: match phase {
                LinkPhase::Dialing => listed(dialling),
                _ => listed(counts.map(|it| it.device).into_iter()),
            },
            cause: cause.map_or(Text::of(""), Text::of),
        }
    }
}

/// Device names, divided by commas. Neighbours of one name are one device to the user.
fn listed<const N: usize>(names: impl Iterator<Item = &'static str>) -> Text<N> {
    let (mut text, mut last) = (Text::of(""), "");
    for name in names {
        if name != last {
            _ = write!(text, "{}{name}", if last.is_empty() { "" } else { "," });
        }
        last = name;
    }
    text
}
