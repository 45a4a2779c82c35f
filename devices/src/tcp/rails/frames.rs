//! Packets on a stream: each follows its length, in four bytes, little-endian.

use alloc::vec::Vec;

use tagwire_core::datagram::{MAX_BURST, MIN_MTU, Packet};
use tagwire_core::memory::{Span, try_vec};
use tagwire_core::{Result, error};

/// The longest packet.
pub const MTU: usize = 64 << 10;
const PREFIX: usize = 4;
/// What may wait behind the rest of a packet: acknowledgements and the like.
const BACKLOG: usize = 4096;

/// Cuts a stream into packets.
pub struct Deframer {
    /// The start of a frame that has not wholly arrived.
    held: Vec<u8>,
    filled: usize,
}

impl Deframer {
    /// One that is at the start of a stream.
    pub fn new() -> Result<Self> {
        let held = try_vec(0, PREFIX + MTU)?;
        Ok(Self { held, filled: 0 })
    }

    /// Takes the next bytes of the stream, and emits the packets that they complete.
    pub fn push(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&[u8])) -> Result<()> {
        while !bytes.is_empty() {
            if self.filled == 0
                && let Some((frame, rest)) = bytes.split_at_checked(frame_len(bytes)?)
            {
                emit(&frame[PREFIX..]);
                bytes = rest;
                continue;
            }
            let missing = self.missing()?;
            let (part, rest) = bytes.split_at(missing.len().min(bytes.len()));
            missing[..part.len()].copy_from_slice(part);
            self.advance(part.len(), &mut emit)?;
            bytes = rest;
        }
        Ok(())
    }

    /// If a packet is under way, lets `fill` store its next bytes, and returns true.
    pub fn fill(
        &mut self,
        fill: &mut dyn FnMut(Span) -> usize,
        emit: impl FnMut(&[u8]),
    ) -> Result<bool> {
        if self.filled < PREFIX {
            return Ok(false);
        }
        let count = fill(Span::of_mut(self.missing()?));
        self.advance(count, emit).map(|()| true)
    }

    fn missing(&mut self) -> Result<&mut [u8]> {
        let len = frame_len(&self.held[..self.filled])?;
        Ok(&mut self.held[self.filled..len])
    }

    fn advance(&mut self, count: usize, mut emit: impl FnMut(&[u8])) -> Result<()> {
        self.filled += count;
        if self.missing()?.is_empty() {
            emit(&self.held[PREFIX..core::mem::take(&mut self.filled)]);
        }
        Ok(())
    }
}

/// The length of the frame that `start` begins, as far as it tells.
fn frame_len(start: &[u8]) -> Result<usize> {
    match start
        .first_chunk()
        .map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize)
    {
        len @ ..=MTU => Ok(PREFIX + len),
        len => Err(error!(
            Protocol,
            "a packet on a tcp rail claims {len} bytes"
        )),
    }
}

/// Puts packets on a stream that may take any part of them.
pub struct Framer {
    /// It never outgrows its first allocation.
    unsent: Vec<u8>,
}

impl Framer {
    pub fn new() -> Result<Self> {
        let mut unsent = Vec::new();
        unsent.try_reserve_exact(PREFIX + MTU + BACKLOG)?;
        Ok(Self { unsent })
    }

    /// Writes what is left over, and returns whether that was all.
    pub fn flush(&mut self, write: impl FnOnce(&[&[u8]]) -> usize) -> bool {
        if !self.is_clear() {
            let written = write(&[&self.unsent]);
            self.unsent.drain(..written);
        }
        self.is_clear()
    }

    pub fn is_clear(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Returns how many packets were written or kept.
    pub fn send(
        &mut self,
        packets: &[Packet<'_>],
        mut write: impl FnMut(&[&[u8]]) -> usize,
    ) -> usize {
        let packets = &packets[..packets.len().min(MAX_BURST)];
        let prefixes: heapless::Vec<_, MAX_BURST> = (packets
            .iter()
            .map(|packet| (packet.size() as u32).to_le_bytes()))
        .collect();
        let frames: heapless::Vec<_, MAX_BURST> = (prefixes.iter().zip(packets))
            .map(|(prefix, packet)| [&prefix[..], packet.head, packet.body])
            .collect();
        let mut written = match self.flush(&mut write) {
            true => write(frames.as_flattened()),
            false => 0,
        };
        for (taken, (frame, packet)) in frames.iter().zip(packets).enumerate() {
            let fits = self.unsent.len() + PREFIX + packet.size() <= self.unsent.capacity();
            if written == 0 && (packet.size() > MIN_MTU || !fits) {
                return taken;
            }
            for part in frame {
                let gone = written.min(part.len());
                self.unsent.extend_from_slice(&part[gone..]);
                written -= gone;
            }
        }
        packets.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn packets_survive_wherever_the_stream_is_cut(
            lengths in prop::collection::vec(prop_oneof![0..9usize, 0..2000usize, Just(MTU)], 1..9),
            cuts in prop::collection::vec(prop_oneof![0..6usize, 0..3000usize], 1..9),
        ) {
            let sent: Vec<Vec<u8>> = (lengths.iter())
                .map(|&len| (0..len).map(|at| (at % 251 + len) as u8).collect())
                .collect();
            let halves = sent.iter().map(|bytes| bytes.split_at(bytes.len() / 3));
            let packets: Vec<_> = halves.map(|(head, body)| Packet { head, body }).collect();
            let (mut framer, mut deframer) = (Framer::new().unwrap(), Deframer::new().unwrap());
            let (mut cuts, mut received) = (cuts.iter().chain(&[5000]).cycle(), Vec::new());
            let mut wire = |parts: &[&[u8]]| {
                let bytes: Vec<_> = parts.iter().copied().flatten().take(*cuts.next().unwrap()).copied().collect();
                deframer.push(&bytes, |packet| received.push(packet.to_vec())).unwrap();
                bytes.len()
            };
            let mut taken = 0;
            while taken < packets.len() || !framer.is_clear() {
                taken += framer.send(&packets[taken..], &mut wire);
            }
            prop_assert!(received == sent);
        }
    }

    #[test]
    fn an_overlong_packet_is_an_error() {
        let prefix = (MTU as u32 + 1).to_le_bytes();
        let mut deframer = Deframer::new().unwrap();
        assert!(deframer.push(&prefix[..1], |_| {}).is_ok());
        assert!(deframer.push(&prefix[1..], |_| {}).is_err());
    }
}
