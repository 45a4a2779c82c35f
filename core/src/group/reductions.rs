//! The calls that combine elements: their checks, and their way down to bytes.

use zerocopy::IntoBytes;

use super::call::{Call, check_len};
use super::channel::{Incoming, Outgoing, Port};
use super::combining::{self, Operand};
use super::layered;
use super::members::Group;
use super::reduction::{Fold, Kernel, Plain, Reduction, Side, Sum, Typed};
use super::scratch::Scratch;
use super::team::Layout;
use crate::Result;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::wire::group::Kind;

/// A long operand is reduced in segments of this many bytes for each member, and at most the second
/// number in all. They stay in the cache between steps, and bound the scratch memory.
const SEGMENT: (usize, usize) = (256 << 10, 4 << 20);
/// Up to this many bytes, the way to the first message counts for more than a copy.
const SHORT: usize = 1 << 10;

#[derive(Clone, Copy)]
enum Goal {
    Barrier,
    Everyone,
    Root(usize),
    Scan,
    ExclusiveScan,
}

impl Goal {
    #[inline]
    fn kind(self) -> Kind {
        match self {
            Self::Barrier => Kind::Barrier,
            Self::Everyone => Kind::AllReduce,
            Self::Root(_) => Kind::Reduce,
            Self::Scan | Self::ExclusiveScan => Kind::Scan,
        }
    }
}

/// Without `input`, the contribution is in `output`. Without `output`, we get no result.
async fn run<P: Port>(
    (group, port): (&mut Group, &mut P),
    goal: Goal,
    input: Option<&[u8]>,
    mut output: Option<&mut [u8]>,
    fold: Fold<'_>,
) -> Result<()> {
    let len = input.or(output.as_deref()).map_or(0, <[u8]>::len);
    let root = if let Goal::Root(root) = goal { root } else { 0 };
    let (mut call, room) = group.begin(port, goal.kind(), root, len)?;
    if let Some(room) = output.as_deref().map(<[u8]>::len).filter(|it| *it != len) {
        let (room, len) = (room / fold.unit, len / fold.unit);
        return Err(crate::error!(
            Invalid,
            "`into` has {room} elements, where the call needs {len}"
        ));
    }
    let segment = match SEGMENT.1.min(SEGMENT.0 * call.size()) {
        most if len <= most => len,
        most => most.next_multiple_of(fold.unit),
    };
    let room = room
        .scratch
        .bytes(segment << usize::from(output.is_none()), fold.align)?;
    let (spare, substitute) = room.split_at_mut(segment);
    let mut start = 0;
    loop {
        let range = start..len.min(start + segment);
        start = range.end;
        let operand = &mut Operand {
            input: input.map(|input| &input[range.clone()]),
            spare: &mut spare[..range.len()],
            output: match &mut output {
                Some(output) => &mut output[range],
                None => &mut substitute[..range.len()],
            },
            fold,
        };
        match goal {
            Goal::Barrier | Goal::Everyone => layered::all_reduce(&mut call, operand).await?,
            Goal::Root(root) => {
                layered::reduce(&mut call, root, operand).await?;
                if root == call.rank() {
                    operand.settle();
                }
            }
            Goal::Scan | Goal::ExclusiveScan => combining::scan(&mut call, operand).await?,
        }
        if let Goal::ExclusiveScan = goal {
            combining::shift(&mut call, operand).await?;
        }
        if start == len {
            return call.end(());
        }
    }
}

#[inline(always)]
async fn run_typed<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    goal: Goal,
    (from, into): (Option<&[T]>, Option<&mut [T]>),
    operation: impl Reduction<T>,
) -> Result<()> {
    let (input, output) = (from.map(<[T]>::as_bytes), into.map(<[T]>::as_mut_bytes));
    run(on, goal, input, output, Typed::new(operation).fold()).await
}

/// A short allreduce on a whole hypercube sends the same messages as `run` would. It is flat, since
/// nested futures take as long as those messages do.
#[inline(always)]
async fn run_for_everyone<P: Port, T: Plain, R: Reduction<T>>(
    (group, port): (&mut Group, &mut P),
    goal: Goal,
    (from, into): (Option<&[T]>, &mut [T]),
    operation: R,
) -> Result<()> {
    let len = size_of_val(into);
    let is_short = HAS_ROOM_FOR_CODE
        && len <= SHORT
        && from.is_none_or(|from| from.len() == into.len())
        && group.size().is_power_of_two()
        && !group.hosts.has_layers(!R::COMMUTES);
    if !is_short {
        return run_typed((group, port), goal, (from, Some(into)), operation).await;
    }
    let (mut call, room) = group.begin(port, goal.kind(), 0, len)?;
    let (spare, kernel) = (
        room.scratch.bytes(len, align_of::<T>())?,
        Typed::new(operation),
    );
    if let Some(from) = from {
        into.copy_from_slice(from);
    }
    for level in 0..call.size().ilog2() {
        let (to, bytes) = (call.rank() ^ (1 << level), into.as_bytes());
        let (send, receive) = (
            Outgoing { to, bytes },
            Incoming {
                from: to,
                bytes: spare,
            },
        );
        call.step(&[send], &mut [receive]).await?;
        let side = if to < call.rank() {
            Side::Right
        } else {
            Side::Left
        };
        kernel.apply(into.as_mut_bytes(), side, spare);
    }
    call.end(())
}

pub(super) fn barrier<P: Port>(on: (&mut Group, &mut P)) -> impl Future<Output = Result<()>> {
    run_for_everyone::<P, u8, _>(on, Goal::Barrier, (None, &mut []), Sum)
}

pub(super) fn all_reduce<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    values: &mut [T],
    operation: impl Reduction<T>,
) -> impl Future<Output = Result<()>> {
    run_for_everyone(on, Goal::Everyone, (None, values), operation)
}

pub(super) fn all_reduce_into<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    from: &[T],
    into: &mut [T],
    operation: impl Reduction<T>,
) -> impl Future<Output = Result<()>> {
    run_for_everyone(on, Goal::Everyone, (Some(from), into), operation)
}

pub(super) async fn all_reduce_one<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    value: T,
    operation: impl Reduction<T>,
) -> Result<T> {
    let mut values = [value];
    all_reduce(on, &mut values, operation).await?;
    Ok(values[0])
}

pub(super) fn reduce<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    root: usize,
    values: &mut [T],
    operation: impl Reduction<T>,
) -> impl Future<Output = Result<()>> {
    let buffers = match on.0.rank() == root {
        true => (None, Some(values)),
        false => (Some(&*values), None),
    };
    run_typed(on, Goal::Root(root), buffers, operation)
}

pub(super) fn reduce_into<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    root: usize,
    from: &[T],
    into: &mut [T],
    operation: impl Reduction<T>,
) -> impl Future<Output = Result<()>> {
    let into = (on.0.rank() == root).then_some(into);
    run_typed(on, Goal::Root(root), (Some(from), into), operation)
}

pub(super) fn scan<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    values: &mut [T],
    operation: impl Reduction<T>,
) -> impl Future<Output = Result<()>> {
    run_typed(on, Goal::Scan, (None, Some(values)), operation)
}

pub(super) fn scan_into<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    from: &[T],
    into: &mut [T],
    operation: impl Reduction<T>,
) -> impl Future<Output = Result<()>> {
    run_typed(on, Goal::Scan, (Some(from), Some(into)), operation)
}

pub(super) async fn exclusive_scan<P: Port, T: Plain>(
    on: (&mut Group, &mut P),
    values: &mut [T],
    identity: T,
    operation: impl Reduction<T>,
) -> Result<()> {
    let is_first = on.0.rank() == 0;
    run_typed(on, Goal::ExclusiveScan, (None, Some(values)), operation).await?;
    if is_first {
        values.fill(identity);
    }
    Ok(())
}

pub(super) async fn reduce_scatter<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    from: &[T],
    into: &mut [T],
    operation: impl Reduction<T>,
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::ReduceScatter, 0, size_of_val(from))?;
    check_len("from", from, into.len().saturating_mul(call.size()))?;
    let part = size_of_val(into);
    let layout = |rank| rank * part;
    scatter_result(&mut call, &mut room.scratch, from, &layout, into, operation).await?;
    call.end(())
}

pub(super) async fn reduce_scatter_v<P: Port, T: Plain>(
    (group, port): (&mut Group, &mut P),
    from: &[T],
    counts: &[usize],
    into: &mut [T],
    operation: impl Reduction<T>,
) -> Result<()> {
    let (mut call, room) = group.begin(port, Kind::ReduceScatter, 0, size_of_val(from))?;
    let offsets = room.sent.of(counts, call.size(), from)?;
    check_len("into", into, counts[call.rank()])?;
    let layout = |rank: usize| offsets[rank];
    scatter_result(&mut call, &mut room.scratch, from, &layout, into, operation).await?;
    call.end(())
}

async fn scatter_result<P: Port, T: Plain>(
    call: &mut Call<'_, P>,
    scratch: &mut Scratch,
    from: &[T],
    layout: Layout<'_>,
    into: &mut [T],
    operation: impl Reduction<T>,
) -> Result<()> {
    let (operation, len) = (Typed::new(operation), size_of_val(from));
    let (output, spare) = scratch.bytes(2 * len, align_of::<T>())?.split_at_mut(len);
    let mut operand = Operand {
        input: Some(from.as_bytes()),
        output,
        spare,
        fold: operation.fold(),
    };
    combining::reduce_scatter(call, &mut operand, layout, into.as_mut_bytes()).await
}
