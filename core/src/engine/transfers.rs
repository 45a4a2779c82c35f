//! The payloads that one peer is moving to or from us, for our receives and for its own accesses.
//!
//! The owner of a long payload offers it, exposing its buffer if the device can. We then either copy
//! the bytes directly and say Finish, or say Pull and get them as Data. A direct copy that fails, for
//! whatever reason, falls back to that.
//!
//! | Stage | It is | Next |
//! |---|---|---|
//! | `ToCopy` | Waiting for a service to call the device | `Copying`; else as if the copy had failed |
//! | `Copying` | Being moved by the device | Ended; on failure `Arriving`, or for a get `Leaving` |
//! | `Arriving` | Taking its payload from the stream | Ended by its last byte |
//! | `Leaving` | A get whose bytes go out as Data, in turns | Ended by its last chunk |

use super::post::Status;
use super::records::Owner;
use super::tables::Tables;
use super::target::Access;
use super::transmit::Tx;
use crate::device::{Device, Direction, Exposure};
use crate::memory::Span;
use crate::region::words;
use crate::slab::{List, Slab};
use crate::wire::{Body, Data, Pull};
use crate::{ErrorKind, Peer, Result};
use zerocopy::IntoBytes;

pub(super) enum Goal {
    /// Our receive `index`, which has matched this message.
    Receive {
        index: u32,
        status: Status,
    },
    Access(Access),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    ToCopy(Option<Exposure>),
    Copying,
    Arriving,
    Leaving,
}

struct Transfer {
    work: Goal,
    /// The peer's name for its side.
    ticket: u64,
    moved: usize,
    wanted: usize,
    stage: Stage,
}

pub(super) struct Transfers {
    peer: Peer,
    slab: Slab<Transfer>,
    to_copy: List,
    leaving: List,
    copying: u32,
}

/// What a device is copying directly, by its index.
pub(super) enum Copied {
    Transfer(u32),
    /// An access of our own, which a card carries out.
    Own(u32),
}

/// In a ticket, above any index that memory allows.
const OWN: u32 = 1 << 31;

/// The ticket that a device hands back when it has finished.
pub(super) fn copy_ticket(peer: Peer, what: Copied) -> u64 {
    let low = match what {
        Copied::Transfer(index) => index,
        Copied::Own(index) => index | OWN,
    };
    u64::from(peer.0) << 32 | u64::from(low)
}

pub(super) fn split_copy_ticket(ticket: u64) -> (Peer, Copied) {
    let what = match ticket as u32 {
        index @ ..OWN => Copied::Transfer(index),
        marked => Copied::Own(marked - OWN),
    };
    (Peer((ticket >> 32) as u32), what)
}

impl Transfers {
    pub fn new(peer: Peer) -> Self {
        Self {
            peer,
            slab: Slab::default(),
            to_copy: List::default(),
            leaving: List::default(),
            copying: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.slab.len()
    }

    pub fn is_copying(&self) -> bool {
        self.copying > 0
    }

    /// Makes sure that the next one can be recorded. It comes first, as `work` cannot be undone.
    pub fn reserve(&mut self) -> Result<()> {
        self.slab.reserve()
    }

    /// Records a payload that follows in the stream, and returns its index.
    pub fn expect(&mut self, work: Goal, ticket: u64, tables: &mut Tables) -> u32 {
        let wanted = match &work {
            Goal::Receive { index, status } => {
                let room = tables.receives.begin_filling(*index, status.source);
                status.len.min(room as u64) as usize
            }
            Goal::Access(access) => access.len(),
        };
        let transfer = Transfer {
            work,
            ticket,
            moved: 0,
            wanted,
            stage: Stage::Arriving,
        };
        self.slab.insert(transfer).expect("room was reserved")
    }

    /// Starts to move a payload that is still with its owner.
    pub fn fetch(
        &mut self,
        work: Goal,
        ticket: u64,
        exposure: Option<Exposure>,
        tx: &mut Tx,
        tables: &mut Tables,
    ) {
        let index = self.expect(work, ticket, tables);
        if self.slab[index].wanted == 0 {
            self.end_directly(index, tx, tables);
        } else if exposure.is_some() {
            self.slab[index].stage = Stage::ToCopy(exposure);
            self.to_copy.push(&mut self.slab, index);
            tx.wake();
        } else {
            self.use_stream(index, tx);
        }
    }

    /// Answers a short get from the region as it is now.
    pub fn answer_get(&mut self, get: Access, ticket: u64, tx: &mut Tx, tables: &mut Tables) {
        let index = self.expect(Goal::Access(get), ticket, tables);
        self.send_chunk(index, usize::MAX, tx, tables);
    }

    fn use_stream(&mut self, index: u32, tx: &mut Tx) {
        let reply = Owner::Transfers.mark(self.slab.ticket(index)).into();
        let transfer = &mut self.slab[index];
        if transfer.access().is_some_and(Access::is_get) {
            transfer.stage = Stage::Leaving;
            self.leaving.push(&mut self.slab, index);
            return tx.wake();
        }
        transfer.stage = Stage::Arriving;
        let (ticket, len) = (transfer.ticket.into(), (transfer.wanted as u64).into());
        tx.frame(Pull { ticket, reply, len });
    }

    /// Hands the device the copies that wait for it, and returns whether there were any.
    pub fn start_copies(&mut self, device: &mut dyn Device, tx: &mut Tx, tables: &Tables) -> bool {
        let worked = !self.to_copy.is_empty();
        while let Some(index) = self.to_copy.pop(&mut self.slab) {
            if self.start_copy(index, device, tx, tables).is_none() {
                tx.traffic.update(|it| it.single_copies_refused += 1);
                self.use_stream(index, tx);
            }
        }
        worked
    }

    #[allow(unsafe_code)]
    fn start_copy(
        &mut self,
        index: u32,
        device: &mut dyn Device,
        tx: &Tx,
        tables: &Tables,
    ) -> Option<()> {
        let transfer = &mut self.slab[index];
        let Stage::ToCopy(Some(remote)) = transfer.stage else {
            return None;
        };
        let local = transfer.place(transfer.wanted, tables)?;
        let region = transfer.access().map(Access::region);
        if local.len < transfer.wanted || !tx.is_flowing() || region.is_some_and(|it| !it.enter()) {
            return None;
        }
        let is_get = transfer.access().is_some_and(Access::is_get);
        let direction = if is_get {
            Direction::Write
        } else {
            Direction::Read
        };
        let ticket = copy_ticket(self.peer, Copied::Transfer(index));
        // SAFETY: the transfer ends, and leaves its region, only after `transferred` or `disconnect`.
        if !unsafe { device.transfer(tx.route().path.link, direction, local, &remote, ticket) } {
            transfer.leave_region();
            return None;
        }
        transfer.stage = Stage::Copying;
        self.copying += 1;
        Some(())
    }

    pub fn on_copied(&mut self, index: u32, succeeded: bool, tx: &mut Tx, tables: &mut Tables) {
        let Some(transfer) = self.slab.get(index).filter(|it| it.stage == Stage::Copying) else {
            return;
        };
        transfer.leave_region();
        self.copying -= 1;
        if succeeded {
            tx.traffic.update(|it| it.single_copies += 1);
            self.end_directly(index, tx, tables);
        } else {
            tx.traffic.update(|it| it.single_copies_refused += 1);
            self.use_stream(index, tx);
        }
    }

    /// Adds chunks of the long gets, which take turns, while the outbox has room.
    pub fn stream(&mut self, most_staged: usize, tx: &mut Tx, tables: &mut Tables) -> bool {
        let mut worked = false;
        while tx.has_room(most_staged)
            && let Some(index) = self.leaving.pop(&mut self.slab)
        {
            self.send_chunk(index, most_staged, tx, tables);
            worked = true;
        }
        worked
    }

    /// Copies the next bytes of a get into the outbox. Lending them instead would make revocation
    /// wait for the peer to read.
    fn send_chunk(&mut self, index: u32, most: usize, tx: &mut Tx, tables: &mut Tables) {
        let transfer = &mut self.slab[index];
        let (offset, len) = (transfer.moved, (transfer.wanted - transfer.moved).min(most));
        let Goal::Access(get) = &mut transfer.work else {
            unreachable!("only a get is sent from here");
        };
        let (ticket, header_len) = (transfer.ticket.into(), 1 + size_of::<Data>());
        tx.outbox().stage_with(header_len + len, |stage| {
            let (start, data) = (
                stage.len(),
                Data {
                    ticket,
                    len: (len as u32).into(),
                },
            );
            stage.extend_from_slice(data.header().as_bytes());
            get.load(offset, len, stage);
            if get.is_cut_off() {
                stage.truncate(start);
            }
        });
        transfer.moved += len;
        if transfer.moved < transfer.wanted && !get.is_cut_off() {
            self.leaving.push(&mut self.slab, index);
        } else {
            self.end(index, tx, tables);
        }
    }

    /// The transfer that a Data frame of `len` bytes is for, if it was asked for.
    pub fn find_arriving(&self, ticket: u64, len: usize) -> Option<u32> {
        let index = Owner::Transfers.find(&self.slab, ticket)?;
        let transfer = &self.slab[index];
        (transfer.stage == Stage::Arriving && len <= transfer.wanted - transfer.moved)
            .then_some(index)
    }

    /// Takes the next piece of a payload.
    pub fn store(&mut self, index: u32, piece: &[u8], tables: &Tables) {
        let transfer = &mut self.slab[index];
        match &mut transfer.work {
            Goal::Receive { index, .. } => {
                transfer.moved += tables.receives.records()[*index].store(transfer.moved, piece);
            }
            Goal::Access(access) => {
                access.store(transfer.moved, piece);
                transfer.moved += piece.len();
            }
        }
    }

    /// Lets `fill` store up to `most` of the next bytes where they belong, if they have a place.
    pub fn store_in_place(
        &mut self,
        index: u32,
        most: usize,
        fill: &mut dyn FnMut(Span) -> usize,
        tables: &Tables,
    ) -> Option<usize> {
        let transfer = &mut self.slab[index];
        let place = transfer.place(most, tables)?;
        let stored = match transfer.access() {
            // A short put promises to store each word once, which a device does not.
            Some(access) if access.len() <= words::SHORT => return None,
            Some(access) => access.region().with(|| fill(place))?,
            None => fill(place),
        };
        transfer.moved += stored.min(place.len);
        Some(stored.min(place.len))
    }

    /// Ends a transfer if the frame that has just arrived `is_whole`, or was its last.
    pub fn on_frame_end(&mut self, index: u32, is_whole: bool, tx: &mut Tx, tables: &mut Tables) {
        let transfer = &self.slab[index];
        if is_whole || transfer.moved == transfer.wanted {
            self.end(index, tx, tables);
        }
    }

    /// The owner of an offered message hears of its end only if it did not send the bytes itself.
    fn end_directly(&mut self, index: u32, tx: &mut Tx, tables: &mut Tables) {
        let transfer = &mut self.slab[index];
        transfer.moved = transfer.wanted;
        if let Goal::Receive { .. } = transfer.work {
            tx.answer(transfer.ticket, None);
        }
        self.end(index, tx, tables);
    }

    fn end(&mut self, index: u32, tx: &mut Tx, tables: &mut Tables) {
        let Some(Transfer {
            work,
            ticket,
            moved,
            ..
        }) = self.slab.remove(index)
        else {
            return;
        };
        let completions = &mut tables.completions;
        match work {
            Goal::Receive { index, status } => {
                tables
                    .receives
                    .finish(index, status, moved, None, completions)
            }
            Goal::Access(mut access) => {
                if let Some(old) = tables.target.apply(&mut access) {
                    let (ticket, len) = (ticket.into(), (old.len() as u32).into());
                    tx.outbox().frame(Data { ticket, len });
                    tx.outbox().copy(old);
                }
                tx.answer(ticket, tables.target.finish(access, self.peer, completions));
            }
        }
    }

    /// Forgets the peer's exposures, which ended with their link.
    pub fn detach(&mut self) {
        for (_, transfer) in self.slab.iter_mut() {
            if let Stage::ToCopy(exposure) = &mut transfer.stage {
                *exposure = None;
            }
        }
    }

    /// Fails them all, once the link is disconnected.
    pub fn fail_all(&mut self, why: ErrorKind, tables: &mut Tables) {
        let mut slab = core::mem::replace(self, Self::new(self.peer)).slab;
        for transfer in (0..slab.bound()).filter_map(|index| slab.remove(index)) {
            if transfer.stage == Stage::Copying {
                transfer.leave_region();
            }
            let completions = &mut tables.completions;
            match transfer.work {
                Goal::Receive { index, status } => {
                    tables
                        .receives
                        .finish(index, status, transfer.moved, Some(why), completions);
                }
                Goal::Access(access) => access.abandon(completions),
            }
        }
    }

    pub fn trim(&mut self) {
        if self.slab.is_oversized() {
            self.slab.trim();
        }
    }
}

impl Transfer {
    fn access(&self) -> Option<&Access> {
        match &self.work {
            Goal::Access(access) => Some(access),
            Goal::Receive { .. } => None,
        }
    }

    /// The first piece of our memory for the next `len` bytes.
    fn place(&self, len: usize, tables: &Tables) -> Option<Span> {
        match &self.work {
            Goal::Receive { index, .. } => tables.receives.records()[*index].place(self.moved, len),
            Goal::Access(access) => access.place(self.moved, len),
        }
    }

    fn leave_region(&self) {
        if let Some(access) = self.access() {
            access.region().leave();
        }
    }
}
