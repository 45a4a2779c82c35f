//! A rank of a job in which some run the last release. It is built against that and against today's
//! crates, so it may use only what was released.

use std::time::Duration;
use std::{env, thread};

use tagwire::{Envelope, Job, Op, Peer, RegionOptions, Remote, Result};

const LENGTHS: [usize; 10] = [0, 1, 8, 40, 100, 4096, 5000, 70_000, 1 << 20, 3 << 20];
const WINDOW: usize = 1 << 20;
/// Together far more than the credit that the suite's budget allows.
const FLOOD: usize = 4000;

fn bytes(len: usize, seed: usize) -> Vec<u8> {
    let byte = |at: usize| (at + at / 251 + seed * 37) as u8;
    (0..len).map(byte).collect()
}

/// Rank 0 leads each step, and so has the other role in the second half of it.
struct Pair {
    job: Job,
    peer: Peer,
    leads: bool,
}

impl Pair {
    fn each_way(
        &mut self,
        act: impl Fn(&mut Job, Peer) -> Result<()>,
        answer: impl Fn(&mut Job, Peer) -> Result<()>,
    ) -> Result<()> {
        for acts in [self.leads, !self.leads] {
            match acts {
                true => act(&mut self.job, self.peer)?,
                false => answer(&mut self.job, self.peer)?,
            }
            self.job.barrier()?;
        }
        Ok(())
    }
}

fn expect(job: &mut Job, peer: Peer, tag: u64, expected: &[u8]) -> Result<Option<u64>> {
    let mut room = vec![0u8; expected.len() + 1];
    let status = job.recv(peer, tag, &mut room[..])?;
    assert!(room[..status.len as usize] == *expected, "tag {tag}");
    Ok(status.data)
}

fn send_every_length(job: &mut Job, peer: Peer) -> Result<()> {
    for (seed, len) in LENGTHS.into_iter().enumerate() {
        let (bytes, envelope) = (bytes(len, seed), Envelope::tagged(u64::MAX));
        job.send(peer, 1, &bytes[..])?;
        job.run(Op::send(peer, envelope.with_data(len as u64), &bytes[..]).synchronous())?;
        job.run(Op::send(peer, 2, &bytes[..]).delivered())?;
    }
    Ok(())
}

fn receive_every_length(job: &mut Job, peer: Peer) -> Result<()> {
    for (seed, len) in LENGTHS.into_iter().enumerate() {
        let bytes = bytes(len, seed);
        assert_eq!(expect(job, peer, 1, &bytes)?, None);
        assert_eq!(expect(job, peer, u64::MAX, &bytes)?, Some(len as u64));
        expect(job, peer, 2, &bytes)?;
    }
    Ok(())
}

/// The second flood needs the credit that the first has given back.
fn flood(job: &mut Job, peer: Peer) -> Result<()> {
    let mut requests = Vec::new();
    for number in 0..FLOOD {
        requests.push(job.isend(peer, 3, bytes(1000, number))?);
    }
    job.send(peer, 4, &[0u8; 0])?;
    for request in requests {
        job.wait(request)?;
    }
    (0..FLOOD).try_for_each(|number| job.send(peer, 3, &bytes(number % 2000, number)[..]))
}

fn receive_flood(job: &mut Job, peer: Peer) -> Result<()> {
    thread::sleep(Duration::from_millis(50));
    expect(job, peer, 4, &[])?;
    for number in 0..FLOOD {
        expect(job, peer, 3, &bytes(1000, number))?;
    }
    for number in 0..FLOOD {
        expect(job, peer, 3, &bytes(number % 2000, number))?;
    }
    // Long enough for idle credit to be asked back.
    let _timed_out = job.wait_until(Some(Duration::from_millis(300)), |_| false);
    Ok(())
}

fn access(job: &mut Job, peer: Peer) -> Result<()> {
    let mut keys = [0u64; 2];
    job.recv(peer, 5, &mut keys)?;
    for key in keys {
        for len in LENGTHS.map(|len| len.min(WINDOW - 8)) {
            let (written, mut read) = (bytes(len, len), vec![0u8; len]);
            job.put(peer, Remote::new(key, 8), &written[..])?;
            job.get(peer, Remote::new(key, 8), &mut read[..])?;
            assert!(read == written, "{len} bytes at key {key}");
        }
        for count in 0..100 {
            assert_eq!(job.fetch_add(peer, Remote::new(key, 0), 1u64)?, count);
        }
        assert!(
            job.put(peer, Remote::new(key, WINDOW as u64), &1u8)
                .is_err()
        );
    }
    job.send(peer, 6, &[0u8; 0])
}

fn expose(job: &mut Job, peer: Peer) -> Result<()> {
    let options = RegionOptions::default();
    let regions = [
        job.allocate(WINDOW, &options)?,
        job.register(vec![vec![0u8; WINDOW]], &options)?,
    ];
    job.send(peer, 5, &regions.each_ref().map(|region| region.key()))?;
    expect(job, peer, 6, &[])?;
    for region in regions {
        let (mut count, mut rest) = (0u64, vec![0u8; WINDOW - 8]);
        region.read(0, &mut count)?;
        region.read(8, &mut rest[..])?;
        assert!(count == 100 && rest == bytes(rest.len(), rest.len()));
    }
    Ok(())
}

fn main() -> Result<()> {
    let job = Job::from_env()?;
    let (peer, leads) = (job.peer(1 - job.rank()), job.rank() == 0);
    let mut pair = Pair { job, peer, leads };
    // From any source, so that only rank 0 dials.
    match leads {
        true => pair.job.send(peer, 0, &0u8)?,
        false => _ = pair.job.recv(None, 0, &mut 0u8)?,
    }
    pair.each_way(send_every_length, receive_every_length)?;
    pair.each_way(flood, receive_flood)?;
    pair.each_way(access, expose)?;
    let device = pair.job.device_of(peer).unwrap_or("no device");
    match leads {
        true => pair.job.send(peer, 7, b"last")?,
        false => _ = expect(&mut pair.job, peer, 7, b"last")?,
    }
    pair.job.close()?;
    let name = env::args().nth(1).unwrap_or_default();
    println!("{name} is done, over {device}");
    Ok(())
}
