//! The state of an engine at one moment, as plain data of a fixed size.
//!
//! Taking one allocates nothing, and another process can read it where it lies. It holds no
//! payload, no immediate data and no secret.

use core::fmt::{self, Write};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::ops::Deref;

use zerocopy::FromZeros;

use crate::address::RouteKind;
use crate::envelope::{Class, Key};
use crate::{Address, Filter, Tag, Tally};

/// What an engine is connected to, what it waits for, and what waits for it.
#[derive(FromZeros)]
#[repr(C)]
pub struct Snapshot {
    /// When it was taken, on the platform's clock.
    pub taken_at: u64,
    /// The engine's devices, divided by commas.
    pub devices: Text<79>,
    /// The pending operations: first receives, then the others.
    pub waits: List<Wait, 64>,
    /// The oldest messages that no receive has matched.
    pub unmatched: List<Message, 32>,
    /// The peers that are or were in use: first those in trouble.
    pub links: List<LinkRow, 64>,
}

/// The first `N` of any number of items.
#[derive(FromZeros)]
#[repr(C)]
pub struct List<T, const N: usize> {
    /// How many there are in all.
    pub total: u64,
    len: u64,
    items: [T; N],
}

impl<T, const N: usize> List<T, N> {
    pub(crate) fn clear(&mut self) {
        (self.total, self.len) = (0, 0);
    }

    /// Adds items while there is room. They do not count towards the total.
    pub(crate) fn extend(&mut self, items: impl IntoIterator<Item = T>) {
        for (place, item) in self.items.iter_mut().skip(self.len as usize).zip(items) {
            *place = item;
            self.len += 1;
        }
    }

    /// How many items there was no room for.
    pub fn left_out(&self) -> u64 {
        self.total.saturating_sub(self.len)
    }
}

impl<T, const N: usize> Deref for List<T, N> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.len.min(N as u64) as usize]
    }
}

/// Up to `N` bytes of text, where `N` is below 256.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Text<const N: usize> {
    len: u8,
    bytes: [u8; N],
}

impl<const N: usize> Text<N> {
    /// As much of `text` as fits.
    pub fn of(text: impl fmt::Display) -> Self {
        let mut this = Self::new_zeroed();
        _ = write!(this, "{text}");
        this
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = &mut self.bytes[self.len.into()..];
        let len = text.floor_char_boundary(room.len());
        room[..len].copy_from_slice(&text.as_bytes()[..len]);
        self.len += len as u8;
        (len == text.len()).then_some(()).ok_or(fmt::Error)
    }
}

impl<const N: usize> Deref for Text<N> {
    type Target = str;

    fn deref(&self) -> &str {
        let bytes = self.bytes.get(..self.len.into()).unwrap_or_default();
        str::from_utf8(bytes).unwrap_or_default()
    }
}

/// An endpoint, without its secret.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Party {
    /// Its [id](Address::id).
    pub id: u64,
    /// Its [host](Address::host).
    pub host: u32,
    /// One more than the caller's number for it, or 0.
    number: u32,
    ip: [u8; 16],
}

impl Party {
    /// The source of a receive that names none.
    pub const ANYONE: Self = Self {
        id: 0,
        host: 0,
        number: 0,
        ip: [0; 16],
    };

    pub(crate) fn new(address: &Address, number: Option<u32>) -> Self {
        let mapped =
            |bytes| Some(Ipv4Addr::from(<[u8; 4]>::try_from(bytes).ok()?).to_ipv6_mapped());
        let octets = |bytes: &[u8]| bytes.try_into().ok();
        let mut ips = address.routes().of(RouteKind::IP);
        let ip = ips.find_map(|it| mapped(it).map(|ip| ip.octets()).or(octets(it)));
        Self {
            id: address.id(),
            host: address.host(),
            number: number.map_or(0, |number| number.wrapping_add(1)),
            ip: ip.unwrap_or_default(),
        }
    }

    /// Whether it is [`ANYONE`](Self::ANYONE).
    pub fn is_anyone(&self) -> bool {
        self.id == 0
    }

    /// The caller's number for it, such as its rank.
    pub fn number(&self) -> Option<u32> {
        self.number.checked_sub(1)
    }

    /// Its first IP address.
    pub fn ip(&self) -> Option<IpAddr> {
        (self.ip != [0; 16]).then(|| Ipv6Addr::from(self.ip).to_canonical())
    }
}

/// What a message is matched by, or what a receive asks for.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
#[repr(C)]
pub struct Label {
    low: [u64; 2],
    high: [u32; 2],
    /// The receive context.
    pub context: u16,
    /// The kind of message.
    pub class: Class,
}

impl Label {
    pub(crate) fn new(Filter { key, mask }: Filter) -> Self {
        let ignored = Key(!mask).tag();
        Self {
            low: [key.tag().low(), ignored.low()],
            high: [key.tag().high(), ignored.high()],
            context: key.context(),
            class: key.class(),
        }
    }

    /// The tag.
    pub fn tag(&self) -> Tag {
        Tag::wide(self.low[0], self.high[0])
    }

    /// The bits of the tag that a receive does not compare.
    pub fn ignored(&self) -> Tag {
        Tag::wide(self.low[1], self.high[1])
    }
}

/// What a pending operation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Action {
    Receive,
    /// A buffer for many messages, which a program may well keep posted for ever.
    MultiReceive,
    /// The last probe, if it found nothing and no message has come since.
    Probe,
    Send,
    Put,
    Get,
    Atomic,
    Flush,
    /// A dial for which no operation waits.
    Connect,
}

/// What a pending operation needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum Step {
    /// Its trigger.
    Trigger,
    /// A message that matches it.
    Message,
    /// The rest of the message that it has matched.
    Payload,
    /// An open link.
    Link,
    /// Credit, or room on the link.
    Room,
    /// A receive at the peer.
    Match,
    /// The peer's results or verdict.
    Answer,
}

/// A pending operation.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Wait {
    /// Tells it from every other.
    pub id: u64,
    /// When the first snapshot that listed it was taken.
    pub since: u64,
    /// How many bytes it sends or has room for.
    pub len: u64,
    /// The other side.
    pub peer: Party,
    /// What it sends or asks for.
    pub label: Label,
    /// What it is.
    pub action: Action,
    /// What it needs next.
    pub step: Step,
}

/// A message that no receive has matched.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Message {
    /// Its sender.
    pub source: Party,
    /// What it is matched by.
    pub label: Label,
    /// Its length.
    pub len: u64,
    /// Its payload is still with the sender, whose send has therefore not ended.
    pub is_offered: bool,
}

/// How it stands with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum LinkPhase {
    /// The link is open.
    Open,
    /// We have called, and have no answer yet.
    Dialing,
    /// The peer has closed its endpoint.
    Closed,
    /// The link broke, or could not be made.
    Failed,
}

/// A peer that is or was in use.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct LinkRow {
    /// Who it is.
    pub peer: Party,
    /// The messages to it.
    pub sent: Tally,
    /// The messages from it.
    pub received: Tally,
    /// How it stands.
    pub phase: LinkPhase,
    /// The device of the link, or those that are dialling.
    pub device: Text<22>,
    /// Why it failed, or what the devices have said that could not reach it.
    pub cause: Text<231>,
}
