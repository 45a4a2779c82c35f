//! The reductions in which every member gets a result.
//!
//! Operands always meet in the order of rank, in a pattern that depends only on the team. So all
//! members compute the same bits, however their messages are timed.

use core::ops::Range;

use super::call::{Call, apart};
use super::channel::{Incoming, Outgoing, Port};
use super::reduction::{Fold, Side};
use super::team::{Layout, Team};
use crate::Result;

/// From this many bytes, members divide the arithmetic and the traffic, at twice the rounds.
const HALVING: usize = 8 << 10;
/// A pair saves only arithmetic by that.
const HALVING_IN_A_PAIR: usize = 64 << 10;

/// One member's contribution, as it grows into the result.
pub(super) struct Operand<'a> {
    /// The contribution, for as long as `output` does not have it. That saves a copy at the start.
    pub input: Option<&'a [u8]>,
    pub output: &'a mut [u8],
    /// As long as `output`.
    pub spare: &'a mut [u8],
    pub fold: Fold<'a>,
}

impl Operand<'_> {
    #[inline]
    pub fn all(&self) -> Range<usize> {
        0..self.output.len()
    }

    #[inline]
    pub fn current(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }

    /// Makes sure that `output` has the value.
    #[inline]
    pub fn settle(&mut self) {
        if let Some(input) = self.input.take() {
            self.output.copy_from_slice(input);
        }
    }

    /// Sends a range `to` a rank, and meanwhile combines another with what comes `from` a rank,
    /// which stands for lower members than ours if it `is_lower`. Only that range is valid after.
    #[inline(always)]
    pub async fn combine<P: Port>(
        &mut self,
        call: &mut Call<'_, P>,
        to: Option<(usize, Range<usize>)>,
        (from, kept): (usize, Range<usize>),
        is_lower: bool,
    ) -> Result<()> {
        let (ours, bytes) = match self.input {
            Some(input) => (input, &mut self.output[kept.clone()]),
            None => (&*self.output, &mut self.spare[..kept.len()]),
        };
        let send = to.map(|(to, given)| Outgoing {
            to,
            bytes: &ours[given],
        });
        call.step(send.as_slice(), &mut [Incoming { from, bytes }])
            .await?;
        let (other, is_left) = match self.input.take() {
            Some(input) => (&input[kept.clone()], is_lower),
            None => (&self.spare[..kept.len()], !is_lower),
        };
        let side = if is_left { Side::Left } else { Side::Right };
        self.fold.kernel.apply(&mut self.output[kept], side, other);
        Ok(())
    }
}

/// A team as the corners of a hypercube. The first members are paired to make their number a power
/// of two, and the first of a pair acts for both.
#[derive(Clone, Copy)]
struct Cube<'a> {
    team: Team<'a>,
    levels: u32,
    pairs: usize,
    /// Ours, or that of our pair.
    corner: usize,
}

impl<'a> Cube<'a> {
    #[inline]
    fn of(team: Team<'a>) -> Self {
        let levels = team.len.ilog2();
        let pairs = team.len - (1 << levels);
        Self {
            team,
            levels,
            pairs,
            corner: team.me - pairs.min(team.me.div_ceil(2)),
        }
    }

    /// The index of a corner's first member.
    #[inline]
    fn first(&self, corner: usize) -> usize {
        corner + corner.min(self.pairs)
    }

    #[inline]
    fn rank(&self, corner: usize) -> usize {
        self.team.rank(self.first(corner))
    }

    #[inline]
    fn acts(&self) -> bool {
        self.first(self.corner) == self.team.me
    }

    /// The rank of the other member of our pair.
    #[inline]
    fn mate(&self) -> Option<usize> {
        (self.corner < self.pairs).then(|| self.team.rank(self.team.me ^ 1))
    }

    /// The rank across this level, and whether it is the lower.
    #[inline]
    fn across(&self, level: u32) -> (usize, bool) {
        let other = self.corner ^ (1 << level);
        (self.rank(other), other < self.corner)
    }

    /// The part that halving leaves with a corner, and also the corner that is left with a part.
    fn mirror(&self, corner: usize) -> usize {
        corner
            .reverse_bits()
            .unbounded_shr(usize::BITS - self.levels)
    }

    /// The bytes that we keep when halving at this level, and those that we give up.
    fn halves(&self, level: u32, parts: Layout<'_>) -> [Range<usize>; 2] {
        let width = 1 << (self.levels - 1 - level);
        let kept = self.mirror(self.corner) & !(width - 1);
        [kept, kept ^ width].map(|start| parts(start)..parts(start + width))
    }

    async fn join_pair<P: Port>(
        &self,
        call: &mut Call<'_, P>,
        mate: usize,
        operand: &mut Operand<'_>,
    ) -> Result<()> {
        if self.acts() {
            let from = (mate, operand.all());
            operand.combine(call, None, from, false).await
        } else {
            call.send(mate, operand.current()).await
        }
    }

    /// Leaves each corner with the result for its [`mirror`](Self::mirror) among `parts`.
    async fn halve<P: Port>(
        &self,
        call: &mut Call<'_, P>,
        operand: &mut Operand<'_>,
        parts: Layout<'_>,
    ) -> Result<()> {
        for level in 0..self.levels {
            let ((other, is_lower), [kept, given]) =
                (self.across(level), self.halves(level, parts));
            let to = Some((other, given));
            operand.combine(call, to, (other, kept), is_lower).await?;
        }
        Ok(())
    }

    /// Retraces [`halve`](Self::halve), after which every corner has every part.
    async fn double<P: Port>(
        &self,
        call: &mut Call<'_, P>,
        bytes: &mut [u8],
        parts: Layout<'_>,
    ) -> Result<()> {
        for level in (0..self.levels).rev() {
            let (to, from) = (self.across(level).0, self.across(level).0);
            let [ours, bytes] = apart(bytes, self.halves(level, parts));
            let send = Outgoing { to, bytes: ours };
            call.step(&[send], &mut [Incoming { from, bytes }]).await?;
        }
        Ok(())
    }
}

/// Recursive doubling, or for long operands, halving and then doubling.
#[inline]
pub(super) async fn all_reduce<P: Port>(
    call: &mut Call<'_, P>,
    team: Team<'_>,
    operand: &mut Operand<'_>,
) -> Result<()> {
    let (cube, len, unit) = (Cube::of(team), operand.output.len(), operand.fold.unit);
    if let Some(mate) = cube.mate() {
        cube.join_pair(call, mate, operand).await?;
        if !cube.acts() {
            operand.input = None;
            return call.receive(mate, operand.output).await;
        }
    }
    if len
        < if cube.levels > 1 {
            HALVING
        } else {
            HALVING_IN_A_PAIR
        }
    {
        for level in 0..cube.levels {
            let (other, is_lower) = cube.across(level);
            let (to, from) = ((other, operand.all()), (other, operand.all()));
            operand.combine(call, Some(to), from, is_lower).await?;
        }
    } else {
        let parts = |part: usize| ((len / unit * part) >> cube.levels) * unit;
        cube.halve(call, operand, &parts).await?;
        cube.double(call, operand.output, &parts).await?;
    }
    operand.settle();
    match cube.mate() {
        Some(mate) => call.send(mate, operand.output).await,
        None => Ok(()),
    }
}

/// Recursive halving, and one more round that takes each part to its member.
pub(super) async fn reduce_scatter<P: Port>(
    call: &mut Call<'_, P>,
    operand: &mut Operand<'_>,
    layout: Layout<'_>,
    into: &mut [u8],
) -> Result<()> {
    let cube = Cube::of(call.everyone());
    if let Some(mate) = cube.mate() {
        cube.join_pair(call, mate, operand).await?;
    }
    let mut sends = heapless::Vec::<_, 2>::new();
    if cube.acts() {
        let parts = |part| layout(cube.first(part));
        cube.halve(call, operand, &parts).await?;
        let held = cube.mirror(cube.corner);
        for to in cube.first(held)..cube.first(held + 1) {
            let bytes = &operand.current()[layout(to)..layout(to + 1)];
            if to == call.rank() {
                into.copy_from_slice(bytes);
            } else {
                sends.extend([Outgoing { to, bytes }]);
            }
        }
    }
    let from = cube.rank(cube.mirror(cube.corner));
    let mut receive = (from != call.rank()).then_some(Incoming { from, bytes: into });
    call.step(&sends, receive.as_mut_slice()).await
}

/// Each round doubles the run of lower members that an operand stands for.
pub(super) async fn scan<P: Port>(call: &mut Call<'_, P>, operand: &mut Operand<'_>) -> Result<()> {
    let team = call.everyone();
    for level in 0..team.levels() {
        let to = Some(team.me + (1 << level)).filter(|to| *to < team.len);
        match (team.me.checked_sub(1 << level), to) {
            (Some(from), _) => {
                let (to, from) = (to.map(|to| (to, operand.all())), (from, operand.all()));
                operand.combine(call, to, from, true).await?;
            }
            (None, Some(to)) => call.send(to, operand.current()).await?,
            (None, None) => {}
        }
    }
    operand.settle();
    Ok(())
}

/// Gives each member the output of the one before it. The first keeps its own.
pub(super) async fn shift<P: Port>(
    call: &mut Call<'_, P>,
    operand: &mut Operand<'_>,
) -> Result<()> {
    let (to, bytes) = (call.rank() + 1, &*operand.output);
    let send = (to < call.size()).then_some(Outgoing { to, bytes });
    let (from, bytes) = (call.rank().checked_sub(1), &mut *operand.spare);
    let mut receive = from.map(|from| Incoming { from, bytes });
    call.step(send.as_slice(), receive.as_mut_slice()).await?;
    if from.is_some() {
        operand.output.copy_from_slice(operand.spare);
    }
    Ok(())
}
