//! `tagwire inspect`: what the endpoints on this host are doing, and why they wait.

mod json;
mod search;

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use tagwire::Result;
use tagwire::diagnosis::{Activity, Report, Span};
use tagwire::raw::{Instant, error};
use tagwire_os_posix::platform::now;

use crate::output::print;
use crate::run;
use search::Found;
pub use search::Process;

/// A shorter wait is no evidence of anything.
const PATIENCE: Duration = Duration::from_secs(1);
const SHORTEST_WATCH: Duration = Duration::from_millis(100);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// The processes to show [default: all of this user's]
    #[arg(value_name = "PID")]
    processes: Vec<u32>,

    /// Print one JSON object a line, for each endpoint
    #[arg(long)]
    json: bool,

    /// Look again every 2 s, or every TIME, until interrupted
    #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "2", value_parser = run::time)]
    watch: Option<Duration>,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let Some(interval) = arguments.watch else {
        return print(&look(arguments)?).map(|()| ExitCode::SUCCESS);
    };
    let separator = match arguments.json {
        true => "",
        false if io::stdout().is_terminal() => CLEAR_SCREEN,
        false => "\n",
    };
    // It ends when its reader does.
    while write!(io::stdout(), "{separator}{}", look(arguments)?).is_ok() {
        thread::sleep(interval.max(SHORTEST_WATCH));
    }
    Ok(ExitCode::SUCCESS)
}

fn look(arguments: &Arguments) -> Result<String> {
    let named = &arguments.processes;
    let is_wanted = |process: &Process| match named.is_empty() {
        true => process.is_ours,
        false => named.contains(&process.id),
    };
    let found = search::search(is_wanted)?;
    if let Some(id) = (named.iter()).find(|id| found.iter().all(|it| it.process.id != **id)) {
        let why = search::why_not(*id);
        return Err(error!(
            Invalid,
            "no endpoint of process {id} can be seen: {why}"
        ));
    }
    let text = each_report(&found, |reports| match arguments.json {
        true => reports
            .iter()
            .map(|(process, it)| json::line(process, it, PATIENCE))
            .collect(),
        false => text(reports),
    });
    Ok(match text.is_empty() && !arguments.json {
        true => "No process of this user on this host has a tagwire endpoint open.\n".into(),
        false => text,
    })
}

/// What the endpoints of these processes are doing. It is empty if they have none.
pub fn describe(is_wanted: impl Fn(&Process) -> bool) -> Result<String> {
    Ok(each_report(&search::search(is_wanted)?, text))
}

fn each_report(
    found: &[Found],
    render: impl FnOnce(&[(&Process, Report<'_>)]) -> String,
) -> String {
    let now = now();
    let activity = |it: &Found| match it.process.is_stopped {
        true => Activity::Stopped,
        false => it.board.activity(now),
    };
    let neighbours: BTreeMap<_, _> = (found.iter())
        .map(|it| (it.board.id, (&*it.board, activity(it))))
        .collect();
    let reports = found.iter().map(|it| {
        let report = Report {
            board: &it.board,
            activity: activity(it),
            neighbours: &neighbours,
            now,
        };
        (&it.process, report)
    });
    render(&reports.collect::<Vec<_>>())
}

fn is_unused(report: &Report<'_>) -> bool {
    let snapshot = &report.board.snapshot;
    matches!(report.activity, Activity::Away(_) | Activity::Stopped)
        && snapshot.links.total + snapshot.waits.total == 0
}

fn text(reports: &[(&Process, Report<'_>)]) -> String {
    let (mut lines, mut causes) = (Vec::new(), Vec::new());
    // An MPI opens a second endpoint for its windows, which says nothing of a rank that has none.
    let is_spare = |process: &Process, report: &Report<'_>| {
        let mut own = reports.iter().filter(|(other, _)| other.id == process.id);
        is_unused(report) && own.any(|(_, other)| !is_unused(other))
    };
    for (process, report) in reports
        .iter()
        .filter(|(process, it)| !is_spare(process, it))
    {
        let (board, Process { id, name, .. }) = (report.board, process);
        let (api, doing) = (board.dialect.name(), report.doing());
        lines.push(format!(
            "{} ({name}, pid {id}, {api}) {doing}",
            report.name()
        ));
        let mut details = report.link_lines();
        details.extend(report.wait_lines());
        if !board.snapshot.devices.is_empty() {
            details.insert(0, format!("devices: {}", &*board.snapshot.devices));
        }
        if matches!(report.activity, Activity::Away(_) | Activity::Stopped) && !details.is_empty() {
            let age = Span(report.now - Instant(board.snapshot.taken_at));
            details.insert(0, format!("as it was {age} ago:"));
        }
        lines.extend(details.into_iter().map(|line| format!("  {line}")));
        for cause in report.causes(PATIENCE) {
            let cause = format!("likely cause: {cause}");
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
    }
    lines.extend((!causes.is_empty()).then(String::new));
    // Root may look at another user's process, which must not steer its terminal.
    let harmless = |line: String| line.replace(char::is_control, "?") + "\n";
    lines.into_iter().chain(causes).map(harmless).collect()
}
