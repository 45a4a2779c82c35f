//! The contract with whatever moves packets, and may lose, repeat or reorder them.

use core::fmt::Display;

use crate::address::{Address, Routes};
use crate::{Descriptor, Instant, Result};

/// The smallest packet that every route must be able to carry.
pub const MIN_MTU: usize = 512;
/// The most packets that [`Carrier::send`] is given at once.
pub const MAX_BURST: usize = 64;

/// One packet: the bytes of `head`, then those of `body`. Either may be empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Packet<'a> {
    /// The first bytes.
    pub head: &'a [u8],
    /// The others.
    pub body: &'a [u8],
}

impl<'a> Packet<'a> {
    /// A packet that lies in one piece.
    #[inline]
    pub const fn whole(head: &'a [u8]) -> Self {
        Self { head, body: &[] }
    }

    /// The number of bytes.
    #[inline]
    pub const fn size(&self) -> usize {
        self.head.len() + self.body.len()
    }

    /// Copies the packet to the start of `buffer`, if it fits.
    pub fn gather<'b>(&self, buffer: &'b mut [u8]) -> Option<&'b [u8]> {
        let whole = buffer.get_mut(..self.size())?;
        let (head, body) = whole.split_at_mut(self.head.len());
        head.copy_from_slice(self.head);
        body.copy_from_slice(self.body);
        Some(whole)
    }
}

/// Bad news about a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The host answered that nothing listens there. On a route that once worked, the peer is dead.
    Gone,
    /// The route leads nowhere now. A call gives it two seconds to heal; an open link waits.
    Unreachable,
    /// A packet was too long, and [`Carrier::mtu`] now gives less.
    TooBig,
}

/// What a carrier can take in.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The longest packet that it can receive. Peers are told, and send none longer.
    pub packet: usize,
    /// How many bytes may wait for [`Carrier::receive`] before it drops some, where each packet
    /// counts as its length plus 512. Those who are sending share this as their window.
    pub queue: usize,
}

/// Takes what a carrier received.
pub trait Inbox<R> {
    /// A packet arrived, with the length that it was sent with. A reply can be sent to `from`.
    fn packet(&mut self, from: R, packet: Packet<'_>);

    /// Something sent to `route` did not arrive. News from the network could be forged, so it comes
    /// with the start of the packet that it `quotes`, and counts only if we sent that. News from
    /// our own kernel or card has `None`, and counts for every link on the route.
    fn fault(&mut self, route: R, fault: Fault, quotes: Option<&[u8]>);
}

/// Moves packets. It may lose, repeat, delay and reorder them, but does not alter them.
///
/// It knows nothing of links and is not told when one ends. Whatever it keeps for a route, such as
/// a connection, it makes on demand and may drop at any time.
pub trait Carrier: Send {
    /// One way to one peer: where to send, and over which rail. Errors show it to the user.
    type Route: Copy + Eq + Display + Send;

    /// Whether [`send_express`](Self::send_express) ever takes anything.
    const HAS_EXPRESS: bool = false;

    /// Whether a send is only a few stores, so that a short way to it is worth its code.
    const IS_MAPPED: bool = false;

    /// The name of the device in `TAGWIRE_DEVICES`.
    fn name(&self) -> &'static str;

    /// What it can take in.
    fn capacity(&self) -> Capacity;

    /// Adds what peers need in order to reach it. Called once, before `start`.
    fn advertise(&mut self, routes: &mut Routes);

    /// Tells it the address that it serves.
    fn start(&mut self, _local: &Address) -> Result<()> {
        Ok(())
    }

    /// Names the routes that may lead to `remote`, best first. Some may lead nowhere or to another
    /// endpoint. With none, the error says why.
    fn routes(&mut self, remote: &Address, found: &mut dyn FnMut(Self::Route)) -> Result<()>;

    /// The rail that a route runs on. A link is striped over one working route of each rail.
    fn rail(&self, _route: Self::Route) -> u8 {
        0
    }

    /// The longest packet for `route`, at least [`MIN_MTU`]. It is seldom asked, so it may be dear.
    fn mtu(&mut self, route: Self::Route) -> usize;

    /// Sends packets at once and in order, and returns how many it took. The others found no room,
    /// and are offered again shortly. One that cannot be sent counts as taken, and the next
    /// `receive` may report a [`Fault`]. The packets of a burst are mostly of one length.
    fn send(&mut self, route: Self::Route, packets: &[Packet<'_>]) -> usize;

    /// [`send`](Self::send) for one short packet, which a mapped carrier can do with less code.
    #[doc(hidden)]
    #[inline]
    fn send_short(&mut self, route: Self::Route, packet: Packet<'_>) -> bool {
        self.send(route, &[packet]) == 1
    }

    /// Sends all of `packets` by a quicker way, or returns false and sends none. They may overtake
    /// what `send` took before, but what it takes later does not overtake them. Whatever is lost on
    /// this way is repeated by `send`, so a link outlives its failure.
    fn send_express(&mut self, _route: Self::Route, _packets: &[Packet<'_>]) -> bool {
        false
    }

    /// Sends a packet whose purpose is to find out whether anyone is there, for a carrier that must
    /// go out of its way to hear of a [`Fault`].
    fn probe(&mut self, route: Self::Route, packet: &[u8]) {
        self.send(route, &[Packet::whole(packet)]);
    }

    /// Hands over a bounded batch of packets and faults, and returns whether there was any.
    fn receive(&mut self, inbox: &mut impl Inbox<Self::Route>) -> bool;

    /// Does what is too dear for every `receive`. It is called every few milliseconds, and first
    /// thing after each `arm`.
    fn tick(&mut self, _now: Instant) {}

    /// Prepares for sleep, and returns when it must next be polled even if nothing happens, or
    /// `None` if it has work now. Its descriptor then becomes readable on any packet or fault.
    fn arm(&mut self) -> Option<Instant>;

    /// What to sleep on. It does not change after `start`.
    fn descriptor(&self) -> Option<Descriptor> {
        None
    }
}
