//! How a transfer is posted, whatever its kind: its flags, its completion and its trigger.

use std::cell::Cell;

use tagwire::raw::{OpId, Post};

use crate::abi::*;
use crate::completion::counter::Counter;
use crate::deferred::Ticket;
use crate::endpoint::posting::{Posting, Side, engine_flags};
use crate::endpoint::state::Endpoint;
use crate::info::limits::{INJECT_SIZE, TRANSMIT_FLAGS};
use crate::port::state::Port;

/// Where the flags of a transfer come from.
#[derive(Clone, Copy)]
pub enum Mode<'a> {
    /// The call takes none, so the endpoint's apply.
    Defaults,
    /// One of the `fi_inject` calls, which never leave an entry unless they fail.
    Inject,
    Flags(u64),
    /// Deferred work, which leaves an entry only if its flags ask for one.
    Deferred(u64, &'a Deferral),
}

pub struct Deferral {
    pub ticket: Ticket,
    /// Counts the transfer, in place of the endpoint's counter.
    pub completion: Option<tagwire::Counter>,
    /// Set once the engine has it.
    pub posted: Cell<Option<(OpId, Post)>>,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub endpoint: &'a Endpoint,
    pub mode: Mode<'a>,
    pub context: Context,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(endpoint: &'a Endpoint, context: Context) -> Self {
        let mode = Mode::Defaults;
        Self {
            endpoint,
            mode,
            context,
        }
    }

    #[inline(always)]
    pub fn with_flags(endpoint: &'a Endpoint, context: Context, flags: u64) -> Self {
        Self {
            mode: Mode::Flags(flags),
            ..Self::new(endpoint, context)
        }
    }

    /// An inject of `len` bytes.
    #[inline(always)]
    pub fn inject(endpoint: &'a Endpoint, len: usize) -> Result<Self> {
        if len > INJECT_SIZE {
            return Err(too_long(len));
        }
        Ok(Self {
            mode: Mode::Inject,
            ..Self::new(endpoint, Context::NONE)
        })
    }

    /// The flags that came with the call.
    #[inline(always)]
    pub fn given_flags(self) -> u64 {
        match self.mode {
            Mode::Flags(flags) | Mode::Deferred(flags, _) => flags,
            Mode::Defaults | Mode::Inject => 0,
        }
    }

    /// The immediate data of a call that takes flags.
    #[inline(always)]
    pub fn data(self, data: u64) -> Option<u64> {
        (self.given_flags() & FI_REMOTE_CQ_DATA != 0).then_some(data)
    }

    /// The flags that apply.
    #[inline(always)]
    pub fn flags(self, side: &Side) -> u64 {
        match self.mode {
            Mode::Defaults => side.defaults,
            Mode::Inject => FI_INJECT,
            Mode::Flags(flags) => flags | side.reports.implied,
            Mode::Deferred(flags, _) => flags | FI_TRIGGER,
        }
    }

    /// [`submit`](Self::submit), for the side that transmits.
    #[inline(always)]
    pub fn transmit(
        self,
        label: u64,
        start: impl FnOnce(&mut Port, &Posting, Post) -> Result<Option<OpId>>,
    ) -> Result {
        only(self.given_flags(), TRANSMIT_FLAGS)?;
        self.endpoint.with_port(|port, posting| {
            self.submit(port, &posting.transmit, label as u16, |port, post| {
                start(port, posting, post)
            })
        })
    }

    /// Has `start` post the operation, and says when it begins if it is triggered. `label` has the
    /// flags of its completion.
    #[inline(always)]
    pub fn submit(
        self,
        port: &mut Port,
        side: &Side,
        label: u16,
        start: impl FnOnce(&mut Port, Post) -> Result<Option<OpId>>,
    ) -> Result {
        let flags = self.flags(side);
        let mut post = side.reports.post(label, engine_flags(flags), self.context);
        let mut trigger = None;
        if flags & FI_TRIGGER != 0 {
            let (counts, threshold) = self.trigger()?;
            trigger = Some((port.engine.attach(&counts)?, threshold));
        }
        if let Mode::Deferred(_, deferral) = self.mode {
            let completion = deferral.completion.as_ref();
            post.counter = completion
                .map(|counts| port.engine.attach(counts))
                .transpose()?;
        }
        let Some(operation) = start(port, post)? else {
            return Ok(());
        };
        port.cancellable.note(post, operation);
        if let Some((counter, threshold)) = trigger {
            port.engine.start_when(operation, counter, threshold)?;
        }
        if let Mode::Deferred(_, deferral) = self.mode {
            deferral.posted.set(Some((operation, post)));
        }
        Ok(())
    }

    #[cold]
    fn trigger(self) -> Result<(tagwire::Counter, u64)> {
        if let Mode::Deferred(_, Deferral { ticket, .. }) = self.mode {
            return Ok((ticket.trigger.clone(), ticket.threshold));
        }
        let context: TriggeredContext = self.context.pointee().read()?;
        if context.event_type != FI_TRIGGER_THRESHOLD {
            return Err(refuse!(
                FI_ENOSYS,
                "the only trigger is a counter's threshold"
            ));
        }
        let TriggerThreshold { cntr, threshold } = context.trigger.0;
        let counts = cntr.expect::<Counter>()?.counts_for_domain().clone();
        Ok((counts, threshold as u64))
    }
}

#[cold]
pub fn too_long(len: usize) -> Errno {
    refuse!(
        FI_EMSGSIZE,
        "an inject has at most {INJECT_SIZE} bytes, not {len}"
    )
}

/// The argument of the calls that take flags, tagged or not.
#[derive(Clone, Copy)]
pub struct Message {
    pub pieces: Array<IoVec>,
    pub count: usize,
    pub address: FiAddr,
    /// The tag, and the bits of it that a receive ignores.
    pub tag: Option<(u64, u64)>,
    pub context: Context,
    pub data: u64,
}

impl From<Msg> for Message {
    #[inline(always)]
    fn from(message: Msg) -> Self {
        Self {
            pieces: message.msg_iov,
            count: message.iov_count,
            address: message.addr,
            tag: None,
            context: message.context,
            data: message.data,
        }
    }
}

impl From<MsgTagged> for Message {
    #[inline(always)]
    fn from(message: MsgTagged) -> Self {
        Self {
            pieces: message.msg_iov,
            count: message.iov_count,
            address: message.addr,
            tag: Some((message.tag, message.ignore)),
            context: message.context,
            data: message.data,
        }
    }
}

/// The flag that says in a completion whether its message was tagged.
#[inline(always)]
pub fn kind_of<T>(tag: Option<T>) -> u64 {
    if tag.is_some() { FI_TAGGED } else { FI_MSG }
}
