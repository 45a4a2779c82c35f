//! Credit: how a receiver bounds the payloads that arrive before their receives.
//!
//! The receiver lends each peer a window out of its budget. An eager message spends from it, and
//! what it cost flows back once a receive has taken it. A sender that runs short asks; the window
//! then grows, if the budget allows. If it does not, the sender sends envelopes only, and goes on
//! asking: what other peers free does not flow to it unasked.

/// The payload that fits in the record of an unexpected message.
pub(super) const SHORT_PAYLOAD: usize = 32;
/// That record, with its share of the tables that find it.
const RECORD: u64 = 256;
const FIRST_WINDOW: u64 = 1 << 20;

/// The memory that an eager message takes if it is unexpected.
#[inline(always)]
pub(super) fn cost(len: usize) -> u64 {
    match len {
        ..=SHORT_PAYLOAD => RECORD,
        _ => RECORD + (len as u64).min(1 << 62).next_power_of_two(),
    }
}

/// What we may send to one peer.
pub(super) struct Allowance {
    pub left: u64,
    /// An answer is on its way. A new connection gets one unasked.
    asked: bool,
    /// The last credit was an answer, so there is no more to be had for now.
    answered: bool,
}

/// What to do with a message that could go eagerly.
pub(super) enum Verdict {
    Spend,
    Wait,
    EnvelopeOnly,
}

impl Allowance {
    pub const NEW: Self = Self {
        left: 0,
        asked: true,
        answered: false,
    };

    /// Also says whether to send an `Ask` now.
    pub fn judge(&mut self, cost: u64) -> (Verdict, bool) {
        let verdict = match () {
            () if self.left >= cost => return (Verdict::Spend, false),
            () if self.answered => Verdict::EnvelopeOnly,
            () => Verdict::Wait,
        };
        (verdict, !core::mem::replace(&mut self.asked, true))
    }

    /// `in_vain` says that the receiver could not meet the need that it was asked about.
    pub fn add(&mut self, amount: u64, answers: bool, in_vain: bool) {
        self.left = self.left.saturating_add(amount);
        self.asked &= !answers;
        self.answered = in_vain;
    }
}

/// One peer's share of the budget.
#[derive(Default)]
pub(super) struct Loan {
    window: u64,
    /// What the peer may still spend, counting credit that is on its way there.
    unspent: u64,
    /// What has been freed but not yet returned.
    owed: u64,
    /// What its messages in the unexpected queue cost.
    pub held: u64,
}

impl Loan {
    /// False if the peer had no right to send the message.
    #[inline(always)]
    pub fn spend(&mut self, cost: u64) -> bool {
        let allowed = self.unspent >= cost;
        self.unspent -= if allowed { cost } else { 0 };
        allowed
    }

    /// Notes that a message was taken, and returns whether it is time to repay.
    #[inline(always)]
    pub fn free(&mut self, cost: u64) -> bool {
        self.owed += cost;
        self.owed > self.window / 4
    }

    pub fn covers(&self, cost: u64) -> bool {
        self.unspent >= cost
    }
}

/// The memory that an endpoint has for unexpected payloads.
pub(super) struct Budget {
    total: u64,
    unlent: u64,
}

impl Budget {
    pub fn new(total: u64) -> Self {
        Self {
            total,
            unlent: total,
        }
    }

    /// Opens a loan, and returns the first credit. Each takes a part of what is left. That part
    /// shrinks with the number of `peers`, or a few thousand idle ones would hold the whole budget.
    pub fn lend(&mut self, loan: &mut Loan, peers: usize) -> u64 {
        let part = self.unlent / (256 + 4 * peers as u64);
        self.widen(loan, FIRST_WINDOW.min(part))
    }

    /// Returns the credit that answers a peer which ran short. No peer gets more than an eighth.
    pub fn extend(&mut self, loan: &mut Loan, need: u64) -> u64 {
        let most = (self.total / 8)
            .saturating_sub(loan.window)
            .min(self.unlent / 2);
        self.widen(loan, loan.window.max(need).min(most))
    }

    /// Returns the credit that is owed. When the budget is nearly all lent, a large window shrinks.
    pub fn repay(&mut self, loan: &mut Loan) -> u64 {
        if self.unlent < self.total / 4 && loan.window > self.unlent {
            let kept = loan.owed / 2;
            (loan.owed, loan.window) = (loan.owed - kept, loan.window - kept);
            self.unlent += kept;
        }
        self.widen(loan, 0)
    }

    /// Ends a loan. What its messages still hold comes back through [`reclaim`](Self::reclaim).
    pub fn close(&mut self, loan: &Loan) {
        self.unlent += loan.window - loan.held;
    }

    pub fn reclaim(&mut self, cost: u64) {
        self.unlent += cost;
    }

    fn widen(&mut self, loan: &mut Loan, more: u64) -> u64 {
        self.unlent -= more;
        loan.window += more;
        let credit = more + core::mem::take(&mut loan.owed);
        loan.unspent += credit;
        credit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_many_peers_can_still_send_eagerly() {
        let (mut budget, mut last) = (Budget::new(256 << 20), Loan::default());
        for peers in 1..=100_000 {
            last = Loan::default();
            budget.lend(&mut last, peers);
        }
        budget.extend(&mut last, cost(4096));
        assert!(last.covers(cost(4096)));
    }

    /// Both sides work the cost out, so it is part of the wire format.
    #[test]
    fn golden_costs() {
        let costs = [0, 32, 33, 64, 65, 4097].map(cost);
        assert_eq!(costs, [256, 256, 320, 320, 384, 8448]);
    }
}
