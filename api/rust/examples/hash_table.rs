//! A hash table spread over the ranks' windows. No rank takes part in another's inserts and
//! look-ups: a compare-and-swap claims a slot, and puts and gets move the values.

use std::hash::{DefaultHasher, Hash, Hasher};

use tagwire::{Job, Peer, Region, RegionOptions, Remote, Result};

/// The same on every rank, so that none needs telling.
const WINDOW: u64 = 0x7ab1e;
const SLOTS_PER_RANK: usize = 4096;
const KEYS_PER_RANK: u64 = 2000;
const VACANT: u64 = 0;

/// A key, then its value.
type Slot = [u64; 2];

struct Table {
    job: Job,
    _window: Region,
}

impl Table {
    fn new(mut job: Job) -> Result<Self> {
        let options = RegionOptions::default().key(WINDOW);
        let _window = job.allocate(SLOTS_PER_RANK * size_of::<Slot>(), &options)?;
        job.barrier()?;
        Ok(Self { job, _window })
    }

    /// Every slot of the table, starting at the key's own.
    fn probes(&self, key: u64) -> impl Iterator<Item = usize> + use<> {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let slots = SLOTS_PER_RANK * self.job.size();
        let first = hasher.finish() as usize % slots;
        (first..slots).chain(0..first)
    }

    fn place(&self, slot: usize) -> (Peer, Remote) {
        let offset = slot % SLOTS_PER_RANK * size_of::<Slot>();
        (
            self.job.peer(slot / SLOTS_PER_RANK),
            Remote::new(WINDOW, offset as u64),
        )
    }

    /// Returns false if the table is full.
    fn insert(&mut self, key: u64, value: u64) -> Result<bool> {
        for slot in self.probes(key) {
            let (owner, at) = self.place(slot);
            if [VACANT, key].contains(&self.job.compare_swap(owner, at, VACANT, key)?) {
                self.job.put(owner, at.offset(8), &value)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn get(&mut self, key: u64) -> Result<Option<u64>> {
        for slot in self.probes(key) {
            let (owner, at) = self.place(slot);
            let mut found = Slot::default();
            self.job.get(owner, at, &mut found)?;
            match found {
                [VACANT, _] => break,
                [held, value] if held == key => return Ok(Some(value)),
                _ => {}
            }
        }
        Ok(None)
    }
}

fn main() -> Result<()> {
    let mut table = Table::new(Job::from_env()?)?;
    let (rank, size) = (table.job.rank() as u64, table.job.size() as u64);
    let keys_of = |rank| rank * KEYS_PER_RANK + 1..=(rank + 1) * KEYS_PER_RANK;

    for key in keys_of(rank) {
        assert!(table.insert(key, key * key)?, "the table is full");
    }
    table.job.barrier()?;
    for key in keys_of((rank + 1) % size) {
        assert_eq!(table.get(key)?, Some(key * key));
    }
    assert_eq!(table.get(u64::MAX)?, None);
    table.job.barrier()?;
    if rank == 0 {
        println!("{size} ranks each found the {KEYS_PER_RANK} keys of the next");
    }
    Ok(())
}
