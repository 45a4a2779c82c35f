//! Solves Poisson's equation on a grid whose rows are divided among the ranks.
//!
//! The right-hand side is made from a known solution, which the answer is then compared with.

use tagwire::reduction::{Max, Sum};
use tagwire::{Job, Result};

const ROWS: usize = 48;
const COLUMNS: usize = 64;
const HALO: u64 = 1;

fn main() -> Result<()> {
    let mut job = Job::from_env()?;
    let (rank, size) = (job.rank(), job.size());
    assert!(size <= ROWS, "there are only {ROWS} rows to share");
    let own = ROWS * rank / size * COLUMNS..ROWS * (rank + 1) / size * COLUMNS;
    let exact: Vec<f64> = own.map(|cell| (cell as f64).sin()).collect();

    let mut answer = vec![0.0; exact.len()];
    let mut residual = laplacian(&mut job, &exact)?;
    let mut direction = residual.clone();
    let mut norm = dot(&mut job, &residual, &residual)?;
    let mut steps = 0;
    // Every rank has the same bits in `norm`, so all stop at the same step.
    while norm > 1e-22 {
        let image = laplacian(&mut job, &direction)?;
        let length = norm / dot(&mut job, &direction, &image)?;
        for cell in 0..answer.len() {
            answer[cell] += length * direction[cell];
            residual[cell] -= length * image[cell];
        }
        let before = std::mem::replace(&mut norm, dot(&mut job, &residual, &residual)?);
        for (direction, residual) in direction.iter_mut().zip(&residual) {
            *direction = residual + norm / before * *direction;
        }
        steps += 1;
        assert!(steps < ROWS * COLUMNS, "it does not converge");
    }

    let errors = answer.iter().zip(&exact).map(|(a, b)| (a - b).abs());
    let worst = job
        .world()
        .all_reduce_one(errors.fold(0.0, f64::max), Max)?;
    assert!(
        norm.is_finite() && worst < 1e-8,
        "the answer is off by {worst:e}"
    );
    if rank == 0 {
        println!("{steps} steps on {size} ranks are within {worst:.1e} of the exact answer");
    }
    Ok(())
}

fn dot(job: &mut Job, a: &[f64], b: &[f64]) -> Result<f64> {
    let own: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
    job.world().all_reduce_one(own, Sum)
}

/// The five-point operator on our rows, with zeros round the grid.
fn laplacian(job: &mut Job, own: &[f64]) -> Result<Vec<f64>> {
    let (first, last) = (&own[..COLUMNS], &own[own.len() - COLUMNS..]);
    let (mut above, mut below) = ([0.0; COLUMNS], [0.0; COLUMNS]);
    let up = job.rank().checked_sub(1).map(|rank| job.peer(rank));
    let down = job.peers().get(job.rank() + 1).copied();
    let mut sides = [(up, first, &mut above), (down, last, &mut below)];
    // Neighbours turn to each other at the same time, so no rank waits for a chain of them.
    sides.rotate_left(job.rank() % 2);
    for (neighbour, edge, halo) in sides {
        if let Some(neighbour) = neighbour {
            job.send_recv((neighbour, HALO, edge), (neighbour, HALO, halo))?;
        }
    }

    let grid = [&above, own, &below].concat();
    let apply = |at: usize| {
        let column = at % COLUMNS;
        let left = if column > 0 { grid[at - 1] } else { 0.0 };
        let right = if column < COLUMNS - 1 {
            grid[at + 1]
        } else {
            0.0
        };
        4.0 * grid[at] - left - right - grid[at - COLUMNS] - grid[at + COLUMNS]
    };
    Ok((COLUMNS..COLUMNS + own.len()).map(apply).collect())
}
