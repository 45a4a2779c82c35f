//! What two endpoints do together. The image and the Linux program both compile this file.

use alloc::vec;
use core::fmt::Arguments;

use tagwire::{Endpoint, ErrorKind, Operation, Peer, RegionOptions, Remote, Result};

pub const LONGEST: usize = 4 << 20;
const LENGTHS: [usize; 10] = [0, 1, 8, 57, 1500, 4097, 32768, 100_003, 1 << 20, LONGEST];
/// Puts and gets use this much of a region. A word for atomics follows it.
const REGION: usize = 128 << 10;

// Tags. A message of the exchange has its length as its tag.
const HELLO: u64 = 1 << 32;
const KEY: u64 = 2 << 32;
const DONE: u64 = 3 << 32;

/// Where lines of output go.
type Say = fn(Arguments<'_>);

/// Leads an exchange with a peer that [answers](answer).
pub fn call(
    end: &mut Endpoint,
    peer: Peer,
    rounds: u32,
    buffer: &mut [u8],
    say: Say,
) -> Result<()> {
    let one_sided = true;
    end.send(peer, HELLO, &[rounds, one_sided.into()])?;
    for round in 1..=rounds {
        for len in LENGTHS {
            send(end, peer, &mut buffer[..len], 1)?;
            receive(end, peer, &mut buffer[..len], 2)?;
        }
        use_regions(end, peer, buffer)?;
        report(end, peer, round, say);
    }
    end.send(peer, DONE, &())
}

/// Follows the first peer that [calls](call).
pub fn answer(end: &mut Endpoint, buffer: &mut [u8], say: Say) -> Result<()> {
    let mut hello = [0u32; 2];
    let peer = end.recv(None, HELLO, &mut hello)?.source;
    let [rounds, one_sided] = hello;
    for round in 1..=rounds {
        for len in LENGTHS {
            receive(end, peer, &mut buffer[..len], 1)?;
            send(end, peer, &mut buffer[..len], 2)?;
        }
        if one_sided != 0 {
            use_regions(end, peer, buffer)?;
        }
        report(end, peer, round, say);
    }
    end.recv(peer, DONE, &mut ()).map(drop)
}

fn report(end: &Endpoint, peer: Peer, round: u32, say: Say) {
    let device = end.device_of(peer).unwrap_or("a link that has closed");
    say(format_args!("round {round} checked over {device}"));
}

fn send(end: &mut Endpoint, peer: Peer, bytes: &mut [u8], seed: u64) -> Result<()> {
    fill(bytes, seed);
    end.send(peer, bytes.len() as u64, bytes)
}

fn receive(end: &mut Endpoint, peer: Peer, bytes: &mut [u8], seed: u64) -> Result<()> {
    let status = end.recv(peer, bytes.len() as u64, bytes)?;
    assert_eq!(status.len, bytes.len() as u64);
    check(bytes, seed);
    Ok(())
}

/// Each side reads, writes and updates a region of the other's, both at once.
fn use_regions(end: &mut Endpoint, peer: Peer, buffer: &mut [u8]) -> Result<()> {
    let bytes = &mut buffer[..REGION];
    let ours = end.register(vec![vec![0; REGION + 8]], &RegionOptions::default())?;
    fill(bytes, 3);
    ours.write(0, bytes)?;
    let key = swap(end, peer, KEY, ours.key())?;
    let theirs = Remote::new(key, 0);

    bytes.fill(0);
    end.get(peer, theirs, bytes)?;
    check(bytes, 3);
    fill(bytes, 4);
    end.put(peer, theirs, bytes)?;
    let word = theirs.offset(REGION as u64);
    for count in 0..20u64 {
        assert_eq!(end.fetch_add(peer, word, 3u64)?, 3 * count);
    }
    assert_eq!(end.compare_swap(peer, word, 60u64, 0xf0)?, 60);
    end.atomic(peer, word, Operation::BitOr, &[0x0fu64])?;
    let refusal = end.put(peer, word.offset(1), &0u64).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::BadRange);

    swap(end, peer, KEY, 0)?;
    let mut word = 0u64;
    ours.read(REGION, &mut word)?;
    assert_eq!(word, 0xff);
    bytes.fill(0);
    ours.read(0, bytes)?;
    check(bytes, 4);
    Ok(())
}

/// The receive is posted first, since a send may wait for the peer's.
fn swap(end: &mut Endpoint, peer: Peer, tag: u64, ours: u64) -> Result<u64> {
    let theirs = end.irecv(peer, tag, vec![0u64])?;
    end.send(peer, tag, &ours)?;
    Ok(end.wait(theirs)?.1[0])
}

/// Words that differ with their place, the seed and the length of the message.
fn pattern(len: usize, seed: u64) -> impl Iterator<Item = [u8; 8]> {
    let first = seed << 48 | (len as u64) << 24 | seed;
    (first..).map(|count| count.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes())
}

fn fill(bytes: &mut [u8], seed: u64) {
    let mut pattern = pattern(bytes.len(), seed);
    let (words, rest) = bytes.as_chunks_mut();
    words
        .iter_mut()
        .zip(&mut pattern)
        .for_each(|(to, word)| *to = word);
    rest.iter_mut()
        .zip(pattern.flatten())
        .for_each(|(to, byte)| *to = byte);
}

fn check(bytes: &[u8], seed: u64) {
    let mut pattern = pattern(bytes.len(), seed);
    let (words, rest) = bytes.as_chunks();
    let whole = words
        .iter()
        .zip(&mut pattern)
        .all(|(got, word)| *got == word)
        && rest
            .iter()
            .zip(pattern.flatten())
            .all(|(got, byte)| *got == byte);
    assert!(whole, "{} bytes arrived damaged", bytes.len());
}
