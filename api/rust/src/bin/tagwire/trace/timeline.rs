//! Joins sends to their receives, and writes the Trace Event format.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap, VecDeque};
use std::io::{self, Write};

use serde_json::{Value, json};
use tagwire::Tag;
use tagwire::diagnosis::trace::Verb;

use super::read::{Operation, Trace};

/// In nanoseconds. A slice has room for the end of an arrow, and for a mark around that.
const SHORTEST_SLICE: u64 = 4;

/// An operation, by the place of its trace and its place in that.
type Place = (usize, usize);

/// The send and the receive of each message. Between two endpoints, those with one tag and one
/// length match in the order in which they were posted.
pub fn join(traces: &[Trace]) -> Vec<(Place, Place)> {
    let all = || {
        traces.iter().enumerate().flat_map(|(at, trace)| {
            let operations = trace.operations.iter().enumerate();
            operations.map(move |(index, it)| ((at, index), trace.endpoint, it))
        })
    };
    let mut sends: HashMap<_, VecDeque<Place>> = HashMap::new();
    for (place, own, send) in all() {
        if send.verb == Verb::Send && !matches!(send.end, Some((_, false))) {
            let key = (Some(own), send.peer, send.tag, send.bytes);
            sends.entry(key).or_default().push_back(place);
        }
    }
    let received =
        all().filter(|(.., it)| it.verb == Verb::Receive && matches!(it.end, Some((_, true))));
    let joined = received.filter_map(|(place, own, receive)| {
        let key = (receive.peer, Some(own), receive.tag, receive.bytes);
        Some((sends.get_mut(&key)?.pop_front()?, place))
    });
    joined.collect()
}

/// When an operation is drawn, in nanoseconds from the start of the job, and in which row.
#[derive(Clone, Copy)]
struct Slot {
    start: u64,
    end: u64,
    row: usize,
}

/// The slices of one row may not overlap, so each operation takes the first row that is free.
fn lay_out(operations: &[Operation], origin: u64, last: u64) -> Vec<Slot> {
    let mut slots: Vec<_> = (operations.iter())
        .map(|it| {
            let (start, end) = (it.start - origin, it.end.map_or(last, |end| end.0) - origin);
            let (end, row) = (end.max(start + SHORTEST_SLICE), 0);
            Slot { start, end, row }
        })
        .collect();
    let mut by_start: Vec<_> = slots.iter_mut().collect();
    by_start.sort_by_key(|slot| slot.start);
    let (mut busy, mut free) = (BinaryHeap::new(), BTreeSet::new());
    for slot in by_start {
        while let Some(&Reverse((end, row))) = busy.peek()
            && end < slot.start
        {
            busy.pop();
            free.insert(row);
        }
        slot.row = free.pop_first().unwrap_or(busy.len());
        busy.push(Reverse((slot.end, slot.row)));
    }
    slots
}

fn micros(nanos: u64) -> f64 {
    nanos as f64 / 1000.0
}

/// Viewers take a row's number to be unique over all processes.
fn thread(trace: usize, row: usize, traces: usize) -> usize {
    (row + 1) * traces + trace + 1
}

pub fn write(
    out: &mut impl Write,
    traces: &[Trace],
    messages: &[(Place, Place)],
) -> io::Result<()> {
    let all = || traces.iter().flat_map(|trace| &trace.operations);
    let origin = all().map(|it| it.start).min().unwrap_or(0);
    let last = all()
        .map(|it| it.end.map_or(it.start, |end| end.0))
        .max()
        .unwrap_or(0);
    let slots: Vec<_> = traces
        .iter()
        .map(|it| lay_out(&it.operations, origin, last))
        .collect();
    let names: HashMap<_, _> = traces.iter().map(|it| (it.endpoint, &*it.name)).collect();

    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "";
    let mut emit = |at: usize, row: usize, mut event: Value| {
        event["pid"] = (at + 1).into();
        event["tid"] = thread(at, row, traces.len()).into();
        write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","))
    };
    for (at, trace) in traces.iter().enumerate() {
        if trace.operations.is_empty() {
            continue;
        }
        emit(
            at,
            0,
            json!({"ph": "M", "name": "process_name", "args": {"name": trace.title}}),
        )?;
        for (operation, slot) in trace.operations.iter().zip(&slots[at]) {
            let mut event = describe(operation, trace, &names);
            event["ts"] = micros(slot.start).into();
            event["dur"] = micros(slot.end - slot.start).into();
            emit(at, slot.row, event)?;
        }
    }
    // An arrow is bound to the slices that enclose its ends.
    for (id, (send, receive)) in messages.iter().enumerate() {
        let (from, to) = (slots[send.0][send.1], slots[receive.0][receive.1]);
        // Perfetto points it at the slice that began later, so an earlier receive needs a mark.
        if to.start <= from.start {
            let mark = json!({
                "ph": "X", "cat": "message", "name": "arrival", "ts": micros(to.end - 3), "dur": micros(2),
            });
            emit(receive.0, to.row, mark)?;
        }
        for (phase, at, row, time) in [
            ("s", send.0, from.row, from.start + 1),
            ("f", receive.0, to.row, to.end - 2),
        ] {
            let event = json!({
                "ph": phase, "bp": "e", "cat": "message", "name": "message", "id": id, "ts": micros(time),
            });
            emit(at, row, event)?;
        }
    }
    writeln!(out, "\n]}}")
}

fn describe(operation: &Operation, trace: &Trace, names: &HashMap<u64, &str>) -> Value {
    let peer = match operation.peer.map(|id| (id, names.get(&id))) {
        Some((_, Some(name))) => name.to_string(),
        Some((id, None)) => format!("endpoint {id:#x}"),
        None => "anyone".into(),
    };
    let (action, has_tag) = match operation.verb {
        Verb::Send => ("send to", true),
        Verb::Receive => ("receive from", true),
        Verb::MultiReceive => ("buffer for messages from", true),
        Verb::Put => ("put to", false),
        Verb::Get => ("get from", false),
        Verb::Atomic => ("atomic at", false),
        Verb::Flush => ("flush to", false),
        Verb::RemotePut => ("put by", false),
    };
    let outcome = match operation.end {
        Some((_, true)) => "done",
        Some((_, false)) => "failed or cancelled",
        None => "had not ended",
    };
    let mut details = json!({"bytes": operation.bytes, "outcome": outcome});
    if has_tag {
        details["matched by"] = trace
            .dialect
            .tag(operation.class, operation.tag, Tag::default())
            .to_string()
            .into();
    }
    json!({"ph": "X", "cat": "operation", "name": format!("{action} {peer}"), "args": details})
}
