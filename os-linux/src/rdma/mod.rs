//! InfiniBand and RoCE on Linux: the `verbs` and `mellanox` devices, and the models of the latter.

mod chassis;
mod discovery;
mod hermon;
mod library;
mod ranking;
#[cfg(test)]
mod tests;
#[doc(hidden)]
pub mod uverbs;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::{env, io};

use tagwire_core::address::RouteKind;
use tagwire_core::datagram::Lossy;
use tagwire_core::device::Device;
use tagwire_core::memory::try_box;
use tagwire_core::rings::Generation;
use tagwire_core::settings::Settings;
use tagwire_core::{Descriptor, Error, ErrorKind, Platform, Result, error};
use tagwire_devices::mellanox::model::{Design, Model};
use tagwire_devices::mellanox::{BLUEFLAME, Mellanox};
use tagwire_devices::rdma::path::Steer;
use tagwire_devices::rdma::settings::{RAILS, SPREAD};
use tagwire_devices::rdma::{Adapter, Connector, DatagramConnector, KernelConnector, Rdma, Tuning};
use tagwire_devices::udp::UdpCarrier;
use tagwire_devices::verbs::Verbs;
use tagwire_os_posix::readiness::Readiness;
use tagwire_os_posix::{errno, interfaces};

#[doc(hidden)]
pub use chassis::Socketed;
pub use discovery::{Choice, Wanted};

use self::discovery::Candidate;
use crate::placement::Placement;
use crate::{Epoll, udp};

/// Opens the `verbs` device.
pub fn open_verbs(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Box<dyn Device>> {
    let (tuning, rails) = (Tuning::new(settings)?, settings.number(&RAILS)?);
    let ports = ranked_ports(settings, Wanted::AnyCard)?;
    let tuning = tuning.within(raise_locked_limit());
    let (place, mut device) = first_to_open(&ports, |port| {
        let adapter = verbs_adapter(&port.choice, &tuning)?;
        let connector = connector(RouteKind::VERBS, Some(port), settings, &platform)?;
        Rdma::new("verbs", adapter, connector, tuning, platform.clone())
    })?;
    if rails > 1 {
        let later = &ports[place + 1..];
        let equals = later.partition_point(|port| port.class() == ports[place].class());
        let add = |port: &Candidate| device.add_rail(verbs_adapter(&port.choice, &tuning)?);
        if let Err(error) = first_to_open(&later[..equals], add) {
            tagwire_core::warn!("{} has no effect: {error}", RAILS.name);
        }
    }
    Ok(try_box(device)?)
}

/// Opens the `mellanox` device, which on Linux drives Hermon.
pub fn open_mellanox(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Box<dyn Device>> {
    let (tuning, blueflame) = (Tuning::new(settings)?, settings.switch(&BLUEFLAME)?);
    let ports = ranked_ports(settings, Wanted::Hermon)?;
    raise_locked_limit();
    if settings.number(&RAILS)? > 1 {
        tagwire_core::warn!("{} has no effect on mellanox; use verbs", RAILS.name);
    }
    let (_, device) = first_to_open(&ports, |port| {
        let node = uverbs::File::open(&port.choice.node)?;
        let kernel = hermon::Hermon::open(node, &port.choice, &tuning, blueflame)?;
        let adapter = Mellanox::new(kernel, &tuning)?.keeping_registrations();
        let connector = connector(RouteKind::MELLANOX, Some(port), settings, &platform)?;
        Rdma::new("mellanox", adapter, connector, tuning, platform.clone())
    })?;
    Ok(try_box(device)?)
}

/// Tries each port in turn, and returns the place of the one that opened.
fn first_to_open<T>(
    ports: &[Candidate],
    mut open: impl FnMut(&Candidate) -> Result<T>,
) -> Result<(usize, T)> {
    let mut reasons = Vec::new();
    for (place, port) in ports.iter().enumerate() {
        let name = format!("{}:{}", port.choice.card, port.choice.port.number);
        match open(port) {
            Ok(opened) => {
                // A container often sees cards that it was not given, which only matters if they are better.
                if port.class() == ports[0].class() {
                    log::info!("opened RDMA port {name}");
                } else {
                    tagwire_core::warn!(
                        "using the lesser RDMA port {name}: {}",
                        reasons.join("; ")
                    );
                }
                return Ok((place, opened));
            }
            Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
            Err(error) => reasons.push(format!("{name}: {error}")),
        }
    }
    // Not `Unsupported`, which stands for hardware that is absent and is passed over in silence.
    Err(match reasons.is_empty() {
        true => error!(System, "no other port is as fast"),
        false => error!(System, "{}", reasons.join("; ")),
    })
}

/// Raises the soft limit on locked memory to the hard one, and returns it.
fn raise_locked_limit() -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a whole structure. A process may always do this.
    unsafe {
        libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit);
        limit.rlim_cur = limit.rlim_max;
        libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit);
    }
    limit.rlim_max
}

/// Opens the `mellanox` driver on a model of a card. Hermon's pairs are connected as on Linux, and
/// the others as on illumos, which is where those cards run.
pub fn open_model(
    generation: Generation,
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Box<dyn Device>> {
    let (tuning, design) = (Tuning::new(settings)?, Design::read(generation, settings)?);
    let chassis = chassis::Socketed::new(design, platform.random()?.max(1))?;
    let adapter = Mellanox::new(Model::new(chassis)?, &tuning)?.keeping_registrations();
    let name = match generation {
        Generation::Tavor => "tavor-model",
        Generation::Arbel => "arbel-model",
        Generation::Hermon => {
            let connector = connector(RouteKind::MELLANOX, None, settings, &platform)?;
            return Ok(try_box(Rdma::new(
                "hermon-model",
                adapter,
                connector,
                tuning,
                platform,
            )?)?);
        }
    };
    let device = Rdma::new(name, adapter, KernelConnector::default(), tuning, platform)?;
    Ok(try_box(device)?)
}

/// The best port that the settings allow. This reads a few files, and loads and opens nothing.
pub fn choose(settings: &Settings, wanted: Wanted) -> Result<Choice> {
    Ok(ranked_ports(settings, wanted)?.swap_remove(0).choice)
}

fn ranked_ports(settings: &Settings, wanted: Wanted) -> Result<Vec<Candidate>> {
    static OPENED: AtomicU32 = AtomicU32::new(0);
    // libibverbs looks where this variable says, so we must too.
    let sysfs = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    let mut ports = discovery::find(&sysfs.join("class"), settings, wanted)?;
    let placement = settings
        .switch(&SPREAD)?
        .then(|| Placement::current(&OPENED));
    ranking::rank(&mut ports, placement);
    Ok(ports)
}

/// Opens a port through libibverbs.
pub fn verbs_adapter(choice: &Choice, tuning: &Tuning) -> Result<Verbs> {
    Verbs::open(library::load()?, &choice.card, choice.port, tuning)
}

/// Connects pairs over UDP. A model has no `port`.
fn connector<A: Adapter + Steer>(
    kind: RouteKind,
    port: Option<&Candidate>,
    settings: &Settings,
    platform: &Arc<dyn Platform>,
) -> Result<impl Connector<A> + use<A>> {
    let network = interfaces::network(settings)?;
    let carrier = UdpCarrier::new(udp::bind(&network, settings)?, network, kind, settings)?;
    let carrier = Lossy::new(carrier, settings, platform.random()?)?;
    let watch = try_box(Epoll::new()?)?;
    let connector = DatagramConnector::new(carrier, watch, settings, platform.clone())?;
    let (partition, class) = port.map_or((0, 0), |port| (port.partition, port.traffic_class));
    Ok(connector.on_port(partition, class))
}

/// Rings and buffers are pinned, so a card's lack of memory is mostly the limit on that.
fn explain(what: &str, cause: io::Error) -> Error {
    if cause.raw_os_error() != Some(libc::ENOMEM) {
        return errno::explain(what, cause);
    }
    let advice = "raise the limit on locked memory (ulimit -l)";
    Error::format(
        ErrorKind::Exhausted,
        format_args!("cannot {what}: {cause}; {advice}"),
    )
}

fn unblock(descriptor: Descriptor) -> Result<()> {
    // SAFETY: this changes only a flag of the descriptor.
    let result = errno::check(unsafe { libc::fcntl(descriptor, libc::F_SETFL, libc::O_NONBLOCK) });
    result
        .map(drop)
        .map_err(|cause| explain("make a card's events nonblocking", cause))
}
