//! From the records of one file to whole operations.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use tagwire::diagnosis::trace::{Happening, Header, MAGIC, NO_ONE, Record, Verb};
use tagwire::diagnosis::{Class, Dialect};
use tagwire::raw::error;
use tagwire::zerocopy::TryFromBytes;
use tagwire::{Result, Tag};
use tagwire_os_posix::errno::OrExplain;

pub struct Trace {
    pub endpoint: u64,
    pub rank: Option<u32>,
    /// What to call it among the others, and in full.
    pub name: String,
    pub title: String,
    pub dialect: Dialect,
    pub dropped: u64,
    /// In the order in which they began.
    pub operations: Vec<Operation>,
}

pub struct Operation {
    pub verb: Verb,
    pub start: u64,
    /// When it ended and whether that was a success, if the trace has its end.
    pub end: Option<(u64, bool)>,
    /// The id of the other side.
    pub peer: Option<u64>,
    pub class: Class,
    pub tag: Tag,
    pub bytes: u64,
}

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).or_explain(format_args!("read {path:?}"))?;
        let parts = Header::try_ref_from_prefix(&bytes).ok();
        let Some((header, records)) = parts.filter(|(header, _)| header.magic == MAGIC) else {
            return Err(error!(
                Invalid,
                "{path:?} is not a trace of this version of tagwire"
            ));
        };
        // A process that was killed may have left half a record.
        let records = records.chunks_exact(size_of::<Record>());
        let records: Option<Vec<_>> = records
            .map(|it| Record::try_ref_from_bytes(it).ok())
            .collect();
        let records = records.ok_or_else(|| error!(Invalid, "the trace {path:?} is damaged"))?;

        let (process, host) = (header.process.get(), String::from_utf8_lossy(&header.host));
        let rank = Some(header.rank.get()).filter(|rank| *rank != NO_ONE);
        let name = rank.map_or(format!("process {process}"), |rank| format!("rank {rank}"));
        Ok(Self {
            endpoint: header.endpoint.get(),
            rank,
            title: format!("{name} ({}, pid {process})", host.trim_end_matches('\0')),
            name,
            dialect: header.dialect,
            dropped: header.dropped.get(),
            operations: operations(&records),
        })
    }
}

fn operations(records: &[&Record]) -> Vec<Operation> {
    let (mut peers, mut pending) = (HashMap::new(), HashMap::new());
    let returns = records
        .iter()
        .filter(|it| it.happening == Happening::Returned);
    let returned: HashSet<_> = returns.map(|it| it.id.get()).collect();
    let mut operations: Vec<Operation> = Vec::new();
    for record in records {
        let (id, time) = (record.id.get(), record.time.get());
        let mut operation = Operation {
            verb: record.verb,
            start: time,
            end: None,
            peer: peers.get(&record.peer.get()).copied(),
            tag: Tag::wide(record.tag_low.get(), record.tag_high.get()),
            class: record.class,
            bytes: record.len.get(),
        };
        match record.happening {
            Happening::Met => _ = peers.insert(record.peer.get(), id),
            Happening::Began => {
                pending.insert(id, operations.len());
                operations.push(operation);
            }
            Happening::Returned => {}
            ending => {
                let is_done = ending == Happening::Succeeded && !returned.contains(&id);
                operation.end = Some((time, is_done));
                match pending.remove(&id).map(|place| &mut operations[place]) {
                    Some(begun) => {
                        (operation.start, operation.class) = (begun.start.min(time), begun.class);
                        *begun = operation;
                    }
                    None => operations.push(operation),
                }
            }
        }
    }
    operations
}
