//! Fits our offer to the application's hints, or logs why it cannot be.

use super::limits::*;
use crate::abi::*;
use crate::settings::{Choices, authorization_key};

/// Refuses hints in which any of these fields is above our offer.
macro_rules! at_most {
    ($asked:ident, $offer:ident: $($field:ident),+) => {$(
        if $asked.$field > $offer.$field {
            let (field, asked, offer) = (stringify!($field), $asked.$field, $offer.$field);
            return Err(refuse!(FI_ENODATA, "hints refused: {field} is {asked}; we offer {offer}"));
        }
    )+};
}

fn among(field: &str, asked: u64, offered: u64) -> Result<u64> {
    match asked & !offered {
        0 => Ok(asked),
        lacking => Err(refuse!(
            FI_ENODATA,
            "hints refused: {field} has {lacking:#x}, which we lack"
        )),
    }
}

fn named_as_ours(field: &str, name: Text) -> Result {
    match name.c_str() {
        Some(name) if name != NAME => Err(refuse!(
            FI_ENODATA,
            "hints refused: {field} is {name:?}; ours is {NAME:?}"
        )),
        _ => Ok(()),
    }
}

pub fn fit(info: &mut Info, hints: &Info) -> Result {
    let asked = among("caps", hints.caps, CAPS)?;
    let transmit = hints.tx_attr.get().map_or(0, |tx| tx.caps);
    let receive = hints.rx_attr.get().map_or(0, |rx| rx.caps);
    // Programs often repeat all of their capabilities on each side.
    let asked =
        asked | among("tx_attr->caps", transmit, CAPS)? | among("rx_attr->caps", receive, CAPS)?;
    info.caps = granted(asked);

    let (tx, rx) = (info.tx_attr.get_mut()?, info.rx_attr.get_mut()?);
    (tx.caps, rx.caps) = (info.caps & TRANSMIT_CAPS, info.caps & RECEIVE_CAPS);
    if let Some(asked) = hints.tx_attr.get() {
        tx.msg_order |= among(
            "tx_attr->msg_order",
            asked.msg_order,
            ORDERS | COSTLY_ORDERS | ORDERS_AFTER_SENDS,
        )?;
        among("tx_attr->comp_order", asked.comp_order, 0)?;
        at_most!(asked, tx: inject_size, iov_limit, rma_iov_limit);
        tx.op_flags = among("tx_attr->op_flags", asked.op_flags, TRANSMIT_FLAGS)?;
        tx.size = tx.size.max(asked.size);
    }
    if let Some(asked) = hints.rx_attr.get() {
        rx.msg_order |= among(
            "rx_attr->msg_order",
            asked.msg_order,
            ORDERS | COSTLY_ORDERS | ORDERS_AFTER_SENDS,
        )?;
        among("rx_attr->comp_order", asked.comp_order, 0)?;
        at_most!(asked, rx: iov_limit);
        rx.op_flags = among("rx_attr->op_flags", asked.op_flags, RECEIVE_FLAGS)?;
        rx.size = rx.size.max(asked.size);
    }
    if let Some(asked) = hints.ep_attr.get() {
        fit_endpoint(info.ep_attr.get_mut()?, asked)?;
    }
    if let Some(asked) = hints.domain_attr.get() {
        fit_domain(info.domain_attr.get_mut()?, asked)?;
    }
    hints.fabric_attr.get().map_or(Ok(()), |asked| {
        named_as_ours("the fabric's name", asked.name)
    })
}

/// What was asked for, and what that implies where it is silent.
fn granted(asked: u64) -> u64 {
    let mut caps = asked | FI_LOCAL_COMM | FI_REMOTE_COMM;
    if asked == 0 {
        caps |= CAPS & !(FI_SOURCE_ERR | FI_DIRECTED_RECV);
    } else if asked & PRIMARY_CAPS == 0 {
        caps |= PRIMARY_CAPS;
    }
    for (kinds, directions) in [
        (FI_MSG | FI_TAGGED, MESSAGE_DIRECTIONS),
        (FI_RMA | FI_ATOMIC, REMOTE_DIRECTIONS),
    ] {
        if caps & kinds != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    caps
}

fn copy_key(bytes: Buffer, len: usize) -> Result<(Buffer, usize)> {
    match authorization_key(bytes, len)? {
        Some(key) => Ok((Buffer::copy_of(&key.0)?, len)),
        None => Ok((Buffer::NULL, 0)),
    }
}

fn fit_endpoint(ep: &mut EpAttr, asked: &EpAttr) -> Result {
    if ![FI_EP_UNSPEC, FI_EP_RDM].contains(&asked.r#type) {
        return Err(refuse!(
            FI_ENODATA,
            "hints refused: the endpoint type is not FI_EP_RDM"
        ));
    }
    if ![0, PROTOCOL].contains(&asked.protocol) {
        let protocol = asked.protocol;
        return Err(refuse!(
            FI_ENODATA,
            "hints refused: protocol {protocol:#x} is not ours"
        ));
    }
    at_most!(asked, ep: protocol_version, max_msg_size);
    (ep.auth_key, ep.auth_key_size) = copy_key(asked.auth_key, asked.auth_key_size)?;
    for (count, asked) in [
        (&mut ep.tx_ctx_cnt, asked.tx_ctx_cnt),
        (&mut ep.rx_ctx_cnt, asked.rx_ctx_cnt),
    ] {
        if asked > CONTEXTS && asked != FI_SHARED_CONTEXT {
            return Err(refuse!(
                FI_ENODATA,
                "hints refused: {asked} contexts; we offer {CONTEXTS}"
            ));
        }
        *count = asked.max(1);
    }
    if asked.mem_tag_format != 0 {
        ep.mem_tag_format = asked.mem_tag_format;
    }
    Ok(())
}

fn fit_domain(domain: &mut DomainAttr, asked: &DomainAttr) -> Result {
    let card = asked.name.c_str().filter(|name| *name != NAME);
    let choices = Choices::new(card.map(|it| it.to_string_lossy()).as_deref(), None)?;
    if let Some(card) = card {
        domain.name = Text::copy_of(card)?;
    }
    (domain.auth_key, domain.auth_key_size) = copy_key(asked.auth_key, asked.auth_key_size)?;
    among("domain_attr->caps", asked.caps, DOMAIN_CAPS)?;
    at_most!(asked, domain: mr_key_size, cq_data_size, mr_iov_limit, mr_cnt);
    at_most!(asked, domain: cq_cnt, cntr_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt);
    at_most!(asked, domain: max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx);
    // Each of these is 0 where the application leaves the choice to us.
    for (ours, asked) in [
        (&mut domain.threading, asked.threading),
        (&mut domain.control_progress, asked.control_progress),
        (&mut domain.data_progress, asked.data_progress),
        (&mut domain.resource_mgmt, asked.resource_mgmt),
        (&mut domain.av_type, asked.av_type),
    ] {
        if asked != 0 {
            *ours = asked;
        }
    }
    // A connection is accepted by the same progress that moves data.
    if asked.control_progress == 0 {
        domain.control_progress = domain.data_progress;
    }
    // The two old modes are demands. The newer bits are concessions, of which we need none. One
    // lets a card keep regions registered.
    if [FI_MR_BASIC, FI_MR_SCALABLE].contains(&asked.mr_mode) {
        domain.mr_mode = asked.mr_mode;
    } else if asked.mr_mode & FI_MR_ALLOCATED != 0 && choices.options().has_rdma_port() {
        domain.mr_mode = FI_MR_ALLOCATED;
    }
    Ok(())
}
