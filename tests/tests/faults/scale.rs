//! Many real endpoints on one host. `make scale` measures what they cost.

use std::time::Duration;

use tagwire::{Address, Endpoint, Options, Peer};

use crate::crowd::{Crowd, admit_crowd};
use crate::heap;
use crate::process::{Launch, Role, dismiss, has_line, listen, parameter};
use crate::rank::{Rank, progress_all};
use crate::system::{cpu_time, descriptors, limit, shared_mappings};

on_every_device!(
    sixty_four_endpoints,
    #[ignore = "needs a hard limit of 4,096 descriptors"]
    a_thousand_and_twenty_four_endpoints,
    #[ignore = "long"]
    polling_costs_the_same_with_256_idle_peers,
    #[ignore = "needs a hard limit of 4,096 descriptors"]
    ten_times_the_peers_cost_about_ten_times,
    #[ignore = "long"]
    ten_times_the_messages_cost_about_ten_times,
);

const PROCESSES: usize = 8;

fn sixty_four_endpoints(device: &str) {
    all_know_each_other_and_call_one(device, 64);
}

fn a_thousand_and_twenty_four_endpoints(device: &str) {
    all_know_each_other_and_call_one(device, 1024);
}

/// Adds every address, and checks that this costs next to nothing.
fn learn(endpoint: &mut Endpoint, addresses: &[Address]) {
    let before = heap::live();
    for address in addresses {
        endpoint.add_peer(address).unwrap();
    }
    endpoint.progress();
    let cost = (heap::live() - before) / addresses.len();
    assert!(cost <= 128, "an unused peer costs {cost} bytes");
}

fn addresses() -> Vec<Address> {
    let parse = |address: &str| address.parse().unwrap();
    listen().split(' ').map(parse).collect()
}

/// Endpoint `n` sends its number to the hub and to endpoint `n + 1`, and hears from both sides.
fn spokes() {
    limit(libc::RLIMIT_NOFILE as i32, u64::MAX);
    let open = |_| Options::new().open().unwrap();
    let mut endpoints: Vec<_> = (0..parameter("EACH")).map(open).collect::<Vec<Endpoint>>();
    (endpoints.iter()).for_each(|endpoint| println!("{}", endpoint.address()));
    let (addresses, before) = (addresses(), (descriptors(), shared_mappings()));
    (endpoints.iter_mut()).for_each(|endpoint| learn(endpoint, &addresses));
    assert_eq!((descriptors(), shared_mappings()), before);
    println!("learnt");
    listen();

    let count = addresses.len() as u32 - 1;
    let (hub, mut pending) = (Peer::from_index(count), Vec::new());
    for endpoint in &mut endpoints {
        let own = endpoint.find_peer(&endpoint.address()).unwrap().index();
        let [next, previous] = [1, count - 1].map(|step| Peer::from_index((own + step) % count));
        for peer in [hub, next] {
            drop(endpoint.isend(peer, 1, vec![own]).unwrap());
        }
        let expect = |(peer, number)| (endpoint.irecv(peer, 1, vec![0u32]).unwrap(), number);
        pending.push([(hub, own), (previous, previous.index())].map(expect));
    }
    for (at, requests) in pending.into_iter().enumerate() {
        for (request, number) in requests {
            progress_all(&mut endpoints, |all| all[at].is_done(&request));
            assert_eq!(endpoints[at].wait(request).unwrap().1, [number]);
        }
    }
    // SAFETY: asking touches no operation.
    let is_settled = |it: &mut Endpoint| unsafe { it.raw() }.is_settled();
    progress_all(&mut endpoints, |all| all.iter_mut().all(is_settled));
    println!("done");
    progress_all(&mut endpoints, |_| has_line());
    endpoints.into_iter().for_each(Endpoint::abort);
}

fn hub() {
    limit(libc::RLIMIT_NOFILE as i32, u64::MAX);
    let mut rank = Rank::join();
    let before = descriptors().len();
    let spokes = rank.others().len();
    for _ in 0..spokes {
        let mut number = 0u32;
        let source = rank.recv(None, 1, &mut number).unwrap().source;
        assert_eq!(source.index(), number);
        rank.send(source, 1, &number).unwrap();
    }
    assert!(descriptors().len() - before <= spokes);
    rank.leave();
}

fn all_know_each_other_and_call_one(device: &str, count: usize) {
    let launch = Launch::on(device).with("EACH", count / PROCESSES);
    let (mut hosts, mut hub) = (
        [(); PROCESSES].map(|()| launch.start(spokes)),
        launch.start(hub),
    );
    let mut addresses = Vec::new();
    for host in &mut hosts {
        addresses.extend((0..count / PROCESSES).map(|_| host.hear::<Address>().to_string()));
    }
    addresses.push(hub.hear::<Address>().to_string());
    let addresses = addresses.join(" ");
    hub.tell(&addresses);
    hosts.iter_mut().for_each(|host| host.tell(&addresses));
    hosts.iter_mut().for_each(|host| host.expect("learnt"));
    hosts.iter_mut().for_each(|host| host.tell("go"));
    dismiss(hosts.into_iter().chain([hub]));
}

/// Asserts that `cost` grows at most `most` times from the first size to the second. It is CPU
/// time, which other work on the machine inflates far less than a wrong order of growth would.
#[track_caller]
fn assert_growth(sizes: [usize; 2], most: f64, cost: impl Fn(usize) -> u64) {
    let mut attempts = Vec::new();
    let is_within = (0..3).any(|_| {
        let [small, large] = sizes.map(&cost);
        attempts.push(large as f64 / small as f64);
        println!("{sizes:?} cost {small} and {large} ns");
        attempts.last() < Some(&most)
    });
    assert!(is_within, "it grew by {attempts:?}");
}

fn report_cpu_time(work: impl FnOnce()) {
    let before = cpu_time();
    work();
    println!("{}", (cpu_time() - before).as_nanos());
}

fn cost_with_a_crowd(device: &str, size: usize, role: Role) -> u64 {
    let launch = Launch::on(device).with("CROWD", size);
    // Waiting would count as work.
    let launch = launch.set("SPIN_TIME", 0).set("YIELD_TIME", 0);
    let mut hub = launch.start(role);
    let crowd = Crowd::call(&launch, &[hub.hear()]);
    hub.expect("admitted");
    let _crowd = crowd.fall_idle();
    hub.tell("go");
    hub.hear()
}

fn crowded_hub() -> Endpoint {
    let mut hub = Options::new().open().unwrap();
    println!("{}", hub.address());
    admit_crowd(&mut hub);
    hub
}

fn polling_costs_the_same_with_256_idle_peers(device: &str) {
    let role = || {
        let mut hub = crowded_hub();
        let _ = hub.wait_until(Some(Duration::from_millis(20)), |_| false);
        report_cpu_time(|| (0..100_000).for_each(|_| _ = hub.progress()));
    };
    assert_growth([4, 256], 2.0, |size| cost_with_a_crowd(device, size, role));
}

/// Connecting, a message from each and closing.
fn ten_times_the_peers_cost_about_ten_times(device: &str) {
    let role = || report_cpu_time(|| crowded_hub().abort());
    assert_growth([50, 500], 30.0, |size| {
        cost_with_a_crowd(device, size, role)
    });
}

/// All are pending at once. Half are received in reverse, and half leave only during the close.
fn ten_times_the_messages_cost_about_ten_times(device: &str) {
    let sender = || {
        let (mut rank, peer) = Rank::pair();
        let payload: std::sync::Arc<[u8]> = vec![0; 500].into();
        report_cpu_time(|| {
            for tag in 0..2 * parameter::<u64>("COUNT") {
                drop(rank.isend(peer, tag, payload.clone()).unwrap());
            }
            println!("posted");
            rank.endpoint.close().unwrap();
        });
    };
    let receiver = || {
        let (mut rank, peer) = Rank::pair();
        let count: u64 = parameter("COUNT");
        listen();
        report_cpu_time(|| {
            for tag in (0..count).rev().chain(count..2 * count) {
                rank.recv(peer, tag, &mut [0u8; 500]).unwrap();
            }
        });
    };
    assert_growth([5_000, 50_000], 30.0, |count| {
        let launch = Launch::on(device).set("CLOSE_TIMEOUT", "2min");
        let launch = launch.set("UNEXPECTED_BUDGET", "2G");
        let mut ranks = launch.with("COUNT", count).job([sender, receiver]);
        ranks[0].expect("posted");
        ranks[1].tell("go");
        ranks.iter_mut().map(|rank| rank.hear::<u64>()).sum()
    });
}
