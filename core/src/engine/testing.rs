//! Stand-ins for the tests of single parts.

use alloc::vec::Vec;

use super::post::{Completion, Post, Queue};
use super::tables::Tables;
use crate::config::Tuning;
use crate::device::{Device, Limits, Link, Sink};
use crate::settings::Settings;
use crate::{Address, Domain, Instant, Peer, Result};

pub const LIMITS: Limits = Limits {
    eager: 1024,
    direct: usize::MAX,
    shares_memory: false,
};

/// A device that records what it is given, while it has room.
#[derive(Default)]
pub struct Tape {
    pub bytes: Vec<u8>,
    pub room: usize,
    /// What it says is not safe with the peer yet.
    pub undelivered: usize,
}

impl Device for Tape {
    fn name(&self) -> &'static str {
        "tape"
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    fn start(&mut self, _: &Address) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, _: Peer, _: &Address) -> Result<Link> {
        Ok(0)
    }

    fn disconnect(&mut self, _: Link) {}

    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        header.len() + payload.len() <= self.room && self.write(link, &[header, payload]) > 0
    }

    fn write(&mut self, _: Link, parts: &[&[u8]]) -> usize {
        let all = parts.concat();
        let taken = all.len().min(self.room);
        self.bytes.extend(&all[..taken]);
        self.room -= taken;
        taken
    }

    fn undelivered(&mut self, _: Link) -> usize {
        self.undelivered
    }

    fn poll(&mut self, _: &mut dyn Sink) -> bool {
        false
    }

    fn tick(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        false
    }

    fn arm(&mut self) -> Option<Instant> {
        Some(Instant::NEVER)
    }
}

/// Tables with the default settings, and an open queue.
pub fn tables() -> (Tables, Queue) {
    let tuning = Tuning::read(&Settings::default()).unwrap();
    let mut tables = Tables::new(&tuning, Domain::new().unwrap()).unwrap();
    let queue = tables.completions.open_queue().unwrap();
    (tables, queue)
}

/// A post for which the queue has room.
pub fn post(tables: &mut Tables, queue: Queue, context: u64) -> Post {
    let mut post = Post {
        context,
        queue,
        ..Post::default()
    };
    tables.prepare(&mut post).unwrap();
    post
}

pub fn read_all(tables: &mut Tables, queue: Queue) -> Vec<Completion> {
    core::iter::from_fn(|| Some(tables.completions.pop(queue)?.1.completion())).collect()
}
