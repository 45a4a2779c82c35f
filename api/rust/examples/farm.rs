//! A farm that counts primes, and finishes though any of its ranks is killed.
//!
//! ```sh
//! tagwire run -n 4 --keep-going farm 0 2    # ranks 0 and 2 kill themselves on the way
//! ```
//!
//! It has no master to lose: every rank keeps the table of results. They share out a batch of open
//! tasks, merge their tables, and after a death go on as the group of the living.

use tagwire::reduction::Max;
use tagwire::{ErrorKind, Job, Result};

const TASKS: usize = 100;
const NUMBERS_PER_TASK: usize = 10_000;
const PRIMES_BELOW_A_MILLION: i64 = 78_498;
const BATCH: usize = 4;
const OPEN: i64 = -1;

fn main() -> Result<()> {
    let mut job = Job::from_env()?;
    let rank = job.rank();
    let is_doomed = std::env::args()
        .skip(1)
        .any(|word| word == rank.to_string());
    let mut farm = job.world().split(0, rank)?;

    let (mut results, mut merged) = (vec![OPEN; TASKS], vec![OPEN; TASKS]);
    let mut batches = 0;
    loop {
        match job
            .group(&mut farm)
            .all_reduce_into(&results, &mut merged, Max)
        {
            Ok(()) => results.copy_from_slice(&merged),
            // A rank that had all the results may have closed already.
            Err(error) if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed) => {
                farm = job.group(&mut farm).survivors()?;
                continue;
            }
            Err(error) => return Err(error),
        }
        let open: Vec<usize> = (0..TASKS).filter(|task| results[*task] == OPEN).collect();
        if open.is_empty() {
            break;
        }
        for &task in open
            .iter()
            .skip(farm.rank())
            .step_by(farm.size())
            .take(BATCH)
        {
            results[task] = count_primes(task);
        }
        batches += 1;
        if is_doomed && batches == 2 + rank % 2 {
            // SAFETY: it touches no memory.
            unsafe { libc::raise(libc::SIGKILL) };
        }
    }

    let primes: i64 = results.iter().sum();
    assert_eq!(primes, PRIMES_BELOW_A_MILLION);
    if farm.rank() == 0 {
        println!(
            "{primes} primes, with {} of {} ranks left",
            farm.size(),
            job.size()
        );
    }
    Ok(())
}

fn count_primes(task: usize) -> i64 {
    let is_prime = |n: &usize| *n > 1 && (2..=n.isqrt()).all(|factor| !n.is_multiple_of(factor));
    let numbers = task * NUMBERS_PER_TASK..(task + 1) * NUMBERS_PER_TASK;
    numbers.filter(is_prime).count() as i64
}
