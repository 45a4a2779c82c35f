//! Connections, which only the kernel can make.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tagwire_core::address::{RouteKind, Routes};
use tagwire_core::{Address, Error, Result, error};
use tagwire_devices::rdma::{PRIVATE_LEN, Signal, Switchboard};
use zerocopy::FromZeros;

use super::abi::{self, Event, family, kind};
use super::daplt::{Daplt, Dialling};
use super::dialler::Dialler;
use super::file::explain;
use crate::Calls;

const HELLO_VERSION: u8 = 0x10;
/// illumos's numbers for the two families, which travel in the hello.
const AF_INET: u8 = 2;
const AF_INET6: u8 = 26;

/// How events name a connection. Neither number is used twice, as that of a queue pair may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// We called, from the pair with this cookie.
    Ours(u64),
    /// We accepted this request.
    Theirs(u64),
}

/// An IP address as `daplt` takes it: IPv4 in the last four bytes, and none as zeros.
pub fn kernel_form(address: Option<IpAddr>) -> [u8; 16] {
    match address {
        Some(IpAddr::V4(address)) => address.to_ipv6_compatible().octets(),
        Some(IpAddr::V6(address)) => address.octets(),
        None => [0; 16],
    }
}

/// Service ids whose first bit is clear belong to standards, vendors and the kernel.
fn service(endpoint: &Address) -> u64 {
    endpoint.id() | 1 << 63
}

fn ending(event: u32) -> Error {
    match event {
        kind::DISCONNECTED => error!(PeerLost, "the peer hung up"),
        kind::REJECTED_BY_KERNEL => error!(
            Unreachable,
            "the peer does not listen on its InfiniBand port, or has too many calls waiting"
        ),
        kind::TIMED_OUT => error!(
            TimedOut,
            "the peer's port is silent, or the peer took no call within the kernel's time limit"
        ),
        kind::LINK_DOWN => error!(Unreachable, "the InfiniBand link went down"),
        other => error!(
            Unreachable,
            "the kernel gave the connection up (event {other})"
        ),
    }
}

impl<C: Calls> Daplt<C> {
    fn next_event(&mut self) -> Option<Event> {
        let mut event = Event::new_zeroed();
        match self.file.control(abi::Poll::new(self.news, &mut event)) {
            Ok(poll) => (poll.count > 0).then_some(event),
            Err(error) => {
                log::debug!("mellanox: {error}");
                None
            }
        }
    }

    /// The next call that the kernel would not take.
    fn next_refusal(&mut self) -> Option<Signal> {
        loop {
            let (call, outcome) = self.dialler.as_ref()?.next_outcome()?;
            if let Some(Dialling::Abandoned(key)) = self.dialling.remove(&call) {
                self.retire_pair(key, Duration::ZERO);
            } else if let (Err(error), Some(&pair)) = (outcome, self.calls.get(&call)) {
                return Some(Signal::Ended(pair, error));
            }
        }
    }

    fn signal(&mut self, event: Event) -> Option<Signal> {
        let call = match (event.family, event.kind) {
            (family::REQUEST, _) => return Some(Signal::Request(event.request, event.user)),
            (family::CALLER, _) => Call::Ours(event.cookie),
            (family::CALLEE, _) => Call::Theirs(event.request),
            (family::ASYNCHRONOUS, code @ (kind::CATASTROPHE | kind::COMPLETION_QUEUE_ERROR)) => {
                self.failure = Some(error!(System, "the card has failed (event {code:#x})"));
                return None;
            }
            _ => return None,
        };
        let Some(&pair) = self.calls.get(&call) else {
            self.free_lingering_pairs();
            return None;
        };
        // The kernel has taken the call, even if the dialler has yet to say so.
        self.dialling.remove(&call);
        Some(match event.kind {
            kind::CONNECTED => Signal::Established(pair),
            kind::REJECTED_BY_USER => Signal::Rejected(pair),
            other => Signal::Ended(pair, ending(other)),
        })
    }
}

fn no_such_pair(number: u32) -> Error {
    error!(Invalid, "there is no queue pair {number:#x}")
}

impl<C: Calls> Switchboard for Daplt<C> {
    /// The subnet prefix is left out: a call cannot cross a router, so the peer has the same one.
    fn advertise(&mut self, routes: &mut Routes) {
        routes.push(RouteKind::MELLANOX, &self.port.facts.guid.to_be_bytes());
    }

    fn listen(&mut self, local: &Address) -> Result<()> {
        let request = abi::Listen {
            service: service(local),
            dispatcher: self.news,
            ..FromZeros::new_zeroed()
        };
        self.listener = self.file.control(request)?.key;
        Ok(())
    }

    fn dial(&mut self, number: u32, remote: &Address, user: &[u8; PRIVATE_LEN]) -> Result<()> {
        let pair = self
            .pairs
            .get(&number)
            .ok_or_else(|| no_such_pair(number))?;
        let mut routes = remote.routes().of(RouteKind::MELLANOX);
        let guid = routes.find_map(|route| route.try_into().ok().map(u64::from_be_bytes));
        let guid =
            guid.ok_or_else(|| error!(Unreachable, "the peer has no mellanox port under illumos"))?;
        let request = abi::Connect {
            pair: pair.key,
            prefix: self.port.facts.prefix,
            guid,
            service: service(remote),
            private_len: size_of::<abi::Private>() as u32,
            private: abi::Private {
                user: *user,
                user_len: PRIVATE_LEN as u8,
                family: match self.port.address {
                    Some(IpAddr::V4(_)) => AF_INET,
                    Some(IpAddr::V6(_)) => AF_INET6,
                    None => 0,
                },
                version: HELLO_VERSION,
                address: kernel_form(self.port.address),
                ..FromZeros::new_zeroed()
            },
            ..FromZeros::new_zeroed()
        };
        let dialler = match &self.dialler {
            Some(dialler) => dialler,
            None => self
                .dialler
                .insert(Dialler::start(Arc::downgrade(&self.file))?),
        };
        let _ticket = dialler.dial(pair.call, request)?;
        self.calls.insert(pair.call, number);
        self.dialling
            .insert(pair.call, Dialling::Wanted { _ticket });
        Ok(())
    }

    fn accept(&mut self, request: u64, number: u32) -> Result<()> {
        let pair = self
            .pairs
            .get_mut(&number)
            .ok_or_else(|| no_such_pair(number))?;
        pair.call = Call::Theirs(request);
        self.calls.insert(pair.call, number);
        let accepted = self.file.try_control(&mut abi::Accept {
            listener: self.listener,
            pair: pair.key,
            request,
            ..FromZeros::new_zeroed()
        });
        accepted.map_err(|cause| {
            // After a status the request is gone, and another may have its place in the backlog.
            if cause.raw_os_error().is_some() {
                self.reject(request);
            }
            explain::<abi::Accept>(cause)
        })
    }

    fn reject(&mut self, request: u64) {
        self.file.control_or_warn(abi::Reject {
            listener: self.listener,
            request,
            reason: kind::USER_REJECTS,
        });
    }

    /// `destroy_pair` disconnects, since it must be ready to do so again.
    fn hang_up(&mut self, _: u32) {}

    fn next_signal(&mut self) -> Option<Signal> {
        if let Some(refusal) = self.next_refusal() {
            return Some(refusal);
        }
        loop {
            let event = self.next_event()?;
            if let Some(signal) = self.signal(event) {
                return Some(signal);
            }
        }
    }
}
