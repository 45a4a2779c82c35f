//! A machine whose cards are models. Those of one host are joined, across processes.

mod node;
mod wire;

use std::io;
use std::sync::Arc;

pub use node::ModelNode;
use tagwire_core::Result;
use tagwire_core::settings::Settings;
use tagwire_devices::hfi1::Hfi1;
use tagwire_devices::hfi1::model::{Config, Port};
use tagwire_os_posix::platform::System;

use super::{Machine, Node};
use crate::Linux;

/// [`open`](super::open), on modelled cards.
pub fn open(settings: &Settings) -> Result<Hfi1> {
    super::open_on(Arc::new(Model::new(settings)?), settings)
}

/// The modelled cards of this process.
pub struct Model {
    ports: Vec<Arc<Port>>,
}

impl Model {
    /// The cards that `TAGWIRE_HFI1_MODEL` describes.
    pub fn new(settings: &Settings) -> Result<Self> {
        let (config, site) = (Config::read(settings)?, Linux::host());
        let port = |unit| Arc::new(Port::new(config, site, std::process::id(), unit));
        let ports = (0..config.units as u16).map(port).collect();
        Ok(Self { ports })
    }

    /// Opens the node of a unit.
    pub fn node(&self, unit: u32) -> io::Result<ModelNode> {
        ModelNode::open(self.port(unit)?.clone())
    }

    fn port(&self, unit: u32) -> io::Result<&Arc<Port>> {
        self.ports.get(unit as usize).ok_or_else(missing)
    }
}

impl Machine for Model {
    fn name(&self) -> &'static str {
        "hfi1-model"
    }

    fn attribute(&self, unit: u32, path: &str) -> io::Result<String> {
        self.port(unit)?.attribute(path).ok_or_else(missing)
    }

    fn open(&self, unit: u32) -> io::Result<Box<dyn Node>> {
        Ok(Box::new(self.node(unit)?))
    }
}

fn missing() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOENT)
}
