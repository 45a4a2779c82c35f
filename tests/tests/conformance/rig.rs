//! Runs the two sides of a case in threads, under a deadline.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tagwire::raw::Platform;
use tagwire::settings::Settings;
use tagwire::{Devices, Endpoint, Options, Peer, Result};
pub use tagwire_tests::pattern;
use tagwire_tests::threads::{all_in_time, in_time, loopback};

/// Long enough that what could happen would have.
pub const A_WHILE: Duration = Duration::from_millis(5);

const PROTOCOLS: [(&str, &[(&str, &str)]); 4] = [
    ("the default protocols", &[]),
    ("queued eager sends", &[("TAGWIRE_INLINE_LIMIT", "0")]),
    (
        "streamed rendezvous",
        &[
            ("TAGWIRE_EAGER_LIMIT", "0"),
            ("TAGWIRE_DIRECT_THRESHOLD", "1024G"),
        ],
    ),
    (
        "direct rendezvous",
        &[
            ("TAGWIRE_EAGER_LIMIT", "0"),
            ("TAGWIRE_DIRECT_THRESHOLD", "1"),
        ],
    ),
];

/// What an endpoint is made of.
pub type Parts = (Arc<dyn Platform>, Devices);
/// Opens the device of this name otherwise than this system does.
type Opener = fn(&str, &Settings) -> Result<Parts>;

/// A device, and the settings to try it with.
#[derive(Clone)]
pub struct Rig {
    device: &'static str,
    opener: Option<Opener>,
    pub options: Options,
}

impl Rig {
    pub fn new(device: &'static str) -> Self {
        Self {
            device,
            opener: None,
            options: loopback(device),
        }
    }

    #[cfg(target_os = "linux")]
    pub fn opened_by(self, opener: Opener) -> Self {
        let opener = Some(opener);
        Self { opener, ..self }
    }

    pub fn set(&self, name: &str, value: &str) -> Self {
        Self {
            options: self.options.clone().set(name, value),
            ..*self
        }
    }

    pub fn under_every_protocol(&self, case: fn(&Rig)) {
        for (name, settings) in PROTOCOLS {
            println!("{} with {name}", self.device);
            let rig = settings
                .iter()
                .fold(self.clone(), |rig, (name, value)| rig.set(name, value));
            in_time(move || case(&rig));
        }
    }

    pub fn open(&self) -> Endpoint {
        let (platform, devices) = self.open_devices().unwrap();
        Endpoint::new(&self.options.config().unwrap(), platform, devices).unwrap()
    }

    pub fn open_devices(&self) -> Result<Parts> {
        match self.opener {
            Some(open) => open(self.device, &self.options.settings()?),
            None => self.options.open_devices(),
        }
    }

    /// Runs two connected endpoints. Both make progress until both are done.
    pub fn pair(
        &self,
        first: impl FnOnce(&mut Side) + Send + 'static,
        second: impl FnOnce(&mut Side) + Send + 'static,
    ) {
        let device = self.device;
        let connected = move |side: &mut Side| {
            let peer = side.peer;
            side.connect(peer).unwrap();
            assert_eq!(side.device_of(peer), Some(device));
            side.meet();
        };
        self.strangers(
            move |mut side| {
                connected(&mut side);
                first(&mut side);
                side.part();
            },
            move |mut side| {
                connected(&mut side);
                second(&mut side);
                side.part();
            },
        );
    }

    /// Runs two endpoints that know each other's address, and no more.
    pub fn strangers(
        &self,
        first: impl FnOnce(Side) + Send + 'static,
        second: impl FnOnce(Side) + Send + 'static,
    ) {
        let endpoints = [self.open(), self.open()];
        let mut addresses = endpoints
            .each_ref()
            .map(Endpoint::address)
            .into_iter()
            .rev();
        let arrivals = Arc::new(AtomicU32::new(0));
        let [one, other] = endpoints.map(|mut endpoint| {
            let peer = endpoint.add_peer(&addresses.next().unwrap()).unwrap();
            Side {
                endpoint,
                peer,
                arrivals: arrivals.clone(),
                meetings: 0,
            }
        });
        drop(arrivals);
        all_in_time(vec![Box::new(|| first(one)), Box::new(|| second(other))]);
    }
}

pub struct Side {
    pub endpoint: Endpoint,
    pub peer: Peer,
    arrivals: Arc<AtomicU32>,
    meetings: u32,
}

impl Side {
    /// Waits for the other side to get here too, making progress.
    pub fn meet(&mut self) {
        self.barrier(|endpoint, met| {
            drop(endpoint.wait_until(Some(Duration::from_micros(200)), |_| met()))
        });
    }

    /// Waits for the other side to get here too, as a program does that only computes.
    pub fn meet_without_progress(&mut self) {
        self.barrier(|_, _| std::thread::sleep(Duration::from_micros(200)));
    }

    pub fn progress_for_a_while(&mut self) {
        self.wait_until(Some(A_WHILE), |_| false).unwrap_err();
    }

    fn part(mut self) {
        self.meet();
        self.endpoint.abort();
    }

    fn barrier(&mut self, pause: impl Fn(&mut Endpoint, &dyn Fn() -> bool)) {
        self.meetings += 1;
        self.arrivals.fetch_add(1, Ordering::SeqCst);
        let met = || self.arrivals.load(Ordering::SeqCst) >= 2 * self.meetings;
        while !met() {
            assert!(
                Arc::strong_count(&self.arrivals) == 2 || met(),
                "the other side is gone"
            );
            pause(&mut self.endpoint, &met);
        }
    }
}

impl Deref for Side {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl DerefMut for Side {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}

/// Lengths on both sides of every limit.
pub const SIZES: [usize; 20] = [
    0,
    1,
    7,
    8,
    17,
    28,
    29,
    32,
    33,
    46,
    47,
    255,
    256,
    1500,
    4096,
    4097,
    16_385,
    65_536,
    200_001,
    (1 << 20) + 3,
];
