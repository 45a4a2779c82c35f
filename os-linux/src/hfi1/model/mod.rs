//! A machine whose cards are models. Those of one host are joined, across processes.

mod guest;
mod node;
mod silicon;
mod wire;

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

pub use node::ModelNode;
use tagwire_core::device::Device;
use tagwire_core::settings::Settings;
use tagwire_core::{Platform, Result};
use tagwire_devices::hfi1::model::{Config, Port};
use tagwire_os_posix::platform::System;

use super::{Machine, Node};
use crate::Linux;

/// [`open`](super::open), on modelled cards.
pub fn open(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Box<dyn Device>> {
    super::open_on(Arc::new(Model::new(settings)?), settings, platform)
}

/// The modelled cards of this process.
pub struct Model {
    ports: Vec<Arc<Port>>,
    opened: Mutex<Vec<Weak<ModelNode>>>,
}

impl Model {
    /// The cards that `TAGWIRE_HFI1_MODEL` describes.
    pub fn new(settings: &Settings) -> Result<Self> {
        let (config, site) = (Config::read(settings)?, Linux::host());
        let node = Some(config.node).filter(|node| *node > 0);
        let node = node.unwrap_or_else(std::process::id);
        let port = |unit| Arc::new(Port::new(config, site, node, unit));
        Ok(Self {
            ports: (0..config.units as u16).map(port).collect(),
            opened: Mutex::default(),
        })
    }

    /// Opens the node of a unit.
    pub fn node(&self, unit: u32) -> io::Result<Arc<ModelNode>> {
        let node = Arc::new(ModelNode::open(self.port(unit)?.clone())?);
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        opened.retain(|node| node.strong_count() > 0);
        opened.push(Arc::downgrade(&node));
        Ok(node)
    }

    /// The nodes that are open, oldest first.
    pub fn nodes(&self) -> Vec<Arc<ModelNode>> {
        let opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        opened.iter().filter_map(Weak::upgrade).collect()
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
