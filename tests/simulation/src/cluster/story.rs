//! Random operations and faults, one step at a time.

use std::time::Duration;

use tagwire_core::ErrorKind;
use tagwire_core::raw::{Flags, MAX_ACTIVE_PAYLOAD, MAX_ATOMIC, MAX_INJECT};
use tagwire_core::settings::Settings;

use super::audit::Totals;
use super::ledger::{Channel, LANE};
use super::{Action, Cluster, Farewell, Message, Pid, Plan, SILENCE, Wish};
use crate::network::Weather;
use crate::random::Choices;

/// Each setting, and the values that it may get in place of its default.
const SETTINGS: [(&str, &[&str]); 5] = [
    ("TAGWIRE_UNEXPECTED_BUDGET", &["0", "4K", "64K", "1M"]),
    ("TAGWIRE_EAGER_LIMIT", &["0", "100", "2M"]),
    ("TAGWIRE_INLINE_LIMIT", &["0", "64"]),
    ("TAGWIRE_DIRECT_THRESHOLD", &["1", "2K"]),
    ("TAGWIRE_DATAGRAM_BUFFERS", &["32K"]),
];
const SEND_BUDGETS: [&str; 4] = ["64M", "64M", "32K", "2K"];
/// A process talks mostly to so many others, so that its links carry more than one message.
const NEIGHBOURS: usize = 4;

/// The size of a story.
#[derive(Clone, Copy)]
pub struct Scale {
    pub processes: usize,
    /// The length of the longest message.
    pub longest: usize,
}

pub struct Story {
    cluster: Cluster,
    scale: Scale,
    /// The process that has each place in the job now.
    ranks: Vec<Pid>,
    /// The percentage of steps that pause or restart, and of those that break connections.
    checkpoints: u64,
    disasters: u64,
    /// The time since the last moment at which nothing was held up.
    elapsed: Duration,
    is_traced: bool,
}

impl Story {
    pub fn new(choices: &mut impl Choices, scale: Scale) -> Self {
        let weather = Weather {
            loss: choices.pick(&[0, 1, 5, 20]),
            duplicates: choices.pick(&[0, 10]),
            delays: choices.pick(&[0, 2, 50]),
            refusals: choices.pick(&[0, 20]),
            latency: Duration::from_micros(choices.pick(&[2, 50, 3000])),
            mtu: choices.pick(&[9000, 1472, 512]),
            icmp: choices.chance(70),
            ..Weather::default()
        };
        let is_traced = std::env::var_os("TRACE").is_some();
        let mut settings = Settings::default();
        for (name, values) in SETTINGS {
            if let Some(value) = values.get(choices.index(values.len() * 3 / 2 + 1)) {
                settings.set(name, value);
                is_traced.then(|| println!("{name}={value}"));
            }
        }
        is_traced.then(|| println!("{weather:?}"));
        let (seed, rails) = (choices.below(1 << 16), choices.pick(&[1, 2]));
        let budget = SEND_BUDGETS[seed as usize / 2 % SEND_BUDGETS.len()];
        settings.set("TAGWIRE_SEND_BUDGET", budget);
        is_traced.then(|| println!("TAGWIRE_SEND_BUDGET={budget}"));
        Self {
            cluster: Cluster::new(seed, scale.processes, rails, weather, settings),
            scale,
            ranks: (0..scale.processes).collect(),
            checkpoints: choices.pick(&[0, 4, 15]),
            disasters: choices.pick(&[0, 0, 1, 5]),
            elapsed: Duration::ZERO,
            is_traced,
        }
    }

    pub fn step(&mut self, choices: &mut impl Choices) {
        let count = self.ranks.len();
        let rank = choices.index(count);
        let reach = if choices.chance(90) {
            NEIGHBOURS
        } else {
            count
        };
        let other = (rank + count * reach + choices.index(reach + 1) - reach / 2) % count;
        let (owner, other) = (self.ranks[rank], self.ranks[other]);
        let roll = choices.below(100);
        if roll < self.disasters {
            self.disaster(choices, rank, other);
        } else if roll < self.disasters + self.checkpoints {
            self.checkpoint(choices, owner);
        } else if roll < 40 {
            self.interlude(choices, owner, other);
        } else {
            let plan = self.plan(choices, owner, other);
            self.trace(format_args!("{}: {plan:?}", self.cluster.ledger.len()));
            self.cluster.post(plan);
        }
    }

    /// Has some ranks send a last burst and close, while the others compute for a long time.
    pub fn part(&mut self, choices: &mut impl Choices) {
        let ranks = self.ranks.clone();
        for (rank, &pid) in ranks.iter().enumerate() {
            if rank > 0 && choices.chance(60) {
                let time = Duration::from_millis(choices.pick(&[0, 5, 300, 12_000]));
                self.trace(format_args!("{pid} computes for {time:?}"));
                self.cluster.compute(pid, time);
                continue;
            }
            for _ in 0..choices.pick(&[1, 10, 100]) {
                let (to, send) = (choices.pick(&ranks), Action::Send(Message::default()));
                let mut plan = Plan::new(pid, Some(to), send, choices.index(MAX_INJECT + 1));
                if choices.chance(80) {
                    plan.flags = Flags::COPY | Flags::QUIET;
                }
                self.trace(format_args!("{}: {plan:?}", self.cluster.ledger.len()));
                self.cluster.post(plan);
            }
            let farewell = choices.pick(&[Farewell::Delivered, Farewell::Settled]);
            self.close(rank, farewell);
        }
    }

    /// Checks how it ends.
    pub fn finish(mut self) -> Totals {
        self.cluster.network.world().weather.cut_rails.clear();
        self.cluster.settle()
    }

    fn trace(&self, step: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>12} ns: {step}", self.cluster.network.world().now.0);
        }
    }

    fn island(&self, choices: &mut impl Choices, first: usize) -> Vec<Pid> {
        let count = 1 + choices.index(self.ranks.len().div_ceil(2).min(16));
        self.ranks[first..].iter().copied().take(count).collect()
    }

    fn disaster(&mut self, choices: &mut impl Choices, rank: usize, other: Pid) {
        let owner = self.ranks[rank];
        match choices.index(12) {
            0 | 1 => {
                self.trace(format_args!("{owner} is killed"));
                self.ranks[rank] = self.cluster.kill(owner);
            }
            2 => self.close(rank, Farewell::Settled),
            3 => self.close(rank, Farewell::Delivered),
            4 if choices.index(self.ranks.len().pow(2)) < 16 => {
                let island = self.island(choices, rank);
                self.trace(format_args!("{island:?} are cut off for long"));
                self.cluster.network.world().weather.cut_rails.clear();
                let excess = Duration::from_millis(choices.pick(&[500, 1200, 4000]));
                self.cluster.outage(&island, excess);
            }
            5 | 6 => {
                self.trace(format_args!("{owner} disconnects {other}"));
                self.cluster.disconnect(owner, other);
            }
            7 => {
                self.trace(format_args!("{owner} revokes the lane of {other}"));
                self.cluster.revoke(other, owner);
            }
            _ => {
                self.trace(format_args!("{owner} connects to {other}"));
                self.cluster.connect(owner, other);
            }
        }
    }

    fn close(&mut self, rank: usize, farewell: Farewell) {
        let pid = self.ranks[rank];
        self.trace(format_args!("{pid} closes, once {farewell:?}"));
        self.ranks[rank] = self.cluster.close(pid, farewell);
    }

    fn checkpoint(&mut self, choices: &mut impl Choices, pid: Pid) {
        match choices.index(5) {
            0 => {
                self.trace(format_args!("{pid} pauses"));
                self.cluster.pause(pid);
            }
            1 | 2 => {
                if self.cluster.restart(pid, choices.chance(30)) {
                    self.trace(format_args!("{pid} has restarted"));
                }
            }
            _ => {
                self.trace(format_args!("{pid} resumes"));
                self.cluster.resume(pid);
            }
        }
    }

    /// Something that is no reason for any operation to fail.
    fn interlude(&mut self, choices: &mut impl Choices, owner: Pid, other: Pid) {
        let longest = Duration::from_micros(choices.pick(&[30, 300, 5000, 100_000]));
        let time = longest * choices.below(100) as u32 / 100;
        let cluster = &mut self.cluster;
        match choices.index(16) {
            0..=2 if !cluster.ledger.is_empty() => {
                let count = cluster.ledger.len();
                let number = count - 1 - choices.index(count.min(8));
                cluster.cancel(number);
                self.trace(format_args!("{number} is to be cancelled"));
            }
            3 | 4 => {
                cluster.trigger(owner, 1);
                self.trace(format_args!("{owner} moves its trigger"));
            }
            5 => {
                cluster.compute(owner, time);
                self.trace(format_args!("{owner} computes for {time:?}"));
            }
            6 => {
                let island = &[owner, other][..choices.pick(&[0, 0, 0, 1, 2])];
                cluster.partition(island);
                self.trace(format_args!("{island:?} are cut off"));
            }
            7 if cluster.rails > 1 => {
                let rail = choices.pick(&[0, 1, 2, 2]);
                cluster.network.world().weather.cut_rails = [rail].into();
                self.trace(format_args!("rail {rail} is cut"));
            }
            _ => self.pass(time / self.ranks.len().div_ceil(8) as u32),
        }
    }

    /// Pauses and partitions end before they could be taken for silence.
    fn pass(&mut self, time: Duration) {
        self.cluster.pass(time);
        self.elapsed += time;
        if self.elapsed > SILENCE / 4 {
            self.trace(format_args!("all is restored"));
            self.ranks.iter().for_each(|pid| self.cluster.wake_up(*pid));
            self.cluster.partition(&[]);
            self.cluster.network.world().weather.cut_rails.clear();
            self.cluster.pass(SILENCE / 4);
            self.elapsed = Duration::ZERO;
        }
    }

    fn plan(&self, choices: &mut impl Choices, owner: Pid, other: Pid) -> Plan {
        use Channel::{OtherContext, Tagged, Untagged};
        let channel = choices.pick(&[Tagged, Tagged, Tagged, Tagged, OtherContext, Untagged]);
        let (topic, is_rich) = (choices.pick(&[0, 1, 2]), choices.chance(30));
        let message = Message {
            channel,
            topic,
            has_data: is_rich,
        };
        let recent = self.cluster.ledger.len().saturating_sub(choices.index(8));
        let wish = Wish {
            channel,
            tag: message.tag(recent),
            mask: choices.pick(&[0, 0, 0xff, 0xff, 0x1ff, u64::MAX]),
        };
        let longest = self.scale.longest;
        let most = choices.pick(&[0, 40, 40, 300, 300, 5000, 5000, longest / 16, longest]);
        let len = choices.index(most + 1);
        let (action, len) = match choices.index(24) {
            0..=6 => (Action::Send(message), len),
            7 => (Action::Inject(message), len.min(MAX_INJECT)),
            8 | 9 => (Action::Active, len.min(MAX_ACTIVE_PAYLOAD)),
            10..=13 => (Action::Receive(wish), most),
            14 => (Action::Claim(wish), most),
            15 => (Action::ReceiveMany(wish, len), 3 * most),
            16 | 17 => (Action::Put { has_data: is_rich }, len.min(LANE)),
            18 | 19 => (Action::Get, len.min(LANE)),
            20 => (Action::Add { fetches: is_rich }, len.min(MAX_ATOMIC) & !7),
            21 => (Action::Swap, len.min(MAX_ATOMIC) & !7),
            22 => (Action::Count, 8),
            _ => (Action::Flush, 0),
        };
        let mut plan = Plan::new(owner, Some(other), action, len);
        if plan.wish().is_some() && choices.chance(50) {
            plan.other = None;
        }
        let allowed = allowed_flags(action);
        for _ in 0..choices.pick(&[0, 1, 3]) {
            plan.flags |= Flags::from_bits_truncate(1 << choices.index(8)) & allowed;
        }
        if plan.flags.contains(Flags::HELD) {
            plan.steps_to_start = choices.below(3);
        }
        plan.is_vectored = choices.chance(20);
        plan.is_counted = choices.chance(50) && !matches!(action, Action::Inject(_));
        if plan.uses_lane() && !matches!(action, Action::Flush) {
            aim(choices, &mut plan);
        }
        plan
    }
}

fn allowed_flags(action: Action) -> Flags {
    let outgoing = Flags::QUIET | Flags::COPY | Flags::MORE | Flags::FENCE | Flags::HELD;
    match action {
        Action::Send(_) | Action::Active => outgoing | Flags::SYNC | Flags::DELIVERED,
        Action::Inject(_) | Action::Claim(_) => Flags::empty(),
        Action::Receive(_) | Action::ReceiveMany(..) => Flags::HELD,
        Action::Put { .. } => outgoing | Flags::LOCAL,
        _ => outgoing,
    }
}

/// Most operations fall near the start of the lane, where they meet each other.
fn aim(choices: &mut impl Choices, plan: &mut Plan) {
    let room = (LANE - plan.len).min(choices.pick(&[100, 100, LANE]));
    plan.offset = choices.index(room + 1);
    if matches!(plan.action, Action::Add { .. } | Action::Swap) {
        plan.offset &= !7;
    }
    plan.mistake = match choices.index(30) {
        1 => Some(ErrorKind::BadKey),
        2 => Some(ErrorKind::BadRange),
        3 if !matches!(plan.action, Action::Get) => Some(ErrorKind::Denied),
        _ => None,
    };
}
