//! What was asked for, and what came of it.

use std::fmt;

use tagwire_core::raw::{Flags, OpId};
use tagwire_core::{Counter, Envelope, ErrorKind, Filter, Region, Tag};

use super::Pid;

/// The length of the region that a process has for each of its initiators.
pub const LANE: usize = 24 << 10;

/// Messages of different channels never meet each other's receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Channel {
    #[default]
    Tagged,
    OtherContext,
    Untagged,
}

/// A message is known by its place in the ledger, which is in its tag, above the topic, or else in
/// its immediate data.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    pub channel: Channel,
    pub topic: u8,
    pub has_data: bool,
}

impl Message {
    pub fn tag(self, number: usize) -> u64 {
        (number as u64) << 8 | u64::from(self.topic)
    }

    pub fn data(self, number: usize) -> Option<u64> {
        (self.has_data || self.channel == Channel::Untagged).then_some(number as u64)
    }

    pub fn envelope(self, number: usize) -> Envelope {
        let envelope = match self.channel {
            Channel::Tagged => Envelope::tagged(self.tag(number)),
            Channel::OtherContext => Envelope::tagged(self.tag(number)).to_context(9),
            Channel::Untagged => Envelope::untagged(),
        };
        (self.data(number)).map_or(envelope, |data| envelope.with_data(data))
    }
}

/// Which messages a receive takes. The default is any that is tagged.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wish {
    pub channel: Channel,
    pub tag: u64,
    pub mask: u64,
}

impl Wish {
    pub fn filter(self) -> Filter {
        let tagged = Filter::tagged(self.tag).ignoring(Tag::from(!self.mask));
        match self.channel {
            Channel::Tagged => tagged,
            Channel::OtherContext => tagged.in_context(9),
            Channel::Untagged => Filter::untagged(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Send(Message),
    Inject(Message),
    Active,
    Receive(Wish),
    /// A claim, and then the receive of what it found.
    Claim(Wish),
    /// A multi-receive, with its least free space.
    ReceiveMany(Wish, usize),
    Put {
        has_data: bool,
    },
    Get,
    /// Adds words.
    Add {
        fetches: bool,
    },
    /// Swaps every other bit of words, and fetches.
    Swap,
    /// Adds 1 to the word that all initiators share, and fetches.
    Count,
    Flush,
}

/// One operation.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub owner: Pid,
    /// Only a receive from any source has none.
    pub other: Option<Pid>,
    pub action: Action,
    pub len: usize,
    /// Where in its lane a one-sided operation starts.
    pub offset: usize,
    /// The error that a one-sided operation is aimed to get.
    pub mistake: Option<ErrorKind>,
    pub flags: Flags,
    pub is_vectored: bool,
    pub is_counted: bool,
    /// With [`Flags::HELD`], how far the trigger is from firing.
    pub steps_to_start: u64,
}

impl Plan {
    pub fn new(owner: Pid, other: Option<Pid>, action: Action, len: usize) -> Self {
        Self {
            owner,
            other,
            action,
            len,
            offset: 0,
            mistake: None,
            flags: Flags::empty(),
            is_vectored: false,
            is_counted: false,
            steps_to_start: 0,
        }
    }

    pub fn message(&self) -> Option<Message> {
        match self.action {
            Action::Send(message) | Action::Inject(message) => Some(message),
            _ => None,
        }
    }

    pub fn wish(&self) -> Option<Wish> {
        match self.action {
            Action::Receive(wish) | Action::Claim(wish) | Action::ReceiveMany(wish, _) => {
                Some(wish)
            }
            _ => None,
        }
    }

    pub fn uses_lane(&self) -> bool {
        use Action::{Add, Flush, Get, Put, Swap};
        matches!(self.action, Put { .. } | Get | Add { .. } | Swap | Flush)
    }

    /// Whether this is a receive that takes the message `number`, which is `sent`.
    pub fn takes(&self, number: usize, sent: &Self) -> bool {
        let (Some(wish), Some(message)) = (self.wish(), sent.message()) else {
            return false;
        };
        let has_tag = (message.tag(number) ^ wish.tag) & wish.mask == 0;
        sent.other == Some(self.owner)
            && self.other.is_none_or(|source| source == sent.owner)
            && wish.channel == message.channel
            && (has_tag || wish.channel == Channel::Untagged)
    }
}

/// Which receive took a message, and where in its buffer. An active message or a put with
/// immediate data has its own number, and the moment at which it was seen.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub by: usize,
    pub place: u64,
}

pub struct Record {
    pub plan: Plan,
    pub op: Option<OpId>,
    /// The moment at which it was posted or triggered.
    pub started: Option<u64>,
    pub outcome: Option<Result<(), ErrorKind>>,
    pub arrival: Option<Arrival>,
    /// What it reads and what it writes. Both are filled with [`SPENT`] when it ends.
    pub source: Vec<u8>,
    pub sink: Vec<u8>,
    /// What a get or an atomic brought back.
    pub fetched: Vec<u8>,
}

impl Record {
    pub fn has_succeeded(&self) -> bool {
        self.outcome == Some(Ok(()))
    }

    /// Whether its caller was told that it is complete. A copied send is, as soon as it is posted.
    pub fn is_promised(&self) -> bool {
        let flags = self.plan.flags;
        let is_copied = flags.contains(Flags::COPY)
            && !flags.intersects(Flags::HELD | Flags::SYNC | Flags::DELIVERED);
        self.has_succeeded() || is_copied && self.plan.message().is_some() && self.op.is_some()
    }

    pub fn is_cancelled(&self) -> bool {
        self.outcome == Some(Err(ErrorKind::Cancelled))
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plan, started, outcome) = (self.plan, self.started, self.outcome);
        write!(f, "{plan:?}, started at {started:?}, ended as {outcome:?}")
    }
}

/// What is in a buffer that the engine has no business with.
pub const SPENT: u8 = 0xdd;

/// The bytes that the operation `number` sends.
pub fn payload(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (at, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        let place = (number as u64 + 1) << 32 | at as u64;
        *word = (place.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(24)).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

/// A region that one initiator has to itself, so that its contents follow from the ledger.
pub struct Lane {
    pub region: Region,
    pub writes: Counter,
    pub is_revoked: bool,
    /// What it held when its revocation was complete.
    pub frozen: Option<Vec<u8>>,
}

impl Lane {
    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; LANE];
        self.region.read(0, &mut bytes[..]).unwrap();
        bytes
    }
}
