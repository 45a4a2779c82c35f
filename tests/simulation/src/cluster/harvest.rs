//! Reading what has ended or arrived, and checking it against the ledger.

use tagwire_core::raw::{Completion, OpKind, Queue};
use tagwire_core::{ActiveMessage, Error, ErrorKind};

use super::ledger::{Arrival, SPENT, payload};
use super::{Action, Cluster, Life, Pid, pair};

impl Cluster {
    pub(super) fn harvest(&mut self, pid: Pid) {
        let queue = self.processes[pid].queue;
        while let Some(message) = self.engine(pid).next_active() {
            self.on_active(pid, &message);
            self.engine(pid).recycle(message);
        }
        while let Some(completion) = self.engine(pid).pop(queue) {
            self.on_completion(pid, completion);
        }
        while let Some(completion) = self.engine(pid).pop(Queue::REMOTE) {
            let number = completion.data.unwrap() as usize;
            let place = self.next_moment();
            let arrival = Arrival { by: number, place };
            self.on_arrival(pid, number, &completion, arrival);
        }
        for (number, op) in std::mem::take(&mut self.processes[pid].quiet) {
            if self.engine(pid).is_pending(op) {
                self.processes[pid].quiet.push((number, op));
            } else if self.ledger[number].outcome.is_none() {
                self.end_quietly(number);
            }
        }
        let process = &self.processes[pid];
        let counted = [process.tally.0.value(), process.tally.0.errors()];
        assert_eq!(counted, process.expected, "the counter of process {pid}");
    }

    fn on_completion(&mut self, pid: Pid, completion: Completion) {
        let number = completion.context as usize;
        let (plan, error) = (self.ledger[number].plan, completion.error);
        assert_eq!(plan.owner, pid);
        if plan.is_counted {
            self.processes[pid].expected[usize::from(error.is_some())] += 1;
        }
        let other = completion.peer.map(|peer| self.pid_of(pid, peer));
        let is_revoked = |other| (self.lanes.get(&(pid, other))).is_some_and(|it| it.is_revoked);
        let record = &self.ledger[number];
        match error {
            None | Some(ErrorKind::Truncated) if completion.kind == OpKind::Receive => {
                self.on_received(number, &completion)
            }
            None => assert!(record.started.is_some(), "not triggered: {record}"),
            Some(ErrorKind::Cancelled) => assert!(
                record.op.is_none() || !self.is_open(pid),
                "cancelled unasked: {record}"
            ),
            Some(ErrorKind::BadKey) if other.is_some_and(is_revoked) => {}
            // The audit knows which flushes should fail.
            Some(ErrorKind::BadKey | ErrorKind::BadRange | ErrorKind::Denied) => assert!(
                error == plan.mistake || matches!(plan.action, Action::Flush),
                "{error:?}: {record}"
            ),
            Some(_) => {
                let error = self.engine(pid).explain(completion).unwrap();
                self.note_failure(pid, other.unwrap(), &error);
            }
        }
        if matches!(plan.action, Action::ReceiveMany(..)) && !completion.released {
            let record = &self.ledger[number];
            return assert!(record.outcome.is_none(), "released early: {record}");
        }
        self.finish(number, error.map_or(Ok(()), Err));
    }

    fn on_received(&mut self, by: usize, completion: &Completion) {
        let number = completion.data.unwrap_or(completion.tag.low() >> 8) as usize;
        let (receive, sent) = (&self.ledger[by], self.ledger[number].plan);
        assert!(receive.started.is_some(), "not triggered: {receive}");
        assert!(receive.plan.takes(number, &sent), "{sent:?} met {receive}");
        assert_eq!(completion.data, sent.message().unwrap().data(number));
        let place = match receive.plan.action {
            Action::ReceiveMany(..) => completion.buffer.addr() - receive.sink.as_ptr().addr(),
            _ => 0,
        };
        let fits = sent.len.min(receive.plan.len - place);
        let is_cut = completion.error.is_some();
        assert_eq!((completion.stored, is_cut), (fits, fits < sent.len));
        let stored = &receive.sink[place..][..fits];
        assert!(*stored == payload(number, fits), "wrong bytes: {receive}");
        let place = place as u64;
        self.on_arrival(
            receive.plan.owner,
            number,
            completion,
            Arrival { by, place },
        );
    }

    fn on_arrival(&mut self, pid: Pid, number: usize, seen: &Completion, arrival: Arrival) {
        let source = self.pid_of(pid, seen.peer.unwrap());
        self.arrive(number, (source, pid), seen.len as usize, arrival);
    }

    fn on_active(&mut self, pid: Pid, message: &ActiveMessage) {
        let (by, len) = (message.args()[0] as usize, message.payload().len());
        assert_eq!((message.handler(), message.args().len()), (5, 1));
        assert!(*message.payload() == payload(by, len), "wrong bytes");
        let (source, place) = (self.pid_of(pid, message.source()), self.next_moment());
        self.arrive(by, (source, pid), len, Arrival { by, place });
    }

    fn arrive(&mut self, number: usize, (from, to): (Pid, Pid), len: usize, arrival: Arrival) {
        let record = &mut self.ledger[number];
        let plan = record.plan;
        assert_eq!((from, Some(to), len), (plan.owner, plan.other, plan.len));
        assert!(record.started.is_some(), "not triggered: {record}");
        let earlier = record.arrival.replace(arrival);
        assert!(earlier.is_none(), "arrived twice: {record}");
    }

    /// Notes that `owner` was told of the loss of `other`, for which there must be a reason.
    pub(super) fn note_failure(&mut self, owner: Pid, other: Pid, error: &Error) {
        use ErrorKind::{Closed, PeerLost, TimedOut, Unreachable};
        let is_loss = matches!(error.kind(), Closed | PeerLost | TimedOut | Unreachable);
        assert!(
            is_loss && self.is_troubled(owner, other),
            "process {owner} lost {other} for no reason: {error:?}"
        );
        self.reported.insert(pair(owner, other));
    }

    pub(super) fn end_quietly(&mut self, number: usize) {
        let plan = self.ledger[number].plan;
        self.processes[plan.owner].expected[0] += u64::from(plan.is_counted);
        self.finish(number, Ok(()));
    }

    pub(super) fn finish(&mut self, number: usize, outcome: Result<(), ErrorKind>) {
        let record = &mut self.ledger[number];
        assert!(record.outcome.is_none(), "ended twice: {record}");
        record.outcome = Some(outcome);
        if record.plan.wish().is_none() {
            record.fetched = record.sink.clone();
        }
        record.source.fill(SPENT);
        record.sink.fill(SPENT);
    }

    /// Drops an engine, which must end all that it had pending.
    pub(super) fn end(&mut self, pid: Pid, life: Life) {
        self.processes[pid].life = life;
        self.engine(pid).abort();
        self.harvest(pid);
        self.processes[pid].engine = None;
    }
}
