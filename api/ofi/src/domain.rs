//! The fabric, of which there is one, and its domains.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tagwire::raw::host::{Hosted, Progress};
use tagwire::raw::{Engine, OpId, Post, memory::try_arc};

use crate::abi::*;
use crate::deferred::{CounterUpdates, Ticket};
use crate::name::Format;
use crate::port::set::PortSet;
use crate::port::state::{Port, SharedPort};
use crate::settings::Choices;

#[repr(C)]
pub struct Fabric {
    /// libfabric fills in the application's version of the interface.
    pub head: FidFabric<Self>,
}

class!(Fabric: FI_CLASS_FABRIC);

#[repr(C)]
pub struct Domain {
    pub head: FidDomain<Self>,
    /// The thread that gives automatic progress.
    pub progress: Option<Progress<Port>>,
    pub ports: PortSet,
    pub regions: tagwire::Domain,
    pub choices: Choices,
    pub format: Format,
    /// Whether regions have virtual addresses and keys of our choosing, as `FI_MR_BASIC` demands.
    pub basic_regions: bool,
    /// Whether the application has promised to keep the pages of its regions, as it need not.
    pub lasting_regions: bool,
    pub counter_updates: Arc<CounterUpdates>,
    pub deferred_transfers: Mutex<DeferredTransfers>,
    pub fabric: Arc<Fabric>,
}

class!(Domain: FI_CLASS_DOMAIN);

#[derive(Default)]
pub struct DeferredTransfers {
    /// By the address of their work, which the application may have used before.
    pub by_work: HashMap<usize, Vec<DeferredTransfer>>,
    /// How many more are queued before those that have started are dropped from here.
    pub until_sweep: usize,
}

/// A transfer from `FI_QUEUE_WORK` that an engine may still hold back.
pub struct DeferredTransfer {
    pub ticket: Ticket,
    pub port: Weak<Hosted<Port>>,
    pub operation: OpId,
    pub post: Post,
}

impl Domain {
    /// The version of the interface that the application was written for.
    pub fn api(&self) -> u32 {
        self.fabric.head.api_version
    }

    pub fn add_port(&self, engine: Engine) -> Result<SharedPort> {
        let port = Port::new(engine, self.counter_updates.clone());
        let port = try_arc(Hosted::new(port))?;
        self.ports.add(&port)?;
        if let Some(progress) = &self.progress {
            progress
                .add(port.clone())
                .inspect_err(|_| self.ports.remove(&port))?;
        }
        Ok(port)
    }

    /// Closes a port once what it reported as sent is delivered. Its peers may be the domain's
    /// other ports, so they keep running meanwhile.
    pub fn close_port(&self, port: &SharedPort) {
        if let Some(progress) = &self.progress {
            progress.remove(port);
        }
        self.ports.remove(port);
        port.close(&self.ports.snapshot(), None);
    }
}
