//! The program's hold on the interface.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use tagwire_core::{Error, Result, error};
use tagwire_os_posix::errno::explain;

use super::bpf::{Mode, Program};
use super::routing::Card;

/// How long to wait if another program has come while ours was detached.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Attachment {
    link: Option<OwnedFd>,
    program: Program,
    interface: u32,
    pub mode: Mode,
    refused_at: Option<Instant>,
}

impl Attachment {
    /// Attaches `program` in `mode`, or else in the best that `card` has.
    pub fn new(program: Program, card: &Card, mode: Option<Mode>) -> Result<Self> {
        let attach = |mode| program.attach(card.index, mode).map(|link| (link, mode));
        let attached = match mode {
            Some(mode) => attach(mode),
            None if card.is_veth => attach(Mode::Generic),
            None => attach(Mode::Driver).or_else(|_| attach(Mode::Generic)),
        };
        let (link, mode) = attached.map_err(|cause| match is_taken(&cause) {
            true => taken(card),
            false => explain(
                format_args!("attach an XDP program to {}", card.name),
                cause,
            ),
        })?;
        Ok(Self {
            link: Some(link),
            program,
            interface: card.index,
            mode,
            refused_at: None,
        })
    }

    /// See [`Kernel::steer`](tagwire_devices::xdp::Kernel::steer). A driver's program stays, since
    /// many cards reset when it changes.
    pub fn steer(&mut self, is_wanted: bool) -> bool {
        if !is_wanted && self.mode == Mode::Generic {
            self.link = None;
        } else if self.link.is_none() && self.refused_at.is_none_or(|it| it.elapsed() > RETRY_AFTER)
        {
            self.link = self.program.attach(self.interface, self.mode).ok();
            self.refused_at = self.link.is_none().then(Instant::now);
        }
        self.link.is_some()
    }
}

fn is_taken(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}

pub fn taken(Card { name, .. }: &Card) -> Error {
    error!(
        Busy,
        "{name} already has an XDP program, perhaps that of another rank on this host"
    )
}
