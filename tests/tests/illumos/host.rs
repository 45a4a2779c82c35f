//! One process on a stand-in host.

use std::sync::Arc;

use tagwire::{Devices, Endpoint, Op, Options, Peer, Result};
use tagwire_os_illumos::Illumos;
use tagwire_os_illumos::mellanox::{Cards, Daplt};
use tagwire_tests::illumos::{Machine, StandIn};
use tagwire_tests::pattern;

/// Long enough for RDMA, which registers memory.
const LONG: usize = 70_000;

pub struct Host {
    pub calls: StandIn,
    pub options: Options,
    cards: Cards<StandIn>,
}

impl Host {
    pub fn new(driver: &'static str) -> Self {
        let (calls, options) = (StandIn::new(driver), Options::new().ignore_env());
        Self {
            cards: Cards::new(calls.clone()),
            calls,
            options: options.set("RDMA_LINKS", 4).set("RDMA_SLOTS", 8),
        }
    }

    /// A Hermon host, after `change`.
    pub fn with(change: impl FnOnce(&mut Machine)) -> Self {
        let host = Self::new("hermon");
        change(&mut host.calls.kernel().machine);
        host
    }

    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.options = self.options.set(name, value);
        self
    }

    /// Opens the port, and makes no queue.
    pub fn port(&self) -> Result<Daplt<StandIn>> {
        self.cards.kernel(&self.options.settings()?)
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let platform = Arc::new(tagwire_os_posix::platform::Host::<Illumos<StandIn>>::new()?);
        let (config, mut devices) = (self.options.config()?, Devices::default());
        let device = self.cards.device(&config.settings, platform.clone())?;
        // SAFETY: our own devices keep the contract.
        unsafe { devices.push_trusted(device)? };
        Endpoint::new(&config, platform, devices)
    }

    /// How often a call was made.
    pub fn count(&self, call: &str) -> usize {
        self.calls.kernel().calls.get(call).copied().unwrap_or(0)
    }

    #[track_caller]
    pub fn assert_holds_nothing(&self) {
        let kernel = self.calls.kernel();
        assert_eq!(kernel.held(), [""; 0]);
        assert_eq!(
            kernel.card(|card| (card.resources(), card.violation())),
            (0, None)
        );
    }

    /// Opening must fail with these words, and leave nothing behind.
    #[track_caller]
    pub fn assert_refuses(&self, words: &str) {
        let error = self.endpoint().expect_err("it opened").to_string();
        assert!(error.contains(words), "{error}");
        self.assert_holds_nothing();
    }
}

/// Has `caller` send a short and a long message, and returns its handle for the callee.
pub fn talk(caller: &mut Endpoint, callee: &mut Endpoint) -> Result<Peer> {
    let peer = caller.add_peer(&callee.address())?;
    for len in [8, LONG] {
        let receive = callee.irecv(None, 1, vec![0u8; len])?;
        let send = caller.start(Op::send(peer, 1, pattern(len, 1)).synchronous())?;
        while !caller.test(&send) {
            callee.progress();
            std::thread::yield_now();
        }
        caller.wait(send)?;
        assert!(callee.wait(receive)?.1 == pattern(len, 1));
    }
    Ok(peer)
}
