//! InfiniBand and RoCE on Linux: the `verbs` and `mellanox` devices, and the models of the latter.

mod chassis;
mod discovery;
mod hermon;
mod library;
#[doc(hidden)]
pub mod uverbs;

use std::io;
use std::path::Path;
use std::sync::Arc;

use tagwire_core::address::RouteKind;
use tagwire_core::datagram::Lossy;
use tagwire_core::device::Device;
use tagwire_core::memory::try_box;
use tagwire_core::rings::Generation;
use tagwire_core::settings::Settings;
use tagwire_core::{Descriptor, Error, ErrorKind, Platform, Result};
use tagwire_devices::mellanox::model::{Design, Model};
use tagwire_devices::mellanox::{BLUEFLAME, Mellanox};
use tagwire_devices::rdma::path::Steer;
use tagwire_devices::rdma::{Adapter, DatagramConnector, KernelConnector, Rdma, Tuning};
use tagwire_devices::udp::UdpCarrier;
use tagwire_devices::verbs::Verbs;
use tagwire_os_posix::readiness::Readiness;
use tagwire_os_posix::{errno, interfaces};

#[doc(hidden)]
pub use chassis::Socketed;
pub use discovery::{Choice, Wanted};

use crate::{Epoll, udp};

const SYSFS: &str = "/sys/class";

/// Opens the `verbs` device.
pub fn open_verbs(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Box<dyn Device>> {
    let tuning = Tuning::new(settings)?;
    let adapter = verbs_adapter(&choose(settings, Wanted::AnyCard)?, &tuning)?;
    with_datagrams(
        "verbs",
        RouteKind::VERBS,
        adapter,
        tuning,
        settings,
        platform,
    )
}

/// Opens the `mellanox` device, which on Linux drives Hermon.
pub fn open_mellanox(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Box<dyn Device>> {
    let (tuning, blueflame) = (Tuning::new(settings)?, settings.switch(&BLUEFLAME)?);
    let choice = choose(settings, Wanted::Hermon)?;
    let kernel = hermon::Hermon::open(
        uverbs::File::open(&choice.node)?,
        &choice,
        &tuning,
        blueflame,
    )?;
    let adapter = Mellanox::new(kernel, &tuning)?;
    with_datagrams(
        "mellanox",
        RouteKind::MELLANOX,
        adapter,
        tuning,
        settings,
        platform,
    )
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
    let adapter = Mellanox::new(Model::new(chassis)?, &tuning)?;
    let name = match generation {
        Generation::Tavor => "tavor-model",
        Generation::Arbel => "arbel-model",
        Generation::Hermon => {
            let kind = RouteKind::MELLANOX;
            return with_datagrams("hermon-model", kind, adapter, tuning, settings, platform);
        }
    };
    let device = Rdma::new(name, adapter, KernelConnector::default(), tuning, platform)?;
    Ok(try_box(device)?)
}

/// The port that the settings choose. This reads a few files, and loads and opens nothing.
pub fn choose(settings: &Settings, wanted: Wanted) -> Result<Choice> {
    discovery::choose(Path::new(SYSFS), settings, wanted)
}

/// Opens a port through libibverbs.
pub fn verbs_adapter(choice: &Choice, tuning: &Tuning) -> Result<Verbs> {
    Verbs::open(library::load()?, &choice.card, choice.port, tuning)
}

fn with_datagrams<A: Adapter + Steer + 'static>(
    name: &'static str,
    kind: RouteKind,
    adapter: A,
    tuning: Tuning,
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Box<dyn Device>> {
    let network = interfaces::network(settings)?;
    let carrier = UdpCarrier::new(udp::bind(&network, settings)?, network, kind, settings)?;
    let carrier = Lossy::new(carrier, settings, platform.random()?)?;
    let watch = try_box(Epoll::new()?)?;
    let connector = DatagramConnector::new(carrier, watch, settings, platform.clone())?;
    Ok(try_box(Rdma::new(
        name, adapter, connector, tuning, platform,
    )?)?)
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
