//! Whether long messages dominate what arrives.
//!
//! In generic mode Linux copies each packet once more for the sake of any program, and long
//! messages gain nothing from the rings. So the program is better off the interface while they come.

/// A poll that brings more has found a long message.
const LONG: usize = 8 << 10;
/// Copying so many bytes takes about the time that the rings save a short message.
const SHORT_WEIGHT: usize = 32 << 10;
/// So much repays attaching or detaching the program many times over.
const TURNING_POINT: usize = 32 << 20;

#[derive(Default)]
pub struct Bulk {
    /// Long messages add to it and short ones take from it, between zero and the turning point.
    balance: usize,
    dominates: bool,
}

impl Bulk {
    /// Counts what one poll has brought.
    #[inline]
    pub fn count(&mut self, bytes: usize) {
        self.balance = match bytes {
            ..=LONG => self.balance.saturating_sub(SHORT_WEIGHT),
            _ => TURNING_POINT.min(self.balance + bytes),
        };
        self.dominates = self.balance == TURNING_POINT || (self.dominates && self.balance > 0);
    }

    pub fn dominates(&self) -> bool {
        self.dominates
    }
}
