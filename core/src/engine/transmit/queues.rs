//! What waits to be sent to one peer, and the short ways round that.

use zerocopy::IntoBytes;

use crate::device::{Device, Limits, Link};
use crate::engine::admission::InFlight;
use crate::engine::completions::Completions;
use crate::engine::credit::{RECORD, SHORT_PAYLOAD, SendCredit, Verdict, cost};
use crate::engine::link::Path;
use crate::engine::outbox::Outbox;
use crate::engine::outgoing::{Backlog, Stage};
use crate::engine::post::Flags;
use crate::slab::List;
use crate::spare::IfCounting;
use crate::wire::{Ask, Body, Finish, Goodbye, Refund, Release, with_eager_header};
use crate::{Envelope, ErrorKind, Traffic};

/// An open link, and how to use it.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Route {
    pub path: Path,
    pub limits: Limits,
    /// Sends up to this length may skip the queues.
    pub inline_limit: usize,
    /// Whether a short send may take the path that checks least: the device is the primary one and
    /// gathers nothing, and no setting restricts such a send.
    pub allows_express: bool,
}

/// How a new send may get to the device.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    /// Only through the queues: something is ahead of it, or nothing flows.
    Queued,
    /// Within its call.
    Inline,
    /// Within its call, and with no more checks if it is short.
    Express,
}

/// Whether we have asked the peer to end the link.
///
/// | State | Event | Next | We send |
/// |---|---|---|---|
/// | `Never`, `Withdrawn` | The peer is removed, and we are idle | `Asked` | Ask |
/// | `Asked` | The peer is used again | `Withdrawing` | Withdraw |
/// | `Withdrawing` | The peer agrees | `Withdrawn` | |
/// | `Asked`, `Withdrawing` | The link ends | What waits goes on to the next link | |
#[derive(Clone, Copy, PartialEq, Eq)]
enum Releasing {
    Never,
    Asked,
    Withdrawing,
    Withdrawn,
}

/// The fields of the fast path come first, to share a cache line.
#[repr(C)]
pub(in crate::engine) struct Tx {
    lane: Lane,
    /// The link is open, and no checkpoint holds it.
    pub(super) is_flowing: bool,
    /// Something has changed that a service must act on.
    pub(super) is_due: bool,
    /// The peer understands revision 1 of the frames.
    pub(super) is_revised: bool,
    /// How many of the last bytes that the device took may be lost without losing a completed send.
    pub(super) unowed: usize,
    /// How many bytes the device has taken since our last answer to an operation of the peer's.
    pub(super) since_answer: usize,
    pub(super) credit: SendCredit,
    pub(super) route: Route,
    /// All counts of the connection, but for the eager messages that have come.
    pub traffic: IfCounting<Traffic>,

    pub(super) waiting: List,
    pub(super) streams: List,
    pub(super) sent: List,
    pub(super) concealing: List,
    /// How many operations on those lists the caller takes as done already.
    pub(super) owed: u32,
    has_lost: bool,
    /// The last untagged send that was short enough went without its payload.
    pub(super) is_starved: bool,
    release: Releasing,
    pub(super) in_flight: InFlight,
    pub(super) outbox: Outbox,
}

impl Tx {
    pub fn new() -> Self {
        let limits = Limits {
            eager: 0,
            direct: usize::MAX,
            shares_memory: false,
        };
        Self {
            lane: Lane::Queued,
            is_flowing: false,
            is_due: false,
            is_revised: false,
            unowed: usize::MAX,
            since_answer: usize::MAX,
            credit: SendCredit::NEW,
            route: Route {
                path: Path { device: 0, link: 0 },
                limits,
                inline_limit: 0,
                allows_express: false,
            },
            traffic: IfCounting::default(),
            waiting: List::default(),
            streams: List::default(),
            sent: List::default(),
            concealing: List::default(),
            owed: 0,
            has_lost: false,
            is_starved: false,
            release: Releasing::Never,
            in_flight: InFlight::default(),
            outbox: Outbox::default(),
        }
    }

    /// Meaningful while the link is open.
    #[inline(always)]
    pub fn route(&self) -> &Route {
        &self.route
    }

    pub fn set_route(&mut self, route: Route) {
        self.route = route;
        self.wake();
    }

    pub fn is_flowing(&self) -> bool {
        self.is_flowing
    }

    pub fn set_flowing(&mut self, is_flowing: bool) {
        if core::mem::replace(&mut self.is_flowing, is_flowing) != is_flowing {
            self.wake();
        }
    }

    pub fn is_due(&self) -> bool {
        self.is_due
    }

    /// Asks for a service, and keeps new sends behind it.
    pub fn wake(&mut self) {
        self.is_due = true;
        self.lane = Lane::Queued;
    }

    /// Ends a service. New sends may skip the queues if they would overtake nothing.
    pub fn settle(&mut self, takes_new_sends: bool) {
        self.is_due = false;
        let is_clear = self.is_flowing
            && !self.is_released()
            && !self.in_flight.is_any_by_card()
            && self.waiting.is_empty()
            && self.outbox.is_empty();
        self.lane = match (
            is_clear && takes_new_sends,
            self.route.allows_express && self.is_revised,
        ) {
            (false, _) => Lane::Queued,
            (true, false) => Lane::Inline,
            (true, true) => Lane::Express,
        };
    }

    /// Sends a short message on the primary device now, or returns false.
    #[inline(always)]
    pub fn send_express<D: Device>(
        &mut self,
        primary: &mut D,
        envelope: Envelope,
        payload: &[u8],
    ) -> bool {
        self.lane == Lane::Express
            && payload.len() <= SHORT_PAYLOAD
            && self.credit.covers(RECORD)
            && !self.would_overtake(envelope)
            && with_eager_header(
                envelope,
                payload.len(),
                true,
                #[inline(always)]
                |header| primary.send_short(self.route.path.link, header, payload),
            )
            && self.note_sent(RECORD, payload.len())
    }

    /// Whether a send with these flags, or else an inject, could skip the queues if it had credit.
    pub fn is_clear_for(&self, len: usize, flags: Option<Flags>) -> bool {
        let must_queue = |flags| len > self.route.inline_limit || self.gathers(flags);
        self.lane != Lane::Queued && !flags.is_some_and(must_queue)
    }

    /// Whether an operation with these flags waits for the next, to share its system call.
    pub fn gathers(&self, flags: Flags) -> bool {
        flags.contains(Flags::MORE) && !self.route.limits.shares_memory
    }

    /// Sends a message for which the way [is clear](Self::is_clear_for) now, or returns false.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn send_inline(
        &mut self,
        device: &mut dyn Device,
        envelope: Envelope,
        payload: &[u8],
    ) -> bool {
        let (cost, link) = (cost(payload.len()), self.route.path.link);
        let send = |header: &[u8]| device.send(link, header, payload);
        self.credit.covers(cost)
            && !self.would_overtake(envelope)
            && with_eager_header(envelope, payload.len(), self.is_revised, send)
            && self.note_sent(cost, payload.len())
    }

    /// Whether a message may go ahead of the peer's first credit, and would overtake nothing.
    pub fn may_send_early(&self, len: usize) -> bool {
        self.credit.covers_early(cost(len)) && self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// Sends a message that [may go early](Self::may_send_early) now, or returns false.
    pub fn send_early(
        &mut self,
        device: &mut dyn Device,
        link: Link,
        envelope: Envelope,
        payload: &[u8],
    ) -> bool {
        let send = |header: &[u8]| device.send_early(link, header, payload);
        self.outbox.is_empty()
            && with_eager_header(envelope, payload.len(), false, send)
            && self.note_sent(cost(payload.len()), payload.len())
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn note_sent(&mut self, cost: u64, len: usize) -> bool {
        self.credit.spend(cost);
        self.traffic.update(|it| it.eager_sent.note(len as u64));
        self.unowed = 0;
        true
    }

    /// Whether an eager message could complete before untagged ones that wait for their payloads
    /// for lack of credit. MPICH needs those nearly in order, and hangs if they are far out of it.
    #[inline(always)]
    fn would_overtake(&self, envelope: Envelope) -> bool {
        !envelope.key.is_tagged() && self.is_starved && !self.in_flight.is_empty()
    }

    /// Judges a message of `len` bytes by our credit, and asks for more if that is due.
    pub fn judge(&mut self, envelope: Envelope, len: usize) -> Verdict {
        if self.would_overtake(envelope) {
            return Verdict::EnvelopeOnly;
        }
        let (verdict, must_ask) = self.credit.judge(cost(len));
        if must_ask {
            self.traffic.update(|it| it.credit_waits += 1);
            let need = cost(len).into();
            self.frame(Ask { need });
        }
        verdict
    }

    /// Whether a put, get or atomic may be applied through a mapping, as nothing is ahead of it.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn may_apply_in_place(&self, flags: Flags) -> bool {
        !flags.intersects(Flags::HELD | Flags::FENCE)
            && self.is_flowing
            && self.waiting.is_empty()
            && self.in_flight.has_no_accesses()
    }

    pub fn has_late_error(&self) -> bool {
        self.in_flight.has_late_error()
    }

    /// Puts a recorded operation at the end of the queue.
    pub fn enqueue(&mut self, index: u32, backlog: &mut Backlog) {
        let op = &mut backlog.records_mut()[index];
        op.stage = Stage::Waiting;
        self.owed += u32::from(op.is_owed());
        self.waiting.push(backlog.records_mut().slab_mut(), index);
        self.wake();
    }

    /// Whether operations wait that the last service could not start.
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Fails an operation that is `Waiting`.
    pub fn cancel(
        &mut self,
        index: u32,
        why: ErrorKind,
        backlog: &mut Backlog,
        completions: &mut Completions,
    ) {
        self.waiting.unlink(backlog.records_mut().slab_mut(), index);
        self.finish(index, Some(why), backlog, completions);
        self.wake();
    }

    /// Ends an operation that is on no list, and not in flight.
    pub(super) fn finish(
        &mut self,
        index: u32,
        error: Option<ErrorKind>,
        backlog: &mut Backlog,
        completions: &mut Completions,
    ) {
        self.owed -= u32::from(backlog.records()[index].is_owed());
        backlog.finish(index, error, completions);
    }

    /// Sends a frame of our own, which needs no credit, on the next service.
    pub fn frame(&mut self, body: impl Body) {
        self.outbox.frame(body);
        self.wake();
    }

    /// Ends an operation of the peer's. A close sends this first, or the peer would take for lost
    /// what we have reported as received.
    pub fn answer(&mut self, ticket: u64, error: Option<ErrorKind>) {
        self.frame(Finish::new(ticket, error));
        self.outbox.owe();
    }

    /// For the Data that answers a peer's get or atomic.
    pub fn outbox(&mut self) -> &mut Outbox {
        self.wake();
        &mut self.outbox
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Whether no operation is in flight, or waits to leave on this link.
    pub fn is_idle(&self) -> bool {
        (self.waiting.is_empty() || self.is_released()) && self.in_flight.is_empty()
    }

    pub fn is_revised(&self) -> bool {
        self.is_revised
    }

    /// Whether we have promised to start nothing more on this link.
    pub fn is_released(&self) -> bool {
        matches!(self.release, Releasing::Asked | Releasing::Withdrawing)
    }

    /// Whether a release has been taken back, which may have to be asked for again.
    pub fn has_withdrawn(&self) -> bool {
        self.release == Releasing::Withdrawn
    }

    /// Asks a peer of revision 1 to end the link.
    pub fn release(&mut self) {
        self.frame(Release { step: Release::ASK });
        self.release = Releasing::Asked;
    }

    /// Takes that back, since the peer may not become idle before it has what we now have to send.
    /// Returns false if there was nothing to take back.
    pub fn withdraw_release(&mut self) -> bool {
        let was_asked = self.release == Releasing::Asked;
        if was_asked {
            self.frame(Release {
                step: Release::WITHDRAW,
            });
            self.release = Releasing::Withdrawing;
        }
        was_asked
    }

    pub fn on_release_withdrawn(&mut self) {
        if self.release == Releasing::Withdrawing {
            self.release = Releasing::Withdrawn;
            self.wake();
        }
    }

    /// The failure of a put that had ended locally, which the next flush reports.
    pub fn late_error(&mut self) -> &mut Option<ErrorKind> {
        self.in_flight.late_error()
    }

    /// Takes out the operations that have not begun to leave, for the next connection.
    pub fn take_waiting(&mut self, backlog: &Backlog) -> List {
        let (records, waiting) = (backlog.records(), core::mem::take(&mut self.waiting));
        let owed = waiting
            .iter(records.slab())
            .filter(|it| records[*it].is_owed());
        self.owed -= owed.count() as u32;
        waiting
    }

    pub fn has_credit_for(&self, cost: u64) -> bool {
        self.credit.covers(cost)
    }

    pub fn has_credit_come(&self) -> bool {
        self.credit.has_come()
    }

    /// Whether we hold more credit than an idle sender should, and could give it back.
    pub fn has_surplus(&self) -> bool {
        self.is_revised && self.credit.has_surplus()
    }

    /// Gives the surplus back, if we have been idle since the last call.
    pub fn refund_if_idle(&mut self) {
        if self.has_surplus()
            && self.waiting.is_empty()
            && let Some(amount) = self.credit.take_idle_surplus()
        {
            let amount = amount.into();
            self.frame(Refund { amount });
        }
    }

    /// Notes that early messages were turned away, so that the loss is reported.
    pub fn note_loss(&mut self) {
        self.has_lost = true;
    }

    /// Whether all that was reported complete is safe with the peer. `device` is that of an open link.
    pub fn has_delivered(&mut self, device: Option<&mut dyn Device>) -> bool {
        self.owed == 0 && self.has_drained(device)
    }

    /// Whether that holds for what has been turned into frames.
    pub fn has_drained(&mut self, device: Option<&mut dyn Device>) -> bool {
        let spare = self.unowed.min(self.since_answer);
        if let Some(device) = device.filter(|_| spare != usize::MAX) {
            if device.undelivered(self.route.path.link) > spare {
                return false;
            }
            (self.unowed, self.since_answer) = (usize::MAX, usize::MAX);
        }
        self.outbox.owed() == 0 && !self.has_lost
    }

    /// Whether ending the link now could lose what was reported complete here. A lost answer is not
    /// that: it fails the peer's operation, whose caller hears so.
    pub fn could_lose_sends(&self, device: Option<&mut dyn Device>) -> bool {
        let device = device.filter(|_| self.unowed != usize::MAX);
        self.owed > 0
            || self.has_lost
            || device.is_some_and(|it| it.undelivered(self.route.path.link) > self.unowed)
    }

    /// Lets the peer tell why the link ends, if that has room between two frames.
    pub fn say_goodbye(&mut self, why: ErrorKind, device: &mut dyn Device) {
        let link = self.route.path.link;
        if !self.outbox.is_empty() && !self.outbox.has_operations() && !self.outbox.is_broken() {
            let (mut written, _) = self.outbox.write(device, link);
            self.outbox.retire(&mut written);
        }
        if self.outbox.is_empty() {
            device.send(link, Goodbye::new(why).header().as_bytes(), &[]);
        }
    }

    /// Forgets the exposures, which ended with their link.
    pub fn detach(&mut self, backlog: &mut Backlog) {
        let records = backlog.records_mut();
        for list in [&self.sent, &self.streams, &self.concealing] {
            let mut next = list.first();
            while let Some(index) = next {
                records[index].exposure = None;
                next = records.slab().next(index);
            }
        }
        (self.unowed, self.since_answer) = (usize::MAX, usize::MAX);
    }

    /// Fails every operation, once the link is disconnected.
    pub fn fail_all(
        &mut self,
        why: ErrorKind,
        backlog: &mut Backlog,
        completions: &mut Completions,
    ) {
        self.outbox = Outbox::default();
        let lists = [
            &mut self.concealing,
            &mut self.sent,
            &mut self.streams,
            &mut self.waiting,
        ];
        for mut list in lists.map(core::mem::take) {
            while let Some(index) = list.pop(backlog.records_mut().slab_mut()) {
                let error = match backlog.records()[index].stage {
                    // The peer gave its verdict before it went.
                    Stage::Concealing { error } => error,
                    _ => Some(why),
                };
                self.finish(index, error, backlog, completions);
            }
        }
    }

    pub fn trim(&mut self) {
        self.outbox.trim();
    }
}
