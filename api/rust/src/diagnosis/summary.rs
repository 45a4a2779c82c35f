//! The counts of an endpoint, written at its close.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use tagwire_core::diagnosis::Party;
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Address, DeviceStats, Peer, Result, Stats, Tally, Traffic};
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::stderr::{self, HostName};

use super::dialect::{Dialect, counted, place};

pub(super) static STATS: Setting = Setting {
    name: "TAGWIRE_STATS",
    kind: Kind::Text("on, off or json"),
    default: "off",
    help: "Whether an endpoint prints at its close what it has sent and received, and over which \
           devices.",
};

pub(super) static STATS_FILE: Setting = Setting {
    name: "TAGWIRE_STATS_FILE",
    kind: Kind::Text("a path"),
    default: "",
    help: "The file that this summary is appended to, in place of stderr. Naming one turns it on.",
};

/// The text names only the busiest peers, since each of a thousand ranks may have as many.
const MOST_PEERS: usize = 8;

pub(super) struct Summary {
    is_json: bool,
    file: Option<PathBuf>,
}

impl Summary {
    pub fn chosen(settings: &Settings) -> Result<Option<Self>> {
        let file = settings.chosen(&STATS_FILE).map(PathBuf::from);
        let is_json = settings.text(&STATS).eq_ignore_ascii_case("json");
        let is_implied = file.is_some() && settings.chosen(&STATS).is_none();
        let is_on = is_json || is_implied || settings.switch(&STATS)?;
        Ok(is_on.then_some(Self { is_json, file }))
    }

    /// A wrong path is better found before the job than after it.
    pub fn try_file(&self) -> Result<()> {
        self.open().map(drop)
    }

    fn open(&self) -> Result<Option<File>> {
        let open = |path: &PathBuf| {
            let opened = File::options().create(true).append(true).open(path);
            opened.or_explain(format_args!("open {path:?} ({})", STATS_FILE.name))
        };
        self.file.as_ref().map(open).transpose()
    }

    pub fn write(
        &self,
        own: &Address,
        stats: &Stats,
        party_of: &dyn Fn(Peer) -> Party,
    ) -> Result<()> {
        let text = match self.is_json {
            true => json(own, stats, party_of) + "\n",
            false => {
                let lines = lines(own, stats, party_of).into_iter();
                lines
                    .map(|line| format!("{}{line}\n", stderr::Prefix))
                    .collect()
            }
        };
        // One write keeps it whole among those of other ranks.
        let written = match self.open()? {
            Some(mut file) => file.write_all(text.as_bytes()),
            None => std::io::stderr().write_all(text.as_bytes()),
        };
        written.or_explain("write it")
    }
}

fn tallies(traffic: &Traffic) -> [(&'static str, Tally); 7] {
    [
        ("eager_sent", traffic.eager_sent),
        ("rendezvous_sent", traffic.rendezvous_sent),
        ("eager_received", traffic.eager_received),
        ("rendezvous_received", traffic.rendezvous_received),
        ("puts", traffic.puts),
        ("gets", traffic.gets),
        ("atomics", traffic.atomics),
    ]
}

fn counts(traffic: &Traffic) -> [(&'static str, u64); 4] {
    [
        ("unexpected", traffic.unexpected),
        ("credit_waits", traffic.credit_waits),
        ("single_copies", traffic.single_copies),
        ("single_copies_refused", traffic.single_copies_refused),
    ]
}

fn both_ways(traffic: &Traffic) -> String {
    let amount = |it: Tally| {
        format!(
            "{} ({})",
            counted(it.count, "message"),
            counted(it.bytes, "byte")
        )
    };
    format!(
        "sent {}, received {}",
        amount(traffic.sent()),
        amount(traffic.received())
    )
}

/// The figures that are not zero.
fn details(device: &DeviceStats) -> String {
    let tallies = tallies(&device.traffic)
        .into_iter()
        .filter(|(_, it)| it.count > 0);
    let tallies =
        tallies.map(|(name, it)| format!("{name} {} ({})", it.count, counted(it.bytes, "byte")));
    let counts = counts(&device.traffic)
        .into_iter()
        .chain([("resends", device.resends)]);
    let counts = counts
        .filter(|(_, count)| *count > 0)
        .map(|(name, count)| format!("{name} {count}"));
    tallies
        .chain(counts)
        .collect::<Vec<_>>()
        .join(", ")
        .replace('_', " ")
}

fn lines(own: &Address, stats: &Stats, party_of: &dyn Fn(Peer) -> Party) -> Vec<String> {
    let used = || {
        stats
            .devices
            .iter()
            .filter(|it| it.traffic != Traffic::default())
    };
    let names: Vec<_> = used().map(|it| it.name).collect();
    let mut lines = vec![match names.is_empty() {
        // An MPI may have a second endpoint, for its windows.
        true => format!(
            "its {} endpoint sent and received nothing",
            Dialect::spoken().name()
        ),
        false => format!(
            "{}, over {}",
            both_ways(&stats.total()),
            names.join(" and ")
        ),
    }];
    lines.extend(used().map(|it| format!("  {}: {}", it.name, details(it))));
    let mut peers: Vec<_> = stats.peers.iter().collect();
    peers.sort_by_key(|it| std::cmp::Reverse((it.traffic.sent() + it.traffic.received()).bytes));
    for row in peers.iter().take(MOST_PEERS) {
        let party = party_of(row.peer);
        let (name, place) = (Dialect::spoken().peer(&party), place(&party, own.host()));
        lines.push(format!(
            "  {name}{place}, over {}: {}",
            row.device,
            both_ways(&row.traffic)
        ));
    }
    if peers.len() > MOST_PEERS {
        let more = counted((peers.len() - MOST_PEERS) as u64, "more peer");
        lines.push(format!("  and {more}; {}=json lists all", STATS.name));
    }
    lines
}

/// Its strings are names of hosts and devices, which Rust and JSON quote alike.
fn json(own: &Address, stats: &Stats, party_of: &dyn Fn(Peer) -> Party) -> String {
    let figures = |traffic: &Traffic| {
        let tally = |(name, it): (_, Tally)| {
            format!(r#""{name}":{{"count":{},"bytes":{}}}"#, it.count, it.bytes)
        };
        let counts = counts(traffic).map(|(name, count)| format!(r#""{name}":{count}"#));
        format!(
            "{},{}",
            tallies(traffic).map(tally).join(","),
            counts.join(",")
        )
    };
    let or_null = |number: Option<u32>| number.map_or("null".into(), |it| it.to_string());
    let devices = stats.devices.iter().map(|it| {
        let (name, resends) = (it.name, it.resends);
        format!(
            r#"{{"device":{name:?},{},"resends":{resends}}}"#,
            figures(&it.traffic)
        )
    });
    let peers = stats.peers.iter().map(|it| {
        let party = party_of(it.peer);
        let (id, number, device) = (party.id, or_null(party.number()), it.device);
        format!(
            r#"{{"endpoint":"{id:#x}","number":{number},"device":{device:?},{}}}"#,
            figures(&it.traffic)
        )
    });
    format!(
        r#"{{"host":{:?},"pid":{},"rank":{},"endpoint":"{:#x}","total":{{{}}},"devices":[{}],"peers":[{}]}}"#,
        HostName.to_string(),
        std::process::id(),
        or_null(stderr::rank()),
        own.id(),
        figures(&stats.total()),
        devices.collect::<Vec<_>>().join(","),
        peers.collect::<Vec<_>>().join(","),
    )
}
