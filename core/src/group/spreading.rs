//! The algorithms that move a part from or to every member.

use super::call::{Call, apart};
use super::channel::{Incoming, Outgoing, Port, WINDOW};
use super::scratch::Scratch;
use super::team::{Layout, Team};
use super::tree;
use crate::Result;

/// Parts up to this long are worth passing through other members, to save messages.
const RELAYED: usize = 256;

/// The part for each rank.
pub(super) type Source<'a> = &'a (dyn Fn(usize) -> &'a [u8] + Sync);

fn is_relayed(team: &Team<'_>, part: usize) -> bool {
    team.len > WINDOW && part <= RELAYED
}

/// Each member starts with its own part in place. In each round it passes all that it has to a
/// member behind it, which takes two messages where the parts wrap round the end of the buffer.
pub(super) async fn all_gather<P: Port>(
    call: &mut Call<'_, P>,
    team: Team<'_>,
    bytes: &mut [u8],
    layout: Layout<'_>,
) -> Result<()> {
    for level in 0..team.levels() {
        let distance = 1 << level;
        let (to, from) = (team.behind(distance), team.ahead(distance));
        let count = distance.min(team.len - distance);
        let [sent, received] = [team.me, from].map(|first| {
            let wrapped = (first + count).saturating_sub(team.len);
            let unwrapped = layout(first)..layout(first + count - wrapped);
            (unwrapped, layout(0)..layout(wrapped), 1 + wrapped.min(1))
        });
        let [a, b, c, d] = apart(bytes, [sent.0, sent.1, received.0, received.1]);
        let (to, from) = (team.rank(to), team.rank(from));
        let sends = [a, b].map(|bytes| Outgoing { to, bytes });
        let mut receives = [c, d].map(|bytes| Incoming { from, bytes });
        call.step(&sends[..sent.2], &mut receives[..received.2])
            .await?;
    }
    Ok(())
}

/// Sends each other member its part of `source`, and receives its part of `target`, a window of
/// members at a time. Our own part is left alone. If it `skips_empty`, both sides of an empty part
/// must be sure of that.
pub(super) async fn direct<P: Port>(
    call: &mut Call<'_, P>,
    source: Option<Source<'_>>,
    target: Option<(&mut [u8], Layout<'_>)>,
    skips_empty: bool,
) -> Result<()> {
    let team = call.everyone();
    let (bytes, layout) = target.unzip();
    let mut before = bytes.unwrap_or_default();
    let mut rest =
        (layout.and_then(|layout| before.split_off_mut(layout(team.me + 1)..))).unwrap_or_default();
    let mut distances = 1..team.len;
    while !distances.is_empty() {
        let mut sends = heapless::Vec::<_, WINDOW>::new();
        let mut receives = heapless::Vec::<_, WINDOW>::new();
        for distance in distances.by_ref().take(WINDOW) {
            let (to, from) = (team.behind(distance), team.ahead(distance));
            if from == 0 {
                rest = core::mem::take(&mut before);
            }
            let is_moved = |len: usize| len > 0 || !skips_empty;
            let part = source.map(|source| source(to));
            if let Some(bytes) = part.filter(|part| is_moved(part.len())) {
                sends.extend([Outgoing { to, bytes }]);
            }
            let len = layout.map(|layout| layout(from + 1) - layout(from));
            if let Some(len) = len.filter(|len| is_moved(*len)) {
                let bytes;
                (bytes, rest) = core::mem::take(&mut rest).split_at_mut(len);
                receives.extend([Incoming { from, bytes }]);
            }
        }
        call.step(&sends, &mut receives).await?;
    }
    Ok(())
}

/// For parts of one length. `into` counts only on the root.
pub(super) async fn gather<P: Port>(
    call: &mut Call<'_, P>,
    scratch: &mut Scratch,
    root: usize,
    own: &[u8],
    into: &mut [u8],
) -> Result<()> {
    let (team, part) = (call.everyone(), own.len());
    if !is_relayed(&team, part) {
        return gather_directly(call, root, own, into, &|rank| rank * part).await;
    }
    let (first, bytes) = match team.me == root {
        true => (0, into),
        false => (team.me, scratch.bytes((team.len - team.me) * part, 1)?),
    };
    let layout = |rank| (rank - first) * part;
    bytes[layout(team.me)..][..part].copy_from_slice(own);
    tree::gather(call, team, root, bytes, &layout).await
}

/// `into` and `layout` count only on the root.
pub(super) async fn gather_directly<P: Port>(
    call: &mut Call<'_, P>,
    root: usize,
    own: &[u8],
    into: &mut [u8],
    layout: Layout<'_>,
) -> Result<()> {
    if call.rank() != root {
        return call.send(root, own).await;
    }
    into[layout(root)..layout(root + 1)].copy_from_slice(own);
    direct(call, None, Some((into, layout)), false).await
}

/// For parts of one length. `from` counts only on the root.
pub(super) async fn scatter<P: Port>(
    call: &mut Call<'_, P>,
    scratch: &mut Scratch,
    root: usize,
    from: &[u8],
    own: &mut [u8],
) -> Result<()> {
    let (team, part) = (call.everyone(), own.len());
    if !is_relayed(&team, part) {
        return scatter_directly(call, root, &|rank| &from[rank * part..][..part], own).await;
    }
    let first = if team.me == root { 0 } else { team.me };
    let bytes = scratch.bytes((team.len - first) * part, 1)?;
    if team.me == root {
        bytes.copy_from_slice(from);
    }
    let layout = |rank| (rank - first) * part;
    tree::scatter(call, team, root, bytes, &layout).await?;
    own.copy_from_slice(&bytes[layout(team.me)..][..part]);
    Ok(())
}

/// `source` counts only on the root.
pub(super) async fn scatter_directly<P: Port>(
    call: &mut Call<'_, P>,
    root: usize,
    source: Source<'_>,
    own: &mut [u8],
) -> Result<()> {
    if call.rank() != root {
        return call.receive(root, own).await;
    }
    own.copy_from_slice(source(root));
    direct(call, Some(source), None, false).await
}

/// For parts of `part` bytes each.
#[inline]
pub(super) async fn all_to_all<P: Port>(
    call: &mut Call<'_, P>,
    scratch: &mut Scratch,
    part: usize,
    from: &[u8],
    into: &mut [u8],
) -> Result<()> {
    let team = call.everyone();
    if is_relayed(&team, part) {
        return relay_all(call, scratch, part, from, into).await;
    }
    let source = |rank: usize| &from[rank * part..][..part];
    all_to_all_directly(call, &source, into, &|rank| rank * part, false).await
}

#[inline]
pub(super) async fn all_to_all_directly<P: Port>(
    call: &mut Call<'_, P>,
    source: Source<'_>,
    into: &mut [u8],
    layout: Layout<'_>,
    skips_empty: bool,
) -> Result<()> {
    let me = call.rank();
    into[layout(me)..layout(me + 1)].copy_from_slice(source(me));
    direct(call, Some(source), Some((into, layout)), skips_empty).await
}

/// Bruck's algorithm: a part that must go `distance` ahead moves once for each bit of that.
/// On its way it lies where the part from as far behind belongs.
async fn relay_all<P: Port>(
    call: &mut Call<'_, P>,
    scratch: &mut Scratch,
    part: usize,
    from: &[u8],
    into: &mut [u8],
) -> Result<()> {
    let team = call.everyone();
    let place = |rank: usize| rank * part..(rank + 1) * part;
    for distance in 0..team.len {
        into[place(team.behind(distance))].copy_from_slice(&from[place(team.ahead(distance))]);
    }
    let (packed, landed) = scratch.bytes(2 * from.len(), 1)?.split_at_mut(from.len());
    for level in 0..team.levels() {
        let moving = || (0..team.len).filter(|distance| distance >> level & 1 == 1);
        for (index, distance) in moving().enumerate() {
            packed[place(index)].copy_from_slice(&into[place(team.behind(distance))]);
        }
        let len = moving().count() * part;
        let (to, from) = (team.ahead(1 << level), team.behind(1 << level));
        let (bytes, landed) = (&packed[..len], &mut landed[..len]);
        let receive = Incoming {
            from,
            bytes: landed,
        };
        call.step(&[Outgoing { to, bytes }], &mut [receive]).await?;
        for (index, distance) in moving().enumerate() {
            into[place(team.behind(distance))].copy_from_slice(&landed[place(index)]);
        }
    }
    Ok(())
}
