//! Heat spreads over a plate whose rows are divided among the ranks.
//!
//! The start is a product of sines, which each step only scales, so the answer is known exactly.

use std::f64::consts::PI;

use tagwire::{Job, Result};

const ROWS: usize = 240;
const COLUMNS: usize = 1024;
const STEPS: i32 = 100;
const HALO: u64 = 1;
const ERROR: u64 = 2;

/// With a cold cell at each end.
type Row = [f64; COLUMNS + 2];

fn main() -> Result<()> {
    let mut job = Job::from_env()?;
    let (rank, size) = (job.rank(), job.size());
    assert!(size <= ROWS, "there are only {ROWS} rows to share");
    let own = ROWS * rank / size + 1..=ROWS * (rank + 1) / size;

    // The first and last rows are copies of the neighbours' edges, or the cold rim.
    let mut plate: Vec<Row> = (own.start() - 1..=own.end() + 1).map(start).collect();
    let mut next = plate.clone();
    for _ in 0..STEPS {
        exchange_halos(&mut job, &mut plate)?;
        for (row, near) in next[1..].iter_mut().zip(plate.windows(3)) {
            for x in 1..=COLUMNS {
                row[x] = (near[0][x] + near[2][x] + near[1][x - 1] + near[1][x + 1]) / 4.0;
            }
        }
        std::mem::swap(&mut plate, &mut next);
    }

    let decay = ((angle(1, ROWS).cos() + angle(1, COLUMNS).cos()) / 2.0).powi(STEPS);
    let cells = own
        .zip(&plate[1..])
        .flat_map(|(y, row)| start(y).into_iter().zip(row));
    let mut worst = cells
        .map(|(was, is)| (was * decay - is).abs())
        .fold(0.0, f64::max);
    if rank > 0 {
        let root = job.peer(0);
        return job.send(root, ERROR, &worst);
    }
    for _ in 1..size {
        let mut theirs = 0.0f64;
        job.recv(None, ERROR, &mut theirs)?;
        worst = worst.max(theirs);
    }
    assert!(worst < 1e-12, "the answer is off by {worst:e}");
    println!("{STEPS} steps on {size} ranks are within {worst:.1e} of the exact answer");
    Ok(())
}

fn exchange_halos(job: &mut Job, plate: &mut [Row]) -> Result<()> {
    let above = job.rank().checked_sub(1).map(|rank| job.peer(rank));
    let below = job.peers().get(job.rank() + 1).copied();
    let [top, own @ .., bottom] = plate else {
        unreachable!("every rank has a row")
    };
    let sides = [(above, top, &own[0]), (below, bottom, &own[own.len() - 1])];
    job.scope(|scope| {
        for (neighbour, halo, edge) in sides {
            if let Some(neighbour) = neighbour {
                scope.recv(neighbour, HALO, halo)?;
                scope.send(neighbour, HALO, edge)?;
            }
        }
        Ok(())
    })
}

fn start(y: usize) -> Row {
    std::array::from_fn(|x| angle(y, ROWS).sin() * angle(x, COLUMNS).sin())
}

fn angle(cell: usize, cells: usize) -> f64 {
    PI * cell as f64 / (cells + 1) as f64
}
