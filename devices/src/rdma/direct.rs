//! Direct transfers: buffers that are registered for as long as one RDMA read or write needs them.

use tagwire_core::device::{Direction, Exposure, Link};
use tagwire_core::memory::Span;
use tagwire_core::slab::{List, Slab};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::channel::{Channel, Held};
use super::{Access, Adapter, Piece, Registrar, Registration, Work};

/// What an [`Exposure`] holds.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RemoteRange {
    address: U64,
    len: U64,
    key: U32,
    /// The exposing side's own index for it.
    index: U32,
}

struct Exposed {
    link: Link,
    registration: Registration,
}

struct Transfer {
    link: Link,
    ticket: u64,
    direction: Direction,
    local: Span,
    registration: Registration,
    remote: RemoteRange,
    posted: usize,
}

/// The exposures and transfers of all links.
#[derive(Default)]
pub(super) struct Direct {
    exposed: Slab<Exposed>,
    transfers: Slab<Transfer>,
    warned: bool,
}

impl Direct {
    /// # Safety
    /// As for [`Registrar::register`].
    unsafe fn register(
        &mut self,
        card: &mut impl Registrar,
        span: Span,
        access: Access,
    ) -> Option<Registration> {
        if span.len == 0 {
            return None;
        }
        // SAFETY: the caller's promise.
        let registration = unsafe { card.register(span, access) };
        if let Err(error) = &registration
            && !core::mem::replace(&mut self.warned, true)
        {
            log::warn!("{error}; such buffers are copied instead, which is slower");
        }
        registration.ok()
    }

    /// # Safety
    /// As for [`Device::expose`](tagwire_core::device::Device::expose).
    pub unsafe fn expose(
        &mut self,
        card: &mut impl Registrar,
        link: Link,
        buffer: Span,
        direction: Direction,
    ) -> Option<Exposure> {
        let access = match direction {
            Direction::Read => Access::REMOTE_READ,
            Direction::Write => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        };
        self.exposed.reserve().ok()?;
        // SAFETY: `conceal` and `end_link` deregister the buffer, and it is valid until then.
        let registration = unsafe { self.register(card, buffer, access)? };
        let key = registration.remote_key;
        let index = self.exposed.insert(Exposed { link, registration }).ok()?;
        Some(zerocopy::transmute!(RemoteRange {
            address: (buffer.start as usize as u64).into(),
            len: (buffer.len as u64).into(),
            key: key.into(),
            index: index.into(),
        }))
    }

    pub fn conceal(&mut self, card: &mut impl Registrar, link: Link, exposure: &Exposure) {
        let window: RemoteRange = zerocopy::transmute!(*exposure);
        let is_ours = |it: &Exposed| it.link == link && window.key == it.registration.remote_key;
        if self.exposed.get(window.index.get()).is_some_and(is_ours)
            && let Some(exposed) = self.exposed.remove(window.index.get())
        {
            card.deregister(exposed.registration);
        }
    }

    /// Adds a transfer to those that are `waiting` for room in their link's send queue.
    ///
    /// # Safety
    /// As for [`Device::transfer`](tagwire_core::device::Device::transfer).
    pub unsafe fn queue(
        &mut self,
        card: &mut impl Registrar,
        (link, waiting): (Link, &mut List),
        direction: Direction,
        local: Span,
        remote: &Exposure,
        ticket: u64,
    ) -> Option<()> {
        let remote: RemoteRange = zerocopy::transmute!(*remote);
        let len = local.len as u64;
        remote
            .address
            .get()
            .checked_add(len)
            .filter(|_| len <= remote.len.get())?;
        let access = match direction {
            Direction::Read => Access::LOCAL_WRITE,
            Direction::Write => Access::empty(),
        };
        self.transfers.reserve().ok()?;
        // SAFETY: `finish` and `end_link` deregister the buffer, and it is valid until then.
        let registration = unsafe { self.register(card, local, access)? };
        let transfer = Transfer {
            link,
            ticket,
            direction,
            local,
            registration,
            remote,
            posted: 0,
        };
        let index = self.transfers.insert(transfer).ok()?;
        waiting.push(&mut self.transfers, index);
        Some(())
    }

    /// Posts pieces of the `waiting` transfers, as one batch.
    pub fn pump<A: Adapter>(&mut self, card: &mut A, channel: &mut Channel<A>, waiting: &mut List) {
        while channel.has_room()
            && let Some(index) = waiting.first()
        {
            let transfer = &mut self.transfers[index];
            let span = transfer.local.skip(transfer.posted);
            let len = span.len.min(card.largest_request());
            let piece = |address, key| Piece {
                address,
                len: len as u32,
                key,
            };
            let remote_address = transfer.remote.address.get() + transfer.posted as u64;
            let work = Work::Transfer {
                direction: transfer.direction,
                local: piece(span.start as usize as u64, transfer.registration.local_key),
                remote: piece(remote_address, transfer.remote.key.get()),
            };
            transfer.posted += len;
            let is_last = len == span.len;
            if is_last {
                waiting.pop(&mut self.transfers);
            }
            // SAFETY: the buffer stays registered until its last piece has completed.
            unsafe { channel.post(card, work, is_last.then_some(Held::Transfer(index))) };
        }
        channel.announce(card);
    }

    /// Ends a transfer whose last piece has completed, and returns its ticket.
    pub fn finish(&mut self, card: &mut impl Registrar, index: u32) -> Option<u64> {
        let transfer = self.transfers.remove(index)?;
        card.deregister(transfer.registration);
        Some(transfer.ticket)
    }

    pub fn is_transferring(&self, link: Link) -> bool {
        self.transfers.iter().any(|(_, it)| it.link == link)
    }

    /// Ends a link's exposures, and its transfers, which its queue pair no longer runs.
    pub fn end_link(&mut self, card: &mut impl Registrar, link: Link) {
        for index in 0..self.exposed.bound() {
            if self.exposed.get(index).is_some_and(|it| it.link == link)
                && let Some(exposed) = self.exposed.remove(index)
            {
                card.deregister(exposed.registration);
            }
        }
        for index in 0..self.transfers.bound() {
            if self.transfers.get(index).is_some_and(|it| it.link == link) {
                self.finish(card, index);
            }
        }
    }
}
