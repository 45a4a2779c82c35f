//! The `xdp` device on Linux: its AF_XDP sockets, the program that feeds them, and the look-up of
//! routes and neighbours.

mod attachment;
mod bpf;
mod privilege;
mod program;
mod routing;
mod xsk;

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use tagwire_core::device::Device;
use tagwire_core::memory::{try_box, try_push};
use tagwire_core::settings::Settings;
use tagwire_core::{Descriptor, Platform, Result, error};
use tagwire_devices::ethernet::Way;
use tagwire_devices::ip::Network;
use tagwire_devices::udp::{self, Socket};
use tagwire_devices::xdp::{self, Kernel, LONGEST_FRAME, Receiver, Transmitter, XdpSocket};
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::interfaces;
use tagwire_os_posix::readiness::{Interest, Readiness};

use crate::Epoll;
use crate::udp::Sockets;
use attachment::{Attachment, taken};
use bpf::{Counter, Mode, Program, SocketMap};
use program::Filter;
use routing::{Card, Routing};
use xsk::Xsk;

const ETHERNET_HEADER: usize = 14;

/// Opens the `xdp` device, or says why not and opens `udp`.
pub fn open(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Box<dyn Device>> {
    let (plan, network) = (Plan::read(settings)?, interfaces::network(settings)?);
    let socket = crate::udp::bind(&network, settings)?;
    Ok(match Bypass::open(&plan, &network, &socket) {
        Ok((bypass, receivers, transmitter)) => {
            let socket = XdpSocket::new(socket, bypass, receivers, transmitter);
            try_box(udp::open(socket, network, settings, platform)?)?
        }
        Err(error) => {
            tagwire_core::warn!("xdp goes on as udp: {error}");
            try_box(udp::open(socket, network, settings, platform)?)?
        }
    })
}

/// Says why [`open`] would give `udp`. It only asks: attaching a program resets many cards, and
/// would take the interface from a job that is starting.
pub fn check(settings: &Settings) -> Result<()> {
    Plan::read(settings)?;
    survey(&interfaces::network(settings)?).map(drop)
}

/// Finds the card of our first address, unless something plainly keeps us from using it.
fn survey(network: &Network) -> Result<Routing> {
    privilege::check()?;
    let routing = Routing::open(network)?;
    let Card { name, .. } = &routing.card;
    if !routing.card.is_ethernet {
        let advice = "name one that is first in TAGWIRE_INTERFACES";
        return Err(error!(
            Unsupported,
            "{name} is not an Ethernet interface; {advice}"
        ));
    }
    match routing.card.has_program {
        true => Err(taken(&routing.card)),
        false => Ok(routing),
    }
}

/// What the settings ask for.
struct Plan {
    mode: Option<Mode>,
    queues: u32,
    frames: u32,
    busy_poll: bool,
}

impl Plan {
    fn read(settings: &Settings) -> Result<Self> {
        let text = settings.text(&xdp::MODE);
        let mode = match text.to_ascii_lowercase().as_str() {
            "auto" => None,
            "driver" => Some(Mode::Driver),
            "generic" => Some(Mode::Generic),
            _ => return Err(xdp::MODE.reject(text)),
        };
        Ok(Self {
            mode,
            queues: settings.number(&xdp::QUEUES)? as u32,
            frames: settings.number(&xdp::FRAMES)?.next_power_of_two() as u32,
            busy_poll: settings.switch(&xdp::BUSY_POLL)?,
        })
    }
}

/// All that the kernel holds for one device. It ends with these descriptors, however the process does.
struct Bypass {
    /// It comes first, so that the program stops steering packets before their sockets close.
    attachment: Attachment,
    _map: SocketMap,
    readiness: Epoll,
    /// One for each queue, and never empty. The first also sends.
    sockets: Vec<Xsk>,
    is_watching: bool,
    is_busy_polled: bool,
    passed: Counter,
    routing: Routing,
}

impl Bypass {
    fn open(
        plan: &Plan,
        network: &Network,
        socket: &Sockets,
    ) -> Result<(Self, Vec<Receiver>, Transmitter)> {
        let routing = survey(network)?;
        let card = &routing.card;
        let mut readiness = Epoll::new()?;
        if let Some(descriptor) = socket.descriptor() {
            readiness.add(descriptor, 0, Interest::READ)?;
        }
        // All that can fail without disturbing the card comes before the program is attached.
        // SAFETY: each socket is kept in the bypass, or dropped together with its halves.
        let (first, receiver, transmitter) = unsafe { Xsk::open_for_both(plan.frames)? };
        let map = SocketMap::new(plan.queues).or_explain("make a BPF map")?;
        let passed = Counter::new().or_explain("make a BPF map")?;
        let has_jumbo_frames = card.mtu + ETHERNET_HEADER > LONGEST_FRAME;
        let filter = Filter {
            addresses: &routing.addresses,
            port: socket.port(),
            only_marked: has_jumbo_frames,
        };
        let program = Program::load(&filter.assemble(&map, &passed))
            .or_explain("load an XDP program, which needs Linux 5.18")?;
        let attachment = Attachment::new(program, card, plan.mode)?;
        let mode = attachment.mode;

        // Without a copy, the card would put all that it receives in our frames, jumbo ones too.
        // A rank that stopped reading would then cut off the queue's other traffic, so it is asked for.
        let must_copy = plan.mode != Some(Mode::Driver) || has_jumbo_frames;
        let is_busy_polled = mode == Mode::Driver && plan.busy_poll;
        let (mut sockets, mut receivers) = (Vec::new(), Vec::new());
        let mut hold = |queue: u32, socket: Xsk, receiver: Receiver| -> Result<()> {
            let what = format_args!("bind an AF_XDP socket to queue {queue} of {}", card.name);
            match socket.bind(card.index, queue, must_copy) {
                Err(cause) if cause.raw_os_error() == Some(libc::EBUSY) => Err(error!(
                    Busy,
                    "queue {queue} of {} already has an AF_XDP socket, perhaps that of another \
                     rank on this host",
                    card.name
                )),
                bound => bound.or_explain(what),
            }?;
            if is_busy_polled {
                socket.prefer_busy_polling();
            }
            receivers.try_reserve(1)?;
            (map.insert(queue, &socket)).or_explain("add an AF_XDP socket to its map")?;
            try_push(&mut sockets, socket).map(|()| receivers.push(receiver))
        };
        hold(0, first, receiver)?;
        for queue in 1..plan.queues.min(card.queues) {
            // SAFETY: as above.
            let opened = unsafe { Xsk::open(plan.frames) };
            if let Err(error) = opened.and_then(|(socket, receiver)| hold(queue, socket, receiver))
            {
                // Cards use fewer queues than they have room for.
                log::debug!("xdp holds no more queues: {error}");
                break;
            }
        }
        let copying = if sockets[0].is_zero_copy() {
            "zero-copy"
        } else {
            "copy"
        };
        let (name, count) = (&card.name, sockets.len());
        log::info!("xdp holds {count} queues of {name}, in {mode} and {copying} mode");
        let bypass = Self {
            attachment,
            _map: map,
            readiness,
            sockets,
            is_watching: false,
            is_busy_polled,
            passed,
            routing,
        };
        Ok((bypass, receivers, transmitter))
    }
}

impl Kernel for Bypass {
    fn way_to(&mut self, host: IpAddr) -> Option<Way> {
        self.routing.way_to(host)
    }

    #[inline]
    fn passed(&self) -> u32 {
        self.passed.get()
    }

    fn steer(&mut self, is_wanted: bool) -> bool {
        self.attachment.steer(is_wanted)
    }

    #[inline]
    fn is_busy_polled(&self) -> bool {
        self.is_busy_polled
    }

    #[inline]
    fn wake_transmitter(&mut self) -> bool {
        self.sockets[0].wake_transmitter()
    }

    #[inline]
    fn wake_receiver(&mut self, queue: usize) {
        self.sockets[queue].wake_receiver();
    }

    fn watch(&mut self, is_wanted: bool) -> bool {
        if is_wanted != self.is_watching {
            let (readiness, all) = (&mut self.readiness, self.sockets.iter().map(Xsk::as_raw_fd));
            let add = |socket| readiness.add(socket, 0, Interest::READ).is_ok();
            self.is_watching = is_wanted && all.clone().all(add);
            if !self.is_watching {
                all.for_each(|socket| readiness.remove(socket));
            }
        }
        self.is_watching
    }

    fn descriptor(&self) -> Option<Descriptor> {
        self.readiness.descriptor()
    }
}
