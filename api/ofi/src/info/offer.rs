//! `fi_getinfo`: what we offer, fitted to what the application asks for.

use super::hints;
use super::limits::*;
use crate::abi::*;
use crate::libfabric;
use crate::name::{Format, Name};

/// libfabric's private flag for the query of a provider that wants to run on top of us.
const LAYERING: u64 = 1 << 59;

pub extern "C" fn getinfo(
    api: u32,
    node: Text,
    service: Text,
    flags: u64,
    hints: Option<&Info>,
    out: Option<&mut Part<Info>>,
) -> c_int {
    status(|| {
        libfabric::forward_log();
        if flags & LAYERING != 0 {
            return Err(Errno(FI_ENODATA));
        }
        let (out, node, service) = (required(out)?, node.get(), service.get());
        let offer = new_info(|info| {
            describe(info, api)?;
            if let Some(hints) = hints {
                hints::fit(info, hints)?;
            }
            let domain = info.domain_attr.get_mut()?;
            if domain.name.c_str().is_none() {
                domain.name = Text::copy_of(NAME)?;
            }
            locate(info, node.as_deref(), service.as_deref(), flags, hints)
        });
        *out = offer.map_err(|errno| match errno {
            Errno(FI_ENOMEM) => errno,
            _ => Errno(FI_ENODATA),
        })?;
        Ok(())
    })
}

/// Our offer to an application that asks for nothing in particular.
fn describe(info: &mut Info, api: u32) -> Result {
    // With `FI_SOURCE_ERR`, messages from unknown peers become errors, which must be asked for.
    info.caps = CAPS & !FI_SOURCE_ERR;
    info.fabric_attr.get_mut()?.name = Text::copy_of(NAME)?;

    let tx = info.tx_attr.get_mut()?;
    *tx = TxAttr {
        caps: info.caps & TRANSMIT_CAPS,
        msg_order: ORDERS,
        inject_size: INJECT_SIZE,
        size: QUEUE_SIZE,
        iov_limit: IOV_LIMIT,
        rma_iov_limit: 1,
        ..*tx
    };
    let rx = info.rx_attr.get_mut()?;
    *rx = RxAttr {
        caps: info.caps & RECEIVE_CAPS,
        msg_order: ORDERS,
        size: QUEUE_SIZE,
        iov_limit: IOV_LIMIT,
        ..*rx
    };
    let ep = info.ep_attr.get_mut()?;
    *ep = EpAttr {
        r#type: FI_EP_RDM,
        protocol: PROTOCOL,
        protocol_version: 1,
        max_msg_size: MESSAGE_SIZE,
        max_order_raw_size: usize::MAX,
        max_order_war_size: usize::MAX,
        max_order_waw_size: usize::MAX,
        mem_tag_format: ONE_BIT_FIELDS,
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..*ep
    };
    let domain = info.domain_attr.get_mut()?;
    *domain = DomainAttr {
        threading: FI_THREAD_SAFE,
        control_progress: FI_PROGRESS_MANUAL,
        data_progress: FI_PROGRESS_MANUAL,
        resource_mgmt: FI_RM_ENABLED,
        // Before 1.5 the field named one of two modes, not a set of restrictions.
        mr_mode: if api < version(1, 5) {
            FI_MR_SCALABLE
        } else {
            0
        },
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u64>(),
        cq_cnt: OBJECTS,
        ep_cnt: OBJECTS,
        tx_ctx_cnt: OBJECTS,
        rx_ctx_cnt: OBJECTS,
        max_ep_tx_ctx: CONTEXTS,
        max_ep_rx_ctx: CONTEXTS,
        max_ep_stx_ctx: OBJECTS,
        max_ep_srx_ctx: OBJECTS,
        cntr_cnt: OBJECTS,
        mr_iov_limit: IOV_LIMIT,
        caps: DOMAIN_CAPS,
        max_err_data: Format::LONGEST,
        mr_cnt: REGIONS,
        ..*domain
    };
    Ok(())
}

/// Fills in the source and the destination. Services are not looked up here, so nothing
/// need listen yet.
fn locate(
    info: &mut Info,
    node: Option<&str>,
    service: Option<&str>,
    flags: u64,
    hints: Option<&Info>,
) -> Result {
    let format = Format::from_code(hints.map_or(FI_FORMAT_UNSPEC, |hints| hints.addr_format))?;
    let (mut source, mut destination) = (None, None);
    if let Some(hints) = hints {
        source = format.decode_sized(hints.src_addr, hints.src_addrlen)?;
        destination = format.decode_sized(hints.dest_addr, hints.dest_addrlen)?;
    }
    if node.is_some() || service.is_some() {
        let given = if flags & FI_SOURCE != 0 {
            &mut source
        } else {
            &mut destination
        };
        *given = Some(Name::parse(node, service, format, flags)?);
    }
    let format = format.narrowed(source.or(destination));
    info.addr_format = format.code();
    let source = source.map_or_else(|| Name::parse(None, None, format, FI_SOURCE), Ok)?;
    let copy = |name| {
        format
            .encode(name)
            .and_then(|bytes| Ok((Buffer::copy_of(&bytes)?, bytes.len())))
    };
    (info.src_addr, info.src_addrlen) = copy(source)?;
    if let Some(destination) = destination {
        (info.dest_addr, info.dest_addrlen) = copy(destination)?;
    }
    Ok(())
}
