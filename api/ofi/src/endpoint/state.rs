//! What an endpoint holds.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::links::{Bound, Links};
use super::owner::PortOwner;
use super::posting::{Enabled, Posting, Reports, Side};
use crate::abi::*;
use crate::domain::Domain;
use crate::info::limits::{COSTLY_ORDERS, RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::name::Name;
use crate::port::entry::{SOURCE_REQUIRED, SOURCE_WANTED};
use crate::port::state::{Port, SharedPort};
use crate::vector::Vector;

/// The places of the two directions in a pair.
pub const TRANSMIT: usize = 0;
pub const RECEIVE: usize = 1;

#[repr(C)]
pub struct Endpoint {
    pub head: FidEp<Self>,
    pub enabled: OnceLock<Enabled>,
    pub setup: Mutex<Setup>,
    pub domain: Arc<Domain>,
}

class!(
    Endpoint: FI_CLASS_EP, FI_CLASS_SEP, FI_CLASS_TX_CTX, FI_CLASS_RX_CTX, FI_CLASS_STX_CTX,
    FI_CLASS_SRX_CTX
);

/// What the application has chosen for an endpoint.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub caps: u64,
    pub orders: u64,
    /// The flags of calls that take none, for each direction.
    pub flags: [u64; 2],
    pub min_multi_recv: usize,
    pub receive_context: u16,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            caps: 0,
            orders: 0,
            flags: [0; 2],
            min_multi_recv: 64,
            receive_context: 0,
        }
    }
}

impl Attributes {
    pub fn set_flags(&mut self, direction: usize, flags: u64) -> Result {
        only(flags, [TRANSMIT_FLAGS, RECEIVE_FLAGS][direction])?;
        self.flags[direction] = flags;
        Ok(())
    }

    pub fn source_marks(&self) -> u16 {
        match (self.caps & FI_SOURCE, self.caps & FI_SOURCE_ERR) {
            (0, _) => 0,
            (_, 0) => SOURCE_WANTED,
            _ => SOURCE_WANTED | SOURCE_REQUIRED,
        }
    }
}

/// The state that only control calls use. An endpoint lets go of the fields in this order.
#[derive(Default)]
pub struct Setup {
    pub attributes: Attributes,
    /// For each direction, once it is enabled.
    pub(super) links: [Option<Arc<Links>>; 2],
    pub(super) bound: [Bound; 2],
    pub(super) vector: Option<Arc<Vector>>,
    pub(super) owner: Option<Arc<PortOwner>>,
    pub(super) name: Option<Name>,
    /// Its source address, while it waits for a shared receive context to give it a port.
    pub(super) pending_source: Option<Option<Name>>,
    /// How many contexts a scalable endpoint has in each direction.
    pub contexts: [usize; 2],
    /// What the endpoints on a shared receive context have in common, while there are any.
    pub(super) members: (Weak<PortOwner>, Weak<Links>),
    pub(super) shared_receive: Option<Arc<Endpoint>>,
    /// Its scalable endpoint, or its shared transmit context.
    pub(super) parent: Option<Arc<Endpoint>>,
}

impl Setup {
    pub fn new(attributes: Attributes) -> Self {
        Self {
            attributes,
            ..Self::default()
        }
    }

    /// For an endpoint with a port of its own.
    pub fn with_port(self, domain: &Arc<Domain>, source: Option<Name>) -> Result<Self> {
        let owner = PortOwner::open(domain, source)?;
        let name = Some(owner.newest_name());
        Ok(Self {
            owner: Some(owner),
            name,
            ..self
        })
    }

    /// For one that takes the port of a shared receive context.
    pub fn without_port(self, source: Option<Name>) -> Self {
        Self {
            pending_source: Some(source),
            ..self
        }
    }

    /// For a context of `parent`, the scalable endpoint that has this set-up.
    pub fn context(&self, parent: Arc<Endpoint>, attributes: Attributes) -> Self {
        Self {
            bound: self.bound.clone(),
            owner: self.owner.clone(),
            name: self.name,
            parent: Some(parent),
            ..Self::new(attributes)
        }
    }

    pub fn alias(&self) -> Self {
        Self {
            links: self.links.clone(),
            bound: self.bound.clone(),
            vector: self.vector.clone(),
            owner: self.owner.clone(),
            name: self.name,
            shared_receive: self.shared_receive.clone(),
            ..Self::new(self.attributes)
        }
    }

    pub fn name(&self) -> Result<Name> {
        self.name.ok_or(Errno(FI_EOPBADSTATE))
    }

    fn posting(&self) -> Posting {
        let shared = self.members.1.upgrade();
        let reports =
            |links: Option<&Arc<Links>>| links.map_or(Reports::NONE, |links| links.reports());
        let transmit = reports(self.links[TRANSMIT].as_ref());
        let receive = reports(self.links[RECEIVE].as_ref().or(shared.as_ref()));
        let Attributes { caps, flags, .. } = self.attributes;
        let orders_sends = self.attributes.orders & COSTLY_ORDERS != 0;
        let mut receive = Side::new(receive, flags[RECEIVE], false);
        receive.is_express &= self.attributes.source_marks() | self.attributes.receive_context == 0;
        Posting {
            transmit: Side::new(transmit, flags[TRANSMIT], orders_sends),
            receive,
            orders_sends,
            undirected: if caps & FI_DIRECTED_RECV == 0 {
                FI_ADDR_UNSPEC
            } else {
                0
            },
            source_marks: self.attributes.source_marks(),
            receive_context: self.attributes.receive_context,
            min_multi_recv: self.attributes.min_multi_recv,
        }
    }
}

impl Endpoint {
    pub fn new(head: FidEp<Self>, domain: Arc<Domain>, setup: Setup) -> Self {
        Self {
            head,
            enabled: OnceLock::new(),
            setup: Mutex::new(setup),
            domain,
        }
    }

    pub fn class(&self) -> usize {
        self.head.fid.fclass
    }

    /// Runs `work` under the port's lock.
    #[inline(always)]
    pub fn with_port<R>(&self, work: impl FnOnce(&mut Port, &Posting) -> Result<R>) -> Result<R> {
        self.enabled.get().ok_or(Errno(FI_EOPBADSTATE))?.with(work)
    }

    /// Lets transfers use `port`, as `setup` says.
    pub fn start(&self, port: &SharedPort, setup: &Setup) {
        self.enabled
            .get_or_init(|| Enabled::new(port.clone(), setup.posting()));
        self.update(setup);
    }

    /// Has later transfers follow a change in `setup`.
    pub fn update(&self, setup: &Setup) {
        if let Some(enabled) = self.enabled.get() {
            enabled.set(setup.posting());
        }
    }
}
