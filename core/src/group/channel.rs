//! A group's own traffic: its tags, the checks on what arrives, and what follows a failure.
//!
//! A member whose call fails leaves the group. It sends every other member a notice, which matches
//! any receive of the group, and from then on discards what the group sends it. So whoever waits
//! for a member gets its message, its notice or news of its death, and no send to it stays unmatched.

use alloc::vec::Vec;

use crate::device::Device;
use crate::engine::OpId;
use crate::envelope::{Class, Key};
use crate::wire::group::{Kind, NOTICE, call_word};
use crate::{Endpoint, Envelope, Error, ErrorKind, Filter, Op, Peer, Result, Status, Tag, error};

/// The most sends, and the most receives, of one step.
pub(super) const WINDOW: usize = 16;

/// What a notice says of the member that the failure began with.
#[derive(Clone, Copy)]
enum Cause {
    Lost,
    Closed,
    Disagreed,
    Left,
}

pub(super) struct Outgoing<'a> {
    pub to: usize,
    pub bytes: &'a [u8],
}

pub(super) struct Incoming<'a> {
    pub from: usize,
    pub bytes: &'a mut [u8],
}

/// How the messages of a call reach an endpoint.
pub(super) trait Port {
    type Device: Device;

    fn with<R>(&mut self, action: impl FnOnce(&mut Endpoint<Self::Device>) -> R) -> R;

    /// Starts sends whose outcome does not matter.
    fn post(&mut self, sends: impl Iterator<Item = Op<Vec<u8>>>);

    /// Sends and receives all of these at once. Each outcome goes through the channel's checks
    /// before anything else is waited for.
    fn step(
        &mut self,
        channel: &mut Channel,
        sends: &[Outgoing<'_>],
        receives: &mut [Incoming<'_>],
    ) -> impl Future<Output = Result<()>>;
}

enum State {
    Idle,
    InCall,
    Left { why: Error, sink: Option<OpId> },
}

pub(super) struct Channel {
    pub id: u64,
    pub peers: Vec<Peer>,
    pub rank: usize,
    /// How many calls have begun.
    pub calls: u64,
    /// That of every message of the present call.
    pub envelope: Envelope,
    /// Whether the loss of a member is only reported, and we stay.
    pub outlasts_members: bool,
    kind: Kind,
    state: State,
}

impl Channel {
    pub fn new(id: u64, peers: Vec<Peer>, rank: usize) -> Self {
        Self {
            id,
            peers,
            rank,
            calls: 0,
            envelope: Envelope::untagged(),
            outlasts_members: false,
            kind: Kind::Barrier,
            state: State::Idle,
        }
    }

    #[inline]
    fn envelope_with(&self, high: u32, data: u64) -> Envelope {
        Envelope {
            key: Key::new(Class::Group, Tag::wide(self.id, high)),
            data: Some(data),
        }
    }

    /// Takes any message of this group. Its ignored bits tell a report which call waits.
    #[inline]
    pub fn filter(&self) -> Filter {
        let call = self.envelope.key.tag().high();
        let (key, mask) = (self.envelope_with(call, 0).key, u128::MAX);
        Filter { key, mask }.ignoring(Tag::wide(0, u32::MAX))
    }

    /// `terms` stands for the arguments that all members must agree on.
    #[inline]
    pub fn begin(&mut self, port: &mut impl Port, kind: Kind, terms: u64) -> Result<()> {
        if !matches!(self.state, State::Idle) {
            return Err(self.leave(port));
        }
        (self.state, self.kind) = (State::InCall, kind);
        self.calls += 1;
        self.envelope = self.envelope_with(call_word(kind, self.calls), terms);
        Ok(())
    }

    #[inline]
    pub fn end(&mut self) {
        self.state = State::Idle;
    }

    #[inline]
    pub fn is_in_call(&self) -> bool {
        matches!(self.state, State::InCall)
    }

    /// Passes a message only if it is the one that this call expects of `from`.
    #[inline(always)]
    pub fn check_receive(
        &mut self,
        port: &mut impl Port,
        (from, len): (usize, usize),
        outcome: Result<Status>,
    ) -> Result<()> {
        let expected = (self.envelope.key.tag(), self.envelope.data, len as u64);
        match outcome {
            Ok(status) if (status.tag, status.data, status.len) == expected => Ok(()),
            Ok(status) => Err(self.reject(port, from, len, status)),
            Err(error) => Err(match error.sent_len() {
                Some(sent) => self.fail(port, Cause::Disagreed, from, self.misfit(from, sent, len)),
                None => self.lose(port, from, error),
            }),
        }
    }

    #[cold]
    fn reject(&mut self, port: &mut impl Port, from: usize, len: usize, status: Status) -> Error {
        if status.tag.high() == NOTICE {
            return self.heed(port, status);
        }
        let (kind, calls) = (self.kind, self.calls);
        let error = if status.tag != self.envelope.key.tag() {
            error!(
                Invalid,
                "rank {from} of the group is in another call than our {kind:?}, which is call {calls}"
            )
        } else if status.len != len as u64 {
            self.misfit(from, status.len, len)
        } else {
            error!(
                Invalid,
                "rank {from} of the group gave {kind:?} another root or length than we did"
            )
        };
        self.fail(port, Cause::Disagreed, from, error)
    }

    fn heed(&mut self, port: &mut impl Port, notice: Status) -> Error {
        let word = notice.data.unwrap_or(u64::MAX);
        let causes = [Cause::Lost, Cause::Closed, Cause::Disagreed];
        let cause = *causes.get((word >> 32) as usize).unwrap_or(&Cause::Left);
        let culprit = word as u32 as usize;
        self.fail(port, cause, culprit, cause.explain(culprit))
    }

    #[cold]
    fn misfit(&self, from: usize, sent: u64, len: usize) -> Error {
        let kind = self.kind;
        error!(
            Invalid,
            "rank {from} of the group sent {sent} bytes, where our {kind:?} expects {len}"
        )
    }

    /// Takes the error of a send to `rank`, or of a receive from it.
    #[cold]
    pub fn lose(&mut self, port: &mut impl Port, rank: usize, error: Error) -> Error {
        use ErrorKind::{Closed, PeerLost, Protocol, Refused, TimedOut, Unreachable};
        // A member that left the group before it ended has said where the trouble began.
        let (key, mask) = (self.envelope_with(NOTICE, 0).key, u128::MAX);
        let notice = port.with(|endpoint| endpoint.probe(self.peers[rank], Filter { key, mask }));
        if let Ok(Some(notice)) = notice {
            return self.heed(port, notice);
        }
        match error.kind() {
            _ if self.peers[rank] == Peer::REMOVED => {
                let error = error!(PeerLost, "rank {rank} of the group was removed");
                self.fail(port, Cause::Lost, rank, error)
            }
            Closed => self.fail(port, Cause::Closed, rank, Cause::Closed.explain(rank)),
            PeerLost | Unreachable | TimedOut | Refused | Protocol => {
                let error = error!(PeerLost, "{}: {error}", Cause::Lost.explain(rank));
                self.fail(port, Cause::Lost, rank, error)
            }
            _ => self.fail(port, Cause::Left, self.rank, error),
        }
    }

    fn fail(&mut self, port: &mut impl Port, cause: Cause, culprit: usize, why: Error) -> Error {
        let why = why.about(self.peers.get(culprit).copied(), None);
        if !self.outlasts_members {
            self.announce(port, cause, culprit, why.clone());
        }
        why
    }

    /// Leaves the group, unless we have. Returns the error of every later call.
    #[cold]
    pub fn leave(&mut self, port: &mut impl Port) -> Error {
        if let State::Left { why, .. } = &self.state {
            let message =
                format_args!("the group has ended, and `survivors` makes a new one: {why}");
            return Error::format(why.kind(), message).about(why.peer(), None);
        }
        let why = Cause::Left.explain(self.rank);
        self.announce(port, Cause::Left, self.rank, why.clone());
        why
    }

    fn announce(&mut self, port: &mut impl Port, cause: Cause, culprit: usize, why: Error) {
        let sink = port.with(|endpoint| endpoint.discard_all(self.filter()).ok());
        self.state = State::Left { why, sink };
        let notice = self.envelope_with(NOTICE, (cause as u64) << 32 | culprit as u64);
        self.tell_all(port, notice);
    }

    /// Sends every other member an empty message.
    pub fn tell_all(&self, port: &mut impl Port, envelope: Envelope) {
        let own = self.peers[self.rank];
        let others = self.peers.iter().filter(|peer| **peer != own);
        port.post(others.map(|peer| Op::send(*peer, envelope, Vec::new())));
    }

    /// For when every living member is known to have left.
    pub fn stop_discarding(&mut self, port: &mut impl Port) {
        if let State::Left { sink, .. } = &mut self.state
            && let Some(sink) = sink.take()
        {
            port.with(|endpoint| endpoint.stop_discarding(sink));
        }
    }
}

impl Cause {
    fn explain(self, rank: usize) -> Error {
        match self {
            Self::Lost => error!(PeerLost, "rank {rank} of the group was lost"),
            Self::Closed => error!(Closed, "rank {rank} of the group has closed its endpoint"),
            Self::Disagreed => error!(
                Invalid,
                "rank {rank} of the group and another differ in their calls, roots or lengths"
            ),
            Self::Left => error!(Cancelled, "rank {rank} of the group gave up on it"),
        }
    }
}
