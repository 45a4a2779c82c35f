//! A process on one of the hosts. `src/bin/network-rank.rs` has the orders that it takes.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::cluster::Host;

const DEADLINE: Duration = Duration::from_secs(90);
const KEY: &str = "00112233445566778899aabbccddeeff";

pub struct Rank {
    process: Child,
    answers: Receiver<String>,
    inherited: Vec<String>,
}

impl Rank {
    /// Opens an endpoint on `device`. Each setting is `NAME=value`, without `TAGWIRE_`.
    pub fn open(host: &Host, device: &str, settings: &[&str]) -> Self {
        let mut command = host.command(env!("CARGO_BIN_EXE_network-rank"));
        for (name, _) in std::env::vars()
            .filter(|(name, _)| name.starts_with("TAGWIRE_") && name != "TAGWIRE_LOG")
        {
            command.env_remove(name);
        }
        command
            .env("TAGWIRE_DEVICES", device)
            .env("TAGWIRE_JOB_KEY", KEY);
        for (name, value) in settings
            .iter()
            .map(|setting| setting.split_once('=').unwrap())
        {
            command.env(format!("TAGWIRE_{name}"), value);
        }
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let mut rank = Self {
            process,
            answers,
            inherited: Vec::new(),
        };
        rank.run("compute");
        rank.inherited = rank.holdings();
        rank.run("open");
        rank
    }

    /// One on each host, which know each other's addresses.
    pub fn pair(hosts: &[Host; 2], device: &str, settings: &[&str]) -> [Self; 2] {
        Self::pair_on(hosts.each_ref(), device, settings)
    }

    /// The same, on hosts that may be one.
    pub fn pair_on(hosts: [&Host; 2], device: &str, settings: &[&str]) -> [Self; 2] {
        let [mut a, mut b] = hosts.map(|host| Self::open(host, device, settings));
        a.meet(&mut b);
        b.meet(&mut a);
        [a, b]
    }

    pub fn meet(&mut self, other: &mut Self) {
        self.run(&format!("peer {}", other.run("card")));
    }

    /// Gives orders without waiting for the answer.
    pub fn start(&mut self, orders: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{orders}").unwrap();
    }

    #[track_caller]
    fn answer(&mut self, expected: &str) -> String {
        let answer = self
            .answers
            .recv_timeout(DEADLINE)
            .expect("the rank must answer");
        let rest = answer.strip_prefix(expected);
        rest.unwrap_or_else(|| panic!("expected {expected}but got: {answer}"))
            .into()
    }

    /// The result of the oldest orders that were started, which must succeed.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        self.answer("ok ")
    }

    /// Why they failed, which they must.
    #[track_caller]
    pub fn failure(&mut self) -> String {
        self.answer("error ")
    }

    #[track_caller]
    pub fn run(&mut self, orders: &str) -> String {
        self.start(orders);
        self.finish()
    }

    #[track_caller]
    pub fn fail(&mut self, orders: &str) -> String {
        self.start(orders);
        self.failure()
    }

    /// Waits for the end of a process that was told to leave, and returns whether all went well.
    pub fn exits_well(&mut self) -> bool {
        let closed = self.answers.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Disconnected);
        closed && self.process.wait().unwrap().success()
    }

    /// What its descriptors and its shared mappings lead to, beside those that it began with.
    pub fn holdings(&self) -> Vec<String> {
        let folder = PathBuf::from(format!("/proc/{}", self.process.id()));
        let descriptors = (folder.join("fd").read_dir().unwrap().flatten())
            .filter_map(|entry| Some(entry.path().read_link().ok()?.display().to_string()));
        let maps = std::fs::read_to_string(folder.join("maps")).unwrap();
        let shared = maps.lines().filter(|line| line.contains(" rw-s "));
        let all = descriptors.chain(shared.map(String::from));
        all.filter(|it| !self.inherited.contains(it)).collect()
    }

    /// How many sockets it has open.
    pub fn sockets(&self) -> usize {
        let holdings = self.holdings().into_iter();
        holdings.filter(|it| it.starts_with("socket:")).count()
    }
}

/// With SIGKILL.
impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Has both ranks run the same orders at once.
#[track_caller]
pub fn together(ranks: &mut [Rank; 2], orders: &str) {
    ranks.iter_mut().for_each(|rank| rank.start(orders));
    for rank in ranks {
        rank.finish();
    }
}
