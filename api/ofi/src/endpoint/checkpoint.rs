//! The commands of `fi_ext_tagwire.h`.

use super::state::Endpoint;
use crate::abi::*;
use crate::locks::lock;
use crate::name::Name;

const PAUSE: c_int = 0x7477_0001;
const RESTART: c_int = PAUSE + 1;
const MOVED: c_int = PAUSE + 2;
const RESUME: c_int = PAUSE + 3;

#[derive(Clone, Copy)]
#[repr(C)]
struct Restart {
    save: Option<extern "C" fn(Context)>,
    context: Context,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Moved {
    peer: FiAddr,
    name: Buffer,
    name_len: usize,
}

pub fn control(endpoint: &Endpoint, command: c_int, argument: Buffer) -> Result {
    match command {
        PAUSE => endpoint.with_port(|port, _| {
            port.engine.pause();
            port.engine.progress();
            port.engine
                .is_paused()
                .then_some(())
                .ok_or(Errno(FI_EAGAIN))
        }),
        RESTART => restart(endpoint, argument.cast().read()?),
        MOVED => follow(endpoint, argument.cast().read()?),
        RESUME => endpoint.with_port(|port, _| {
            port.engine.resume();
            Ok(())
        }),
        _ => Err(Errno(FI_ENOSYS)),
    }
}

fn restart(endpoint: &Endpoint, Restart { save, context }: Restart) -> Result {
    let mut setup = lock(&endpoint.setup);
    let owner = setup.owner.clone().ok_or(Errno(FI_EOPBADSTATE))?;
    if owner.has_service() {
        return Err(refuse!(
            FI_ENOSYS,
            "an endpoint with a service cannot restart"
        ));
    }
    endpoint.with_port(|port, _| {
        if !port.engine.is_paused() {
            return Err(refuse!(
                FI_EOPBADSTATE,
                "an endpoint restarts only once it is paused"
            ));
        }
        Ok(port.engine.restart(|| {
            save.inspect(|save| save(context));
            endpoint.domain.choices.options().open_devices()
        })?)
    })?;
    setup.name = Some(owner.newest_name());
    Ok(())
}

fn follow(endpoint: &Endpoint, moved: Moved) -> Result {
    let name = (endpoint.domain.format).decode_sized(moved.name, moved.name_len)?;
    endpoint.with_port(|port, _| {
        let (peer, _) = port.peers.destination(&mut port.engine, moved.peer)?;
        match name {
            Some(Name::Endpoint(address))
                if port.engine.peer_address(peer)?.id() == address.id() =>
            {
                Ok(port.engine.add_peer(&address).map(drop)?)
            }
            _ => Err(refuse!(FI_EINVAL, "that is the name of another endpoint")),
        }
    })
}
