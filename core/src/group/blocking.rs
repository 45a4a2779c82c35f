//! The port of blocking calls, which sends from the caller's buffers and receives into them.

use alloc::vec::Vec;
use core::future::ready;
use core::pin::pin;
use core::task::{Context, Poll, Waker};
use core::time::Duration;

use super::channel::{Channel, Incoming, Outgoing, Port, WINDOW};
use crate::device::{Device, MAX_INJECT};
use crate::engine::Flags;
use crate::memory::try_push;
use crate::{Endpoint, Op, Result, Scope};

/// How long a member that leaves a group stays for its notices to go out, in case it then computes.
/// One that needs a link to a member that computes goes out with later progress.
const NOTICE_TIME: Duration = Duration::from_millis(100);

/// Runs a call whose port is an [`Endpoint`].
#[inline(always)]
pub(super) fn run<R>(call: impl Future<Output = R>) -> R {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a blocking step is over when it returns"),
    }
}

impl<F: Device> Port for Endpoint<F> {
    type Device = F;

    fn with<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> R {
        action(self)
    }

    fn post(&mut self, sends: impl Iterator<Item = Op<Vec<u8>>>) {
        let mut requests = Vec::new();
        // A request that is dropped goes on, so no failure here matters.
        for request in sends.filter_map(|send| self.start(send).ok()) {
            let _ = try_push(&mut requests, request);
        }
        let _ = self.wait_until(Some(NOTICE_TIME), |endpoint| {
            requests.retain(|request| !endpoint.is_done(request));
            requests.is_empty()
        });
    }

    #[inline(always)]
    fn step(
        &mut self,
        channel: &mut Channel,
        sends: &[Outgoing<'_>],
        receives: &mut [Incoming<'_>],
    ) -> impl Future<Output = Result<()>> {
        ready(step(self, channel, sends, receives))
    }
}

/// Short messages need no record on either side, if they can leave at once.
#[inline(never)]
fn step<F: Device>(
    endpoint: &mut Endpoint<F>,
    channel: &mut Channel,
    mut sends: &[Outgoing<'_>],
    mut receives: &mut [Incoming<'_>],
) -> Result<()> {
    while let [Outgoing { to, bytes }, rest @ ..] = sends
        && bytes.len() <= MAX_INJECT
        && let Ok(true) = endpoint.inject(channel.peers[*to], channel.envelope, *bytes)
    {
        sends = rest;
    }
    while sends.is_empty()
        && receives
            .first()
            .is_none_or(|it| it.bytes.len() <= MAX_INJECT)
    {
        let Some(Incoming { from, bytes }) = receives.split_off_first_mut() else {
            return Ok(());
        };
        let outcome = endpoint.recv(channel.peers[*from], channel.filter(), *bytes);
        channel.check_receive(endpoint, (*from, bytes.len()), outcome)?;
    }
    let crossing = sends.iter().filter(|_| !receives.is_empty());
    let longest = crossing.map(|it| it.bytes.len()).max().unwrap_or(0);
    endpoint.exchange_scope(longest, |scope, flags| {
        // A scope that fails would disconnect a member that is only late.
        overlap(scope, channel, (sends, flags), receives).inspect_err(|_| scope.cancel_and_wait())
    })
}

#[inline(never)]
fn overlap<'env, F: Device>(
    scope: &mut Scope<'_, 'env, F>,
    channel: &mut Channel,
    (sends, flags): (&[Outgoing<'env>], Flags),
    receives: &'env mut [Incoming<'_>],
) -> Result<()> {
    const FITS: &str = "a step fits a window";
    let mut sending = heapless::Vec::<_, WINDOW>::new();
    let mut receiving = heapless::Vec::<_, WINDOW>::new();
    for Outgoing { to, bytes } in sends {
        let send = scope.start(Op::send(channel.peers[*to], channel.envelope, *bytes).with(flags));
        let send = send.map_err(|error| channel.lose(scope.endpoint(), *to, error))?;
        sending.push((*to, send)).expect(FITS);
    }
    for Incoming { from, bytes } in receives {
        let expected = (*from, bytes.len());
        let receive = scope.recv(channel.peers[*from], channel.filter(), *bytes);
        let receive = receive.map_err(|error| channel.lose(scope.endpoint(), *from, error))?;
        receiving.push((expected, receive)).expect(FITS);
    }
    for (expected, receive) in receiving.drain(..) {
        let outcome = scope.wait(receive).map(|(status, _)| status);
        channel.check_receive(scope.endpoint(), expected, outcome)?;
    }
    for (to, send) in sending.drain(..) {
        let outcome = scope.wait(send);
        outcome.map_err(|error| channel.lose(scope.endpoint(), to, error))?;
    }
    Ok(())
}
