//! The image's partner on Linux: a job of any size, each rank of which answers one call.
//! With the argument `sum`, the ranks then join the image in an allreduce.

extern crate alloc;

#[expect(dead_code, reason = "only the image calls")]
#[path = "src/exchange.rs"]
mod exchange;
#[expect(dead_code, reason = "only the image invites")]
#[path = "src/sum.rs"]
mod sum;

fn main() -> tagwire::Result<()> {
    let mut job = tagwire::Job::from_env()?;
    let (rank, size) = (job.rank(), job.size());
    if rank == 0 {
        let word = |peer: &tagwire::Peer| Ok(format!("peer={}", job.peer_address(*peer)?));
        let words: tagwire::Result<Vec<_>> = job.peers().iter().map(word).collect();
        println!("{}", words?.join(" "));
    }
    let mut buffer = vec![0; exchange::LONGEST];
    exchange::answer(&mut job, &mut buffer, |line| println!("{line}"))?;
    if std::env::args().any(|word| word == "sum") {
        let ranks = job.peers().to_vec();
        println!("sums checked among {}", sum::accept(&mut job, ranks)?);
    }

    // The same endpoint serves the rest of the job, over the host's own devices.
    let (next, previous) = (
        job.peer((rank + 1) % size),
        job.peer((rank + size - 1) % size),
    );
    let greeting = job.irecv(previous, 0, vec![0usize])?;
    job.send(next, 0, &rank)?;
    println!("rank {rank} heard from rank {}", job.wait(greeting)?.1[0]);
    job.barrier()?;
    job.close()
}
