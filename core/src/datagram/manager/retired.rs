//! Connections that are over, while a copy of their proof would still pass.

use core::mem;

use hashbrown::HashTable;

use super::message::End;
use crate::handshake::{self, Refusal};
use crate::{Instant, Result};

/// The callee's ends of such connections, each with the answer to its proof.
///
/// A challenge is good in its own period and the next. So there is a table for each of those, and
/// a whole table is freed when its time is up.
#[derive(Default)]
pub(super) struct Retired {
    period: u64,
    period_end: Instant,
    /// This period's, then the last one's.
    tables: [HashTable<(u64, Refusal)>; 2],
}

fn hash(nonce: u64) -> u64 {
    End::new(nonce, false).hash()
}

impl Retired {
    pub fn insert(&mut self, now: Instant, end: End, refusal: Refusal) -> Result<()> {
        self.expire(now);
        let table = &mut self.tables[0];
        table.try_reserve(1, |entry| hash(entry.0))?;
        table.insert_unique(end.hash(), (end.nonce, refusal), |entry| hash(entry.0));
        Ok(())
    }

    pub fn get(&self, end: End) -> Option<Refusal> {
        let is_it = |entry: &(u64, Refusal)| !end.is_caller && entry.0 == end.nonce;
        let mut tables = self.tables.iter();
        tables.find_map(|table| Some(table.find(end.hash(), is_it)?.1))
    }

    /// When `expire` next frees something.
    #[inline]
    pub fn deadline(&self) -> Instant {
        if self.tables.iter().all(HashTable::is_empty) {
            Instant::NEVER
        } else {
            self.period_end
        }
    }

    pub fn expire(&mut self, now: Instant) {
        let (period, end) = handshake::period(now);
        for _ in (self.period..period).take(2) {
            self.tables[1] = mem::take(&mut self.tables[0]);
        }
        if period >= self.period {
            (self.period, self.period_end) = (period, end);
        }
    }
}
