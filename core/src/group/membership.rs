//! The calls that make groups out of a group.

use alloc::vec::Vec;

use zerocopy::IntoBytes;

use super::call::Call;
use super::channel::{Channel, Port};
use super::layered;
use super::members::Group;
use crate::hash::fold;
use crate::memory::try_vec;
use crate::wire::group::Kind;
use crate::{ErrorKind, Result, error};

/// Tells the survivors' traffic and their group from those of a split, which has a count of calls.
const AFTER_THE_END: u64 = u64::MAX;

fn ranks_where(size: usize, is_in: impl Fn(&usize) -> bool) -> Result<Vec<usize>> {
    let mut ranks = Vec::new();
    ranks.try_reserve(size)?;
    ranks.extend((0..size).filter(is_in));
    Ok(ranks)
}

pub(super) async fn split<P: Port>(
    (group, port): (&mut Group, &mut P),
    colour: usize,
    key: usize,
) -> Result<Group> {
    let own = [colour as u64, key as u64];
    let (mut call, _) = group.begin(port, Kind::Split, 0, 0)?;
    let mut wishes = try_vec(own, call.size())?;
    layered::all_gather(&mut call, wishes.as_mut_bytes(), &|rank| {
        rank * size_of_val(&own)
    })
    .await?;
    let mut ranks = ranks_where(call.size(), |rank| wishes[*rank][0] == own[0])?;
    ranks.sort_unstable_by_key(|rank| (wishes[*rank][1], *rank));
    call.end(())?;
    group.subgroup(&ranks, group.channel.calls)
}

pub(super) async fn split_by_host<P: Port>((group, port): (&mut Group, &mut P)) -> Result<Group> {
    group.begin(port, Kind::Split, 0, 0)?.0.end(())?;
    group.subgroup(group.hosts.local(), group.channel.calls)
}

/// Each member greets all others, and notes who greets it. Their notes may differ if a member dies
/// meanwhile. So each then adopts those of every lower member that is still there, in turn, and
/// passes the result to all higher ones. From the lowest that lives on, all have the same.
pub(super) async fn survivors<P: Port>((group, port): (&mut Group, &mut P)) -> Result<Group> {
    if core::mem::replace(&mut group.has_sought_survivors, true) {
        return Err(error!(
            Invalid,
            "`survivors` was called on this group before; call it on the group that it gave"
        ));
    }
    group.channel.leave(port);
    let (size, me) = (group.size(), group.rank());
    let mut peers = try_vec(group.peers()[me], size)?;
    peers.copy_from_slice(group.peers());
    let mut channel = Channel::new(fold(AFTER_THE_END, group.channel.id), peers, me);
    channel.outlasts_members = true;
    let mut call = Call::begin((port, &mut channel, &group.hosts), Kind::Survivors, 0, 0)?;

    call.greet_all();
    let mut greeted = try_vec(1u8, size)?;
    for rank in (0..me).chain(me + 1..size) {
        greeted[rank] = is_there(call.receive(rank, &mut []).await)?.into();
    }
    let (mut living, mut theirs) = (try_vec(0, size)?, try_vec(0, size)?);
    living.copy_from_slice(&greeted);
    for (rank, greeted) in greeted.into_iter().enumerate() {
        if greeted == 1 && rank < me && is_there(call.receive(rank, &mut theirs).await)? {
            living.copy_from_slice(&theirs);
        } else if greeted == 1 && rank > me {
            is_there(call.send(rank, &living).await)?;
        }
    }
    call.end(())?;
    // A member's greeting comes after all that it sent to the old group.
    group.channel.stop_discarding(port);
    group.subgroup(
        &ranks_where(size, |rank| living[*rank] == 1)?,
        AFTER_THE_END,
    )
}

/// Passes on only an error of our own.
fn is_there(outcome: Result<()>) -> Result<bool> {
    use ErrorKind::{Cancelled, Closed, PeerLost};
    match outcome {
        Err(error) if matches!(error.kind(), PeerLost | Closed | Cancelled) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
