//! The algorithms that work within each host, and between one member of each.

use super::call::Call;
use super::channel::Port;
use super::combining::{self, Operand};
use super::team::{Layout, Team};
use super::{spreading, tree};
use crate::Result;

/// From this many bytes, a broadcast between hosts is a scatter and an allgather, so that the root's
/// link carries them twice in all, and not once for each level of the tree.
const SCATTERED: usize = 64 << 10;

pub(super) async fn broadcast<P: Port>(
    call: &mut Call<'_, P>,
    root: usize,
    bytes: &mut [u8],
) -> Result<()> {
    let (hosts, everyone) = (call.hosts, call.everyone());
    let (across, root, local) = match hosts.layers(root, false) {
        Some(it) => (it.across, it.root, Some((it.local, it.speaker))),
        None if hosts.is_one() => (None, root, Some((everyone, root))),
        None => (Some(everyone), root, None),
    };
    if let Some(team) = across {
        broadcast_between_hosts(call, team, root, bytes).await?;
    }
    match local {
        Some((team, speaker)) => tree::broadcast(call, team, speaker, bytes).await,
        None => Ok(()),
    }
}

async fn broadcast_between_hosts<P: Port>(
    call: &mut Call<'_, P>,
    team: Team<'_>,
    root: usize,
    bytes: &mut [u8],
) -> Result<()> {
    let len = bytes.len();
    if len < SCATTERED || team.len <= 4 {
        return tree::broadcast(call, team, root, bytes).await;
    }
    let layout = |index: usize| len.min(index * len.div_ceil(team.len));
    tree::scatter(call, team, root, bytes, &layout).await?;
    spreading::all_gather(call, team, bytes, &layout).await
}

pub(super) async fn reduce<P: Port>(
    call: &mut Call<'_, P>,
    root: usize,
    operand: &mut Operand<'_>,
) -> Result<()> {
    let (hosts, everyone) = (call.hosts, call.everyone());
    let Some(layers) = hosts.layers(root, !operand.fold.commutes) else {
        return tree::reduce(call, everyone, root, operand).await;
    };
    tree::reduce(call, layers.local, layers.speaker, operand).await?;
    match layers.across {
        Some(team) => tree::reduce(call, team, layers.root, operand).await,
        None => Ok(()),
    }
}

#[inline]
pub(super) async fn all_reduce<P: Port>(
    call: &mut Call<'_, P>,
    operand: &mut Operand<'_>,
) -> Result<()> {
    let hosts = call.hosts;
    let layers = hosts.layers(0, !operand.fold.commutes);
    let mut across = Some(call.everyone());
    if let Some(layers) = &layers {
        tree::reduce(call, layers.local, layers.speaker, operand).await?;
        across = layers.across;
    }
    if let Some(team) = across {
        combining::all_reduce(call, team, operand).await?;
    }
    match layers {
        Some(layers) => tree::broadcast(call, layers.local, layers.speaker, operand.output).await,
        None => Ok(()),
    }
}

/// Each member starts with its own part in place.
pub(super) async fn all_gather<P: Port>(
    call: &mut Call<'_, P>,
    bytes: &mut [u8],
    layout: Layout<'_>,
) -> Result<()> {
    let (hosts, everyone) = (call.hosts, call.everyone());
    let Some(layers) = hosts.layers(0, true) else {
        return spreading::all_gather(call, everyone, bytes, layout).await;
    };
    let (local, first) = (layers.local, layers.local.rank(0));
    tree::gather(call, local, 0, bytes, &|index| layout(first + index)).await?;
    if let Some(team) = layers.across {
        let by_host = |index| match index < team.len {
            true => layout(team.rank(index)),
            false => layout(everyone.len),
        };
        spreading::all_gather(call, team, bytes, &by_host).await?;
    }
    tree::broadcast(call, local, 0, bytes).await
}
