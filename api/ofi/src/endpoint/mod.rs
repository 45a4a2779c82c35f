//! Endpoints, and the contexts and aliases that look like them.

mod control;
mod lease;
mod side;
mod wiring;

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::{Arc, Weak};

pub use side::{Manner, Side};

use crate::abi::*;
use crate::completion::{SOURCE_REQUIRED, SOURCE_WANTED};
use crate::domain::Domain;
use crate::error::{Errno, Result, only, refuse, required, status};
use crate::gate::Gate;
use crate::info::limits::{CAPS, CONTEXTS, RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::name::Name;
use crate::object::Class;
use crate::port::SharedPort;
use crate::services::Place;
use crate::transfer;
use lease::Lease;
use wiring::{Bindings, Wiring};

const DEFAULT_MIN_MULTI_RECV: usize = 64;

#[repr(C)]
pub struct Endpoint {
    head: FidEp,
    pub gate: Gate,
    /// Set once the endpoint is enabled.
    pub port: OnceCell<SharedPort>,
    pub transmit: Side,
    pub receive: Side,
    /// All ones, which makes any source `FI_ADDR_UNSPEC`, unless it has `FI_DIRECTED_RECV`.
    pub undirected: u64,
    /// What its receives add to their labels.
    pub source_marks: u64,
    /// The number of its receive context.
    pub index: u16,
    pub min_multi_recv: Cell<usize>,
    caps: u64,
    ties: RefCell<Ties>,
    domain: Arc<Domain>,
}

/// What an endpoint keeps open, in the order in which it lets go.
#[derive(Default)]
struct Ties {
    /// For transmitting and for receiving.
    wiring: [Option<Arc<Wiring>>; 2],
    bindings: Bindings,
    lease: Option<Arc<Lease>>,
    /// Where it is to be, while it waits for a shared receive context to give it a port.
    place: Option<Place>,
    /// How many transmit and receive contexts a scalable endpoint has.
    contexts: [usize; 2],
    /// What the endpoints on a shared receive context have in common, while there are any.
    members: (Weak<Lease>, Weak<Wiring>),
    shared_receive: Option<Arc<Endpoint>>,
    /// Its scalable endpoint, or its shared transmit context.
    parent: Option<Arc<Endpoint>>,
}

// SAFETY: `head` comes first.
unsafe impl Class for Endpoint {
    const CLASSES: &[usize] = &[
        FI_CLASS_EP,
        FI_CLASS_SEP,
        FI_CLASS_TX_CTX,
        FI_CLASS_RX_CTX,
        FI_CLASS_STX_CTX,
        FI_CLASS_SRX_CTX,
    ];

    fn close(&self) {
        let _visit = self.gate.enter();
        drop(self.ties.take());
    }

    fn bind(this: Handle<Self>, other: Object, flags: u64) -> Result {
        let _visit = this.gate.enter();
        this.bind_to(other, flags)
    }

    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        let _visit = this.gate.enter();
        match command {
            FI_ENABLE => this.enable(),
            FI_ALIAS => this.alias(argument.cast().read()?),
            FI_SETOPSFLAG => this.set_default_flags(argument.cast().read()?),
            FI_GETOPSFLAG => this
                .side(argument.cast().read()?)
                .map(|side| argument.cast().set(0, side.default_flags())),
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

/// `fi_endpoint` or `fi_scalable_ep`.
pub extern "C" fn open<const CLASS: usize>(
    domain: Handle<Domain>,
    info: Option<&Info>,
    out: Out,
    context: Context,
) -> c_int {
    status(|| {
        let (info, _visit) = (required(info)?, domain.gate.enter());
        let attr = required(info.ep_attr.get())?;
        if ![FI_EP_UNSPEC, FI_EP_RDM].contains(&attr.r#type) {
            return Err(refuse!(FI_EINVAL, "the only type of endpoint is FI_EP_RDM"));
        }
        only(info.caps, CAPS)?;
        let flags = [
            info.tx_attr.get().map_or(0, |tx| tx.op_flags),
            info.rx_attr.get().map_or(0, |rx| rx.op_flags),
        ];
        let endpoint = Endpoint::new(domain.share(), CLASS, info.caps, flags, context)?;
        let place = Place::new(
            domain.format,
            domain
                .format
                .decode_sized(info.src_addr, info.src_addrlen)?,
        );
        let mut ties = endpoint.ties.borrow_mut();
        if CLASS == FI_CLASS_SEP {
            ties.contexts = [attr.tx_ctx_cnt, attr.rx_ctx_cnt].map(|count| count.max(1));
            if ties.contexts.iter().any(|count| *count > CONTEXTS) {
                return Err(refuse!(
                    FI_EINVAL,
                    "an endpoint has at most {CONTEXTS} contexts each way"
                ));
            }
        }
        match attr.rx_ctx_cnt {
            FI_SHARED_CONTEXT => ties.place = Some(place),
            _ => ties.lease = Some(Lease::open(&endpoint.domain, place)?),
        }
        drop(ties);
        out.give(endpoint)
    })
}

impl Endpoint {
    fn new(
        domain: Arc<Domain>,
        class: usize,
        caps: u64,
        [transmit, receive]: [u64; 2],
        context: Context,
    ) -> Result<Self> {
        only(transmit, TRANSMIT_FLAGS)?;
        only(receive, RECEIVE_FLAGS)?;
        Ok(Self {
            head: FidEp {
                fid: Fid {
                    fclass: class,
                    ..Self::fid(context)
                },
                ops: &control::CALLS,
                cm: &control::CONNECTION_CALLS,
                msg: &transfer::MESSAGE_CALLS,
                rma: &transfer::RMA_CALLS,
                tagged: &transfer::TAGGED_CALLS,
                atomic: &transfer::ATOMIC_CALLS,
                collective: &control::COLLECTIVE_CALLS,
            },
            gate: domain.gate.clone(),
            port: OnceCell::new(),
            transmit: Side::new(transmit),
            receive: Side::new(receive),
            undirected: if caps & FI_DIRECTED_RECV == 0 {
                FI_ADDR_UNSPEC
            } else {
                0
            },
            source_marks: match (caps & FI_SOURCE, caps & FI_SOURCE_ERR) {
                (0, _) => 0,
                (_, 0) => SOURCE_WANTED,
                _ => SOURCE_WANTED | SOURCE_REQUIRED,
            },
            index: 0,
            min_multi_recv: Cell::new(DEFAULT_MIN_MULTI_RECV),
            caps,
            ties: RefCell::default(),
            domain,
        })
    }

    /// An engine has no transmit queue to run out of, so there is nothing for this to hold.
    pub extern "C" fn open_shared_transmit(
        domain: Handle<Domain>,
        _: Option<&TxAttr>,
        out: Out,
        context: Context,
    ) -> c_int {
        status(|| {
            out.give(Self::new(
                domain.share(),
                FI_CLASS_STX_CTX,
                0,
                [0; 2],
                context,
            )?)
        })
    }

    /// The endpoints that are bound to it share one port, and so one address.
    pub extern "C" fn open_shared_receive(
        domain: Handle<Domain>,
        attr: Option<&RxAttr>,
        out: Out,
        context: Context,
    ) -> c_int {
        let (caps, flags) = attr.map_or((0, 0), |attr| (attr.caps, attr.op_flags));
        status(|| {
            out.give(Self::new(
                domain.share(),
                FI_CLASS_SRX_CTX,
                caps,
                [0, flags],
                context,
            )?)
        })
    }

    /// Opens a transmit or a receive context of a scalable endpoint. `attr` has the capabilities
    /// and the default flags, if they are not the endpoint's.
    fn open_context(
        this: Handle<Self>,
        class: usize,
        index: c_int,
        attr: Option<(u64, u64)>,
        context: Context,
    ) -> Result<Self> {
        let (ties, side) = (this.ties.borrow(), usize::from(class == FI_CLASS_RX_CTX));
        let count = ties.contexts[side];
        let index = u16::try_from(index)
            .ok()
            .filter(|index| usize::from(*index) < count);
        let index =
            index.ok_or_else(|| refuse!(FI_EINVAL, "the endpoint has {count} such contexts"))?;
        let mut flags = this.default_flags();
        let (caps, own_flags) = attr.unwrap_or((0, flags[side]));
        flags[side] = own_flags;
        let caps = if caps == 0 { this.caps } else { caps };
        let new = Self {
            index,
            ..Self::new(this.domain.clone(), class, caps, flags, context)?
        };
        new.min_multi_recv.set(this.min_multi_recv.get());
        let (bindings, lease) = (ties.bindings.clone(), ties.lease.clone());
        new.ties.replace(Ties {
            bindings,
            lease,
            parent: Some(this.share()),
            ..Ties::default()
        });
        Ok(new)
    }

    fn alias(&self, request: Alias) -> Result {
        let (ties, fid) = (self.ties.borrow(), self.head.fid);
        let port = self.port.get().ok_or(Errno(FI_EOPBADSTATE))?;
        let alias = Self {
            port: port.clone().into(),
            transmit: self.transmit.clone(),
            receive: self.receive.clone(),
            index: self.index,
            min_multi_recv: self.min_multi_recv.clone(),
            ties: RefCell::new(Ties {
                wiring: ties.wiring.clone(),
                lease: ties.lease.clone(),
                ..Ties::default()
            }),
            ..Self::new(
                self.domain.clone(),
                fid.fclass,
                self.caps,
                [0; 2],
                fid.context,
            )?
        };
        alias.set_default_flags(request.flags)?;
        request.fid.give(alias)
    }

    fn default_flags(&self) -> [u64; 2] {
        [&self.transmit, &self.receive].map(Side::default_flags)
    }

    /// The side that `flags` name.
    fn side(&self, flags: u64) -> Result<&Side> {
        match flags & (FI_SEND | FI_RECV) {
            FI_SEND => Ok(&self.transmit),
            FI_RECV => Ok(&self.receive),
            _ => Err(refuse!(
                FI_EINVAL,
                "the flags must have either FI_TRANSMIT or FI_RECV"
            )),
        }
    }

    fn set_default_flags(&self, flags: u64) -> Result {
        let (side, defaults) = (self.side(flags)?, flags & !(FI_SEND | FI_RECV));
        only(
            defaults,
            if flags & FI_SEND != 0 {
                TRANSMIT_FLAGS
            } else {
                RECEIVE_FLAGS
            },
        )?;
        side.set_default_flags(defaults);
        Ok(())
    }

    fn name(&self) -> Result<Name> {
        let ties = self.ties.borrow();
        Ok(ties.lease.as_ref().ok_or(Errno(FI_EOPBADSTATE))?.name())
    }
}
