//! The rings against plain memory. The card models in `tagwire-devices` check the order of stores.

use std::vec::Vec;

use super::*;
use crate::mmio::Scratch;

fn memory(len: usize) -> (Scratch, Region<Dma>) {
    let scratch = Scratch::new(len).unwrap();
    // SAFETY: one thread uses it.
    let region = unsafe { scratch.region() };
    (scratch, region)
}

fn slots(count: u32, stride: usize) -> (Slots, Region<Dma>) {
    let (_, view) = memory(count as usize * stride);
    let ring = view.part(0, view.size()).unwrap();
    (Slots::new(ring, count, stride, 0).unwrap(), view)
}

fn word(view: &Region<Dma>, offset: usize) -> u32 {
    u32::from_be(view.at::<u32>(offset).unwrap().read())
}

struct Card {
    page: Page<MappedBus>,
    doorbells: Region<Dma>,
    blueflame: Region<Dma>,
}

fn card(buffer_len: usize) -> Card {
    let ((first, doorbells), (second, blueflame)) = (memory(4096), memory(4096));
    // SAFETY: one thread uses them.
    let page = unsafe { Page::mapped(first.region(), Some((second.region(), buffer_len))) };
    Card {
        page: page.unwrap(),
        doorbells,
        blueflame,
    }
}

fn entry(len: usize) -> Entry {
    let mut entry = Entry::new(0x0a);
    entry.push(&[7; MAX_ENTRY][UNIT..len]);
    entry.self_contained = true;
    entry
}

#[test]
fn queues_on_one_page_share_its_toggle() {
    let card = card(256);
    let mut rings = [0x41, 0x42].map(|pair| OwnedRing::new(slots(16, 256).0, pair, 0).unwrap());
    for (ring, offset, counter) in [(0, 0, 0), (1, 256, 0), (1, 0, 1), (0, 256, 1)] {
        rings[ring].post(card.page.bus(), &entry(48));
        rings[ring].announce(&card.page);
        assert_eq!(word(&card.blueflame, offset), counter << 8 | 0x0a);
        assert_eq!(
            word(&card.blueflame, offset + 4),
            (0x41 + ring as u32) << 8 | 3
        );
    }
    assert_eq!(word(&card.doorbells, register::HERMON_SEND), 0);
}

#[test]
fn batches_long_entries_and_missing_pages_take_the_doorbell() {
    let cases: [(usize, &[usize]); 5] = [
        (256, &[48, 48]),
        (128, &[144]),
        (256, &[UNIT]),
        (0, &[48]),
        (4096, &[48]),
    ];
    for (buffer_len, lens) in cases {
        let card = card(buffer_len);
        let mut ring = OwnedRing::new(slots(16, 256).0, 0x41, 0).unwrap();
        lens.iter()
            .for_each(|&len| ring.post(card.page.bus(), &entry(len)));
        ring.announce(&card.page);
        assert_eq!(word(&card.doorbells, register::HERMON_SEND), 0x4100);
        assert_eq!(word(&card.blueflame, 0), 0);
    }
}

#[test]
fn arbel_rings_before_a_batch_outgrows_its_count() {
    let (card, (_, records)) = (card(0), memory(8));
    let record = Record::new(&records, 0).ok();
    let mut ring = ChainedRing::new(Generation::Arbel, slots(512, 64).0, 0x41, record).unwrap();
    (0..256).for_each(|_| ring.post(card.page.bus(), &entry(32)));
    assert_eq!(word(&card.doorbells, register::SEND), 255 << 24 | 0x0a);
    ring.announce(card.page.bus());
    assert_eq!(
        word(&card.doorbells, register::SEND),
        1 << 24 | 255 << 8 | 0x0a
    );
    assert_eq!(word(&card.doorbells, register::SEND + 4), 0x4102);
    assert_eq!(word(&records, 0), 256);
}

#[test]
fn a_destroyed_pair_loses_its_waiting_completions() {
    let ((slots, view), (_, records)) = (slots(4, 64), memory(8));
    let memory = CompletionMemory {
        number: 9,
        slots,
        consumed: Record::new(&records, 0).ok(),
        arm: Record::new(&records, 4).ok(),
    };
    let mut ring = CompletionRing::new(Generation::Hermon, memory).unwrap();
    for (slot, pair) in [5, 6, 5].into_iter().enumerate() {
        let mut completion = [0; COMPLETION_LEN];
        completion[3] = pair;
        assert!(view.copy_in(slot * 64 + 32, &completion));
    }
    ring.disown(5);
    let pairs: Vec<u8> = core::iter::from_fn(|| ring.take()).map(|c| c[3]).collect();
    assert_eq!(pairs, [0, 6, 0]);
    ring.release(card(0).page.bus());
    assert_eq!(word(&records, 0), 3);
}

#[test]
fn impossible_rings_are_refused() {
    for (count, stride) in [(3, 64), (4, 48), (4, 8), (0, 64), (64, 128), (2, 1 << 31)] {
        assert!(Slots::new(memory(4096).1, count, stride, 0).is_err());
    }
    assert!(OwnedRing::new(slots(32, 64).0, 1, 0).is_err());
    assert!(OwnedRing::new(slots(64, 256).0, 1, 64).is_err());
    assert!(ChainedRing::new(Generation::Arbel, slots(8, 64).0, 1, None).is_err());
    assert!(ReceiveRing::new(Generation::Tavor, slots(8, 16).0, 1, None).is_err());
}
