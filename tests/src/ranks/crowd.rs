//! A process of many endpoints, which each send one message to some hubs and then fall idle.

use tagwire::{Address, Endpoint, Op, Options};

use super::process::{Launch, Process, has_line, listen, parameter};
use super::rank::progress_all;
use super::system::limit;

const TAG: u64 = 0xc0;

/// The director's hold on it. The [`parameter`] `CROWD` is its size.
pub struct Crowd(Process);

impl Crowd {
    /// Starts it. Each hub is to [`admit_crowd`].
    pub fn call(launch: &Launch, hubs: &[Address]) -> Self {
        let mut process = launch.start(crowd);
        process.tell(hubs.len());
        hubs.iter().for_each(|hub| process.tell(hub));
        Self(process)
    }

    /// Returns once it makes no more progress. Its links stay open until the result is dropped.
    #[must_use]
    pub fn fall_idle(mut self) -> Process {
        self.0.expect("delivered");
        self.0.tell("go");
        self.0.expect("idle");
        self.0
    }
}

fn crowd() {
    limit(libc::RLIMIT_NOFILE as i32, u64::MAX);
    let hubs = (0..listen().parse().unwrap()).map(|_| listen().parse().unwrap());
    let hubs: Vec<Address> = hubs.collect();
    let open = |_| Options::new().open().unwrap();
    let mut endpoints: Vec<_> = (0..parameter::<usize>("CROWD")).map(open).collect();
    for hub in &hubs {
        let call = |endpoint: &mut Endpoint| {
            let hub = endpoint.add_peer(hub).unwrap();
            let message = Op::send(hub, TAG, vec![0u8; 8]).delivered();
            endpoint.start(message).unwrap()
        };
        let requests: Vec<_> = endpoints.iter_mut().map(call).collect();
        for (at, request) in requests.into_iter().enumerate() {
            progress_all(&mut endpoints, |all| all[at].is_done(&request));
            endpoints[at].wait(request).unwrap();
        }
    }
    println!("delivered");
    progress_all(&mut endpoints, |_| has_line());
    listen();
    println!("idle");
    listen();
}

/// In a role: takes the crowd's messages, says "admitted", and serves until the director's word.
pub fn admit_crowd(hub: &mut Endpoint) {
    limit(libc::RLIMIT_NOFILE as i32, u64::MAX);
    for _ in 0..parameter::<usize>("CROWD") {
        hub.recv(None, TAG, &mut 0u64).unwrap();
    }
    println!("admitted");
    super::rank::serve(hub);
}
