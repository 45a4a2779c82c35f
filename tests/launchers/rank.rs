//! A rank for the launcher suite. Rank 1 ends as its argument says, and the others outlast it.

use std::time::Duration;
use std::{env, thread};

use tagwire::{Error, ErrorKind, Job, Result};

fn main() -> Result<()> {
    let ending = env::args().nth(1).unwrap_or_default();
    let is_under_open_mpi = env::var_os("OMPI_COMM_WORLD_RANK").is_some();
    if ending == "third-job" {
        pass_ranks_round(&mut Job::from_env()?)?;
        pass_ranks_round(&mut Job::from_env()?)?;
    }
    let mut job = Job::from_env()?;
    pass_ranks_round(&mut job)?;
    match (job.rank(), ending.as_str()) {
        (1, "error") => return Err(Error::new(ErrorKind::Invalid, "the input is bad")),
        (1, "panic") => panic!("the input is bad"),
        (1, "abort") => job.abort(9),
        (1, "exit") => std::process::exit(5),
        (1, _) => {}
        // These never end, so the launcher must step in. Open MPI's sometimes crashes or hangs if
        // that finds ranks in its barrier, also with an MPI program on its own transports.
        (_, "error" | "panic" | "abort" | "exit") if is_under_open_mpi => {
            thread::sleep(Duration::MAX)
        }
        (_, "error" | "panic" | "abort" | "exit") => job.barrier()?,
        _ => thread::sleep(Duration::from_millis(300)),
    }
    println!("rank {} of {} ended well", job.rank(), job.size());
    Ok(())
}

fn pass_ranks_round(job: &mut Job) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let mut heard = usize::MAX;
    let next = job.peer((rank + 1) % size);
    let sent = job.isend(next, 1, Box::new(rank))?;
    job.recv(None, 1, &mut heard)?;
    job.wait(sent)?;
    assert_eq!((heard + 1) % size, rank);
    job.barrier()
}
