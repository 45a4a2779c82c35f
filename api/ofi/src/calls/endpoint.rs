//! The calls of `fi_endpoint(3)` and `fi_cm(3)`.

use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::state::{Attributes, Endpoint, RECEIVE, Setup, TRANSMIT};
use crate::endpoint::{bind, checkpoint};
use crate::info::limits::{CAPS, CONTEXTS};
use crate::locks::lock;
use crate::object::{Control, fid};
use crate::transfer::{atomic, message, rma, tagged};

impl Control for Endpoint {
    fn close(&self) -> Result {
        let setup = std::mem::take(&mut *lock(&self.setup));
        drop(setup);
        Ok(())
    }

    fn bind(this: Handle<Self>, other: Object, flags: u64) -> Result {
        bind::bind(&this, other, flags)
    }

    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        match command {
            FI_ENABLE => bind::enable(&this),
            FI_ALIAS => alias(&this, argument.cast().read()?),
            FI_SETOPSFLAG => set_flags(&this, argument.cast().read()?),
            FI_GETOPSFLAG => {
                let direction = direction(argument.cast().read()?)?;
                argument
                    .cast()
                    .set(0, lock(&this.setup).attributes.flags[direction]);
                Ok(())
            }
            _ => checkpoint::control(&this, command, argument),
        }
    }
}

static CALLS: EpOps<Endpoint> = EpOps {
    size: size_of::<EpOps<Endpoint>>(),
    cancel,
    getopt,
    setopt,
    tx_ctx,
    rx_ctx,
    rx_size_left: missing,
    tx_size_left: missing,
};

static CONNECTION_CALLS: CmOps<Endpoint> = CmOps {
    size: size_of::<CmOps<Endpoint>>(),
    setname: missing,
    getname,
    getpeer: missing,
    connect: missing,
    listen: missing,
    accept: missing,
    reject: missing,
    shutdown: missing,
    join: missing,
};

static COLLECTIVE_CALLS: CollectiveOps = CollectiveOps {
    size: size_of::<CollectiveOps>(),
    barrier: missing,
    broadcast: missing,
    alltoall: missing,
    allreduce: missing,
    allgather: missing,
    reduce_scatter: missing,
    reduce: missing,
    scatter: missing,
    gather: missing,
    msg: missing,
};

fn head(fclass: usize, context: Context) -> FidEp<Endpoint> {
    FidEp {
        fid: Fid {
            fclass,
            ..fid::<Endpoint>(context)
        },
        ops: &CALLS,
        cm: &CONNECTION_CALLS,
        msg: &message::CALLS,
        rma: &rma::CALLS,
        tagged: &tagged::CALLS,
        atomic: &atomic::CALLS,
        collective: &COLLECTIVE_CALLS,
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
        let (info, domain) = (required(info)?, domain.share());
        let attr = required(info.ep_attr.get())?;
        if ![FI_EP_UNSPEC, FI_EP_RDM].contains(&attr.r#type) {
            return Err(refuse!(FI_EINVAL, "the only type of endpoint is FI_EP_RDM"));
        }
        domain
            .choices
            .check_key(attr.auth_key, attr.auth_key_size)?;
        let mut setup = Setup::new(attributes_in(info)?);
        if CLASS == FI_CLASS_SEP {
            setup.contexts = [attr.tx_ctx_cnt, attr.rx_ctx_cnt].map(|count| count.max(1));
            if setup.contexts.iter().any(|count| *count > CONTEXTS) {
                return Err(refuse!(
                    FI_EINVAL,
                    "there are at most {CONTEXTS} contexts each way"
                ));
            }
        }
        let source = domain
            .format
            .decode_sized(info.src_addr, info.src_addrlen)?;
        let setup = match attr.rx_ctx_cnt {
            FI_SHARED_CONTEXT => setup.without_port(source),
            _ => setup.with_port(&domain, source)?,
        };
        out.give(Endpoint::new(head(CLASS, context), domain, setup))
    })
}

fn attributes_in(info: &Info) -> Result<Attributes> {
    only(info.caps, CAPS)?;
    let mut attributes = Attributes {
        caps: info.caps,
        ..Attributes::default()
    };
    if let Some(tx) = info.tx_attr.get() {
        attributes.set_flags(TRANSMIT, tx.op_flags)?;
        attributes.orders = tx.msg_order;
    }
    if let Some(rx) = info.rx_attr.get() {
        attributes.set_flags(RECEIVE, rx.op_flags)?;
    }
    Ok(attributes)
}

/// An engine has no transmit queue to run out of, so there is nothing for this to hold.
pub extern "C" fn open_shared_transmit(
    domain: Handle<Domain>,
    _: Option<&TxAttr>,
    out: Out,
    context: Context,
) -> c_int {
    let head = head(FI_CLASS_STX_CTX, context);
    status(|| out.give(Endpoint::new(head, domain.share(), Setup::default())))
}

/// The endpoints that are bound to it share one port.
pub extern "C" fn open_shared_receive(
    domain: Handle<Domain>,
    attr: Option<&RxAttr>,
    out: Out,
    context: Context,
) -> c_int {
    status(|| {
        let (caps, flags) = attr.map_or((0, 0), |attr| (attr.caps, attr.op_flags));
        let mut attributes = Attributes {
            caps,
            ..Attributes::default()
        };
        attributes.set_flags(RECEIVE, flags)?;
        let head = head(FI_CLASS_SRX_CTX, context);
        out.give(Endpoint::new(head, domain.share(), Setup::new(attributes)))
    })
}

extern "C" fn tx_ctx(
    this: Handle<Endpoint>,
    index: c_int,
    attr: Option<&TxAttr>,
    out: Out,
    context: Context,
) -> c_int {
    let own = attr.map(|attr| (attr.caps, attr.op_flags, attr.msg_order));
    status(|| out.give(open_context(this, TRANSMIT, index, own, context)?))
}

extern "C" fn rx_ctx(
    this: Handle<Endpoint>,
    index: c_int,
    attr: Option<&RxAttr>,
    out: Out,
    context: Context,
) -> c_int {
    let own = attr.map(|attr| (attr.caps, attr.op_flags, attr.msg_order));
    status(|| out.give(open_context(this, RECEIVE, index, own, context)?))
}

/// Opens a context of a scalable endpoint. `own` has its capabilities, default flags and orders, if
/// they are not the endpoint's.
fn open_context(
    this: Handle<Endpoint>,
    direction: usize,
    index: c_int,
    own: Option<(u64, u64, u64)>,
    context: Context,
) -> Result<Endpoint> {
    let setup = lock(&this.setup);
    let (mut attributes, count) = (setup.attributes, setup.contexts[direction]);
    attributes.receive_context = u16::try_from(index)
        .ok()
        .filter(|index| usize::from(*index) < count)
        .ok_or_else(|| refuse!(FI_EINVAL, "the endpoint has {count} such contexts"))?;
    if let Some((caps, flags, orders)) = own {
        attributes.set_flags(direction, flags)?;
        attributes.orders |= orders;
        if caps != 0 {
            attributes.caps = caps;
        }
    }
    let head = head([FI_CLASS_TX_CTX, FI_CLASS_RX_CTX][direction], context);
    let setup = setup.context(this.share(), attributes);
    Ok(Endpoint::new(head, this.domain.clone(), setup))
}

fn alias(this: &Endpoint, request: Alias) -> Result {
    let port = this.enabled.get().ok_or(Errno(FI_EOPBADSTATE))?.port();
    let alias = Endpoint::new(this.head, this.domain.clone(), lock(&this.setup).alias());
    alias.start(port, &lock(&alias.setup));
    set_flags(&alias, request.flags)?;
    request.fid.give(alias)
}

/// The direction that `flags` name.
fn direction(flags: u64) -> Result<usize> {
    match flags & (FI_SEND | FI_RECV) {
        FI_SEND => Ok(TRANSMIT),
        FI_RECV => Ok(RECEIVE),
        _ => Err(refuse!(
            FI_EINVAL,
            "the flags must have either FI_TRANSMIT or FI_RECV"
        )),
    }
}

fn set_flags(this: &Endpoint, flags: u64) -> Result {
    let setup = &mut *lock(&this.setup);
    setup
        .attributes
        .set_flags(direction(flags)?, flags & !(FI_SEND | FI_RECV))?;
    this.update(setup);
    Ok(())
}

/// It is no error if the operation is past cancelling: its completion then tells.
extern "C" fn cancel(this: Handle<Endpoint>, context: Context) -> isize {
    posted(|| {
        this.with_port(|port, posting| {
            let queues = [posting.receive, posting.transmit].map(|side| side.reports.queue);
            port.cancel(queues, context)
        })
    })
}

fn check_option(level: c_int, name: c_int, len: usize) -> Result {
    match (level, name) {
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) if len >= size_of::<usize>() => Ok(()),
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Err(Errno(FI_ETOOSMALL)),
        _ => Err(Errno(FI_ENOPROTOOPT)),
    }
}

extern "C" fn getopt(
    this: Handle<Endpoint>,
    level: c_int,
    name: c_int,
    value: Buffer,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        let room = std::mem::replace(required(len)?, size_of::<usize>());
        check_option(level, name, room)?;
        value
            .cast()
            .set(0, lock(&this.setup).attributes.min_multi_recv);
        Ok(())
    })
}

extern "C" fn setopt(
    this: Handle<Endpoint>,
    level: c_int,
    name: c_int,
    value: Buffer,
    len: usize,
) -> c_int {
    status(|| {
        check_option(level, name, len)?;
        let setup = &mut *lock(&this.setup);
        setup.attributes.min_multi_recv = value.cast().read()?;
        this.update(setup);
        Ok(())
    })
}

extern "C" fn getname(this: Handle<Endpoint>, into: Buffer, room: Option<&mut usize>) -> c_int {
    status(|| {
        let name = lock(&this.setup).name()?;
        this.domain.format.store(name, into, required(room)?)
    })
}
