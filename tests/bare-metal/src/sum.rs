//! An allreduce among the image and Linux ranks, which both compile this file.

use alloc::vec::Vec;

use tagwire::reduction::Sum;
use tagwire::{Endpoint, Group, Peer, Result};

const INVITATION: u64 = 4 << 32;

/// Makes a group of these ranks and, after them, this endpoint. Returns its size.
pub fn invite(end: &mut Endpoint, mut members: Vec<Peer>) -> Result<usize> {
    (members.iter()).try_for_each(|rank| end.send(*rank, INVITATION, &()))?;
    members.push(end.add_peer(&end.address())?);
    add_up(end, &members)
}

/// Joins the first peer that [invites](invite) these ranks.
pub fn accept(end: &mut Endpoint, mut members: Vec<Peer>) -> Result<usize> {
    members.push(end.recv(None, INVITATION, &mut ())?.source);
    add_up(end, &members)
}

fn add_up(end: &mut Endpoint, members: &[Peer]) -> Result<usize> {
    let mut group = Group::new(end, members)?;
    let (rank, size) = (group.rank(), group.size());
    // Short operands and long ones take different algorithms.
    for len in [1, 10_000] {
        let mut values: Vec<f64> = (0..len).map(|index| (index << rank) as f64 + 0.5).collect();
        end.group(&mut group).all_reduce(&mut values, Sum)?;
        let sum = |index: usize| (index * ((1 << size) - 1)) as f64 + size as f64 / 2.0;
        assert!(values.into_iter().eq((0..len).map(sum)), "a wrong sum");
    }
    Ok(size)
}
