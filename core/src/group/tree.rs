//! The algorithms with a root, on one binomial tree.
//!
//! At each level, two neighbouring runs of members join. A run is held by the root if that lies in
//! it, and otherwise by its first member. So any root keeps the order of rank, at no extra hop.

use core::ops::Range;

use super::call::Call;
use super::channel::Port;
use super::combining::Operand;
use super::team::{Layout, Team};
use crate::Result;

/// What joins us to another member at one level.
struct Edge {
    rank: usize,
    /// Whether that member is nearer to the root.
    is_parent: bool,
    /// The members on the far side from the root.
    below: Range<usize>,
}

fn edge(team: &Team<'_>, root: usize, level: u32) -> Option<Edge> {
    let width = 1 << level;
    let run = |start: usize| start..team.len.min(start + width);
    let holder = |run: &Range<usize>| if run.contains(&root) { root } else { run.start };
    let own = run(team.me & !(width - 1));
    let other = run(own.start ^ width);
    if other.is_empty() || holder(&own) != team.me {
        return None;
    }
    let is_parent = other.contains(&root) || (team.me != root && other.start < own.start);
    Some(Edge {
        rank: team.rank(holder(&other)),
        is_parent,
        below: if is_parent { own } else { other },
    })
}

pub(super) async fn broadcast<P: Port>(
    call: &mut Call<'_, P>,
    team: Team<'_>,
    root: usize,
    bytes: &mut [u8],
) -> Result<()> {
    for level in (0..team.levels()).rev() {
        match edge(&team, root, level) {
            Some(edge) if edge.is_parent => call.receive(edge.rank, bytes).await?,
            Some(edge) => call.send(edge.rank, bytes).await?,
            None => {}
        }
    }
    Ok(())
}

/// Leaves the result in the root's operand.
pub(super) async fn reduce<P: Port>(
    call: &mut Call<'_, P>,
    team: Team<'_>,
    root: usize,
    operand: &mut Operand<'_>,
) -> Result<()> {
    for level in 0..team.levels() {
        match edge(&team, root, level) {
            Some(edge) if edge.is_parent => call.send(edge.rank, operand.current()).await?,
            Some(edge) => {
                let (from, is_lower) = ((edge.rank, operand.all()), edge.below.start < team.me);
                operand.combine(call, None, from, is_lower).await?;
            }
            None => {}
        }
    }
    Ok(())
}

/// Each member starts with its own part in place, and needs room for those below it.
pub(super) async fn gather<P: Port>(
    call: &mut Call<'_, P>,
    team: Team<'_>,
    root: usize,
    bytes: &mut [u8],
    layout: Layout<'_>,
) -> Result<()> {
    for level in 0..team.levels() {
        if let Some(edge) = edge(&team, root, level) {
            let parts = &mut bytes[layout(edge.below.start)..layout(edge.below.end)];
            match edge.is_parent {
                true => call.send(edge.rank, parts).await?,
                false => call.receive(edge.rank, parts).await?,
            }
        }
    }
    Ok(())
}

/// The reverse of [`gather`].
pub(super) async fn scatter<P: Port>(
    call: &mut Call<'_, P>,
    team: Team<'_>,
    root: usize,
    bytes: &mut [u8],
    layout: Layout<'_>,
) -> Result<()> {
    for level in (0..team.levels()).rev() {
        if let Some(edge) = edge(&team, root, level) {
            let parts = &mut bytes[layout(edge.below.start)..layout(edge.below.end)];
            match edge.is_parent {
                true => call.receive(edge.rank, parts).await?,
                false => call.send(edge.rank, parts).await?,
            }
        }
    }
    Ok(())
}
