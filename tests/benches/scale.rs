//! Measures what peers cost an endpoint, on the devices that the arguments name.
//!
//! It fails if 256 idle peers slow a ping-pong by 10% or more. That figure needs two idle cores.
//! With `--memory`, only the sizes are measured.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use tagwire::raw::address::{Routes, Secret};
use tagwire::{Address, Options};
use tagwire_os_linux::affinity;
use tagwire_tests::ranks::crowd::{Crowd, admit_crowd};
use tagwire_tests::ranks::heap;
use tagwire_tests::ranks::process::{Launch, listen};
use tagwire_tests::ranks::rank::Rank;
use tagwire_tests::ranks::system::{descriptors, status};

#[global_allocator]
static ALLOCATOR: heap::Counting = heap::Counting;

const IDLE_PEERS: usize = 256;
const ROUNDS: usize = 11;
/// Long enough to hold the devices' slow timers.
const ROUND: Duration = Duration::from_millis(550);

/// Bytes of heap, bytes of shared memory, and descriptors.
fn holdings() -> [usize; 3] {
    let descriptors = descriptors().len();
    let shared = status("RssShmem") << 10;
    [heap::live(), shared, descriptors]
}

fn report_unused_peer() {
    const PEERS: usize = 1024;
    let mut endpoint = Options::new().open().unwrap();
    let before = heap::live();
    for id in 0..PEERS as u64 {
        let address = Address::new(id, 0, Secret::NONE, Routes::default());
        endpoint.add_peer(&address).unwrap();
    }
    println!("{}", (heap::live() - before) / PEERS);
}

fn report_holdings() {
    let before = holdings();
    let mut hub = Options::new().open().unwrap();
    println!("{}", hub.address());
    let alone = holdings();
    // Serving the crowd takes this, which is no cost of a peer.
    hub.descriptor().unwrap();
    let ready = holdings();
    admit_crowd(&mut hub);
    let _ = hub.wait_until(Some(Duration::from_millis(100)), |_| false);
    let crowded = holdings();
    for at in 0..3 {
        println!("{}\n{}", alone[at] - before[at], crowded[at] - ready[at]);
    }
}

fn measure_memory(device: &str) {
    for size in [1, 16, 256, 1024] {
        let launch = Launch::on(device).with("CROWD", size);
        let mut hub = launch.start(report_holdings);
        let crowd = Crowd::call(&launch, &[hub.hear()]);
        hub.expect("admitted");
        let _crowd = crowd.fall_idle();
        hub.tell("go");
        let [heap, shared, descriptors] = [(); 3].map(|()| [hub.hear::<usize>(), hub.hear()]);
        let row = |what: &str, at: usize, count: usize| {
            let [heap, shared] = [heap, shared].map(|bytes| bytes[at] / count);
            let descriptors = descriptors[at] as f64 / count as f64;
            println!("{device:6} {what:14} {heap:>10} {shared:>12} {descriptors:>11.1}");
        };
        if size == 1 {
            row("an endpoint", 0, 1);
        }
        row(&format!("1 peer of {size}"), 1, size);
    }
}

/// Rank 0 reports the mean one-way time.
fn ping_pong() {
    let (mut rank, peer) = Rank::pair();
    println!("{}", rank.address());
    admit_crowd(&mut rank);
    let cpus = affinity::allowed_cpus().unwrap();
    affinity::pin_this_thread(&[cpus[rank.index % cpus.len()]]).unwrap();
    let mut word = 0u64;
    while rank.index == 1 {
        rank.recv(peer, 1, &mut word).unwrap();
        rank.send(peer, 1, &word).unwrap();
    }
    let mut run = |span: Duration| {
        let (start, mut trips) = (Instant::now(), 0);
        while start.elapsed() < span {
            for _ in 0..100 {
                rank.send(peer, 1, &word).unwrap();
                rank.recv(peer, 1, &mut word).unwrap();
            }
            trips += 100;
        }
        start.elapsed().as_nanos() as f64 / f64::from(2 * trips)
    };
    run(ROUND / 10);
    println!("{}", run(ROUND));
    listen();
}

fn latency(device: &str, idle_peers: usize) -> f64 {
    let launch = Launch::on(device).with("CROWD", idle_peers);
    let mut ranks = launch.job([ping_pong; 2]);
    let hubs: [Address; 2] = ranks.each_mut().map(|rank| rank.hear());
    let crowd = Crowd::call(&launch, &hubs);
    ranks.iter_mut().for_each(|rank| rank.expect("admitted"));
    let _crowd = crowd.fall_idle();
    ranks.iter_mut().for_each(|rank| rank.tell("go"));
    ranks[0].hear()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Each round has new processes, and compares two runs that follow each other.
fn idle_peers_cost_little(device: &str) -> bool {
    let rounds = [(); ROUNDS].map(|()| [0, IDLE_PEERS].map(|peers| latency(device, peers)));
    let [alone, crowded] = [0, 1].map(|at| median(rounds.iter().map(|round| round[at])));
    let slowdown = 100.0 * (median(rounds.iter().map(|round| round[1] / round[0])) - 1.0);
    println!("{device:6} {alone:>10.0} {crowded:>21.0} {slowdown:>+15.1}%");
    slowdown < 10.0
}

fn main() -> ExitCode {
    let arguments = std::env::args().skip(1);
    let (flags, devices): (Vec<_>, Vec<_>) = arguments.partition(|word| word.starts_with('-'));
    println!("device for            heap bytes shared bytes descriptors");
    devices.iter().for_each(|device| measure_memory(device));
    let unused: usize = Launch::on("shm").start(report_unused_peer).hear();
    println!("any    an unused peer {unused:>10}");
    if flags.iter().any(|flag| flag == "--memory") {
        return ExitCode::SUCCESS;
    }
    println!("\ndevice one-way ns with {IDLE_PEERS} idle peers   median slowdown");
    let slowed = devices.iter().filter(|it| !idle_peers_cost_little(it));
    ExitCode::from(u8::from(slowed.count() > 0))
}
