//! The end of a run: everything must finish, and the ledger must add up.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use tagwire_core::raw::Flags;
use tagwire_core::{ErrorKind, Platform};

use super::ledger::{Channel, LANE, Record, SPENT, payload};
use super::post::SWAPPED;
use super::{Action, Cluster, Life, Pid, Plan, Process, SILENCE, Wish, pair};

/// How the operations of a run ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub succeeded: usize,
    pub cancelled: usize,
    pub failed: usize,
}

impl Cluster {
    /// Lifts every fault but the weather, receives all that was sent, and checks the ledger.
    pub fn settle(&mut self) -> Totals {
        self.partition(&[]);
        (0..self.processes.len()).for_each(|pid| self.wake_up(pid));
        let lanes: Vec<_> = self.lanes.keys().copied().collect();
        for (initiator, target) in lanes {
            if self.is_open(initiator) {
                self.post(Plan::new(initiator, Some(target), Action::Flush, 0));
            }
        }
        self.await_all("never ended or arrived", |cluster, number| {
            let record = &cluster.ledger[number];
            (record.outcome.is_some() || record.plan.wish().is_some()) && !cluster.is_owed(number)
        });
        (0..self.ledger.len()).for_each(|number| self.cancel(number));
        self.await_all("never ended", |cluster, number| {
            cluster.ledger[number].outcome.is_some()
        });
        self.await_closes();
        self.audit()
    }

    fn await_closes(&mut self) {
        let deadline = self.network.now() + 10 * SILENCE;
        let is_closing = |process: &Process| matches!(process.life, Life::Closing(_));
        while let Some(pid) = self.processes.iter().position(is_closing) {
            assert!(self.network.now() < deadline, "{pid} never ends its close");
            self.pass(Duration::from_millis(250));
        }
    }

    fn await_all(&mut self, complaint: &str, is_done: impl Fn(&mut Self, usize) -> bool) {
        let deadline = self.network.now() + 10 * SILENCE;
        let mut waiting: Vec<_> = (0..self.ledger.len()).collect();
        let (mut step, mut newest) = (Duration::from_millis(1), waiting.len());
        while !waiting.is_empty() {
            if self.network.now() > deadline {
                let list = waiting.iter().take(8);
                let list: Vec<_> = list
                    .map(|at| format!("{at}: {}", self.ledger[*at]))
                    .collect();
                panic!("{complaint}:\n{}", list.join("\n"));
            }
            (0..self.processes.len()).for_each(|pid| self.receive_the_rest(pid));
            self.pass(step);
            step = (step * 2).min(Duration::from_millis(250));
            waiting.extend(newest..self.ledger.len());
            newest = self.ledger.len();
            waiting.retain(|number| !is_done(self, *number));
        }
    }

    fn receive_the_rest(&mut self, pid: Pid) {
        for channel in [Channel::Tagged, Channel::OtherContext, Channel::Untagged] {
            let wish = Wish {
                channel,
                ..Wish::default()
            };
            // A probe leaves no work behind, so it must not wake the process.
            while self.is_open(pid)
                && let Some(engine) = &mut self.processes[pid].engine
                && let Some(status) = engine.probe(None, wish.filter()).unwrap()
            {
                let len = status.len as usize;
                self.post(Plan::new(pid, None, Action::Receive(wish), len));
            }
        }
    }

    /// Whether a message was reported as sent, has not arrived, and has no excuse.
    fn is_owed(&mut self, number: usize) -> bool {
        let record = &self.ledger[number];
        let plan = record.plan;
        let is_seen = plan.message().is_some()
            || matches!(plan.action, Action::Active | Action::Put { has_data: true });
        let (from, Some(to)) = (plan.owner, plan.other) else {
            return false;
        };
        if !is_seen || !record.is_promised() || record.arrival.is_some() || !self.is_open(to) {
            return false;
        }
        let is_put = matches!(plan.action, Action::Put { .. });
        if is_put && !plan.flags.contains(Flags::LOCAL) || !is_put && is_delivered(&plan) {
            return true;
        }
        if is_put && (plan.mistake.is_some() || self.lanes[&(from, to)].is_revoked) {
            return false;
        }
        self.is_connected(from, to);
        self.is_connected(to, from);
        let is_known = self.reported.contains(&pair(from, to)) || !self.is_alive(from);
        let is_excused = self.cut.contains(&pair(from, to)) && is_known;
        !is_excused && self.processes[from].life != Life::Killed
    }

    fn audit(&mut self) -> Totals {
        let mut by_pair = BTreeMap::<(Pid, Pid), Vec<usize>>::new();
        let mut totals = Totals::default();
        for (number, record) in self.ledger.iter().enumerate() {
            let is_spent = |bytes: &[u8]| *bytes == vec![SPENT; bytes.len()];
            let is_untouched = is_spent(&record.source) && is_spent(&record.sink);
            assert!(is_untouched, "touched after its end: {record}");
            if record.is_cancelled() {
                totals.cancelled += 1;
                assert!(record.arrival.is_none(), "arrived: {record}");
                continue;
            }
            totals.succeeded += usize::from(record.has_succeeded());
            totals.failed += usize::from(!record.has_succeeded());
            if let Some(other) = record.plan.other.filter(|_| record.started.is_some()) {
                let ends = (record.plan.owner, other);
                by_pair.entry(ends).or_default().push(number);
            }
        }
        for (ends, numbers) in &mut by_pair {
            numbers.sort_by_key(|number| self.ledger[*number].started);
            self.check_order(numbers);
            self.check_lane(*ends, numbers);
        }
        self.check_shared_words();
        totals
    }

    /// No receive took a message while an earlier one from the same sender was there for it.
    fn check_order(&self, numbers: &[usize]) {
        let mut last_seen = [0; 2];
        // The messages so far, by the turn of the receive that took each.
        let mut earlier = BTreeSet::new();
        for &number in numbers {
            let record = &self.ledger[number];
            let Some(arrival) = record.arrival else {
                continue;
            };
            if record.plan.message().is_none() {
                let last = &mut last_seen[usize::from(record.plan.uses_lane())];
                assert!(*last < arrival.place, "overtook another: {record}");
                *last = arrival.place;
                continue;
            }
            let receive = &self.ledger[arrival.by];
            for &(_, _, passed) in earlier.range((receive.started, arrival.place + 1, 0)..) {
                let first: &Record = &self.ledger[passed];
                let was_wanted = receive.plan.takes(passed, &first.plan);
                assert!(!was_wanted, "{record}\novertook {first}\nfor {receive}");
            }
            earlier.insert((receive.started, arrival.place, number));
        }
    }

    /// One initiator's operations took effect once each, in the order in which they started.
    fn check_lane(&self, (initiator, target): (Pid, Pid), numbers: &[usize]) {
        let Some(lane) = self.lanes.get(&(initiator, target)) else {
            return;
        };
        let is_calm = !self.is_troubled(initiator, target) && !lane.is_revoked;
        let (mut model, mut writes, mut unreported) = (Model::default(), 0..=0, None);
        for &number in numbers {
            let record = &self.ledger[number];
            let plan = record.plan;
            let is_local = plan.flags.contains(Flags::LOCAL);
            let range = plan.offset..plan.offset + plan.len;
            match (plan.action, plan.mistake) {
                _ if !plan.uses_lane() => {}
                (Action::Flush, _) if is_calm => {
                    let expected = unreported.take().map_or(Ok(()), Err);
                    assert_eq!(record.outcome, Some(expected), "{record}");
                }
                (Action::Flush, _) => {}
                (Action::Put { .. }, Some(_)) if is_local => {
                    unreported = unreported.or(plan.mistake)
                }
                (_, Some(_)) => assert!(!record.has_succeeded(), "allowed: {record}"),
                (action, None) => {
                    if record.has_succeeded() {
                        let agrees = model.agrees(plan.offset, &record.fetched);
                        assert!(agrees, "fetched the wrong bytes: {record}");
                    }
                    if !matches!(action, Action::Get) {
                        let is_sure = record.has_succeeded() && (is_calm || !is_local);
                        model.apply(action, range, &payload(number, plan.len), is_sure);
                        writes = writes.start() + u64::from(is_sure)..=writes.end() + 1;
                    }
                }
            }
        }
        let (contents, counted) = (lane.contents(), lane.writes.value());
        let name = format!("the lane from {initiator} to {target}");
        assert!(model.agrees(0, &contents), "{name} has the wrong bytes");
        assert!(writes.contains(&counted), "{name} counted {counted}");
        let is_frozen = lane.frozen.as_ref().is_none_or(|then| *then == contents);
        assert!(is_frozen, "{name} changed after its revocation");
        let is_held = self.is_troubled(initiator, target) || lane.region.try_revoke();
        assert!(is_held, "{name} is still in use");
    }

    /// Every increment fetched a value of its own, and none was applied twice.
    fn check_shared_words(&self) {
        let mut fetched = BTreeSet::new();
        let mut most = vec![0; self.processes.len()];
        for record in &self.ledger {
            let (Action::Count, Some(target)) = (record.plan.action, record.plan.other) else {
                continue;
            };
            most[target] += u64::from(record.outcome != Some(Err(ErrorKind::Cancelled)));
            if record.has_succeeded() {
                let value = u64::from_ne_bytes(record.fetched[..].try_into().unwrap());
                assert!(fetched.insert((target, value)), "{value} again: {record}");
            }
        }
        for (pid, process) in self.processes.iter().enumerate() {
            let mut value = 0u64;
            process.shared_word.read(0, &mut value).unwrap();
            let unapplied = fetched.range((pid, value)..(pid + 1, 0)).count();
            assert!(value <= most[pid] && unapplied == 0, "the word of {pid}");
        }
    }
}

fn is_delivered(plan: &Plan) -> bool {
    plan.flags.contains(Flags::DELIVERED)
}

/// What a lane must hold. A write that may or may not have happened leaves its bytes in doubt.
struct Model {
    bytes: Vec<u8>,
    is_doubtful: Vec<bool>,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            bytes: vec![0; LANE],
            is_doubtful: vec![false; LANE],
        }
    }
}

impl Model {
    fn agrees(&self, offset: usize, seen: &[u8]) -> bool {
        let agrees = |(at, byte): (usize, &u8)| self.bytes[at] == *byte || self.is_doubtful[at];
        self.bytes[offset..][..seen.len()] == *seen || (offset..).zip(seen).all(agrees)
    }

    fn apply(&mut self, action: Action, range: Range<usize>, operands: &[u8], is_sure: bool) {
        let (bytes, doubts) = (&mut self.bytes[range.clone()], &mut self.is_doubtful[range]);
        if let Action::Put { .. } = action {
            bytes.copy_from_slice(operands);
            return doubts.fill(!is_sure);
        }
        let words = bytes.as_chunks_mut().0.iter_mut();
        for (word, operand) in words.zip(operands.as_chunks().0) {
            let [old, operand, mask] = [*word, *operand, [SWAPPED; 8]].map(u64::from_ne_bytes);
            *word = u64::to_ne_bytes(match action {
                Action::Swap => old & !mask | operand & mask,
                _ => old.wrapping_add(operand),
            });
        }
        for word in doubts.chunks_mut(8) {
            word.fill(!is_sure || word.contains(&true));
        }
    }
}
