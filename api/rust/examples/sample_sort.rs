//! Sorts numbers that are spread over the ranks, so that each rank ends with a run of the whole.
//!
//! The input is a shuffle of 0 to `COUNT`, so every number must end at its own position.

use tagwire::reduction::Sum;
use tagwire::{Job, Result};

const COUNT: u64 = 1 << 20;
const SAMPLES: usize = 64;

fn main() -> Result<()> {
    let mut job = Job::from_env()?;
    let mut world = job.world();
    let (rank, size) = (world.rank(), world.size());
    let mut keys: Vec<u64> = (rank as u64..COUNT).step_by(size).map(shuffle).collect();
    keys.sort_unstable();

    // All ranks see the same samples, and so choose the same bounds.
    let own: Vec<u64> = (0..SAMPLES)
        .map(|n| keys[n * keys.len() / SAMPLES])
        .collect();
    let mut samples = vec![0; SAMPLES * size];
    world.all_gather(&own, &mut samples)?;
    samples.sort_unstable();
    let start = |rank: usize| match samples.get(rank * SAMPLES) {
        Some(bound) => keys.partition_point(|key| key < bound),
        None => keys.len(),
    };
    let parts: Vec<&[u64]> = (0..size)
        .map(|to| &keys[start(to)..start(to + 1)])
        .collect();
    let mut run = world.all_to_all_vec(&parts)?.into_vec();
    run.sort();

    let len = run.len() as u64;
    let mut first = [len];
    world.exclusive_scan(&mut first, 0, Sum)?;
    assert!(
        run.into_iter().eq(first[0]..first[0] + len),
        "rank {rank} has wrong keys"
    );
    assert_eq!(world.all_reduce_one(len, Sum)?, COUNT);
    if rank == 0 {
        println!("{COUNT} keys are in order on {size} ranks");
    }
    Ok(())
}

/// Each step can be undone, so no two numbers below `COUNT` give the same.
fn shuffle(number: u64) -> u64 {
    let number = number * 0x9e37_79b1 % COUNT;
    (number ^ number >> 9) * 0x85eb_ca6b % COUNT
}
