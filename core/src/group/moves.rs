//! The calls that only move elements: their checks, and their way down to bytes.
//!
//! Where receivers do not know the counts, those travel first, as parts of one length.

use alloc::vec::Vec;

use zerocopy::IntoBytes;

use super::call::check_len;
use super::channel::Port;
use super::members::Group;
use super::parts::Parts;
use super::reduction::Plain;
use super::{layered, spreading};
use crate::memory::try_vec;
use crate::wire::group::Kind;
use crate::{ErrorKind, Result};

/// Room for a count that a peer has named.
fn zeroed<T: Plain>(count: u64) -> Result<Vec<T>> {
    let count = count.try_into().map_err(|_| ErrorKind::OutOfMemory)?;
    try_vec(T::new_zeroed(), count)
}

fn room_for<T: Plain>(counts: &[u64]) -> Result<Parts<T>> {
    let (mut ends, mut total) = (try_vec(0, counts.len())?, 0u64);
    for (end, count) in ends.iter_mut().zip(counts) {
        total = total.saturating_add(*count);
        *end = total as usize;
    }
    let values = zeroed(total)?;
    Ok(Parts { values, ends })
}

fn counts_of<T>(parts: &[impl AsRef<[T]>]) -> Result<Vec<u64>> {
    let mut counts = Vec::new();
    counts.try_reserve_exact(parts.len())?;
    counts.extend(parts.iter().map(|part| part.as_ref().len() as u64));
    Ok(counts)
}

fn layout_of<T>(ends: &[usize]) -> impl Fn(usize) -> usize + Sync {
    move |rank| Parts::<T>::start(ends, rank) * size_of::<T>()
}

pub(super) async fn broadcast<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    values: &mut [T],
) -> Result<()> {
    let (mut call, _) = group.begin(port, Kind::Broadcast, root, size_of_val(values))?;
    layered::broadcast(&mut call, root, values.as_mut_bytes()).await?;
    call.end(())
}

pub(super) async fn broadcast_vec<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    values: &mut Vec<T>,
) -> Result<()> {
    let (mut call, _) = group.begin(port, Kind::Broadcast, root, size_of::<T>())?;
    let mut count = values.len() as u64;
    layered::broadcast(&mut call, root, count.as_mut_bytes()).await?;
    if count != values.len() as u64 {
        *values = zeroed(count)?;
    }
    layered::broadcast(&mut call, root, values.as_mut_bytes()).await?;
    call.end(())
}

pub(super) async fn gather<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    own: &[T],
    into: &mut [T],
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::Gather, root, size_of_val(own))?;
    if call.rank() == root {
        check_len("into", into, own.len().saturating_mul(call.size()))?;
    }
    let (own, into) = (own.as_bytes(), into.as_mut_bytes());
    spreading::gather(&mut call, &mut room.scratch, root, own, into).await?;
    call.end(())
}

pub(super) async fn gather_v<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    own: &[T],
    into: &mut [T],
    counts: &[usize],
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::Gather, root, size_of::<T>())?;
    let mut offsets = &[][..];
    if call.rank() == root {
        offsets = room.received.of(counts, call.size(), into)?;
        check_len("own", own, counts[root])?;
    }
    let (own, into) = (own.as_bytes(), into.as_mut_bytes());
    spreading::gather_directly(&mut call, root, own, into, &|rank| offsets[rank]).await?;
    call.end(())
}

pub(super) async fn gather_vec<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    own: &[T],
) -> Result<Parts<T>> {
    let (mut call, room) = group.begin(port, Kind::Gather, root, size_of::<T>())?;
    let mut counts = try_vec(0u64, if call.rank() == root { call.size() } else { 0 })?;
    let (count, into) = (own.len() as u64, counts.as_mut_bytes());
    spreading::gather(&mut call, &mut room.scratch, root, count.as_bytes(), into).await?;
    let Parts { mut values, ends } = room_for::<T>(&counts)?;
    let (own, into) = (own.as_bytes(), values.as_mut_bytes());
    spreading::gather_directly(&mut call, root, own, into, &layout_of::<T>(&ends)).await?;
    call.end(Parts { values, ends })
}

pub(super) async fn all_gather<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    own: &[T],
    into: &mut [T],
) -> Result<()> {
    let part = size_of_val(own);
    let (mut call, _) = group.begin(port, Kind::AllGather, 0, part)?;
    check_len("into", into, own.len().saturating_mul(call.size()))?;
    into[call.rank() * own.len()..][..own.len()].copy_from_slice(own);
    layered::all_gather(&mut call, into.as_mut_bytes(), &|rank| rank * part).await?;
    call.end(())
}

pub(super) fn all_gather_v<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    own: &[T],
    into: &mut [T],
    counts: &[usize],
) -> impl Future<Output = Result<()>> {
    all_gather_counted(on, Some(own), into, counts)
}

pub(super) fn all_gather_in_place<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    values: &mut [T],
    counts: &[usize],
) -> impl Future<Output = Result<()>> {
    all_gather_counted(on, None, values, counts)
}

async fn all_gather_counted<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    own: Option<&[T]>,
    into: &mut [T],
    counts: &[usize],
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::AllGather, 0, size_of_val(into))?;
    let offsets = room.received.of(counts, call.size(), into)?;
    let (into, me) = (into.as_mut_bytes(), call.rank());
    if let Some(own) = own {
        check_len("own", own, counts[me])?;
        into[offsets[me]..offsets[me + 1]].copy_from_slice(own.as_bytes());
    }
    layered::all_gather(&mut call, into, &|rank| offsets[rank]).await?;
    call.end(())
}

pub(super) async fn all_gather_vec<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    own: &[T],
) -> Result<Parts<T>> {
    let (mut call, _) = group.begin(port, Kind::AllGather, 0, size_of::<T>())?;
    let mut counts = try_vec(own.len() as u64, call.size())?;
    layered::all_gather(&mut call, counts.as_mut_bytes(), &|rank| {
        rank * size_of::<u64>()
    })
    .await?;
    let Parts { mut values, ends } = room_for::<T>(&counts)?;
    values[Parts::<T>::start(&ends, call.rank())..][..own.len()].copy_from_slice(own);
    layered::all_gather(&mut call, values.as_mut_bytes(), &layout_of::<T>(&ends)).await?;
    call.end(Parts { values, ends })
}

pub(super) async fn scatter<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    from: &[T],
    own: &mut [T],
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::Scatter, root, size_of_val(own))?;
    if call.rank() == root {
        check_len("from", from, own.len().saturating_mul(call.size()))?;
    }
    let (from, own) = (from.as_bytes(), own.as_mut_bytes());
    spreading::scatter(&mut call, &mut room.scratch, root, from, own).await?;
    call.end(())
}

pub(super) async fn scatter_v<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    from: &[T],
    counts: &[usize],
    own: &mut [T],
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::Scatter, root, size_of::<T>())?;
    let mut offsets = &[][..];
    if call.rank() == root {
        offsets = room.sent.of(counts, call.size(), from)?;
        check_len("own", own, counts[root])?;
    }
    let source = |rank: usize| &from.as_bytes()[offsets[rank]..offsets[rank + 1]];
    spreading::scatter_directly(&mut call, root, &source, own.as_mut_bytes()).await?;
    call.end(())
}

pub(super) async fn scatter_vec<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    root: usize,
    parts: &[impl AsRef<[T]> + Sync],
) -> Result<Vec<T>> {
    let (mut call, room) = group.begin(port, Kind::Scatter, root, size_of::<T>())?;
    if call.rank() == root {
        check_len("parts", parts, call.size())?;
    }
    let (counts, mut count) = (counts_of(parts)?, 0u64);
    let (from, own) = (counts.as_bytes(), count.as_mut_bytes());
    spreading::scatter(&mut call, &mut room.scratch, root, from, own).await?;
    let mut own = zeroed::<T>(count)?;
    let source = |rank: usize| parts[rank].as_ref().as_bytes();
    spreading::scatter_directly(&mut call, root, &source, own.as_mut_bytes()).await?;
    call.end(own)
}

pub(super) async fn all_to_all<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    from: &[T],
    into: &mut [T],
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::AllToAll, 0, size_of_val(from))?;
    let (len, size) = (from.len(), call.size());
    if len % size != 0 {
        return Err(crate::error!(
            Invalid,
            "`from` has {len} elements, which {size} members cannot share equally"
        ));
    }
    check_len("into", into, len)?;
    let (part, from, into) = (
        len / size * size_of::<T>(),
        from.as_bytes(),
        into.as_mut_bytes(),
    );
    spreading::all_to_all(&mut call, &mut room.scratch, part, from, into).await?;
    call.end(())
}

pub(super) async fn all_to_all_v<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    from: &[T],
    from_counts: &[usize],
    into: &mut [T],
    into_counts: &[usize],
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::AllToAll, 0, size_of::<T>())?;
    let sent = room.sent.of(from_counts, call.size(), from)?;
    let received = room.received.of(into_counts, call.size(), into)?;
    let (kept, room) = (from_counts[call.rank()], into_counts[call.rank()]);
    if kept != room {
        return Err(crate::error!(
            Invalid,
            "this member sends itself {kept} elements, and expects {room}"
        ));
    }
    let source = |rank: usize| &from.as_bytes()[sent[rank]..sent[rank + 1]];
    let (into, layout) = (into.as_mut_bytes(), |rank: usize| received[rank]);
    spreading::all_to_all_directly(&mut call, &source, into, &layout, false).await?;
    call.end(())
}

pub(super) async fn all_to_all_vec<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    parts: &[impl AsRef<[T]> + Sync],
) -> Result<Parts<T>> {
    let (mut call, room) = group.begin(port, Kind::AllToAll, 0, size_of::<T>())?;
    check_len("parts", parts, call.size())?;
    let (ours, mut theirs) = (counts_of(parts)?, try_vec(0u64, call.size())?);
    let (from, into) = (ours.as_bytes(), theirs.as_mut_bytes());
    spreading::all_to_all(&mut call, &mut room.scratch, size_of::<u64>(), from, into).await?;
    let Parts { mut values, ends } = room_for::<T>(&theirs)?;
    let source = |rank: usize| parts[rank].as_ref().as_bytes();
    let into = values.as_mut_bytes();
    spreading::all_to_all_directly(&mut call, &source, into, &layout_of::<T>(&ends), true).await?;
    call.end(Parts { values, ends })
}
