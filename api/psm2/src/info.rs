//! What programs ask about cards and connections.

use std::ffi::{c_uint, c_void};

use tagwire::raw::MAX_INJECT;

use crate::abi::*;
use crate::epaddr::Way;
use crate::error::{Outcome, array, call, given};
use crate::library::initialized;
use crate::units::units;

/// How many arguments each query takes.
const ARGUMENTS: [usize; PSM2_INFO_QUERY_LAST as usize] = [0, 0, 1, 2, 1, 1, 2, 3, 3, 2, 2, 1, 0];
/// Every Omni-Path card that the hfi1 device drives has this rate, in Gb/s.
const HFI1_RATE: u32 = 100;

enum Answer {
    Number(u32),
    /// And the room for it.
    Text(&'static str, usize),
}

/// `None` if an argument names nothing.
///
/// # Safety
/// The arguments are those that the query takes.
unsafe fn answer(query: c_uint, arguments: &[QueryArgument]) -> Outcome<Option<Answer>> {
    // SAFETY: the caller's promise. `unit`, `port` and `mstq` are alike.
    let (word, length) = unsafe {
        (
            |at: usize| arguments[at].unit,
            |at: usize| arguments[at].length,
        )
    };
    let unit = || units().into_iter().nth(word(0) as usize);
    let is_active = || unit().is_some_and(|unit| unit.is_active);
    let number = match query {
        PSM2_INFO_QUERY_NUM_UNITS => Some(units().len() as u32),
        PSM2_INFO_QUERY_NUM_PORTS => Some(1),
        PSM2_INFO_QUERY_UNIT_STATUS => Some(is_active().into()),
        PSM2_INFO_QUERY_UNIT_PORT_STATUS => Some((is_active() && word(1) == 1).into()),
        PSM2_INFO_QUERY_NUM_FREE_CONTEXTS => unit().map(|unit| unit.free_contexts),
        PSM2_INFO_QUERY_NUM_CONTEXTS => unit().map(|unit| unit.contexts),
        PSM2_INFO_QUERY_FEATURE_MASK => Some(0),
        PSM2_INFO_QUERY_NETWORK_TYPE => return Ok(Some(Answer::Text("tagwire", length(0)))),
        _ => {
            // SAFETY: the caller's promise.
            let (mq, address) = unsafe { (arguments[0].mq, arguments[1].epaddr) };
            let (endpoint, address) = (given(mq, "mq")?, given(address, "the address")?);
            let peer = address.peer_of(endpoint)?;
            let (device, eager) = endpoint.with(|open| {
                let eager = open.peers.eager_limit(address.way).min(u32::MAX as usize);
                Ok((open.engine.device_of(peer), eager as u32))
            })?;
            let is_card = device == Some("hfi1");
            match query {
                PSM2_INFO_QUERY_CONFIG => Some(configuration(address.way, is_card)),
                PSM2_INFO_QUERY_THRESH => threshold(word(2), eager),
                PSM2_INFO_QUERY_MTU => Some(MAX_INJECT as u32),
                PSM2_INFO_QUERY_LINK_SPEED => Some(if is_card { HFI1_RATE } else { 0 }),
                _ => return Ok(device.map(|name| Answer::Text(name, length(2)))),
            }
        }
    };
    Ok(number.map(Answer::Number))
}

fn configuration(way: Way, is_card: bool) -> u32 {
    match way {
        Way::Itself => PSM2_INFO_QUERY_CONFIG_SELF,
        Way::Shm => PSM2_INFO_QUERY_CONFIG_AMSH,
        Way::Network if is_card => PSM2_INFO_QUERY_CONFIG_IPS | PSM2_INFO_QUERY_CONFIG_PIO,
        Way::Network => PSM2_INFO_QUERY_CONFIG_IPS,
    }
}

fn threshold(which: c_uint, eager: u32) -> Option<u32> {
    match which {
        // No size is sent by DMA.
        PSM2_INFO_QUERY_THRESH_IPS_PIO_DMA => Some(u32::MAX),
        PSM2_INFO_QUERY_THRESH_IPS_TINY..=PSM2_INFO_QUERY_THRESH_IPS_DMA_FRAG_SIZE => {
            Some(eager.min(MAX_INJECT as u32))
        }
        PSM2_INFO_QUERY_THRESH_IPS_RNDV..=PSM2_INFO_QUERY_THRESH_SELF_END => Some(eager),
        _ => None,
    }
}

/// Answers a question about the units or a connection.
///
/// # Safety
/// `arguments` has `count` items of the kinds that the query takes, and `out` has room for the
/// answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_info_query(
    query: c_uint,
    out: *mut c_void,
    count: usize,
    arguments: *const QueryArgument,
) -> Code {
    call(None, || {
        match ARGUMENTS.get(query as usize) {
            None => return Ok(PSM2_IQ_INVALID_QUERY),
            Some(expected) if *expected != count || out.is_null() => return Ok(PSM2_PARAM_ERR),
            Some(_) => {}
        }
        // SAFETY: the caller's promise.
        unsafe {
            match answer(query, array(arguments, count, "args")?)? {
                Some(Answer::Number(number)) => out.cast::<u32>().write_unaligned(number),
                Some(Answer::Text(text, room)) if text.len() < room => {
                    out.copy_from(text.as_ptr().cast(), text.len());
                    out.cast::<u8>().add(text.len()).write(0);
                }
                _ => return Ok(PSM2_PARAM_ERR),
            }
        }
        Ok(PSM2_OK)
    })
}

/// How many Omni-Path cards there are, or 1 if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_ep_num_devunits(count: Out<u32>) -> Code {
    call(None, || {
        drop(initialized()?);
        given(count, "the count")?.write(units().len() as u32);
        Ok(PSM2_OK)
    })
}
