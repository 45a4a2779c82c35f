//! Two ranks hit a counter back and forth.
fn main() -> tagwire::Result<()> {
    let mut job = tagwire::Job::from_env()?;
    let (serves, other) = (job.rank() == 0, job.rank() ^ 1);
    let mut hits = 0u32;
    for turn in 0..2000 {
        match (turn % 2 == 0) == serves {
            true => job.send(other, 7, &(hits + 1))?,
            false => _ = job.recv_from(other, 7, &mut hits)?,
        }
    }
    println!("rank {} last heard of hit {hits}", job.rank());
    Ok(())
}
