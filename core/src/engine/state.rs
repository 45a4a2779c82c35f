//! All of an engine but its devices, which deliver into it.

use alloc::sync::Arc;
use core::time::Duration;

use super::cards::Cards;
use super::checkpoint::Pause;
use super::ledger::Ledger;
use super::peers::Peers;
use super::poller::Poller;
use super::post::Policy;
use super::receive::Rules;
use super::tables::Tables;
use super::triggers::Triggers;
use super::watch::Watch;
use super::windows::OwnWindows;
use crate::address::Routes;
use crate::config::Tuning;
use crate::device::DeviceList;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::spare::{IfCounting, IfHosted};
use crate::{Address, Config, Domain, ErrorKind, Instant, JobKey, Platform, Result};

pub(super) struct State {
    pub peers: Peers,
    pub tables: Tables,
    pub poller: Poller,
    pub triggers: Triggers,
    pub windows: OwnWindows,
    pub local: Local,
    pub ledger: IfCounting<Ledger>,
    pub watch: IfHosted<Watch>,
}

/// Who this endpoint is, and what its owner has asked of it.
pub(super) struct Local {
    /// Posts must take the slow paths, which check more: we are closing, or operations are limited or
    /// traced.
    is_careful: bool,
    is_closing: bool,
    is_traced: IfHosted<bool>,
    pub policy: Policy,
    pub pause: Pause,
    /// The present pause has had a restart.
    pub has_restarted: bool,
    pub address: Address,
    pub cards: Cards,
    pub job_key: JobKey,
    pub tuning: Tuning,
    pub platform: Arc<dyn Platform>,
    /// When to look for memory to give back, and how long to wait after that.
    pub next_trim: (Instant, Duration),
    /// Counts the posts that had to queue.
    pub queued_posts: u8,
    /// A device has delivered something since the last tick began.
    pub has_news: bool,
}

impl State {
    pub fn new(
        config: &Config,
        platform: Arc<dyn Platform>,
        devices: &mut dyn DeviceList,
        primary: Option<u8>,
    ) -> Result<Self> {
        let tuning = Tuning::read(&config.settings)?;
        let mut private_key = JobKey([0; 16]);
        platform.fill_random(&mut private_key.0)?;
        let job_key = config.job_key.unwrap_or(private_key);
        let domain = config.domain.clone().map_or_else(Domain::new, Ok)?;
        let ((routes, cards), random) = (prepare(devices, &domain), platform.random()?);
        let id = config
            .choose_id
            .map_or(random, |choose| choose(&routes, random));
        let address = Address::new(id, platform.host(), job_key.secret_of(id), routes);
        Ok(Self {
            peers: Peers::default(),
            tables: Tables::new(&tuning, domain)?,
            poller: Poller::start(devices, primary, &address, &*platform)?,
            triggers: Triggers::default(),
            windows: OwnWindows::default(),
            ledger: IfCounting::default(),
            watch: IfHosted::default(),
            local: Local {
                is_careful: tuning.max_operations.is_some(),
                is_closing: false,
                is_traced: IfHosted::default(),
                policy: Policy::empty(),
                pause: Pause::default(),
                has_restarted: false,
                address,
                cards,
                job_key,
                tuning,
                platform,
                next_trim: Default::default(),
                queued_posts: 0,
                has_news: false,
            },
        })
    }

    /// Has every connection served before it sends anything new.
    pub fn wake_all(&mut self) {
        for peer in self.peers.all() {
            if let Some(connection) = self.peers.get_mut(peer) {
                connection.tx.wake();
                self.peers.schedule(peer);
            }
        }
    }

    /// The time on the clock of the timers.
    pub fn timer_time(&mut self) -> Instant {
        self.poller.timer_time(self.local.platform.now())
    }
}

impl Local {
    #[inline(always)]
    pub fn is_careful(&self) -> bool {
        self.is_careful
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn begin_close(&mut self) {
        self.is_closing = true;
        self.is_careful = true;
    }

    pub fn begin_tracing(&mut self) {
        self.is_traced.update(|it| *it = true);
        self.is_careful = true;
    }

    #[inline(always)]
    pub fn is_traced(&self) -> bool {
        self.is_traced.get() == Some(&true)
    }

    /// Whether a message may be received with no record at all.
    #[inline(always)]
    pub fn may_skip_records(&self) -> bool {
        !self.is_careful || !(self.is_closing || self.is_traced())
    }

    pub fn check_open(&self) -> Result<()> {
        if self.is_closing {
            Err(ErrorKind::Closed.into())
        } else {
            Ok(())
        }
    }

    pub fn rules(&self) -> Rules {
        Rules {
            is_closing: self.is_closing,
            max_operations: self.tuning.max_operations,
        }
    }

    /// Whether `other` is another endpoint on our host.
    pub fn is_neighbour(&self, other: &Address) -> bool {
        let ours = &self.address;
        ours.host() != 0 && ours.host() == other.host() && ours.id() != other.id()
    }
}

/// Tells new devices of the regions, and returns their routes and which of them are cards.
pub(super) fn prepare(devices: &mut dyn DeviceList, domain: &Domain) -> (Routes, Cards) {
    let (mut routes, mut cards) = (Routes::default(), Cards::default());
    for place in 0..devices.count() {
        devices.at(place).advertise(&mut routes);
        if HAS_ROOM_FOR_CODE {
            cards.note(place, &routes);
            if devices.is_trusted(place)
                && let Some(card) = devices.at(place).reach()
            {
                card.serve(domain);
            }
        }
    }
    (routes, cards)
}
