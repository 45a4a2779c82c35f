//! What all endpoints of a process share of one card: its descriptor and its pages.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tagwire_core::Result;
use tagwire_core::memory::try_arc;
use tagwire_core::mmio::{Dma, Region};
use tagwire_core::rings::{Generation, Page, Record};

use super::abi::Place;
use super::file::{File, Mapping};
use super::nexus::CardFacts;
use crate::{Calls, Doorbells};

const UAR: u64 = 0x11;
const BLUEFLAME: u64 = 0x12;
/// The kernel does not tell the length of a BlueFlame buffer. Its own library assumes this one.
const BLUEFLAME_LEN: usize = 256;

pub struct Card<C: Calls> {
    pub node: String,
    pub generation: Generation,
    pub page: Arc<Page<C::Bus>>,
    /// The pages of doorbell records by their offsets. Many queues share each.
    record_pages: Mutex<HashMap<u64, Weak<Mapping<C>>>>,
    file: File<C>,
    process: u32,
}

impl<C: Calls> Card<C> {
    /// This must come before any queue is made, as it gives the process its UAR.
    pub fn open(calls: &C, facts: &CardFacts, wants_blueflame: bool) -> Result<Self> {
        let file = File::open(calls, &facts.node, true)?.out_of_the_way();
        let process = calls.process();
        let (id, page_size) = (u64::from(process.id), process.page_size as u64);
        let map = |what, kind| file.map(what, (id << 8 | kind) * page_size, page_size);

        let uar = map("the card's doorbell page", UAR)?.region();
        let mut blueflame = None;
        if wants_blueflame && facts.generation == Generation::Hermon {
            match map("the card's BlueFlame page", BLUEFLAME) {
                Ok(page) => blueflame = Some((page.region(), BLUEFLAME_LEN)),
                Err(error) => log::info!("mellanox: {error}; every send will ring the doorbell"),
            }
        }
        Ok(Self {
            node: facts.node.clone(),
            generation: facts.generation,
            page: try_arc(calls.page(Doorbells { uar, blueflame })?)?,
            record_pages: Mutex::default(),
            file,
            process: process.id,
        })
    }

    /// Whether we are a forked child of the process that opened it, and so have no use of it.
    pub fn is_inherited(&self) -> bool {
        self.process != self.file.calls.process().id
    }

    /// Maps a queue, which the kernel allows once.
    pub fn queue(&self, what: &str, place: Place) -> Result<Region<Dma>> {
        Ok(self.file.map(what, place.offset, place.len)?.region())
    }

    /// The doorbell record `at` that many bytes into `page`, if the card has such records.
    pub fn record(&self, page: Place, at: u32) -> Result<Option<Record>> {
        let Place { offset, len } = page;
        if (offset, len) == (0, 0) {
            return Ok(None);
        }
        let mut pages = self
            .record_pages
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let mapping = match pages.get(&offset).and_then(Weak::upgrade) {
            Some(mapping) => mapping,
            None => {
                let mapping = self.file.map("a page of doorbell records", offset, len)?;
                pages.retain(|_, page| page.strong_count() > 0);
                pages.insert(offset, Arc::downgrade(&mapping));
                mapping
            }
        };
        Record::new(&mapping.region(), at as usize).map(Some)
    }
}
