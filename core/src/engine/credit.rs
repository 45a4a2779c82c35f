//! Credit: how a receiver bounds the payloads that arrive before their receives.
//!
//! The receiver gives each peer a window out of its budget. An eager message spends from it, and
//! what it cost flows back once a receive has taken it. A sender that runs short asks; the window
//! then grows, if the budget allows. If it does not, the sender sends envelopes only, and goes on
//! asking: what other peers free does not flow to it unasked. A sender that has been idle for a
//! while refunds what it holds beyond its first window.

/// The payload that fits in the record of an unexpected message.
pub(super) const SHORT_PAYLOAD: usize = 32;
/// That record, with its share of the tables that find it.
pub(super) const RECORD: u64 = 256;
const FIRST_WINDOW: u64 = 1 << 20;
/// What a sender may spend before it has any credit, where its device allows. It is a debt that
/// the first credit pays.
const EARLY: u64 = 16 << 10;

/// The memory that an eager message takes if it is unexpected.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(super) fn cost(len: usize) -> u64 {
    match len {
        ..=SHORT_PAYLOAD => RECORD,
        _ => RECORD + (len as u64).min(1 << 60).next_power_of_two(),
    }
}

/// What we may send to one peer.
pub(super) struct SendCredit {
    left: i64,
    /// The credit that opened the connection, once it has come.
    first: Option<i64>,
    /// What was left when we last looked for a surplus.
    last_seen: i64,
    /// An answer is on its way. A new connection gets one unasked.
    has_asked: bool,
    /// The last credit was an answer that fell short, so there is no more to be had for now.
    is_denied: bool,
}

/// What to do with a message that could go eagerly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Spend,
    Wait,
    EnvelopeOnly,
}

impl SendCredit {
    pub const NEW: Self = Self {
        left: 0,
        first: None,
        last_seen: 0,
        has_asked: true,
        is_denied: false,
    };

    /// Whether the peer has opened its side of the connection.
    pub fn has_come(&self) -> bool {
        self.first.is_some()
    }

    #[inline(always)]
    pub fn covers(&self, cost: u64) -> bool {
        self.left >= cost as i64
    }

    pub fn covers_early(&self, cost: u64) -> bool {
        !self.has_come() && self.left + EARLY as i64 >= cost as i64
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: u64) {
        self.left -= cost as i64;
    }

    /// Also says whether to send an `Ask` now.
    pub fn judge(&mut self, cost: u64) -> (Verdict, bool) {
        if self.covers(cost) {
            return (Verdict::Spend, false);
        }
        let must_ask = !core::mem::replace(&mut self.has_asked, true);
        if self.is_denied {
            (Verdict::EnvelopeOnly, must_ask)
        } else {
            (Verdict::Wait, must_ask)
        }
    }

    /// `falls_short` says that the receiver could not meet the need that it was asked about.
    pub fn add(&mut self, amount: u64, answers: bool, falls_short: bool) {
        let amount = amount.min(1 << 60) as i64;
        self.left = self.left.saturating_add(amount).min(1 << 61);
        self.first.get_or_insert(amount);
        self.has_asked &= !answers;
        // An empty answer would be given again and again, if we were to wait for a better one.
        self.is_denied = falls_short || (answers && amount == 0);
    }

    pub fn has_surplus(&self) -> bool {
        self.first.is_some_and(|first| self.left > first)
    }

    /// Takes out the surplus, if no credit has come or gone since the last call.
    pub fn take_idle_surplus(&mut self) -> Option<u64> {
        let was_idle = core::mem::replace(&mut self.last_seen, self.left) == self.left;
        let first = self.first.filter(|_| was_idle && self.has_surplus())?;
        Some((core::mem::replace(&mut self.left, first) - first) as u64)
    }
}

/// One peer's share of the budget. What is neither `held` nor `freed` is the peer's to spend.
pub(super) struct ReceiveWindow {
    /// What receives have taken, and the peer has not been told of.
    freed: u64,
    /// When `freed` passes this, it is time to tell.
    threshold: u64,
    size: u64,
    /// What the peer's unexpected messages cost.
    held: u64,
}

impl ReceiveWindow {
    pub const CLOSED: Self = Self {
        freed: 0,
        threshold: u64::MAX,
        size: 0,
        held: 0,
    };

    /// Notes a message that went straight to its receive, and returns whether it is time to repay.
    /// It took no memory, so whether it had credit does not matter.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn free(&mut self, cost: u64) -> bool {
        self.freed += cost;
        self.freed > self.threshold
    }

    /// Notes a message that has to be kept. False if the peer had no right to send it.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn hold(&mut self, cost: u64) -> bool {
        let is_allowed = self.held + self.freed + cost <= self.size + EARLY;
        if is_allowed {
            self.held += cost;
        }
        is_allowed
    }

    /// Notes that a kept message is gone, and returns whether it is time to repay.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn release(&mut self, cost: u64) -> bool {
        self.held -= cost;
        self.free(cost)
    }

    /// What the peer may still spend, counting credit that is on its way there.
    pub fn unspent(&self) -> u64 {
        self.size.saturating_sub(self.held + self.freed)
    }
}

/// The memory that an endpoint has for unexpected payloads.
pub(super) struct Budget {
    total: u64,
    /// The size of all windows, and the cost of the messages that have outlived theirs.
    given: u64,
}

impl Budget {
    pub fn new(total: u64) -> Self {
        Self { total, given: 0 }
    }

    fn spare(&self) -> u64 {
        self.total.saturating_sub(self.given)
    }

    /// Opens a window, and returns the first credit. Each takes a part of what is left. That part
    /// shrinks with the number of `peers`, or a few thousand idle ones would hold the whole budget.
    pub fn open(&mut self, window: &mut ReceiveWindow, peers: usize) -> u64 {
        let part = self.spare() / (256 + 4 * peers as u64);
        self.widen(window, FIRST_WINDOW.min(part))
    }

    /// Returns the credit that answers a peer which ran short. No peer gets more than an eighth,
    /// and the last quarter is only for windows of a few messages, so that bursts from some peers
    /// never leave a new one with nothing.
    pub fn extend(&mut self, window: &mut ReceiveWindow, need: u64) -> u64 {
        let is_small = window.size / 4 < need;
        let reserve = if is_small { 0 } else { self.total / 4 };
        let most = (self.total / 8)
            .saturating_sub(window.size)
            .min(self.spare().saturating_sub(reserve) / 2);
        self.widen(window, window.size.max(need).min(most))
    }

    /// Returns the credit that was freed. When the budget runs low, a large window shrinks.
    pub fn repay(&mut self, window: &mut ReceiveWindow) -> u64 {
        if self.spare() < self.total / 8 * 3 && window.size > self.total / 32 {
            let kept = window.freed.min(window.size) / 2;
            window.freed -= kept;
            self.narrow(window, kept);
        }
        self.widen(window, 0)
    }

    /// Takes back credit that the peer has no use for.
    pub fn refund(&mut self, window: &mut ReceiveWindow, amount: u64) {
        self.narrow(window, amount.min(window.unspent()));
    }

    /// Ends a window. What its messages still hold comes back through [`reclaim`](Self::reclaim).
    pub fn close(&mut self, window: &mut ReceiveWindow) {
        self.given = self.given - window.size + window.held;
        *window = ReceiveWindow::CLOSED;
    }

    pub fn reclaim(&mut self, cost: u64) {
        self.given -= cost;
    }

    fn widen(&mut self, window: &mut ReceiveWindow, more: u64) -> u64 {
        self.given += more;
        window.size += more;
        window.threshold = window.size / 4;
        more + core::mem::take(&mut window.freed)
    }

    fn narrow(&mut self, window: &mut ReceiveWindow, less: u64) {
        self.given -= less;
        window.size -= less;
        window.threshold = window.size / 4;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOTAL: u64 = 256 << 20;

    #[test]
    fn the_last_of_many_peers_can_still_send_eagerly() {
        let (mut budget, mut last) = (Budget::new(TOTAL), ReceiveWindow::CLOSED);
        for peers in 1..=100_000 {
            last = ReceiveWindow::CLOSED;
            budget.open(&mut last, peers);
        }
        budget.extend(&mut last, cost(4096));
        assert!(last.unspent() >= cost(4096));
    }

    #[test]
    fn a_new_peer_has_credit_after_any_number_of_bursts() {
        let mut budget = Budget::new(TOTAL);
        for peers in 1..=200 {
            let mut window = ReceiveWindow::CLOSED;
            assert!(budget.open(&mut window, peers) > 2 * cost(5000), "{peers}");
            while budget.extend(&mut window, cost(4096)) > 0 {}
        }
    }

    #[test]
    fn an_idle_sender_refunds_all_but_its_first_window() {
        let (mut budget, mut window) = (Budget::new(TOTAL), ReceiveWindow::CLOSED);
        let (mut credit, first) = (SendCredit::NEW, budget.open(&mut window, 1));
        credit.add(first, true, false);
        credit.add(budget.extend(&mut window, RECORD), true, false);
        assert_eq!(credit.take_idle_surplus(), None);
        budget.refund(&mut window, credit.take_idle_surplus().unwrap());
        assert_eq!((budget.given, window.unspent()), (first, first));
        assert!(credit.covers(first) && !credit.has_surplus());
    }

    #[test]
    fn early_messages_are_a_debt_that_both_sides_agree_on() {
        let (mut budget, mut window) = (Budget::new(TOTAL), ReceiveWindow::CLOSED);
        let (mut credit, mut sent) = (SendCredit::NEW, 0);
        while credit.covers_early(RECORD) {
            credit.spend(RECORD);
            assert!(window.hold(RECORD));
            sent += 1;
        }
        assert!(sent == 64 && !window.hold(RECORD));
        assert!(!window.release(RECORD));
        credit.add(budget.open(&mut window, 1), true, false);
        assert_eq!(credit.left as u64, window.unspent());
        budget.close(&mut window);
        budget.reclaim(63 * RECORD);
        assert_eq!(budget.given, 0);
    }

    /// Both sides work the cost out, so it is part of the wire format.
    #[test]
    fn golden_costs() {
        let costs = [0, 32, 33, 64, 65, 4097].map(cost);
        assert_eq!(costs, [256, 256, 320, 320, 384, 8448]);
    }
}
