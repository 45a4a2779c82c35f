//! Puts, gets and atomics, on the side that owns the region. The whole range and the rights are
//! checked before a byte changes.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::completions::Completions;
use super::entry::{Entry, NAMELESS};
use super::post::{CounterId, OpKind, Post, Queue, Reporting, Status};
use crate::atomic::{Datatype, Operation};
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::region::Exposed;
use crate::{Domain, Envelope, ErrorKind, Peer, Result, Rights, wire};

/// The most bytes that one atomic operation updates.
pub const MAX_ATOMIC: usize = 4096;
/// The longest get that the target reads as soon as it arrives.
pub(super) const PROMPT_GET: usize = 4096;

/// A peer's operation that has passed its checks.
pub(super) struct Access {
    region: Arc<Exposed>,
    offset: usize,
    len: usize,
    kind: Kind,
    post: Post,
    /// The region was revoked under it.
    is_cut_off: bool,
}

enum Kind {
    Put { data: Option<u64> },
    Get,
    Atomic(Update),
}

struct Update {
    datatype: Datatype,
    operation: Operation,
    fetches: bool,
    /// The operands and then the comparands, as they arrive. The old values go behind them.
    bytes: Vec<u8>,
}

impl Access {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_get(&self) -> bool {
        matches!(self.kind, Kind::Get)
    }

    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    pub fn region(&self) -> &Exposed {
        &self.region
    }

    /// Takes the piece of its payload that lies at `offset`.
    pub fn store(&mut self, offset: usize, piece: &[u8]) {
        match &mut self.kind {
            Kind::Atomic(update) => update.bytes.extend_from_slice(piece),
            _ => self.is_cut_off |= !self.region.write(self.offset + offset, piece),
        }
    }

    /// Appends `len` bytes from `offset` of a get to `copy`, unless the region is revoked.
    pub fn load(&mut self, offset: usize, len: usize, copy: &mut Vec<u8>) {
        self.is_cut_off |= !self.region.read(self.offset + offset, len, copy);
    }

    /// The first piece of the region from `offset` of a put or a get, for a device to copy.
    pub fn place(&self, offset: usize, len: usize) -> Option<Span> {
        let is_plain = !matches!(self.kind, Kind::Atomic(_));
        let mut pieces = self.region.pieces(self.offset + offset, len);
        pieces.next().filter(|_| is_plain)
    }
}

pub(super) struct Target {
    domain: Domain,
    /// By receive context.
    reporting: Vec<Reporting>,
    fetches_are_reads: bool,
    /// The memory of the last atomic, for the next.
    spare: Vec<u8>,
}

impl Target {
    pub fn new(domain: Domain) -> Self {
        Self {
            domain,
            reporting: Vec::new(),
            fetches_are_reads: false,
            spare: Vec::new(),
        }
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn set_reporting(&mut self, context: u16, reporting: Reporting) -> Result<()> {
        let (table, at) = (&mut self.reporting, usize::from(context));
        table.try_reserve((at + 1).saturating_sub(table.len()))?;
        table.resize(table.len().max(at + 1), Reporting::default());
        table[at] = reporting;
        if HAS_ROOM_FOR_CODE && reporting.writes.or(reporting.reads).is_some() {
            self.domain.count_accesses();
        }
        Ok(())
    }

    pub fn count_fetches_as_reads(&mut self) {
        self.fetches_are_reads = true;
    }

    pub fn forget_queue(&mut self, queue: Queue) {
        for reporting in self.reporting.iter_mut().filter(|it| it.queue == queue) {
            reporting.queue = Queue::NONE;
        }
    }

    pub fn uses(&self, counter: CounterId) -> bool {
        let uses = |to: &Reporting| to.writes == Some(counter) || to.reads == Some(counter);
        self.reporting.iter().any(uses)
    }

    /// A put with data gets a promise of its entry, so it must be finished or abandoned.
    pub fn begin_put(
        &self,
        put: &wire::Put,
        completions: &mut Completions,
    ) -> Result<Access, ErrorKind> {
        let data = put.data();
        let mut access = self.check(&put.access, Rights::WRITE, Kind::Put { data })?;
        if data.is_some() {
            access.post.queue = self.reporting_for(&put.access).queue;
            completions
                .prepare(&mut access.post)
                .map_err(|error| error.kind())?;
            completions.promise(access.post.queue);
        }
        Ok(access)
    }

    pub fn begin_get(&self, get: &wire::Access) -> Result<Access, ErrorKind> {
        self.check(get, Rights::READ, Kind::Get)
    }

    pub fn begin_atomic(&mut self, frame: &wire::Atomic) -> Result<Access, ErrorKind> {
        let known = Datatype::from_wire(frame.datatype).zip(Operation::from_wire(frame.operation));
        let (datatype, operation) = known
            .filter(|(datatype, operation)| operation.supports(*datatype))
            .ok_or(ErrorKind::Unsupported)?;
        let (len, payload) = (frame.access.len.get(), u64::from(frame.payload.get()));
        let arrays = u64::from(operation.takes_operand()) + u64::from(operation.takes_compare());
        if len > MAX_ATOMIC as u64 || payload != len * arrays {
            return Err(ErrorKind::Unsupported);
        }
        let (mut bytes, fetches) = (core::mem::take(&mut self.spare), frame.fetches != 0);
        bytes.clear();
        bytes
            .try_reserve((payload + len) as usize)
            .map_err(|_| ErrorKind::OutOfMemory)?;
        let update = Update {
            datatype,
            operation,
            fetches,
            bytes,
        };
        let access = self.check(
            &frame.access,
            rights_for(operation, fetches),
            Kind::Atomic(update),
        )?;
        let splits_element = |piece: Span| !piece.len.is_multiple_of(datatype.size());
        if access
            .region
            .pieces(access.offset, access.len)
            .any(splits_element)
        {
            return Err(ErrorKind::BadRange);
        }
        Ok(access)
    }

    fn reporting_for(&self, frame: &wire::Access) -> Reporting {
        let chosen = self.reporting.get(usize::from(frame.context.get()));
        chosen.copied().unwrap_or_default()
    }

    fn check(&self, frame: &wire::Access, needs: Rights, kind: Kind) -> Result<Access, ErrorKind> {
        let region = self.domain.find(frame.key.get()).ok_or(ErrorKind::BadKey)?;
        let offset = region
            .bounds
            .check(frame.address.get(), frame.len.get(), needs)?;
        let is_read = !needs.contains(Rights::WRITE)
            || (self.fetches_are_reads && needs.contains(Rights::READ));
        let reporting = self.reporting_for(frame);
        let post = Post {
            label: reporting.label,
            queue: Queue::NONE,
            counter: if is_read {
                reporting.reads
            } else {
                reporting.writes
            },
            ..Post::default()
        };
        let len = frame.len.get() as usize;
        Ok(Access {
            region,
            offset,
            len,
            kind,
            post,
            is_cut_off: false,
        })
    }

    /// Applies an atomic whose operands have arrived, and returns the old values if they are wanted.
    pub fn apply<'a>(&self, access: &'a mut Access) -> Option<&'a [u8]> {
        let Kind::Atomic(update) = &mut access.kind else {
            return None;
        };
        let given = update.bytes.len();
        update.bytes.resize(given + access.len, 0);
        let (given, old) = update.bytes.split_at_mut(given);
        let inputs = given.split_at(access.len.min(given.len()));
        let (what, lock) = ((update.datatype, update.operation), || {
            self.domain.lock_wide_atomics()
        });
        access.is_cut_off = !access.region.update(access.offset, what, inputs, old, lock);
        (update.fetches && !access.is_cut_off).then_some(old)
    }

    /// Reports an access whose bytes have moved, and returns the verdict for its initiator.
    pub fn finish(
        &mut self,
        access: Access,
        peer: Peer,
        completions: &mut Completions,
    ) -> Option<ErrorKind> {
        if access.is_cut_off {
            access.abandon(completions);
            return Some(ErrorKind::BadKey);
        }
        let (writes, data) = match access.kind {
            Kind::Put { data } => (true, data),
            Kind::Get => (false, None),
            Kind::Atomic(update) => {
                self.spare = update.bytes;
                (update.operation.writes(), None)
            }
        };
        if writes {
            access.region.count_write();
        }
        let status = Status::new(
            peer,
            Envelope {
                data,
                ..Envelope::untagged()
            },
            access.len as u64,
        );
        let stored = Span {
            len: access.len,
            ..Span::EMPTY
        };
        let entry = Entry::new(OpKind::RemotePut, access.post, status, stored);
        // It has no id, so no one could take a kept entry.
        let _ = completions.finish(NAMELESS, access.post, entry);
        None
    }
}

impl Access {
    /// Ends it unreported.
    pub fn abandon(self, completions: &mut Completions) {
        completions.withdraw(self.post.queue);
    }
}

#[cfg_attr(not(target_os = "none"), inline(always))]
pub(super) fn rights_for(operation: Operation, fetches: bool) -> Rights {
    let mut needs = Rights::empty();
    needs.set(Rights::WRITE, operation.writes());
    needs.set(Rights::READ, fetches);
    needs
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use super::*;
    use crate::engine::testing::{read_all, tables};
    use crate::{Counter, Region, RegionOptions};

    fn register(target: &Target, rights: Rights) -> Region {
        let (memory, options) = (
            alloc::vec![0u64; 2].leak(),
            RegionOptions::default().key(5).rights(rights),
        );
        let span = Span {
            start: memory.as_mut_ptr().cast(),
            len: 16,
        };
        // SAFETY: the memory is leaked.
        unsafe { target.domain().register(&[span], &options) }.unwrap()
    }

    fn access(key: u64, address: u64, len: u64) -> wire::Access {
        wire::Access {
            ticket: 1.into(),
            key: key.into(),
            address: address.into(),
            len: len.into(),
            context: 0.into(),
        }
    }

    fn put(access: wire::Access) -> wire::Put {
        wire::Put {
            access,
            has_data: 1,
            data: 77.into(),
        }
    }

    #[test]
    fn the_key_the_rights_and_the_whole_range_are_checked_first() {
        let (mut tables, _) = tables();
        let _region = register(&tables.target, Rights::READ);
        let refusal = |access| tables.target.begin_get(&access).err();
        let gets = [
            access(5, 8, 8),
            access(6, 0, 8),
            access(5, 9, 8),
            access(5, 0, u64::MAX),
        ];
        let (bad_key, bad_range) = (Some(ErrorKind::BadKey), Some(ErrorKind::BadRange));
        assert_eq!(gets.map(refusal), [None, bad_key, bad_range, bad_range]);
        let denied = tables
            .target
            .begin_put(&put(access(5, 0, 8)), &mut tables.completions);
        assert_eq!(denied.err(), Some(ErrorKind::Denied));
    }

    #[test]
    fn a_put_is_reported_unless_its_region_is_revoked_under_it() {
        let (mut tables, _) = tables();
        let region = register(&tables.target, Rights::all());
        for (value, verdict) in [(1u64, None), (2, Some(ErrorKind::BadKey))] {
            let mut access = tables
                .target
                .begin_put(&put(access(5, 8, 8)), &mut tables.completions)
                .unwrap();
            assert!(verdict.is_none() || region.try_revoke());
            access.store(0, &value.to_ne_bytes());
            assert_eq!(
                tables
                    .target
                    .finish(access, Peer(0), &mut tables.completions),
                verdict
            );
        }
        let mut stored = [0u64; 2];
        region.read(0, &mut stored).unwrap();
        let reported = read_all(&mut tables, Queue::REMOTE);
        assert_eq!(
            (stored, reported.len(), reported[0].data),
            ([0, 1], 1, Some(77))
        );
        assert_eq!(tables.completions.pending(Queue::REMOTE), Some(0));
    }

    #[test]
    fn a_fetching_atomic_counts_as_a_write_or_on_request_as_a_read() {
        let (mut tables, _) = tables();
        let (_region, counters) = (
            register(&tables.target, Rights::all()),
            [(); 2].map(|()| Counter::new().unwrap()),
        );
        let [writes, reads] = counters.each_ref().map(|counter| {
            let id = tables.completions.place_for(counter, |_| true).unwrap();
            tables.completions.attach(id, counter).map(|()| id).ok()
        });
        let target = &mut tables.target;
        target
            .set_reporting(
                0,
                Reporting {
                    writes,
                    reads,
                    ..Reporting::default()
                },
            )
            .unwrap();
        for (old, counts) in [(0u64, [1, 0]), (3, [1, 1])] {
            let (datatype, operation) = (Datatype::U64 as u8, Operation::Sum as u8);
            let frame = wire::Atomic {
                access: access(5, 0, 8),
                datatype,
                operation,
                fetches: 1,
                payload: 8.into(),
            };
            let mut sum = target.begin_atomic(&frame).unwrap();
            sum.store(0, &3u64.to_ne_bytes());
            assert_eq!(target.apply(&mut sum), Some(&old.to_ne_bytes()[..]));
            assert_eq!(target.finish(sum, Peer(0), &mut tables.completions), None);
            assert_eq!(counters.each_ref().map(Counter::value), counts);
            target.count_fetches_as_reads();
        }
    }
}
