//! The card's asynchronous events: its own failure, and pairs that have let go of the shared queue.

use alloc::vec::Vec;

use tagwire_core::Error;
use tagwire_core::memory::try_push;
use zerocopy::FromZeros;

use super::Verbs;
use super::abi::*;
use crate::rdma::alarm::Alarm;

/// How often to look for a stopped pair's last event. Each look is a system call, so together they
/// take milliseconds, where a card needs microseconds.
const LOOKS: usize = 20_000;
/// After so many pairs in a row without that event, none waits until the card has raised one again.
const MISSES: u8 = 3;

#[derive(Default)]
pub(super) struct Events {
    alarm: Alarm,
    /// The addresses of live pairs that have stopped, and reported every shared buffer that they took.
    drained: Vec<usize>,
    misses: u8,
}

impl Events {
    /// Takes note that `pair` is about to be destroyed.
    pub fn forget(&mut self, pair: *mut ibv_qp) {
        self.drained.retain(|it| *it != pair.addr());
    }
}

impl Verbs {
    /// Takes those that wait, and returns why the card has stopped, if it ever has.
    pub(super) fn take_events(&mut self) -> Option<Error> {
        let (calls, card) = (&self.library.functions, self.context.root.card.get());
        let Events {
            alarm,
            drained,
            misses,
        } = &mut self.events;
        alarm.check(core::iter::from_fn(|| {
            let mut event = ibv_async_event::new_zeroed();
            // SAFETY: the card is open, and only an event that it gave is acknowledged.
            unsafe {
                ((calls.ibv_get_async_event)(card, &mut event) == 0).then_some(())?;
                (calls.ibv_ack_async_event)(&mut event);
            }
            if event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED {
                // Without memory, the wait for it runs out.
                _ = try_push(drained, event.element);
                *misses = 0;
            }
            Some(event.event_type)
        }))
    }

    /// Waits until a stopped pair has reported the buffer that a message was still arriving in.
    pub(super) fn await_last_buffer(&mut self, pair: *mut ibv_qp) {
        let looks = if self.events.misses < MISSES {
            LOOKS
        } else {
            1
        };
        let has_come = (0..looks)
            .any(|_| self.take_events().is_some() || self.events.drained.contains(&pair.addr()));
        self.events.misses = self.events.misses.saturating_add((!has_come).into());
    }
}
