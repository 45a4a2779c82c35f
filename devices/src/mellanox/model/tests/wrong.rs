//! Drivers that each break one rule. They write the rings by hand.

use tagwire_core::memory::Span;
use tagwire_core::mmio::{Dma, Region};
use tagwire_core::rings::{Bus, ChainedRing, CompletionRing, OwnedRing, ReceiveRing};

use super::*;
use crate::mellanox::Kernel;
use crate::mellanox::layout::parse_completion;
use crate::mellanox::model::pair::SendQueue;
use crate::rdma::path::{End, Paths, Steer};
use crate::rdma::{Access, Outcome, Registrar};
use Generation::*;
use Violation::*;

const STRIDE: usize = 256;
const SEND: u32 = 0x0b;
const INLINE: u32 = 1 << 31;

/// One queue pair that is connected to itself, with its rings prepared and four receives posted.
struct Rig {
    slot: Slot,
    kernel: Model<Slot>,
    number: u32,
    ring: Region<Dma>,
    completions: CompletionRing,
    generation: Generation,
    key: u32,
    buffer: Vec<u8>,
}

impl Rig {
    fn new(generation: Generation) -> Self {
        Self::prepared(generation, 15, |_| {})
    }

    /// `spoil` sees the send ring just before the pair starts to work.
    fn prepared(generation: Generation, entries: u32, spoil: impl FnOnce(&Self)) -> Self {
        let slot = Fabric::default().plug(Design::of(generation));
        let mut kernel = Model::new(slot.clone()).unwrap();
        let queue = kernel.create_completion_queue(entries).unwrap();
        let pair = kernel.create_pair(4, STRIDE).unwrap();
        let number = pair.number;
        match generation {
            Hermon => drop(OwnedRing::new(pair.send, number, 0).unwrap()),
            _ => drop(ChainedRing::new(generation, pair.send, number, pair.send_record).unwrap()),
        }
        let mut buffer = std::vec![0; 256];
        // SAFETY: the buffer outlives every use of the card.
        let registration =
            unsafe { kernel.register(Span::of_mut(&mut buffer), Access::LOCAL_WRITE) };
        let key = registration.unwrap().local_key;
        let address = buffer.as_ptr() as u64;
        let segment = [256, key, (address >> 32) as u32, address as u32].map(u32::to_be_bytes);
        let mut receives =
            ReceiveRing::new(generation, pair.receive, number, pair.receive_record).unwrap();
        (0..4).for_each(|_| receives.post(kernel.page().bus(), &zerocopy::transmute!(segment)));
        let ring = slot.with(|card| {
            let (SendQueue::Hermon(hermon::SendQueue { ring, .. })
            | SendQueue::InfiniHost(infinihost::SendQueue { ring, .. })) =
                &card.pairs[&number].send;
            ring.memory.part(0, ring.memory.size()).unwrap()
        });
        let completions = CompletionRing::new(generation, queue).unwrap();
        let mut rig = Self {
            slot,
            kernel,
            number,
            ring,
            completions,
            generation,
            key,
            buffer,
        };
        spoil(&rig);
        let end = End::new(&rig.kernel.port(), number, 5);
        let paths = Paths::new(&Default::default()).unwrap();
        paths.join(&mut rig.kernel, &end, &end).unwrap();
        rig
    }

    fn write(&self, slot: usize, offset: usize, words: &[u32]) -> &Self {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        assert!(self.ring.copy_in(slot * STRIDE + offset, &bytes));
        self
    }

    fn barrier(&self) -> &Self {
        self.kernel.page().bus().barrier();
        self
    }

    fn flush(&self) -> &Self {
        self.kernel.page().bus().flush();
        self
    }

    fn ring(&self, register: usize, words: [u32; 2]) -> &Self {
        self.kernel.page().bus().ring(register, words);
        self
    }

    /// All of a Hermon send of 4 inline bytes but its first word.
    fn body(&self, slot: usize) -> &Self {
        self.write(
            slot,
            4,
            &[self.number << 8 | 2, 0, 0, INLINE | 4, 0xabcd_ef01],
        )
    }

    fn own(&self, slot: usize) -> &Self {
        self.write(slot, 0, &[(slot as u32) << 8 | SEND])
    }

    fn doorbell(&self) -> &Self {
        self.ring(0x10, [0, self.number << 8])
    }

    fn copy(&self, slot: usize, offset: usize, change: impl FnOnce(&mut [u8; 64])) -> &Self {
        let mut bytes = [0; 64];
        assert!(self.ring.copy_out(slot * STRIDE, &mut bytes));
        change(&mut bytes);
        let words: [u64; 8] = zerocopy::transmute!(bytes);
        self.kernel.page().bus().combine(offset, words.into_iter());
        self
    }

    fn blueflame(&self, slot: usize, offset: usize) -> &Self {
        self.body(slot)
            .barrier()
            .own(slot)
            .flush()
            .copy(slot, offset, |_| {})
            .flush()
    }

    /// The first send of Tavor or Arbel, up to the size in its link.
    fn chained_body(&self) -> &Self {
        self.write(0, 8, &[1, 0, INLINE | 4, 0xabcd_ef01])
            .write(3, 0, &[0x100 | SEND])
    }

    fn link(&self) -> &Self {
        self.write(3, 4, &[0x82])
    }

    fn record(&self, count: u32) -> &Self {
        self.slot.with(|card| match &card.pairs[&self.number].send {
            SendQueue::InfiniHost(queue) => queue.record.as_ref().unwrap().write(count),
            SendQueue::Hermon(_) => unreachable!(),
        });
        self
    }

    fn verdict(&self) -> Option<Violation> {
        self.slot.with(|card| card.violation())
    }

    fn outcomes(&mut self) -> Vec<Outcome> {
        let entries = core::iter::from_fn(|| self.completions.take());
        entries
            .map(|bytes| parse_completion(self.generation, bytes).outcome)
            .collect()
    }
}

const ARRIVED: Outcome = Outcome::Received {
    len: 4,
    immediate: 0,
};

#[test]
fn the_right_steps_pass() {
    let mut hermon = Rig::new(Hermon);
    hermon.blueflame(0, 0).blueflame(1, 256);
    hermon.body(2).barrier().own(2).barrier().doorbell();
    let mut tavor = Rig::new(Tavor);
    let size = tavor.number << 8 | 2;
    tavor
        .chained_body()
        .barrier()
        .link()
        .barrier()
        .ring(0x10, [0x100 | SEND, size]);
    let mut arbel = Rig::new(Arbel);
    arbel
        .chained_body()
        .barrier()
        .link()
        .barrier()
        .record(1)
        .flush();
    arbel.ring(0x10, [1 << 24 | SEND, size]);
    for (rig, sends) in [(&mut hermon, 3), (&mut tavor, 1), (&mut arbel, 1)] {
        assert_eq!(rig.verdict(), None);
        assert_eq!(rig.outcomes(), [ARRIVED].repeat(sends));
        assert_eq!(rig.buffer[..4], [0xab, 0xcd, 0xef, 0x01]);
    }
}

#[test]
fn a_wrong_toggle_is_caught() {
    assert_eq!(
        Rig::new(Hermon).blueflame(0, 256).verdict(),
        Some(WrongToggle)
    );
    let mut rig = Rig::new(Hermon);
    assert_eq!(
        rig.blueflame(0, 0).blueflame(1, 0).verdict(),
        Some(WrongToggle)
    );
    assert_eq!(rig.outcomes(), [ARRIVED]);
    let error = rig.kernel.failure().unwrap();
    assert!(std::format!("{error}").contains("wrong buffer"));
}

#[test]
fn a_copy_that_differs_from_the_ring_is_caught() {
    let rig = Rig::new(Hermon);
    rig.body(0)
        .barrier()
        .own(0)
        .flush()
        .copy(0, 0, |bytes| bytes[21] ^= 1)
        .flush();
    assert_eq!(rig.verdict(), Some(CopyDiffers));
}

#[test]
fn blueflame_for_the_wrong_entries_is_caught() {
    let batch = Rig::new(Hermon);
    batch.body(0).barrier().own(0).blueflame(1, 0);
    let counter = Rig::new(Hermon);
    counter
        .body(0)
        .barrier()
        .write(0, 0, &[7 << 8 | SEND])
        .flush()
        .copy(0, 0, |_| {})
        .flush();
    let fetched = Rig::new(Hermon);
    fetched
        .body(0)
        .write(0, 16, &[4])
        .barrier()
        .own(0)
        .flush()
        .copy(0, 0, |_| {})
        .flush();
    for (rig, why) in [
        (batch, "must be of the one entry that waits"),
        (counter, "has the wrong counter"),
        (fetched, "has no inline data"),
    ] {
        assert_eq!(rig.verdict(), Some(BadBlueFlame(why)));
    }
}

#[test]
fn a_missing_stamp_is_caught() {
    let at_start = Rig::prepared(Hermon, 15, |rig| _ = rig.write(13, 128, &[0]));
    assert_eq!(at_start.verdict(), Some(MissingStamp));

    // The first entry uses two chunks, and its slot comes within reach again eight entries later.
    let rig = Rig::new(Hermon);
    let write = |slot, size| rig.write(slot, 4, &[size, 0, 0, 0, 0, 0, 0]);
    write(0, 5)
        .write(0, 32, &[INLINE | 28])
        .barrier()
        .write(0, 64, &[INLINE | 4]);
    for slot in 0..=8 {
        assert_eq!(rig.verdict(), None, "before entry {slot}");
        if slot > 0 {
            write(slot, 2);
        }
        rig.barrier().write(slot, 0, &[0x08]).barrier().doorbell();
    }
    assert_eq!(rig.verdict(), Some(MissingStamp));
}

#[test]
fn an_early_owner_bit_is_caught() {
    assert_eq!(
        Rig::new(Hermon).body(0).own(0).barrier().verdict(),
        Some(EarlyOwner)
    );
    let rig = Rig::new(Hermon);
    rig.body(0)
        .barrier()
        .own(0)
        .barrier()
        .write(0, 20, &[1])
        .barrier()
        .doorbell();
    assert_eq!(rig.verdict(), Some(EarlyOwner));
    for generation in [Tavor, Arbel] {
        let rig = Rig::new(generation);
        assert_eq!(
            rig.chained_body().link().barrier().verdict(),
            Some(EarlyOwner)
        );
    }
}

#[test]
fn an_early_chunk_is_caught() {
    let rig = Rig::new(Hermon);
    assert_eq!(
        rig.write(0, 64, &[INLINE | 4, 9]).barrier().verdict(),
        Some(EarlyChunk)
    );
}

#[test]
fn an_inline_segment_may_not_cross_a_chunk() {
    let rig = Rig::new(Hermon);
    rig.write(0, 4, &[5, 0, 0, INLINE | 48])
        .barrier()
        .write(0, 64, &[1])
        .barrier();
    rig.own(0).barrier().doorbell();
    let why = "has an inline segment that crosses 64 bytes";
    assert_eq!(rig.verdict(), Some(BadRequest(why)));
}

#[test]
fn a_missing_fence_is_caught() {
    let [hermon, before_copy, after_copy, tavor, arbel, record] =
        [Hermon, Hermon, Hermon, Tavor, Arbel, Arbel].map(Rig::new);
    let size = tavor.number << 8 | 2;
    hermon.body(0).barrier().own(0).doorbell();
    before_copy
        .body(0)
        .barrier()
        .own(0)
        .barrier()
        .copy(0, 0, |_| {});
    after_copy
        .body(0)
        .barrier()
        .own(0)
        .flush()
        .copy(0, 0, |_| {})
        .barrier();
    tavor
        .chained_body()
        .barrier()
        .link()
        .ring(0x10, [0x100 | SEND, size]);
    arbel
        .chained_body()
        .barrier()
        .link()
        .barrier()
        .record(1)
        .barrier();
    arbel.ring(0x10, [1 << 24 | SEND, size]);
    record.chained_body().barrier().link().record(1).flush();
    for rig in [hermon, before_copy, after_copy, tavor, arbel, record] {
        assert_eq!(rig.verdict(), Some(MissingFence));
    }
}

#[test]
fn a_wrong_doorbell_is_caught() {
    let [tavor, size, arbel, stranger, arm] = [Tavor, Tavor, Arbel, Hermon, Hermon].map(Rig::new);
    let pair = tavor.number << 8;
    tavor
        .chained_body()
        .barrier()
        .link()
        .barrier()
        .ring(0x10, [0x200 | SEND, pair | 2]);
    size.chained_body()
        .barrier()
        .link()
        .barrier()
        .ring(0x10, [0x100 | SEND, pair | 3]);
    arbel
        .chained_body()
        .barrier()
        .link()
        .barrier()
        .record(2)
        .flush();
    arbel.ring(0x10, [1 << 24 | SEND, pair | 2]);
    stranger.ring(0x10, [0, pair + 0x100]);
    let mut arm = arm;
    arm.completions.notified();
    arm.completions.arm(arm.kernel.page().bus());
    for (rig, why) in [
        (tavor, "does not point at the next entry"),
        (size, "disagrees with the link to its entry"),
        (arbel, "disagrees with its record"),
        (stranger, "names no queue pair that may send"),
        (arm, "arms with the wrong sequence number"),
    ] {
        assert_eq!(rig.verdict(), Some(BadDoorbell(why)));
    }
}

#[test]
fn overruns_are_caught() {
    let rig = Rig::prepared(Hermon, 1, |_| {});
    assert_eq!(
        rig.blueflame(0, 0).blueflame(1, 256).verdict(),
        Some(Overrun("completion queue"))
    );
    let rig = Rig::new(Hermon);
    (0..8).for_each(|slot| _ = rig.body(slot).barrier().own(slot).barrier());
    assert_eq!(rig.verdict(), Some(Overrun("send queue")));
}

#[test]
fn a_buffer_that_changes_in_flight_is_caught() {
    let mut rig = Rig::new(Hermon);
    let address = rig.buffer[128..].as_ptr() as u64;
    rig.slot.0.stall(true);
    rig.body(0)
        .write(0, 16, &[4, rig.key, (address >> 32) as u32, address as u32]);
    rig.barrier().own(0).barrier().doorbell();
    rig.buffer[128] = 1;
    rig.slot.0.stall(false);
    assert_eq!(rig.verdict(), Some(BufferReused));
}

#[test]
fn a_bad_key_and_a_missing_receive_are_error_completions() {
    let mut bad_key = Rig::new(Hermon);
    bad_key
        .body(0)
        .write(0, 16, &[4, 0x77, 0, 0])
        .barrier()
        .own(0)
        .barrier()
        .doorbell();
    let mut not_ready = Rig::new(Hermon);
    (0..5).for_each(|slot| _ = not_ready.blueflame(slot, slot % 2 * 256));
    let code = |outcome: &Outcome| match outcome {
        Outcome::Failed(syndrome) => syndrome.code,
        _ => 0,
    };
    let codes = |rig: &mut Rig| rig.outcomes().iter().map(code).collect::<Vec<_>>();
    assert_eq!(codes(&mut bad_key), [4, 5, 5, 5, 5]);
    assert_eq!(codes(&mut not_ready), [0, 0, 0, 0, 0x16]);
}
