//! The asynchronous events of Linux that mean that nothing more will complete.

use tagwire_core::{Error, error};

/// The completion queue has failed.
pub const IBV_EVENT_CQ_ERR: u32 = 0;
/// The card has failed, or is being reset or removed.
pub const IBV_EVENT_DEVICE_FATAL: u32 = 8;

/// The first such event of a card.
#[derive(Default)]
pub struct Alarm(Option<Error>);

impl Alarm {
    /// Takes all the `events` that wait, and returns why the card has stopped, if it ever has.
    /// Trouble with a port or a pair is left to the error completions that it causes.
    pub fn check(&mut self, events: impl Iterator<Item = u32>) -> Option<Error> {
        for event in events {
            let what = match event {
                IBV_EVENT_CQ_ERR => "the RDMA card's completion queue",
                IBV_EVENT_DEVICE_FATAL => "the RDMA card",
                _ => continue,
            };
            (self.0).get_or_insert(error!(System, "{what} has failed; see the kernel's log"));
        }
        self.0.clone()
    }
}
