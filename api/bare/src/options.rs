//! How an endpoint is opened.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt::{self, Write};

use tagwire_core::device::Device;
use tagwire_core::memory::{Span, try_arc, try_box};
use tagwire_core::settings::{Setting, Settings};
use tagwire_core::{Config, Devices, Domain, Error, JobKey, Platform, Result, datagram, error};
use tagwire_devices::ivshmem::{self, Ivshmem, Region};
use tagwire_devices::loopback::Loopback;
use tagwire_devices::{ip, shm, udp, virtio};
use virtio_drivers::transport::Transport;
use virtio_drivers::transport::pci::bus::ConfigurationAccess;

use crate::machine::started;
use crate::{Dma, Endpoint, Engine, Heap, Pci};

const PREFIX: &str = "TAGWIRE_";

static SETTINGS: &[&[&Setting]] = &[
    tagwire_core::SETTINGS,
    &[&shm::MEMORY, &shm::RING],
    ivshmem::SETTINGS,
    virtio::SETTINGS,
    &[&ip::PORTS, &udp::MAX_PACKET],
    datagram::SETTINGS,
];

type OpenCard = Box<dyn FnOnce(&Settings, Arc<dyn Platform>) -> Result<Box<dyn Device>>>;

/// Choices for an [`Endpoint`]. A mistake in any of them is reported by [`open`](Self::open).
///
/// A peer is reached over ivshmem if it has a seat in the region, and else over virtio-net. The
/// code of a device that an image never names is not linked.
#[derive(Default)]
#[must_use]
pub struct Options {
    config: Config,
    region: Option<Span>,
    card: Option<OpenCard>,
    mistake: Option<Error>,
}

impl Options {
    /// Options with no device but the one from an endpoint to itself.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the value of a setting. The name may leave out `TAGWIRE_`, and its letter case does
    /// not matter. An empty value chooses the default.
    pub fn set(self, name: &str, value: impl fmt::Display) -> Self {
        self.attempt(|options| options.choose(name, &value))
    }

    /// Chooses the settings among the words of a command line: those like `TAGWIRE_NAME=VALUE`.
    pub fn command_line(self, line: &str) -> Self {
        let words = line.split_ascii_whitespace();
        let settings = words.filter_map(|word| word.strip_prefix(PREFIX));
        settings.fold(self, |options, word| match word.split_once('=') {
            Some((name, value)) => options.set(name, value),
            None => options.attempt(|_| Err(error!(Invalid, "{PREFIX}{word} lacks `=VALUE`"))),
        })
    }

    /// Chooses the job key.
    pub fn job_key(mut self, key: JobKey) -> Self {
        self.config.job_key = Some(key);
        self
    }

    /// Shares memory regions with the other endpoints of `domain`.
    pub fn domain(mut self, domain: Domain) -> Self {
        self.config.domain = Some(domain);
        self
    }

    /// Uses the bus's ivshmem card and its virtio-net card. It is an error if it has neither.
    pub fn pci<A: ConfigurationAccess>(self, pci: &mut Pci<A>) -> Self {
        self.pci_ivshmem(pci)
            .attempt(|options| match (pci.virtio_net()?, options.region) {
                (Some(transport), _) => options.use_card(transport),
                (None, Some(_)) => Ok(()),
                (None, None) => Err(error!(
                    Unsupported,
                    "PCI bus 0 has neither an ivshmem card nor a free virtio-net card"
                )),
            })
    }

    /// Uses the bus's ivshmem card alone, if it has one.
    pub fn pci_ivshmem<A: ConfigurationAccess>(self, pci: &mut Pci<A>) -> Self {
        self.attempt(|options| {
            if let Some((start, len)) = pci.ivshmem()? {
                let start = start.as_ptr();
                options.region = Some(Span { start, len });
            }
            Ok(())
        })
    }

    /// Uses an ivshmem region that the image has found by itself.
    ///
    /// # Safety
    /// These bytes stay readable and writable, and the image uses them for nothing else.
    pub unsafe fn ivshmem(mut self, start: *mut u8, len: usize) -> Self {
        self.region = Some(Span { start, len });
        self
    }

    /// Uses a virtio-net card that the image has found by itself. It needs the setting
    /// `TAGWIRE_VIRTIO_ADDRESS`.
    pub fn virtio_net(self, transport: impl Transport + Send + 'static) -> Self {
        self.attempt(|options| options.use_card(transport))
    }

    /// Opens an endpoint.
    pub fn open(mut self) -> Result<Endpoint> {
        let (platform, devices) = self.open_parts()?;
        Endpoint::new(&self.config, platform, devices)
    }

    /// Like [`open`](Self::open), but gives the bare engine, for bindings to other languages.
    pub fn open_engine(mut self) -> Result<Engine> {
        let (platform, devices) = self.open_parts()?;
        Engine::new(&self.config, platform, devices)
    }

    fn attempt(mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        if self.mistake.is_none() {
            self.mistake = step(&mut self).err();
        }
        self
    }

    fn choose(&mut self, name: &str, value: &dyn fmt::Display) -> Result<()> {
        let is = |known: &str| {
            [known, &known[PREFIX.len()..]].map(|it| it.eq_ignore_ascii_case(name.trim()))
                != [false; 2]
        };
        let mut text = heapless::String::<128>::new();
        write!(text, "{value}").map_err(|_| error!(Invalid, "the value of {name} is too long"))?;
        if is("TAGWIRE_JOB_KEY") {
            self.config.job_key = (!text.is_empty()).then(|| text.parse()).transpose()?;
            return Ok(());
        }
        let setting = SETTINGS.iter().copied().flatten().find(|it| is(it.name));
        let setting =
            setting.ok_or_else(|| error!(Invalid, "{name} is not a setting without an OS"))?;
        self.config.settings.try_set(setting.name, &text)?;
        self.config.settings.check(setting)
    }

    fn use_card(&mut self, transport: impl Transport + Send + 'static) -> Result<()> {
        let open = move |settings: &Settings, platform| -> Result<Box<dyn Device>> {
            let device = virtio::open::<Dma, _>(transport, settings, platform)?;
            Ok(try_box(device)?)
        };
        self.card = Some(try_box(open)?);
        Ok(())
    }

    fn open_parts(&mut self) -> Result<(Arc<dyn Platform>, Devices<Ivshmem>)> {
        let machine = started()?;
        self.mistake.take().map_or(Ok(()), Err)?;
        // The defaults would let waiting messages take more than a small machine has.
        for budget in [&tagwire_core::UNEXPECTED_BUDGET, &tagwire_core::SEND_BUDGET] {
            if self.config.settings.chosen(budget).is_none() {
                let fitting = (Heap::usage().size / 4).min(self.config.settings.size(budget)?);
                self.choose(budget.name, &fitting)?;
            }
        }
        let (settings, platform) = (&self.config.settings, try_arc(machine)?);
        let mut devices = Devices::default();
        devices.push(try_box(Loopback::new())?)?;
        if let Some(span) = self.region {
            let region = try_box(Fixed(span))?;
            devices.push_primary(ivshmem::open(region, settings, platform.clone())?)?;
        }
        if let Some(open) = self.card.take() {
            devices.push(open(settings, platform.clone())?)?;
        }
        Ok((platform, devices))
    }
}

struct Fixed(Span);

// SAFETY: it is a card's memory, or what was promised to `Options::ivshmem`.
unsafe impl Region for Fixed {
    fn span(&self) -> Span {
        self.0
    }
}
