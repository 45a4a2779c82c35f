//! What connecting and accepting share, the control messages of an open link, and its end.

use tagwire_core::device::{Link, Peer, Sink};
use tagwire_core::handshake::Greeting;
use tagwire_core::memory::{SharedMemory, try_box};
use tagwire_core::{Address, Error, ErrorKind, Result};

use super::accept::ACCEPTS_PER_TICK;
use super::direct::Reach;
use super::fabric::Fabric;
use super::link::{Inbound, Open, Outbound, State, Terms};
use super::rings::deliver_all;
use super::segment::{Segment, Size};
use super::{Shm, open_link};
use tagwire_core::link::LinkSet;

/// More than a socket can hold, so only a peer that keeps sending meets it.
pub const MESSAGES_PER_TURN: usize = 1 << 16;
const CLOSED: Error = Error::new(ErrorKind::Closed, "the peer closed its link to us");

impl<F: Fabric> Shm<F> {
    fn sets(&mut self) -> [&mut LinkSet; 5] {
        [
            &mut self.copying,
            &mut self.full,
            &mut self.unsent,
            &mut self.accepting,
            &mut self.accepted,
        ]
    }

    /// Makes sure that the next `new_link` succeeds. No link is made unless that holds after it,
    /// so even without memory a request can be read and refused.
    pub(super) fn reserve_link(&mut self) -> Result<()> {
        let highest = self.links.reserve()?;
        for set in self.sets() {
            set.reserve(highest)?;
        }
        self.rings.reserve(highest)
    }

    /// A number for a new link, in no state yet.
    pub(super) fn new_link(&mut self, peer: Option<Peer>) -> Result<Link> {
        self.reserve_link()?;
        self.links.insert(peer, State::Ended)
    }

    pub(super) fn take_state(&mut self, link: Link) -> State<F> {
        core::mem::replace(&mut self.links[link], State::Ended)
    }

    /// A system that refuses the ring which the budget allows may still grant the smallest.
    pub(super) fn new_inbound(&mut self, socket: &F::Line) -> Result<Inbound<F>> {
        self.reserve_link()?;
        self.inbound_within(Size::MOST, socket)
            .or_else(|_| self.inbound_within(Size::LEAST, socket))
    }

    fn inbound_within(&mut self, most: Size, socket: &F::Line) -> Result<Inbound<F>> {
        let size = self.budget.take(most)?;
        let mut make = || {
            let segment = Segment::new(self.fabric.allocate(size.footprint())?, size)?;
            let copies = F::TRUSTS_PEERS && self.single_copy && self.fabric.can_copy(socket);
            Inbound::new(segment, copies.then_some(&*self.platform))
        };
        make().inspect_err(|_| self.budget.give_back(size))
    }

    pub(super) fn terms(&self, link: Link, inbound: &Inbound<F>) -> u64 {
        let terms = Terms {
            link,
            size: inbound.segment.size,
            extended: true,
            generation: self.generation,
        };
        terms.pack()
    }

    /// Tries to send the greeting that `link` owes, and leaves it in `unsent` if that must wait.
    pub(super) fn send_greeting(&mut self, link: Link) -> Result<()> {
        let mut state = self.take_state(link);
        let sent = match &mut state {
            State::Connecting(to) => self.send_request(link, to),
            State::Open(open) => self.send_accept(link, open),
            State::Accepting(_) | State::Ended => Ok(true),
        };
        self.links[link] = state;
        match sent {
            Ok(false) => self.unsent.insert(link),
            _ => self.unsent.remove(link),
        }
        sent.map(drop)
    }

    pub(super) fn send_with_memory(
        &mut self,
        socket: &F::Line,
        greeting: &Greeting,
        inbound: &mut Inbound<F>,
    ) -> Result<bool> {
        let memory = &mut inbound.segment.memory;
        let handles = [self.doorbell_memory.handle(), memory.handle()];
        let sent = self.fabric.post(socket, Some(greeting), &handles)?;
        inbound.is_lent = sent && self.fabric.is_lent(socket);
        if sent && !inbound.is_lent {
            self.fabric.posted(memory);
        }
        Ok(sent)
    }

    #[allow(unsafe_code)]
    pub(super) fn open(
        &mut self,
        link: Link,
        peer: (Peer, Address),
        socket: F::Line,
        inbound: Inbound<F>,
        outbound: Outbound<F>,
    ) -> &mut Open<F> {
        // SAFETY: `release` closes the rings before it drops the link, and so does our own drop.
        let (mut open, rings) = unsafe { Open::new(peer, socket, inbound, outbound) };
        if let Some((direct, socket)) = open.direct() {
            direct.probe(&mut Reach {
                fabric: &mut self.fabric,
                socket,
                platform: &*self.platform,
            });
        }
        self.links[link] = State::Open(open);
        self.rings.open(link, rings);
        open_link(&mut self.links, link).expect("it was just opened")
    }

    /// Reads control messages, accepts connections and repeats the greetings that found no room.
    pub(super) fn serve_sockets(&mut self, sink: &mut dyn Sink) {
        let mut ready = heapless::Vec::new();
        let has_connections = self.fabric.news(&mut ready);
        for &link in &ready {
            self.read_answer(link, sink);
            self.read_control(link, sink);
        }
        for link in ready {
            self.read_request(link, sink);
        }
        if has_connections {
            self.accept_connections(ACCEPTS_PER_TICK, sink);
        }
        self.open_accepted(sink);
        for at in (0..self.unsent.len()).rev() {
            let link = self.unsent[at];
            if let Err(error) = self.send_greeting(link) {
                self.lose(link, error, sink);
            }
        }
    }

    /// Acts on the control messages of an open link, and on its end.
    pub(super) fn read_control(&mut self, link: Link, sink: &mut dyn Sink) {
        if let Err(error) = self.take_messages(link, sink) {
            self.lose(link, error, sink);
        }
    }

    /// Hands over early frames and windows. Without a window, the endpoint uses the stream.
    fn take_messages(&mut self, link: Link, sink: &mut dyn Sink) -> Result<()> {
        let Some(open) = open_link(&mut self.links, link) else {
            return Ok(());
        };
        for _ in 0..MESSAGES_PER_TURN {
            let mut early = |frame: &[u8]| sink.early(&open.remote, frame);
            let Some(message) = self.fabric.collect_with_frames(&open.socket, &mut early)? else {
                break;
            };
            if let Some(windows) = message.enclosed.ok().filter(|_| F::HAS_WINDOWS) {
                for memory in windows.into_iter().flat_map(try_box) {
                    sink.mapped(open.peer, memory);
                }
            }
        }
        Ok(())
    }

    /// Delivers what the peer has sent, then reports the end of the link.
    pub(super) fn lose(&mut self, link: Link, error: Error, sink: &mut dyn Sink) {
        let _ended = self.take_messages(link, sink);
        if let Some(rings) = self.rings.get(link) {
            deliver_all::<F>(&mut rings.reader, rings.peer, sink);
        }
        let open = open_link(&mut self.links, link).filter(|_| error.kind() == ErrorKind::PeerLost);
        let error = match open {
            Some(open) if open.outbound.segment.is_closed() => CLOSED,
            _ => error,
        };
        self.report_lost(link, error, sink);
    }

    /// Reports the end of a link, which the endpoint then disconnects.
    pub(super) fn report_lost(&mut self, link: Link, error: Error, sink: &mut dyn Sink) {
        self.forget(link);
        if !self.links.lose(link, error, sink) {
            self.end(link);
        } else if !matches!(self.links[link], State::Open(_)) {
            self.release(link);
        }
    }

    fn forget(&mut self, link: Link) {
        self.rings.close(link);
        for set in self.sets() {
            set.remove(link);
        }
    }

    /// Frees all that a link holds but its number.
    fn release(&mut self, link: Link) {
        self.forget(link);
        let (socket, inbound) = match self.take_state(link) {
            State::Open(mut open) => {
                if let Some((direct, socket)) = open.direct() {
                    direct.end(&mut Reach {
                        fabric: &mut self.fabric,
                        socket,
                        platform: &*self.platform,
                    });
                }
                self.generation = self.generation.wrapping_add(1).max(1);
                (Some(open.socket), Some(open.inbound))
            }
            State::Connecting(to) => (to.socket, to.inbound),
            State::Accepting(socket) => (Some(socket), None),
            State::Ended => (None, None),
        };
        if let Some(socket) = socket {
            self.fabric.hang_up(socket);
        }
        if let Some(inbound) = inbound {
            self.budget.give_back(inbound.segment.size);
        }
    }

    pub(super) fn end(&mut self, link: Link) {
        if self.links.get(link).is_some() {
            self.release(link);
            self.links.remove(link);
        }
    }
}
