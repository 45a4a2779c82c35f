//! Direct transfers: RDMA reads and writes between the users' buffers.

use alloc::collections::VecDeque;

use tagwire_core::device::{Action, Direction, Exposure, Link, Sink};
use tagwire_core::memory::Span;
use tagwire_core::slab::{List, Slab};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::card::Card;
use super::channel::{Channel, Held};
use super::keys::Key;
use super::links::RAILS;
use super::side::{Job, Side};
use super::{Access, Adapter, Piece, Work};

/// The shortest transfer that two rails share.
pub(super) const STRIPED: usize = 128 << 10;
/// Each rail's part starts on a multiple of this.
const PAGE: usize = 4096;

/// What an [`Exposure`] holds.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RemoteRange {
    address: U64,
    len: U64,
    key: U32,
    /// The key on the second rail, or 0. It means nothing on a link that has no such rail.
    second_key: U32,
}

/// The buffers that one link's peer may use, oldest first.
#[derive(Default)]
pub(super) struct Exposures(VecDeque<(Exposure, [Option<Key>; RAILS])>);

impl Exposures {
    /// Exposes `buffer` on the first of `cards`, and if it is long on the second too.
    ///
    /// # Safety
    /// As for [`Device::expose`](tagwire_core::device::Device::expose).
    pub unsafe fn add<A: Adapter>(
        &mut self,
        cards: &mut [Card<A>],
        buffer: Span,
        direction: Direction,
    ) -> Option<Exposure> {
        let access = match direction {
            Direction::Read => Access::REMOTE_READ,
            Direction::Write => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        };
        self.0.try_reserve(1).ok()?;
        // SAFETY: `remove` and `clear` release the keys, and the buffer is valid until then.
        let key_on =
            |card: &mut Card<A>| unsafe { card.keys.get(&mut card.adapter, buffer, access) };
        let first = key_on(cards.first_mut()?)?;
        let second = (cards.get_mut(1).filter(|_| buffer.len >= STRIPED)).and_then(key_on);
        let exposure = zerocopy::transmute!(RemoteRange {
            address: (buffer.start as usize as u64).into(),
            len: (buffer.len as u64).into(),
            key: first.remote.into(),
            second_key: second.as_ref().map_or(0, |it| it.remote).into(),
        });
        self.0.push_back((exposure, [Some(first), second]));
        Some(exposure)
    }

    pub fn remove<A: Adapter>(&mut self, cards: &mut [Card<A>], exposure: &Exposure) {
        let at = self.0.iter().position(|it| it.0 == *exposure);
        if let Some((_, keys)) = at.and_then(|at| self.0.remove(at)) {
            release(keys, cards);
        }
    }

    pub fn clear<A: Adapter>(&mut self, cards: &mut [Card<A>]) {
        self.0.drain(..).for_each(|(_, keys)| release(keys, cards));
    }

    /// Whether the peer could still reach a buffer after `clear`, for as long as the pair lives.
    pub fn outlive_clear(&self) -> bool {
        let mut first_keys = self.0.iter().filter_map(|it| it.1[0].as_ref());
        first_keys.any(Key::outlives_release)
    }
}

fn release<A: Adapter>(keys: [Option<Key>; RAILS], cards: &mut [Card<A>]) {
    for (key, card) in keys.into_iter().zip(cards) {
        key.into_iter()
            .for_each(|key| key.release(&mut card.adapter));
    }
}

struct Transfer {
    link: Link,
    ticket: u64,
    direction: Direction,
    /// The part that the link's own pair moves.
    local: Span,
    key: Key,
    remote: RemoteRange,
    posted: usize,
    /// How many rails are still at work on it.
    parts: u8,
    has_failed: bool,
}

/// The transfers of all links.
#[derive(Default)]
pub(super) struct Direct {
    transfers: Slab<Transfer>,
}

impl Direct {
    /// Adds a transfer to those that are `waiting` for room in their link's send queue. With a
    /// `second` rail, that gets half of it.
    ///
    /// # Safety
    /// As for [`Device::transfer`](tagwire_core::device::Device::transfer).
    pub unsafe fn queue<A: Adapter>(
        &mut self,
        cards: &mut [Card<A>],
        (link, waiting, second): (Link, &mut List, Option<&mut Side<A>>),
        (direction, local): (Direction, Span),
        remote: &Exposure,
        ticket: u64,
    ) -> Option<()> {
        let remote: RemoteRange = zerocopy::transmute!(*remote);
        let (address, len) = (remote.address.get(), local.len as u64);
        (address.checked_add(len)).filter(|_| (1..=remote.len.get()).contains(&len))?;
        let (access, action): (_, fn(_) -> _) = match direction {
            Direction::Read => (Access::LOCAL_WRITE, Action::Get),
            Direction::Write => (Access::empty(), Action::Put),
        };
        self.transfers.reserve().ok()?;
        // SAFETY: each key is released when its part ends, and the buffer is valid until then.
        let key_on =
            |card: &mut Card<A>| unsafe { card.keys.get(&mut card.adapter, local, access) };
        let second_key = remote.second_key.get();
        let transfer = Transfer {
            link,
            ticket,
            direction,
            local,
            key: key_on(cards.first_mut()?)?,
            remote,
            posted: 0,
            parts: 1,
            has_failed: false,
        };
        let index = self.transfers.insert(transfer).ok()?;
        waiting.push(&mut self.transfers, index);
        if let Some(side) = second.filter(|_| second_key != 0)
            && side.reserve().is_ok()
            && let Some(key) = cards.get_mut(1).and_then(key_on)
        {
            let (transfer, half) = (&mut self.transfers[index], local.len / 2 / PAGE * PAGE);
            (transfer.local, transfer.parts) = (local.take(half), 2);
            let remote = (address + half as u64, second_key);
            // SAFETY: the transfer ends only after this part has.
            unsafe {
                side.push(Job::new(
                    index.into(),
                    action(local.skip(half)),
                    Some(key),
                    remote,
                ))
            };
        }
        Some(())
    }

    /// Posts pieces of the `waiting` transfers, as one batch.
    pub fn pump<A: Adapter>(
        &mut self,
        card: &mut Card<A>,
        channel: &mut Channel<A>,
        waiting: &mut List,
    ) {
        while let Some(index) = waiting.first()
            && channel.has_room(card)
        {
            let transfer = &mut self.transfers[index];
            let span = transfer.local.skip(transfer.posted);
            let len = span.len.min(card.adapter.largest_request());
            let piece = |address, key| Piece {
                address,
                len: len as u32,
                key,
            };
            let remote_address = transfer.remote.address.get() + transfer.posted as u64;
            let work = Work::Transfer {
                direction: transfer.direction,
                local: piece(span.start as usize as u64, transfer.key.local),
                remote: piece(remote_address, transfer.remote.key.get()),
            };
            transfer.posted += len;
            let is_last = len == span.len;
            if is_last {
                waiting.pop(&mut self.transfers);
            }
            // SAFETY: the buffer keeps its key until its last piece has completed.
            unsafe { channel.post(card, work, is_last.then_some(Held::Transfer(index))) };
        }
        channel.announce(card);
    }

    /// Ends one rail's part of a transfer, and reports the transfer if that was its last.
    pub fn end_part<A: Adapter>(
        &mut self,
        first: &mut Card<A>,
        index: u32,
        succeeded: bool,
        sink: &mut dyn Sink,
    ) {
        let Some(transfer) = self.transfers.get_mut(index) else {
            return;
        };
        transfer.has_failed |= !succeeded;
        transfer.parts -= 1;
        if transfer.parts == 0
            && let Some(transfer) = self.transfers.remove(index)
        {
            transfer.key.release(&mut first.adapter);
            sink.transferred(transfer.ticket, !transfer.has_failed);
        }
    }

    pub fn is_transferring(&self, link: Link) -> bool {
        self.transfers.iter().any(|(_, it)| it.link == link)
    }

    /// Whether one of a link's transfers has a key that `end_link` will not end.
    pub fn uses_lasting_key(&self, link: Link) -> bool {
        (self.transfers.iter()).any(|(_, it)| it.link == link && it.key.outlives_release())
    }

    /// Ends a link's transfers, which its queue pairs no longer run.
    pub fn end_link<A: Adapter>(&mut self, first: &mut Card<A>, link: Link) {
        for index in 0..self.transfers.bound() {
            if self.transfers.get(index).is_some_and(|it| it.link == link)
                && let Some(transfer) = self.transfers.remove(index)
            {
                transfer.key.release(&mut first.adapter);
            }
        }
    }
}
