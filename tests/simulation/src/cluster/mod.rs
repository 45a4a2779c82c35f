//! Real endpoints on the simulated network. Every operation is written in a ledger, and checked
//! against it as it ends and again when the run is over.
//!
//! A process runs only when it posts, gets a packet or reaches the deadline that its engine named,
//! so a lost wake-up shows as a hang.

mod audit;
mod card;
mod faults;
mod harvest;
mod ledger;
mod post;
mod story;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tagwire_core::raw::{CounterId, Engine, OpId, Queue};
use tagwire_core::settings::Settings;
use tagwire_core::{
    Address, Config, Counter, Devices, Instant, JobKey, Peer, Platform, Region, RegionOptions,
    Rights,
};
use tagwire_devices::loopback::Loopback;

use card::{Card, Fabric};
pub use ledger::{Action, Message, Plan, Wish, payload};
use ledger::{Lane, Record};
pub use story::{Scale, Story};

use crate::network::{Network, Weather};

/// The value of `TAGWIRE_SILENCE_TIMEOUT`.
pub const SILENCE: Duration = Duration::from_secs(30);
/// The keys of the regions that every process has, and of one that none has.
const SHARED_WORD: u64 = 0;
const READ_ONLY: u64 = 1;
const NO_REGION: u64 = 2;

/// The number of a process. One that is started again gets a new number.
pub type Pid = usize;

/// What a closing process waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Farewell {
    /// Every pending send, as the Rust API does.
    Settled,
    /// Only what was reported complete, as the C libraries do.
    Delivered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    Running,
    Paused,
    Closing(Farewell),
    Closed,
    Killed,
}

/// A counter, and the engine's name for it.
struct Attached(Counter, CounterId);

struct Process {
    engine: Option<Engine<Card>>,
    life: Life,
    address: Address,
    port: u32,
    queue: Queue,
    /// Counts the operations that ask for it.
    tally: Attached,
    /// What `tally` should show: successes, then errors.
    expected: [u64; 2],
    /// Releases the `held` operations, which are listed by threshold.
    trigger: Attached,
    held: BTreeSet<(u64, usize)>,
    /// Pending operations whose success leaves no completion.
    quiet: Vec<(usize, OpId)>,
    shared_word: Region,
    _read_only: Region,
    due: Instant,
    computes_until: Instant,
}

pub struct Cluster {
    pub network: Network,
    /// How often an engine was asked for progress.
    pub polls: u64,
    fabric: Fabric,
    config: Config,
    rails: u8,
    processes: Vec<Process>,
    by_port: BTreeMap<u32, Pid>,
    by_id: BTreeMap<u64, Pid>,
    alarms: BTreeSet<(Instant, Pid)>,
    ledger: Vec<Record>,
    /// Counts events, to put them in order.
    moment: u64,
    /// By initiator and target.
    lanes: BTreeMap<(Pid, Pid), Lane>,
    /// Pairs whose connection was given a reason to break.
    cut: BTreeSet<[Pid; 2]>,
    /// Pairs of which one has reported that it broke.
    reported: BTreeSet<[Pid; 2]>,
    /// Pairs that were connected when one of them restarted from a checkpoint.
    carried_over: BTreeSet<[Pid; 2]>,
}

fn pair(a: Pid, b: Pid) -> [Pid; 2] {
    [a.min(b), a.max(b)]
}

impl Cluster {
    /// Process `n` is on port `n`.
    pub fn new(
        seed: u64,
        count: usize,
        rails: u8,
        weather: Weather,
        mut settings: Settings,
    ) -> Self {
        let silence = format!("{}s", SILENCE.as_secs());
        settings.set("TAGWIRE_SILENCE_TIMEOUT", &silence);
        let mut config = Config::default();
        config.settings = settings;
        config.job_key = seed.is_multiple_of(2).then_some(JobKey([7; 16]));
        let mut cluster = Self {
            network: Network::new(seed, weather),
            polls: 0,
            fabric: Fabric::default(),
            config,
            rails,
            processes: Vec::new(),
            by_port: BTreeMap::new(),
            by_id: BTreeMap::new(),
            alarms: BTreeSet::new(),
            ledger: Vec::new(),
            moment: 0,
            lanes: BTreeMap::new(),
            cut: BTreeSet::new(),
            reported: BTreeSet::new(),
            carried_over: BTreeSet::new(),
        };
        (0..count as u32).for_each(|port| _ = cluster.spawn(port));
        cluster
    }

    fn devices(&self, port: u32) -> Devices<Card> {
        let stream = self.network.device(port, self.rails, &self.config.settings);
        let mut devices = Devices::default();
        devices.push(Box::new(Loopback::new())).unwrap();
        let card = Card::new(stream, &self.network, &self.fabric);
        // SAFETY: the card ends its transfers and exposures as the contract says.
        unsafe { devices.push_primary_trusted(card).unwrap() };
        devices
    }

    fn spawn(&mut self, port: u32) -> Pid {
        let (pid, platform) = (self.processes.len(), Arc::new(self.network.clone()));
        let mut engine = Engine::new(&self.config, platform, self.devices(port)).unwrap();
        let [tally, trigger] = [(); 2].map(|()| {
            let counter = Counter::new().unwrap();
            let id = engine.attach(&counter).unwrap();
            Attached(counter, id)
        });
        let options = RegionOptions::default().key(SHARED_WORD);
        let shared_word = engine.allocate(8, &options).unwrap();
        let options = options.key(READ_ONLY).rights(Rights::READ);
        self.by_port.insert(port, pid);
        self.by_id.insert(engine.address().id(), pid);
        self.processes.push(Process {
            life: Life::Running,
            address: *engine.address(),
            port,
            queue: engine.open_queue().unwrap(),
            tally,
            expected: [0; 2],
            trigger,
            held: BTreeSet::new(),
            quiet: Vec::new(),
            shared_word,
            _read_only: engine.allocate(8, &options).unwrap(),
            due: Instant::NEVER,
            computes_until: Instant(0),
            engine: Some(engine),
        });
        pid
    }

    /// The engine of a live process, which then runs as soon as time passes.
    pub fn engine(&mut self, pid: Pid) -> &mut Engine<Card> {
        self.wake(pid, self.network.now());
        self.processes[pid].engine.as_mut().unwrap()
    }

    /// What `owner` calls `other`.
    pub fn peer(&mut self, owner: Pid, other: Pid) -> Peer {
        let address = self.processes[other].address;
        self.engine(owner).add_peer(&address).unwrap()
    }

    fn pid_of(&self, owner: Pid, peer: Peer) -> Pid {
        let engine = self.processes[owner].engine.as_ref().unwrap();
        self.by_id[&engine.peer_address(peer).unwrap().id()]
    }

    fn is_alive(&self, pid: Pid) -> bool {
        self.processes[pid].engine.is_some()
    }

    /// Whether it takes new operations.
    fn is_open(&self, pid: Pid) -> bool {
        matches!(self.processes[pid].life, Life::Running | Life::Paused)
    }

    /// Whether operations between the two have a reason to fail.
    fn is_troubled(&self, a: Pid, b: Pid) -> bool {
        !self.is_open(a) || !self.is_open(b) || self.cut.contains(&pair(a, b))
    }

    fn wake(&mut self, pid: Pid, time: Instant) {
        let process = &mut self.processes[pid];
        let time = time.max(process.computes_until);
        if time < process.due {
            self.alarms.remove(&(process.due, pid));
            self.alarms.insert((time, pid));
            process.due = time;
        }
    }

    /// Lets the network and the processes run.
    pub fn pass(&mut self, time: Duration) {
        let end = self.network.now() + time;
        loop {
            let now = self.network.now();
            while let Some(&(due, pid)) = self.alarms.first().filter(|(due, _)| *due <= now) {
                let next = self.run(pid);
                self.alarms.remove(&(due, pid));
                self.processes[pid].due = Instant::NEVER;
                self.wake(pid, next.max(now + Duration::from_micros(1)));
            }
            if now >= end {
                return;
            }
            let alarm = self.alarms.first().map_or(end, |(due, _)| end.min(*due));
            let mut world = self.network.world();
            let next = alarm.min(world.next_arrival());
            let woken = world.advance(next);
            drop(world);
            for port in woken {
                self.wake(self.by_port[&port], next);
            }
        }
    }

    /// Does all that a process can do now, and returns when it must run again.
    fn run(&mut self, pid: Pid) -> Instant {
        for _ in 0..100_000 {
            let Some(engine) = &mut self.processes[pid].engine else {
                return Instant::NEVER;
            };
            self.polls += 1;
            let worked = engine.progress();
            self.harvest(pid);
            let process = &mut self.processes[pid];
            let engine = process.engine.as_mut().unwrap();
            let may_leave = match process.life {
                Life::Closing(Farewell::Settled) => engine.is_settled(),
                Life::Closing(Farewell::Delivered) => engine.has_delivered(),
                _ => false,
            };
            if may_leave {
                self.end(pid, Life::Closed);
            } else if !worked && let Some(until) = engine.arm() {
                return until;
            }
        }
        let worked = self.engine(pid).progress();
        panic!("process {pid} never goes to sleep; its last progress returned {worked}");
    }

    fn next_moment(&mut self) -> u64 {
        self.moment += 1;
        self.moment
    }
}
