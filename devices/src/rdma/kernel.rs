//! Connecting queue pairs through a kernel that does not let us set their destinations.

use tagwire_core::address::Routes;
use tagwire_core::handshake::Refusal;
use tagwire_core::{Address, Descriptor, Error, Instant, Result, error};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Adapter, Connector, Event};

/// The number of bytes that a kernel carries with a call.
pub const PRIVATE_LEN: usize = 64;

/// News from a [`Switchboard`]. Pairs are named by their numbers.
#[derive(Debug)]
pub enum Signal {
    /// Someone calls, with these bytes. `accept` or `reject` follows before any other call.
    Request(u64, [u8; PRIVATE_LEN]),
    /// The pair, of either side, may send.
    Established(u32),
    /// The callee rejected the call of this pair.
    Rejected(u32),
    /// The call failed in any other way, or the other side has hung up.
    Ended(u32, Error),
}

/// A kernel's connection manager. No method waits for the peer or the subnet manager. If the
/// adapter has a descriptor, a signal makes it readable too.
pub trait Switchboard {
    /// Adds what peers need in order to call.
    fn advertise(&mut self, routes: &mut Routes);

    /// Starts to take calls for `local`, whose id tells it from the port's other endpoints.
    fn listen(&mut self, local: &Address) -> Result<()>;

    /// Starts to connect a new pair to the endpoint at `remote`.
    fn dial(&mut self, pair: u32, remote: &Address, private: &[u8; PRIVATE_LEN]) -> Result<()>;

    /// Connects a new pair to a caller. After an error the call is over.
    fn accept(&mut self, request: u64, pair: u32) -> Result<()>;

    /// Turns a caller down.
    fn reject(&mut self, request: u64);

    /// Ends the call or connection of a pair, if it has one. The pair is destroyed next.
    fn hang_up(&mut self, pair: u32);

    /// The next news. It is asked every few milliseconds.
    fn next_signal(&mut self) -> Option<Signal>;
}

/// What a caller shows in order to get a queue pair. It keeps outsiders from using ours up; the
/// greetings that follow keep out whoever recorded it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Knock {
    purpose: [u8; 8],
    callee: U64,
    signature: [u8; 16],
    unused: [u8; 32],
}

impl Knock {
    const SIGNED_LEN: usize = core::mem::offset_of!(Self, signature);

    fn for_callee(callee: &Address) -> Self {
        let mut knock = Self {
            purpose: *b"tagwknok",
            callee: callee.id().into(),
            signature: [0; 16],
            unused: [0; 32],
        };
        knock.signature = callee.secret().sign(&knock.as_bytes()[..Self::SIGNED_LEN]);
        knock
    }

    fn admits_to(&self, local: &Address) -> bool {
        let expected = Self::for_callee(local);
        (local.secret()).signed(&expected.as_bytes()[..Self::SIGNED_LEN], &self.signature)
    }
}

/// The [`Connector`] of an adapter that is a [`Switchboard`].
#[derive(Default)]
pub struct KernelConnector {
    local: Option<Address>,
    /// Whether the switchboard may have signals left.
    busy: bool,
}

impl<A: Adapter + Switchboard> Connector<A> for KernelConnector {
    fn advertise(&mut self, adapter: &mut A, routes: &mut Routes) {
        adapter.advertise(routes);
    }

    fn start(&mut self, adapter: &mut A, local: &Address) -> Result<()> {
        self.local = Some(*local);
        adapter.listen(local)
    }

    fn dial(&mut self, adapter: &mut A, _: Instant, pair: u32, remote: &Address) -> Result<()> {
        let private = zerocopy::transmute!(Knock::for_callee(remote));
        adapter.dial(pair, remote, &private)
    }

    fn accept(&mut self, adapter: &mut A, _: Instant, call: u64, pair: u32) -> Result<()> {
        adapter.accept(call, pair)
    }

    fn refuse(&mut self, adapter: &mut A, _: Instant, call: u64, _: Refusal) {
        adapter.reject(call);
    }

    fn hang_up(&mut self, adapter: &mut A, _: Instant, pair: u32) {
        adapter.hang_up(pair);
    }

    fn next_event(&mut self, adapter: &mut A, _: Instant) -> Option<Event> {
        let signal = adapter.next_signal();
        self.busy = signal.is_some();
        Some(match signal? {
            Signal::Request(call, private) => {
                let knock: Knock = zerocopy::transmute!(private);
                if !self.local.is_some_and(|local| knock.admits_to(&local)) {
                    adapter.reject(call);
                    return None;
                }
                Event::Called(call)
            }
            Signal::Established(pair) => Event::Connected(pair),
            Signal::Rejected(pair) => Event::Ended(
                pair,
                error!(
                    Refused,
                    "the peer has another job key or secret, or no queue pair to spare"
                ),
            ),
            Signal::Ended(pair, error) => Event::Ended(pair, error),
        })
    }

    fn arm(&mut self) -> Option<Instant> {
        (!self.busy).then_some(Instant::NEVER)
    }

    fn descriptor(&self, adapter: &A) -> Option<Descriptor> {
        adapter.descriptor()
    }
}
