//! `tagwire bench`: the speed between ranks, through the public API alone.

mod collectives;
mod messages;
mod one_sided;
mod payload;
mod report;
mod sampler;

use std::process::ExitCode;
use std::time::Duration;
use std::{env, fmt};

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tagwire::raw::{affinity, error};
use tagwire::settings::parse_bytes;
use tagwire::{Group, Job, Options, Result};
use tagwire_os_posix::errno::OrExplain;

use crate::output::{complain, print};
use crate::run;
use collectives::{AllReduce, AllToAll, Barrier};
use messages::{DeepQueue, Duplex, PingPong, Stream};
use one_sided::{FetchAdd, Get, PutPong};
use report::Figure;
use sampler::{Pair, Pattern};

#[derive(clap::Args)]
pub struct Arguments {
    /// The tests to run
    #[arg(value_name = "TEST", default_values = ["latency", "rate", "bandwidth", "match"])]
    tests: Vec<Test>,

    /// The device to measure [default: the first in TAGWIRE_DEVICES that reaches the peer]
    #[arg(long, value_name = "D")]
    device: Option<String>,

    /// The size of each message, such as 8 or 64K [default: 4M for bandwidth and duplex, else 8]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    size: Option<usize>,

    /// How many ranks to start, all of which join the collectives [default: 2, or the launcher's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    ranks: Option<u32>,

    /// How many receives wait in the match test
    #[arg(long, default_value = "4096", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    depth: u32,

    /// How long to time each test
    #[arg(long, default_value = "1", value_parser = run::seconds)]
    seconds: Duration,

    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Test {
    /// One-way time of a message, as half a round trip
    Latency,
    /// Small messages a second, in one direction
    Rate,
    /// Bytes a second, in one direction
    Bandwidth,
    /// Bytes a second, in both directions at once and added up
    Duplex,
    /// Time per message when many receives wait and the newest is matched first
    Match,
    /// One-way time of a put, as half a round trip
    Put,
    /// Time of a get
    Get,
    /// Time of a fetch-and-add, always of 8 bytes
    Atomic,
    /// Time of a barrier among all ranks
    Barrier,
    /// Time of a sum of f64 among all ranks
    Allreduce,
    /// Time for every rank to send the size to every rank
    Alltoall,
}

impl Test {
    fn is_collective(self) -> bool {
        matches!(self, Self::Barrier | Self::Allreduce | Self::Alltoall)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().ok_or(fmt::Error)?;
        f.write_str(value.get_name())
    }
}

fn size(text: &str) -> Result<usize, &'static str> {
    let size = parse_bytes(text).and_then(|size| usize::try_from(size).ok());
    size.ok_or("it takes a count of bytes, such as 8, 64K or 4M")
}

impl Arguments {
    fn size_for(&self, test: Test) -> usize {
        match test {
            Test::Atomic => 8,
            Test::Barrier => 0,
            Test::Bandwidth | Test::Duplex => self.size.unwrap_or(4 << 20),
            _ => self.size.unwrap_or(8),
        }
    }

    fn options(&self) -> Result<Options> {
        if self.size == Some(0) && self.tests.contains(&Test::Put) {
            return Err(error!(Invalid, "a put of 0 bytes cannot be seen to arrive"));
        }
        if self.tests.contains(&Test::Allreduce) && !self.size.unwrap_or(8).is_multiple_of(8) {
            return Err(error!(
                Invalid,
                "allreduce adds f64s, so its size is a multiple of 8"
            ));
        }
        match self.device.as_deref().map(str::trim) {
            Some(name) if name.eq_ignore_ascii_case("self") => Err(error!(
                Invalid,
                "the device self reaches no other rank; `tagwire info` lists the others"
            )),
            Some(name) => Ok(Options::new().devices(name)),
            None => Ok(Options::new()),
        }
    }
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let options = arguments.options()?;
    if !Job::is_launched() {
        return launch(options, arguments.ranks.unwrap_or(2));
    }
    let mut job = Job::with_options(&options)?;
    match (job.size(), arguments.ranks) {
        (1, _) => return Err(error!(Invalid, "bench needs two ranks; this job has one")),
        (size, Some(ranks)) if size != ranks as usize => {
            return Err(error!(
                Invalid,
                "--ranks is {ranks}, and the launcher started {size}"
            ));
        }
        _ => run_tests(&mut job, arguments)?,
    }
    job.barrier()?;
    Ok(ExitCode::SUCCESS)
}

/// Starts this same command as a job.
fn launch(mut options: Options, ranks: u32) -> Result<ExitCode> {
    // What would stop both ranks is better said once, and by us.
    if env::var_os("TAGWIRE_INTERFACES").is_none_or(|value| value.is_empty()) {
        options = options.set("TAGWIRE_INTERFACES", run::LOOPBACK);
    }
    drop(options.open()?);
    let cpus = affinity::allowed_cpus().map_or(0, |cpus| cpus.len());
    if cpus == 1 {
        complain("warning: both ranks share one CPU, so the figures will be poor");
    }
    let program = env::current_exe().or_explain("find this program")?;
    run::main(&run::Arguments {
        ranks,
        bind: cpus >= ranks as usize,
        keep_going: false,
        grace: Duration::from_secs(1),
        label: false,
        timeout: None,
        command: [program.into()]
            .into_iter()
            .chain(env::args_os().skip(1))
            .collect(),
    })
}

fn run_tests(job: &mut Job, arguments: &Arguments) -> Result<()> {
    let (rank, peers) = (job.rank(), job.peers().to_vec());
    let (peer, leads) = (peers[usize::from(rank == 0)], rank == 0);
    let is_ours = |test: &&Test| rank < 2 || test.is_collective();
    if arguments.tests.iter().any(|test| is_ours(&test)) {
        job.connect(peer)?;
    }
    let device = job.device_of(peer).unwrap_or("unknown");
    let endpoint = &mut **job;
    let mut pair = Pair {
        endpoint,
        peer,
        leads,
        followers: &[],
    };
    let progress = match leads {
        true => progress_bar(arguments.seconds * arguments.tests.len() as u32),
        false => ProgressBar::hidden(),
    };
    let mut figures = Vec::new();
    for &test in arguments.tests.iter().filter(is_ours) {
        progress.set_message(test.to_string());
        let size = arguments.size_for(test);
        pair.followers = &peers[1..if test.is_collective() { peers.len() } else { 2 }];
        let mut world = || Group::new(pair.endpoint, &peers);
        let mut pattern: Box<dyn Pattern> = match test {
            Test::Latency => Box::new(PingPong::new(size)?),
            Test::Rate | Test::Bandwidth => Box::new(Stream::new(size)?),
            Test::Duplex => Box::new(Duplex::new(size)?),
            Test::Match => Box::new(DeepQueue::new(size, arguments.depth as usize)?),
            Test::Put => Box::new(PutPong::new(&mut pair, size)?),
            Test::Get => Box::new(Get::new(&mut pair, size)?),
            Test::Atomic => Box::new(FetchAdd::new(&mut pair)?),
            Test::Barrier => Box::new(Barrier(world()?)),
            Test::Allreduce => Box::new(AllReduce::new(world()?, size)?),
            Test::Alltoall => Box::new(AllToAll::new(world()?, size)?),
        };
        let timing = sampler::measure(&mut pair, &mut *pattern, arguments.seconds, &progress)?;
        // The other rank's window must outlast our last access.
        if rank < 2 {
            pair.meet()?;
        }
        figures.extend(timing.map(|timing| Figure {
            test,
            device,
            size,
            timing,
        }));
    }
    drop(progress);
    match (leads, arguments.json) {
        (false, _) => Ok(()),
        (true, true) => print(&figures.iter().map(Figure::json).collect::<String>()),
        (true, false) => print(&report::table(&figures)),
    }
}

/// It is drawn only if stderr is a terminal.
fn progress_bar(length: Duration) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:10} {bar:40} {percent}%");
    ProgressBar::new(length.as_micros() as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}
