//! The models against wrong drivers, and the real driver against the models.

mod device;
mod wrong;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::*;

const GENERATIONS: [Generation; 3] = [Generation::Tavor, Generation::Arbel, Generation::Hermon];

#[derive(Default)]
struct Wire {
    cards: BTreeMap<u64, Card>,
    /// From, to, and what.
    packets: VecDeque<(u64, u64, Vec<u8>)>,
    /// While set, packets wait.
    stalled: bool,
}

/// Cards in one thread, between which packets travel at once.
#[derive(Clone, Default)]
struct Fabric(Arc<Mutex<Wire>>);

#[derive(Clone)]
struct Slot(Fabric, u64);

impl Fabric {
    fn plug(&self, design: Design) -> Slot {
        let mut wire = self.0.lock().unwrap();
        let guid = 0x1000 * (wire.cards.len() as u64 + 1);
        wire.cards.insert(guid, Card::new(design, guid));
        Slot(self.clone(), guid)
    }

    fn stall(&self, stalled: bool) {
        let mut wire = self.0.lock().unwrap();
        wire.stalled = stalled;
        wire.carry();
    }
}

impl Wire {
    fn carry(&mut self) {
        loop {
            for (&from, card) in &mut self.cards {
                let packets = core::iter::from_fn(|| card.next_packet());
                self.packets
                    .extend(packets.map(|(to, bytes)| (from, to, bytes)));
            }
            let Some((from, to, bytes)) = self.packets.pop_front_if(|_| !self.stalled) else {
                return;
            };
            match self.cards.get_mut(&to) {
                Some(card) => card.receive(&bytes),
                None => self.cards.get_mut(&from).unwrap().unreachable(to),
            }
        }
    }
}

impl Chassis for Slot {
    fn with<T>(&self, action: impl FnOnce(&mut Card) -> T) -> T {
        let mut wire = self.0.0.lock().unwrap();
        let result = action(wire.cards.get_mut(&self.1).unwrap());
        wire.carry();
        result
    }

    fn descriptor(&self) -> Option<Descriptor> {
        // Nothing sleeps on it; having one makes the driver arm its queue.
        Some(-1)
    }
}
