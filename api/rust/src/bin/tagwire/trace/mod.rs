//! `tagwire trace`: merges the traces of a job into one timeline.

mod read;
mod timeline;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use tagwire::Result;
use tagwire::diagnosis::counted;
use tagwire::diagnosis::trace::EXTENSION;
use tagwire::raw::error;
use tagwire_os_posix::errno::OrExplain;

use crate::output::{complain, print};
use read::Trace;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folders that TAGWIRE_TRACE named, or files from them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// The file to write, in the Trace Event format that Perfetto opens
    #[arg(short, long, value_name = "FILE", default_value = "trace.json")]
    output: PathBuf,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let files = files_in(&arguments.paths)?;
    let mut traces: Vec<_> = files
        .iter()
        .map(|it| Trace::read(it))
        .collect::<Result<_>>()?;
    traces.sort_by_key(|trace| (trace.rank, trace.endpoint));
    traces.dedup_by_key(|trace| trace.endpoint);
    for trace in traces.iter().filter(|trace| trace.dropped > 0) {
        let (name, dropped) = (&trace.name, counted(trace.dropped, "event"));
        complain(format_args!(
            "warning: the trace of {name} lacks its last {dropped}: raise TAGWIRE_TRACE_SIZE"
        ));
    }
    let (messages, path) = (timeline::join(&traces), arguments.output.display());
    let write = || {
        let mut file = BufWriter::new(File::create(&arguments.output)?);
        timeline::write(&mut file, &traces, &messages)?;
        file.flush()
    };
    write().or_explain(format_args!("write {path}"))?;
    let operations = traces.iter().map(|it| it.operations.len() as u64).sum();
    let used = traces.iter().filter(|it| !it.operations.is_empty());
    print(&format!(
        "{path} has {} of {}, and joins {}. Open it in Perfetto.\n",
        counted(operations, "operation"),
        counted(used.count() as u64, "endpoint"),
        counted(messages.len() as u64, "message"),
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn files_in(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).or_explain(format_args!("read {path:?}"))?;
        let (before, entries) = (files.len(), entries.flatten().map(|entry| entry.path()));
        files.extend(entries.filter(|file| file.extension().is_some_and(|it| it == EXTENSION)));
        if files.len() == before {
            let advice = "run the job with TAGWIRE_TRACE set to it";
            return Err(error!(
                Invalid,
                "{path:?} holds no .{EXTENSION} file: {advice}"
            ));
        }
    }
    Ok(files)
}
