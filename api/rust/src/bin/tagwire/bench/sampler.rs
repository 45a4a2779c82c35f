//! Runs a pattern in step on all its ranks, and times its rounds on the first.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use tagwire::{Endpoint, Peer, Result};

use super::payload::Coverage;

/// Tags below this are the patterns'.
const CONTROL: u64 = 1 << 63;
/// Rounds are agreed in bursts of about this length, and progress is drawn between them.
const BURST: Duration = Duration::from_millis(20);
/// Bounds the memory for samples on a long run; later rounds count towards the mean only.
const MOST_SAMPLES: usize = 1 << 24;

/// One rank's view of the two. In a collective, every other rank is paired with the one that leads.
pub struct Pair<'a> {
    pub endpoint: &'a mut Endpoint,
    pub peer: Peer,
    /// Whether this is rank 0, which keeps the time.
    pub leads: bool,
    /// The ranks that it tells how many rounds come.
    pub followers: &'a [Peer],
}

impl Pair<'_> {
    fn announce(&mut self, rounds: u64) -> Result<()> {
        (self.followers.iter()).try_for_each(|peer| self.endpoint.send(*peer, CONTROL, &rounds))
    }

    /// Waits for the other rank to get here too.
    pub fn meet(&mut self) -> Result<()> {
        self.endpoint.send(self.peer, CONTROL, &())?;
        self.endpoint.recv(self.peer, CONTROL, &mut ()).map(drop)
    }
}

/// Traffic that repeats.
pub trait Pattern {
    /// How many operations a round counts for.
    fn operations(&self) -> usize;

    /// Does this rank's part of one round.
    fn round(&mut self, pair: &mut Pair<'_>, coverage: Coverage) -> Result<()>;
}

/// Nanoseconds per operation.
pub struct Timing {
    pub median: f64,
    pub p99: f64,
    pub mean: f64,
    pub operations: u64,
}

/// Returns the timing on the rank that leads.
pub fn measure(
    pair: &mut Pair<'_>,
    pattern: &mut dyn Pattern,
    length: Duration,
    progress: &ProgressBar,
) -> Result<Option<Timing>> {
    pattern.round(pair, Coverage::Whole)?;
    let timing = match pair.leads {
        true => Some(lead(pair, pattern, length, progress)?),
        false => follow(pair, pattern).map(|()| None)?,
    };
    pattern.round(pair, Coverage::Whole)?;
    Ok(timing)
}

fn follow(pair: &mut Pair<'_>, pattern: &mut dyn Pattern) -> Result<()> {
    let mut rounds = 0u64;
    loop {
        pair.endpoint.recv(pair.peer, CONTROL, &mut rounds)?;
        if rounds == 0 {
            return Ok(());
        }
        (0..rounds).try_for_each(|_| pattern.round(pair, Coverage::Ends))?;
    }
}

fn lead(
    pair: &mut Pair<'_>,
    pattern: &mut dyn Pattern,
    length: Duration,
    progress: &ProgressBar,
) -> Result<Timing> {
    let mut burst = vec![0.0; 1];
    let warm = Instant::now() + length / 10;
    while Instant::now() < warm {
        let took = time_burst(pair, pattern, &mut burst)?;
        if took < BURST.min(length / 10) / 2 {
            burst.resize(2 * burst.len(), 0.0);
        }
    }

    let (mut samples, mut total, mut rounds) = (Vec::new(), Duration::ZERO, 0);
    let end = Instant::now() + length;
    while rounds == 0 || Instant::now() < end {
        let took = time_burst(pair, pattern, &mut burst)?;
        (total, rounds) = (total + took, rounds + burst.len());
        samples.extend(burst.iter().take(MOST_SAMPLES - samples.len()));
        progress.inc(took.as_micros() as u64);
    }
    pair.announce(0)?;

    let per_round = pattern.operations() as f64;
    let mut percentile = |percent: usize| {
        let rank = (samples.len() * percent).div_ceil(100) - 1;
        f64::from(*samples.select_nth_unstable_by(rank, f32::total_cmp).1) / per_round
    };
    Ok(Timing {
        median: percentile(50),
        p99: percentile(99),
        mean: total.as_nanos() as f64 / (rounds as f64 * per_round),
        operations: rounds as u64 * pattern.operations() as u64,
    })
}

/// Fills `samples` with the nanoseconds of consecutive rounds, and returns their sum.
fn time_burst(
    pair: &mut Pair<'_>,
    pattern: &mut dyn Pattern,
    samples: &mut [f32],
) -> Result<Duration> {
    // One more round comes first, untimed: it would include the peer's learning of the burst.
    let rounds = samples.len() as u64 + 1;
    pair.announce(rounds)?;
    pattern.round(pair, Coverage::Ends)?;
    let start = Instant::now();
    let mut last = start;
    for sample in samples {
        pattern.round(pair, Coverage::Ends)?;
        let now = Instant::now();
        *sample = (now - last).as_nanos() as u64 as f32;
        last = now;
    }
    Ok(last - start)
}
