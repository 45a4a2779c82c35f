//! The `mellanox` device: finding a card, mapping its pages, and making queues through `daplt`.

mod abi;
mod card;
mod daplt;
mod dialler;
mod file;
mod nexus;
mod port;
mod switchboard;

use std::sync::{Arc, Mutex, PoisonError, Weak};

use tagwire_core::device::Device;
use tagwire_core::memory::{try_arc, try_box, try_push};
use tagwire_core::settings::Settings;
use tagwire_core::{Platform, Result};
use tagwire_devices::mellanox::{BLUEFLAME, Mellanox};
use tagwire_devices::rdma::{KernelConnector, Rdma, Tuning};

pub use daplt::Daplt;

use crate::Calls;
use card::Card;
use port::Port;

/// The cards that a process has open. The kernel gives it one UAR and one BlueFlame page on each,
/// so all its endpoints must share them; a card is closed with the last.
pub struct Cards<C: Calls> {
    calls: C,
    open: Mutex<Vec<Weak<Card<C>>>>,
}

impl<C: Calls> Cards<C> {
    /// None yet.
    pub const fn new(calls: C) -> Self {
        let open = Mutex::new(Vec::new());
        Self { calls, open }
    }

    /// Opens the `mellanox` device for one endpoint.
    pub fn device(
        &self,
        settings: &Settings,
        platform: Arc<dyn Platform>,
    ) -> Result<Box<dyn Device>> {
        let tuning = Tuning::new(settings)?;
        let adapter = Mellanox::new(self.kernel(settings)?, &tuning)?.keeping_registrations();
        let connector = KernelConnector::default();
        let device = Rdma::new("mellanox", adapter, connector, tuning, platform)?;
        Ok(try_box(device)?)
    }

    /// Opens the port that the settings choose, for a driver.
    pub fn kernel(&self, settings: &Settings) -> Result<Daplt<C>> {
        let (tuning, blueflame) = (Tuning::new(settings)?, settings.switch(&BLUEFLAME)?);
        let port = port::choose(&self.calls, settings)?;
        tuning.check_completions(port.card.most_completions)?;
        Daplt::open(&self.calls, self.share(&port, blueflame)?, port, &tuning)
    }

    fn share(&self, port: &Port, blueflame: bool) -> Result<Arc<Card<C>>> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|card| card.strong_count() > 0);
        let mut cards = open.iter().filter_map(Weak::upgrade);
        if let Some(card) = cards.find(|card| card.node == port.card.node && !card.is_inherited()) {
            return Ok(card);
        }
        let card = try_arc(Card::open(&self.calls, &port.card, blueflame)?)?;
        try_push(&mut open, Arc::downgrade(&card))?;
        Ok(card)
    }
}
