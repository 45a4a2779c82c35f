//! Ranks of one API on one device. `src/bin/scenario-rank` has the orders that they take.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::cluster::Host;

pub const DEADLINE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Rust,
    Provider,
    Psm2,
}

/// Two hosts on a wire. Loopback would hide what a socket loses when it closes, so only shm keeps
/// all ranks on the first.
pub struct Rig {
    pub api: Api,
    pub device: &'static str,
    pub hosts: [Host; 2],
}

impl Rig {
    pub fn new(api: Api, device: &'static str) -> Self {
        let hosts = Host::wired();
        Self { api, device, hosts }
    }

    /// A rank on the first host, and `N` that each know it as their peer 0. It knows them as its
    /// peers 0 to `N - 1`. Each setting is `NAME=value`, without `TAGWIRE_`; with no value, it is unset.
    pub fn star<const N: usize>(&self, settings: &[&str]) -> (Rank, [Rank; N]) {
        let mut hub = self.rank(&self.hosts[0], settings);
        let far = &self.hosts[usize::from(self.device != "shm")];
        let mut others = [(); N].map(|()| self.rank(far, settings));
        let address = hub.run("address");
        for other in &mut others {
            other.run(&format!("add {address}"));
            hub.run(&format!("add {}", other.run("address")));
        }
        (hub, others)
    }

    /// The same, after a message each way has opened every link.
    pub fn connected<const N: usize>(&self, settings: &[&str]) -> (Rank, [Rank; N]) {
        let (mut hub, mut others) = self.star(settings);
        for (number, other) in others.iter_mut().enumerate() {
            other.start("send 1 8; recv 1 8");
            hub.run(&format!("peer {number}; recv 1 8; send 1 8; peer 0"));
            other.finish();
        }
        (hub, others)
    }

    /// What `tagwire inspect` calls a rank that is the first peer of another.
    pub fn name_of(&self, rank: &Rank) -> String {
        match self.api {
            Api::Provider => "fi_addr 0".into(),
            _ => format!("process {}", rank.id()),
        }
    }

    pub fn rank(&self, host: &Host, settings: &[&str]) -> Rank {
        let mut command = host.command(env!("CARGO_BIN_EXE_scenario-rank"));
        for (name, _) in env::vars().filter(|(name, _)| name.starts_with("TAGWIRE_")) {
            command.env_remove(name);
        }
        command.env("TAGWIRE_DEVICES", self.device);
        for (name, value) in settings.iter().map(|it| it.split_once('=').unwrap()) {
            match value {
                "" => command.env_remove(format!("TAGWIRE_{name}")),
                _ => command.env(format!("TAGWIRE_{name}"), value),
            };
        }
        static PROVIDER: OnceLock<PathBuf> = OnceLock::new();
        static PSM2: OnceLock<PathBuf> = OnceLock::new();
        match self.api {
            Api::Rust => &mut command,
            Api::Provider => command
                .arg(PROVIDER.get_or_init(|| adapter("provider", "-lfabric")))
                .env("FI_PROVIDER", "tagwire")
                .env("FI_PROVIDER_PATH", installed("lib/libfabric")),
            // With its thread, a rank that computes would go on answering.
            Api::Psm2 => command
                .arg(PSM2.get_or_init(|| adapter("psm2", "-lpsm2")))
                .env("PSM2_RCVTHREAD", "0")
                .env("LD_LIBRARY_PATH", installed("lib/tagwire")),
        };
        Rank::spawn(&mut command)
    }
}

fn installed(folder: &str) -> PathBuf {
    let prefix = env::var_os("SCENARIOS_PREFIX").expect("run these with `make scenarios`");
    Path::new(&prefix).join(folder)
}

/// What the installed command prints, which must succeed.
pub fn tagwire(arguments: &[&str]) -> String {
    let output = Command::new(installed("bin/tagwire"))
        .args(arguments)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn adapter(name: &str, library: &str) -> PathBuf {
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-adapter.so"));
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios/adapters");
    let mut compiler = Command::new("cc");
    compiler.args(["-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-o"]);
    compiler.arg(&built).arg(format!("{sources}/{name}.c"));
    assert!(compiler.arg(library).status().unwrap().success());
    built
}

pub struct Rank {
    process: Child,
    answers: Receiver<String>,
    complaints: Receiver<String>,
}

fn lines_of(stream: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    receiver
}

impl Rank {
    fn spawn(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        Self {
            answers: lines_of(process.stdout.take().unwrap()),
            complaints: lines_of(process.stderr.take().unwrap()),
            process,
        }
    }

    /// Gives orders without waiting for the answer.
    pub fn start(&mut self, orders: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{orders}").unwrap();
    }

    /// The result of the oldest orders that were started, or why they failed.
    #[track_caller]
    pub fn answer(&mut self) -> Result<String, String> {
        let line = self.answers.recv_timeout(DEADLINE);
        match line.expect("the rank must answer").split_once(' ').unwrap() {
            ("ok", result) => Ok(result.into()),
            (_, cause) => Err(cause.into()),
        }
    }

    #[track_caller]
    pub fn finish(&mut self) -> String {
        self.answer().unwrap()
    }

    #[track_caller]
    pub fn run(&mut self, orders: &str) -> String {
        self.start(orders);
        self.finish()
    }

    #[track_caller]
    pub fn count(&mut self, orders: &str) -> usize {
        self.run(orders).parse().unwrap()
    }

    /// Why these orders fail, which they must.
    #[track_caller]
    pub fn fail(&mut self, orders: &str) -> String {
        self.start(orders);
        self.answer().unwrap_err()
    }

    /// Waits for a rank that has closed to exit, and returns what it wrote on stderr.
    #[track_caller]
    pub fn last_words(mut self) -> String {
        let lines = std::iter::from_fn(|| match self.complaints.recv_timeout(DEADLINE) {
            Err(mpsc::RecvTimeoutError::Timeout) => panic!("the rank must exit"),
            line => line.ok(),
        });
        let words = lines.collect::<Vec<_>>().join("\n");
        // Its input stays open until then, since the end of that would stop it.
        let _input = self.process.stdin.take();
        assert!(self.process.wait().unwrap().success(), "{words}");
        words
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Waits for a line on stderr that has `text`.
    #[track_caller]
    pub fn await_complaint(&self, text: &str) -> String {
        Self::await_complaint_of_any(&[self], text)
    }

    #[track_caller]
    pub fn await_complaint_of_any(ranks: &[&Self], text: &str) -> String {
        await_text(text, || {
            let lines = ranks.iter().flat_map(|rank| rank.complaints.try_iter());
            let mut lines = lines.inspect(|line| eprintln!("{line}"));
            lines.find(|line| line.contains(text)).unwrap_or_default()
        })
    }

    /// Waits until what `tagwire inspect` says of these ranks has `text`.
    #[track_caller]
    pub fn await_report(ranks: &[&Self], text: &str) -> String {
        let ids: Vec<_> = ranks.iter().map(|rank| rank.id().to_string()).collect();
        let words: Vec<_> = ["inspect"]
            .into_iter()
            .chain(ids.iter().map(|id| &**id))
            .collect();
        await_text(text, || tagwire(&words))
    }

    /// The most bytes of memory that it has had.
    pub fn peak_memory(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let mut words = status.split_once("VmHWM:").unwrap().1.split_whitespace();
        words.next().unwrap().parse::<usize>().unwrap() << 10
    }
}

#[track_caller]
fn await_text(text: &str, mut look: impl FnMut() -> String) -> String {
    let start = Instant::now();
    loop {
        let seen = look();
        if seen.contains(text) {
            return seen;
        }
        assert!(start.elapsed() < DEADLINE / 2, "no {text:?} in {seen:?}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// With SIGKILL.
impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        let unread = self.answers.iter().chain(&self.complaints);
        unread.for_each(|line| eprintln!("{line}"));
    }
}
