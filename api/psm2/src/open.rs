//! Opening and listing endpoints.

use std::ffi::{c_char, c_int};
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{env, thread};

use tagwire::raw::{Engine, affinity};
use tagwire::{ErrorKind, JobKey, catalog};

use crate::abi::*;
use crate::endpoint::closed;
use crate::epaddr::Way;
use crate::error::{Failure, Outcome, call, code_of, given, invalid, tell};
use crate::library::{enlist, initialized};
use crate::settings::{self, Choices, DEFAULTS};
use crate::{Endpoint, epid};

/// How often to try for a card.
const RETRY: Duration = Duration::from_millis(100);

/// The options that choose nothing.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_ep_open_opts_get_defaults(options: Out<OpenOptions>) -> Code {
    call(None, || {
        drop(initialized()?);
        given(options, "opts")?.write(DEFAULTS);
        Ok(PSM2_OK)
    })
}

/// Opens an endpoint, of which a process may have any number.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_ep_open(
    key: Option<&Uuid>,
    options: Option<&OpenOptions>,
    ep: Out<Ep>,
    id: Out<u64>,
) -> Code {
    call(None, || {
        drop(initialized()?);
        let (key, ep, id) = (
            *given(key, "the job key")?,
            given(ep, "ep")?,
            given(id, "epid")?,
        );
        let variable = |name: &str| Some(env::var_os(name)?.to_string_lossy().into());
        let choices = settings::choose(options.unwrap_or(&DEFAULTS), &variable)?;
        static WARNING: Once = Once::new();
        if !choices.without_effect.is_empty() {
            let names = choices.without_effect.join(", ");
            WARNING.call_once(|| tell(format_args!("warning: no effect here: {names}")));
        }
        let options = (choices.options.clone().job_key(JobKey(key))).choose_id(epid::choose);
        let open = || {
            let engine = options.open_engine()?;
            check_devices(&engine, &choices).map(|()| engine)
        };
        let engine = await_card(choices.open_timeout, open).map_err(cannot_open)?;
        let needs_route = |name: &&str| Way::of(name) == Way::Network && *name != "ivshmem";
        let network = engine.devices().find(needs_route);
        if let Some(device) = network.filter(|_| !epid::has_route(engine.address().id())) {
            tell(format_args!(
                "warning: other hosts cannot connect over {device}: an endpoint id has room only \
                 for a LID or an IPv4 address (see TAGWIRE_INTERFACES)"
            ));
        }
        if let Some(turn) = choices.cpu_turn {
            pin(turn)?;
        }
        let endpoint = Endpoint::new(engine, key, &choices)?;
        enlist(endpoint, choices.receive_thread).inspect_err(|_| endpoint.free())?;
        ep.write(Some(endpoint));
        id.write(endpoint.id);
        Ok(PSM2_OK)
    })
}

/// Tries again, for so long, while the card is absent, down or out of contexts.
fn await_card<T>(
    timeout: Duration,
    mut open: impl FnMut() -> tagwire::Result<T>,
) -> tagwire::Result<T> {
    use ErrorKind::{Exhausted, Unreachable, Unsupported};
    let start = Instant::now();
    loop {
        let (opened, left) = (open(), timeout.saturating_sub(start.elapsed()));
        match opened.as_ref().map_err(tagwire::Error::kind) {
            Err(Unsupported | Unreachable | Exhausted) if !left.is_zero() => {
                thread::sleep(left.min(RETRY))
            }
            _ => return opened,
        }
    }
}

/// The engine skips a device that it cannot open. Here that fails the call, as the endpoint would
/// otherwise find out only when another host proves unreachable.
fn check_devices(engine: &Engine, choices: &Choices) -> tagwire::Result<()> {
    // A model's device has the name of the card that it stands for.
    let networks = engine
        .devices()
        .filter(|name| Way::of(name) == Way::Network);
    if networks.count() >= choices.required.len() {
        return Ok(());
    }
    let settings = choices.options.settings()?;
    let mut required = choices
        .required
        .iter()
        .filter_map(|name| catalog::device(name));
    required.try_for_each(|device| device.probe(&settings))?;
    let names = choices.required.join(", ");
    Err(tagwire::raw::error!(
        System,
        "not all of {names} could be opened"
    ))
}

fn cannot_open(error: tagwire::Error) -> Box<Failure> {
    let code = match error.kind() {
        ErrorKind::Unsupported => PSM2_EP_NO_DEVICE,
        ErrorKind::Unreachable => PSM2_EP_NO_NETWORK,
        ErrorKind::Exhausted => PSM2_EP_NO_PORTS_AVAIL,
        kind @ (ErrorKind::Invalid | ErrorKind::OutOfMemory) => code_of(kind),
        _ => PSM2_EP_DEVICE_FAILURE,
    };
    Failure::news(code, format_args!("cannot open an endpoint: {error}"))
}

fn pin(turn: usize) -> Outcome<()> {
    let pinned = affinity::allowed_cpus().and_then(|cpus| {
        let cpu = cpus.get(turn % cpus.len().max(1));
        affinity::pin_this_thread(cpu.copied().as_slice())
    });
    pinned.map_err(|cause| Failure::news(PSM2_NO_AFFINITY, format!("cannot pin a thread: {cause}")))
}

/// Describes the open endpoints, oldest first.
///
/// # Safety
/// `infos` has room for `count` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_ep_query(
    count: Option<&mut c_int>,
    infos: *mut EndpointInfo,
) -> Code {
    call(None, || {
        let (library, count) = (initialized()?, given(count, "the count")?);
        if *count < 1 || infos.is_null() {
            return Err(invalid("psm2_ep_query needs room for an endpoint"));
        }
        if library.endpoints.is_empty() {
            return Err(closed());
        }
        let listed = library.endpoints.iter().take(*count as usize);
        *count = listed.len() as c_int;
        for (at, endpoint) in listed.enumerate() {
            let mut text = [0; 64];
            let key = uuid::Uuid::from_bytes(endpoint.key);
            key.hyphenated().encode_lower(&mut text);
            let info = EndpointInfo {
                ep: Some(endpoint),
                epid: endpoint.id,
                uuid: endpoint.key,
                jkey: 0,
                uuid_str: text.map(|byte| byte as c_char),
            };
            // SAFETY: the caller's promise.
            unsafe { infos.add(at).write(info) };
        }
        Ok(PSM2_OK)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_card_is_awaited_until_the_timeout_and_a_bad_setting_is_not() {
        let outcome = |seconds, first: ErrorKind| {
            let mut results = [Err(first.into()), Ok(())].into_iter();
            await_card(Duration::from_secs(seconds), || results.next().unwrap()).is_ok()
        };
        assert!(outcome(600, ErrorKind::Exhausted));
        assert!(!outcome(0, ErrorKind::Exhausted) && !outcome(600, ErrorKind::Invalid));
    }
}
