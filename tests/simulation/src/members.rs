//! Endpoints on the simulated network that each run an async program.
//!
//! A member runs only when it gets a packet or reaches the deadline that its endpoint named.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tagwire_core::datagram::Reliable;
use tagwire_core::{
    AsyncEndpoint, Config, Devices, Endpoint, Failed, Group, Instant, Op, Platform, Request,
    Result, Status,
};

use crate::network::{Network, Port};

/// On virtual time, programs that take longer than this hang.
const DEADLINE: Duration = Duration::from_secs(600);

struct Host(Network, u32);

impl Platform for Host {
    fn now(&self) -> Instant {
        self.0.now()
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        self.0.fill_random(bytes)
    }

    fn host(&self) -> u32 {
        self.1
    }
}

/// Empty once the member is dead.
#[derive(Clone)]
pub struct Member(Rc<RefCell<Option<Endpoint<Reliable<Port>>>>>);

impl Member {
    fn abort(&self) {
        if let Some(endpoint) = self.0.take() {
            endpoint.abort();
        }
    }
}

type Started = Result<Request<Vec<u8>>, Failed<Vec<u8>>>;

pub struct Pending(Member, Option<Started>);

impl AsyncEndpoint for Member {
    type Device = Reliable<Port>;
    type Pending = Pending;

    fn with<R>(&self, action: impl FnOnce(&mut Endpoint<Self::Device>) -> R) -> R {
        action(self.0.borrow_mut().as_mut().expect("the member lives"))
    }

    fn start(&self, op: Op<Vec<u8>>) -> Pending {
        Pending(self.clone(), Some(self.with(|endpoint| endpoint.start(op))))
    }
}

impl Future for Pending {
    type Output = Result<(Status, Vec<u8>), Failed<Vec<u8>>>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        let Self(member, request) = self.get_mut();
        member.with(|endpoint| match request.take().expect("it is not over") {
            Ok(waiting) if !endpoint.is_done(&waiting) => {
                *request = Some(Ok(waiting));
                Poll::Pending
            }
            ended => Poll::Ready(ended.and_then(|ended| endpoint.wait(ended))),
        })
    }
}

pub struct Members {
    pub network: Network,
    /// Who is to be killed, and when.
    pub deaths: BTreeSet<(Instant, usize)>,
    members: Vec<Member>,
    worlds: Vec<Group>,
}

impl Members {
    /// One member on each of `hosts`. Rank `n` is on port `n`.
    pub fn new(network: Network, config: &Config, hosts: impl Iterator<Item = u32>) -> Self {
        let open = |(host, port)| {
            let mut devices = Devices::default();
            let device = network.device(port, 1, &config.settings);
            devices.push_primary(device).unwrap();
            Endpoint::new(config, Arc::new(Host(network.clone(), host)), devices).unwrap()
        };
        let mut endpoints: Vec<_> = hosts.zip(0..).map(open).collect();
        let addresses: Vec<_> = endpoints.iter().map(Endpoint::address).collect();
        let join = |endpoint: &mut Endpoint<_>| {
            let add = |address| endpoint.add_peer(address).unwrap();
            let peers: Vec<_> = addresses.iter().map(add).collect();
            Group::new(endpoint, &peers).unwrap()
        };
        let worlds = endpoints.iter_mut().map(join).collect();
        let share = |endpoint| Member(Rc::new(RefCell::new(Some(endpoint))));
        Self {
            network,
            deaths: BTreeSet::new(),
            members: endpoints.into_iter().map(share).collect(),
            worlds,
        }
    }

    /// Runs `program` on every member, with the group of all. Gives what the living returned.
    pub fn run<R>(&mut self, program: impl AsyncFn(Member, &mut Group) -> R) -> Vec<R> {
        let (network, members) = (&self.network, &self.members);
        let start = |(member, world): (&Member, _)| Some(Box::pin(program(member.clone(), world)));
        let mut tasks: Vec<_> = members.iter().zip(&mut self.worlds).map(start).collect();
        let mut results: Vec<_> = members.iter().map(|_| None).collect();
        let (mut woken, mut alarms) = (BTreeSet::from_iter(0..members.len()), BTreeSet::new());
        let (mut due, deadline) = (
            vec![Instant::NEVER; members.len()],
            network.now() + DEADLINE,
        );
        loop {
            for rank in woken
                .into_iter()
                .filter(|it| members[*it].0.borrow().is_some())
            {
                let rest = loop {
                    let worked = members[rank].with(Endpoint::progress);
                    let context = &mut Context::from_waker(Waker::noop());
                    if let Some(task) = &mut tasks[rank]
                        && let Poll::Ready(result) = task.as_mut().poll(context)
                    {
                        (tasks[rank], results[rank]) = (None, Some(result));
                    }
                    if !worked
                        && let rest = members[rank].with(Endpoint::arm)
                        && !rest.is_zero()
                    {
                        break rest.min(DEADLINE);
                    }
                };
                alarms.remove(&(due[rank], rank));
                due[rank] = network.now() + rest;
                alarms.insert((due[rank], rank));
            }
            let Some(waiting) = tasks.iter().position(Option::is_some) else {
                return results.into_iter().flatten().collect();
            };
            let events = [alarms.first(), self.deaths.first()].into_iter().flatten();
            let arrival = network.world().next_arrival();
            let next = events.map(|it| it.0).fold(arrival, Instant::min);
            assert!(next < deadline, "rank {waiting} hangs");
            let ports = network.world().advance(next);
            woken = ports.into_iter().map(|port| port as usize).collect();
            woken.extend(
                alarms
                    .extract_if(..=(next, usize::MAX), |_| true)
                    .map(|it| it.1),
            );
            for (_, rank) in self.deaths.extract_if(..=(next, usize::MAX), |_| true) {
                network.kill(rank as u32);
                (tasks[rank], results[rank]) = (None, None);
                members[rank].abort();
            }
        }
    }
}

/// A graceful close would wait for a clock that no one moves.
impl Drop for Members {
    fn drop(&mut self) {
        self.members.iter().for_each(Member::abort);
    }
}
