//! Binding and enabling.
//!
//! The manual has all binding done before `fi_enable`. Sandia OpenSHMEM binds counters after it,
//! and other providers let it, so a late binding takes effect for the transfers that follow.

use std::sync::Arc;

use tagwire::raw::memory::try_arc;

use super::links::{Bound, Links};
use super::owner::{PortOwner, bind_once};
use super::state::{Endpoint, RECEIVE, Setup, TRANSMIT};
use crate::abi::*;
use crate::completion::counter::Counter;
use crate::completion::events::EventQueue;
use crate::completion::queue::CompletionQueue;
use crate::domain::Domain;
use crate::locks::lock;
use crate::port::state::SharedPort;
use crate::vector::Vector;

const DIRECTIONS: [u64; 2] = [FI_SEND, FI_RECV];
/// What may be counted, in each direction: messages, reads and writes.
const EVENTS: [[u64; 3]; 2] = [
    [FI_SEND, FI_READ, FI_WRITE],
    [FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE],
];

pub fn bind(this: &Endpoint, other: Object, flags: u64) -> Result {
    let ours = |domain: &Arc<Domain>| {
        Arc::ptr_eq(domain, &this.domain)
            .then_some(())
            .ok_or(Errno(FI_EDOMAIN))
    };
    let setup = &mut *lock(&this.setup);
    let mut bound = setup.bound.clone();
    if let Some(vector) = other.downcast::<Vector>() {
        ours(&vector.domain)?;
        bind_once(&mut setup.vector, vector.share())?;
        return pass_vector_on(setup);
    } else if let Some(context) = other.downcast::<Endpoint>() {
        ours(&context.domain)?;
        return match context.class() {
            FI_CLASS_STX_CTX => bind_once(&mut setup.parent, context.share()),
            FI_CLASS_SRX_CTX => join(setup, context),
            _ => Err(refuse!(
                FI_EINVAL,
                "only a shared context binds to an endpoint"
            )),
        };
    } else if let Some(queue) = other.downcast::<CompletionQueue>() {
        ours(&queue.domain)?;
        bind_queue(&mut bound, queue, flags)?;
    } else if let Some(counter) = other.downcast::<Counter>() {
        ours(&counter.domain)?;
        bind_counter(&mut bound, counter, flags)?;
    } else {
        return other.expect::<EventQueue>().map(drop);
    }
    if setup.links.iter().any(Option::is_some) {
        link(this, setup, &bound)?;
    }
    setup.bound = bound;
    Ok(())
}

pub fn enable(this: &Endpoint) -> Result {
    let setup = &mut *lock(&this.setup);
    let is_holder = [FI_CLASS_SEP, FI_CLASS_STX_CTX, FI_CLASS_SRX_CTX].contains(&this.class());
    if is_holder || this.enabled.get().is_some() {
        return Ok(());
    }
    if this.class() == FI_CLASS_EP && setup.owner.is_some() && setup.vector.is_none() {
        return Err(refuse!(FI_ENOAV, "no address vector is bound"));
    }
    link(this, setup, &setup.bound.clone())
}

fn bind_queue(sides: &mut [Bound; 2], queue: Handle<CompletionQueue>, flags: u64) -> Result {
    only(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
    for (bound, direction) in sides.iter_mut().zip(DIRECTIONS) {
        if flags & direction != 0 {
            bind_once(&mut bound.queue, queue.share())?;
            bound.selective = flags & FI_SELECTIVE_COMPLETION != 0;
        }
    }
    Ok(())
}

fn bind_counter(sides: &mut [Bound; 2], counter: Handle<Counter>, flags: u64) -> Result {
    only(flags, EVENTS.as_flattened().iter().sum())?;
    let places = sides.iter_mut().flat_map(|bound| &mut bound.counters);
    for (place, event) in places.zip(EVENTS.as_flattened()) {
        if flags & event != 0 {
            bind_once(place, counter.share())?;
        }
    }
    Ok(())
}

/// Puts `bound` into effect, in place of any earlier bindings.
fn link(this: &Endpoint, setup: &mut Setup, bound: &[Bound; 2]) -> Result {
    let unbound = || refuse!(FI_EOPBADSTATE, "no shared receive context is bound");
    let port = setup.owner.as_ref().ok_or_else(unbound)?.port.clone();
    let receive = match &setup.shared_receive {
        Some(shared) => Some(link_shared(shared, &port, &bound[RECEIVE])?),
        None if this.class() == FI_CLASS_TX_CTX => None,
        None => Some(link_receiving(setup, &port, &bound[RECEIVE])?),
    };
    let others = [setup.links[TRANSMIT].as_deref(), receive.as_deref()];
    let transmit = match this.class() {
        FI_CLASS_RX_CTX => None,
        _ => Some(try_arc(Links::new(&port, &bound[TRANSMIT], others)?)?),
    };
    let _earlier = std::mem::replace(&mut setup.links, [transmit, receive]);
    this.start(&port, setup);
    Ok(())
}

fn link_receiving(setup: &Setup, port: &SharedPort, bound: &Bound) -> Result<Arc<Links>> {
    let earlier = [RECEIVE, TRANSMIT].map(|direction| setup.links[direction].as_deref());
    let (context, marks) = (
        setup.attributes.receive_context,
        setup.attributes.source_marks(),
    );
    Ok(try_arc(Links::receiving(
        port, bound, earlier, context, marks,
    )?)?)
}

/// The first endpoint that is enabled on a shared receive context enables that too.
fn link_shared(shared: &Endpoint, port: &SharedPort, bound: &Bound) -> Result<Arc<Links>> {
    let setup = &mut *lock(&shared.setup);
    match setup.members.1.upgrade() {
        Some(links) if links.bound == *bound => Ok(links),
        Some(_) => Err(refuse!(
            FI_EINVAL,
            "endpoints that share a receive context must share its queue and counters"
        )),
        None => {
            let links = link_receiving(setup, port, bound)?;
            setup.members.1 = Arc::downgrade(&links);
            shared.start(port, setup);
            Ok(links)
        }
    }
}

fn pass_vector_on(setup: &Setup) -> Result {
    match (&setup.owner, &setup.vector) {
        (Some(owner), Some(vector)) => owner.use_vector(vector),
        _ => Ok(()),
    }
}

/// Takes the port of a shared receive context, which its first endpoint opens.
fn join(setup: &mut Setup, shared: Handle<Endpoint>) -> Result {
    let not_shared = || refuse!(FI_EINVAL, "rx_ctx_cnt is not FI_SHARED_CONTEXT");
    let source = setup.pending_source.ok_or_else(not_shared)?;
    let members = &mut lock(&shared.setup).members;
    let (name, owner) = match members.0.upgrade() {
        Some(owner) => (owner.publish(source)?, owner),
        None if shared.enabled.get().is_none() => {
            let owner = PortOwner::open(&shared.domain, source)?;
            (owner.newest_name(), owner)
        }
        None => {
            return Err(refuse!(
                FI_EOPBADSTATE,
                "the context ended with its last endpoint"
            ));
        }
    };
    members.0 = Arc::downgrade(&owner);
    setup.pending_source = None;
    setup.name = Some(name);
    setup.owner = Some(owner);
    setup.shared_receive = Some(shared.share());
    pass_vector_on(setup)
}
