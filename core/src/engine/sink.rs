//! What devices deliver.

use alloc::boxed::Box;
use core::mem::MaybeUninit;

use super::link::{Path, Purpose};
use super::receives::Delivery;
use super::state::State;
use super::transfers::{Copied, split_copy_ticket};
use crate::device::{Flow, Link, Sink};
use crate::handshake::Refusal;
use crate::memory::{HAS_ROOM_FOR_CODE, SharedMemory, Span};
use crate::wire::first_message;
use crate::{Address, Error, Peer, Result, error};

impl Sink for State {
    fn accept(&mut self, link: Link, remote: &Address) -> Result<Peer, Refusal> {
        self.on_incoming(self.delivering_path(link), remote)
    }

    fn connected(&mut self, peer: Peer, link: Link) {
        self.on_connected(peer, self.delivering_path(link));
    }

    fn lost(&mut self, peer: Peer, link: Link, error: Error) {
        self.on_lost(peer, self.delivering_path(link), error);
    }

    /// One whole eager frame, which is what nearly every small message arrives as, goes straight to
    /// its receive or into the unexpected queue.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn receive(&mut self, peer: Peer, bytes: &[u8]) -> Flow {
        self.local.has_news = true;
        let tables = &mut self.tables;
        if let Some(rx) = self.peers.get_mut(peer).map(|it| &mut it.rx)
            && HAS_ROOM_FOR_CODE
            && rx.expects_frame()
            && let Some((envelope, payload, [])) = first_message(bytes)
        {
            let from = (peer, envelope);
            match tables
                .receives
                .deliver(rx.posted(), from, payload, &mut tables.completions)
            {
                Delivery::Done { was_last } => {
                    if rx.note_matched(payload.len()) {
                        self.repay(peer);
                    }
                    return if was_last { Flow::Enough } else { Flow::More };
                }
                Delivery::Unexpected => {
                    if let Err(error) = rx.keep(envelope, payload, tables) {
                        self.fail(peer, error);
                    }
                    return Flow::More;
                }
                Delivery::Unusual => {}
            }
        }
        self.read(peer, bytes)
    }

    fn receive_in_place(&mut self, peer: Peer, fill: &mut dyn FnMut(Span) -> usize) -> bool {
        let Some(connection) = self.peers.get_mut(peer) else {
            return false;
        };
        let filled = connection
            .rx
            .read_in_place(fill, &mut connection.tx, &mut self.tables);
        let has_read = filled != Ok(false);
        if has_read {
            self.after_reading(peer, filled.map(drop));
        }
        has_read
    }

    #[allow(unsafe_code)]
    fn fill(&mut self, peer: Peer, fill: &mut dyn FnMut(&mut [MaybeUninit<u8>]) -> usize) -> bool {
        self.receive_in_place(peer, &mut |place| {
            // SAFETY: the place is not empty, and is ours to write. Only a trusted device gets here.
            fill(unsafe { core::slice::from_raw_parts_mut(place.start.cast(), place.len) })
        })
    }

    fn early(&mut self, remote: &Address, frame: &[u8]) {
        // No device of an image carries such frames.
        if !HAS_ROOM_FOR_CODE || self.local.is_closing() || remote.id() == self.local.address.id() {
            return;
        }
        // Dialling is how we learn that it has gone, if its own attempt comes to nothing.
        let peer = self.peer_for(remote).and_then(|peer| {
            if !self.is_active(peer) {
                self.start_dialing(peer, Purpose::Use, None)?;
            }
            Ok(peer)
        });
        match peer {
            Ok(peer) => self.read_early(peer, frame),
            Err(error) => {
                let message = format_args!("a message from {remote:?} is lost: {error}");
                self.local.platform.report(message);
            }
        }
    }

    fn transferred(&mut self, ticket: u64, succeeded: bool) {
        let (peer, what) = split_copy_ticket(ticket);
        // An untrusted device has started no copy, so it must not end another's.
        let place = self.poller.delivering();
        if let Some(connection) = self
            .peers
            .get_mut(peer)
            .filter(|it| it.tx.route().path.device == place)
        {
            let (tx, tables) = (&mut connection.tx, &mut self.tables);
            match what {
                Copied::Transfer(index) => {
                    (connection.rx.transfers()).on_copied(index, succeeded, tx, tables);
                }
                Copied::Own(index) if HAS_ROOM_FOR_CODE => {
                    tx.on_card_done((peer, index), succeeded, tables);
                }
                Copied::Own(_) => {}
            }
            self.after_reading(peer, Ok(()));
        }
    }

    fn mapped(&mut self, peer: Peer, memory: Box<dyn SharedMemory>) {
        let is_trusted = self.poller.kind(self.poller.delivering()).is_trusted;
        if let Some(connection) = self.peers.get_mut(peer).filter(|_| is_trusted) {
            connection.windows.add(memory);
            self.watch(peer);
        }
    }
}

impl State {
    fn delivering_path(&self, link: Link) -> Path {
        let device = self.poller.delivering();
        Path { device, link }
    }

    #[inline(never)]
    fn read(&mut self, peer: Peer, bytes: &[u8]) -> Flow {
        let (Some(connection), tables) = (self.peers.get_mut(peer), &mut self.tables) else {
            return Flow::More;
        };
        let was_wanted = tables.receives.wants_tagged(connection.rx.posted());
        let read = connection.read(bytes, self.local.rules(), tables);
        let is_satisfied = was_wanted && !tables.receives.wants_tagged(connection.rx.posted());
        self.after_reading(peer, read);
        if is_satisfied {
            Flow::Enough
        } else {
            Flow::More
        }
    }

    fn read_early(&mut self, peer: Peer, frame: &[u8]) {
        self.local.has_news = true;
        let Some(connection) = self.peers.get_mut(peer) else {
            return;
        };
        let must_repay = match first_message(frame) {
            Some((envelope, payload, [])) => {
                connection
                    .rx
                    .on_message(envelope, payload, &mut self.tables)
            }
            _ => Err(error!(
                Protocol,
                "the peer sent an early frame that is no message"
            )),
        };
        match must_repay {
            Ok(true) => self.repay(peer),
            Ok(false) => {}
            Err(error) => self.fail(peer, error),
        }
    }

    fn after_reading(&mut self, peer: Peer, result: Result<()>) {
        self.local.has_news = true;
        if let Err(error) = result {
            return self.fail(peer, error);
        }
        let Some(connection) = self.peers.get(peer) else {
            return;
        };
        let needs_timer = connection.tx.has_surplus()
            || connection.is_released_by_peer()
            || connection.tx.has_withdrawn();
        if connection.tx.is_due() {
            self.peers.schedule(peer);
        }
        if needs_timer {
            self.watch(peer);
        }
    }

    #[cold]
    pub(super) fn repay(&mut self, peer: Peer) {
        if let Some(connection) = self.peers.get_mut(peer) {
            connection.rx.repay(&mut connection.tx, &mut self.tables);
            self.peers.schedule(peer);
        }
    }
}
