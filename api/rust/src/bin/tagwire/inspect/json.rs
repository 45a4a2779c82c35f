//! A report as JSON. Ids and tags are strings, since they do not fit a JSON number.

use std::time::Duration;

use serde_json::{Value, json};
use tagwire::Tally;
use tagwire::diagnosis::{Action, Activity, Label, Party, Report, bits_of};
use tagwire::raw::Instant;

use super::Process;

pub fn line(process: &Process, report: &Report<'_>, patience: Duration) -> String {
    let (board, snapshot) = (report.board, &report.board.snapshot);
    let peer = |peer: &Party| match peer.is_anyone() {
        true => Value::Null,
        false => json!({
            "endpoint": format!("{:#x}", peer.id),
            "name": report.name_of(peer),
            "number": peer.number(),
            "ip": peer.ip().map(|ip| ip.to_string()),
        }),
    };
    let links = snapshot.links.iter().map(|link| {
        json!({
            "peer": peer(&link.peer),
            "state": word(link.phase),
            "device": &*link.device,
            "cause": Some(&*link.cause).filter(|it| !it.is_empty()),
            "sent": tally(link.sent),
            "received": tally(link.received),
        })
    });
    let waits = snapshot.waits.iter().map(|wait| {
        use Action::{MultiReceive, Probe, Receive, Send};
        let is_message = matches!(wait.action, Receive | MultiReceive | Probe | Send);
        json!({
            "operation": word(wait.action),
            "needs": word(wait.step),
            "peer": peer(&wait.peer),
            "label": is_message.then(|| label(&wait.label)),
            "bytes": wait.len,
            "seconds": report.age_of(wait).as_secs_f64(),
            "text": report.describe_wait(wait),
        })
    });
    let unmatched = snapshot.unmatched.iter().map(|message| {
        json!({ "peer": peer(&message.source), "label": label(&message.label), "bytes": message.len })
    });
    let object = json!({
        "pid": process.id,
        "program": process.name,
        "rank": board.rank(),
        "endpoint": format!("{:#x}", board.id),
        "api": board.dialect.name(),
        "state": match report.activity {
            Activity::Polling => "polling",
            Activity::AtBarrier => "barrier",
            Activity::Away(_) => "away",
            Activity::Stopped => "stopped",
        },
        "snapshot_seconds": (report.now - Instant(snapshot.taken_at)).as_secs_f64(),
        "devices": snapshot.devices.split_terminator(',').collect::<Vec<_>>(),
        "links": links.collect::<Vec<_>>(),
        "waits": waits.collect::<Vec<_>>(),
        "unmatched": unmatched.collect::<Vec<_>>(),
        "totals": {
            "links": snapshot.links.total,
            "waits": snapshot.waits.total,
            "unmatched": snapshot.unmatched.total,
        },
        "causes": report.causes(patience),
    });
    format!("{object}\n")
}

fn word(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

fn tally(tally: Tally) -> Value {
    json!({ "count": tally.count, "bytes": tally.bytes })
}

fn label(label: &Label) -> Value {
    let hex = |tag| format!("{:#x}", bits_of(tag));
    json!({
        "class": word(label.class),
        "tag": hex(label.tag()),
        "ignored": hex(label.ignored()),
        "context": label.context,
    })
}
