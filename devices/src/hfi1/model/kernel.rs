//! What the kernel's driver does for a context: its ioctls and mappings.

use super::memory::Area;
use super::receive::Receiver;
use super::send::{BY_FORCE, CREDIT_OFFSET};
use super::{Card, EVENTS_OFFSET, QUEUE_PAIR, Stop};

/// An error number of Linux.
pub type Errno = i32;

const EPERM: Errno = 1;
const ENOENT: Errno = 2;
const EFAULT: Errno = 14;
const EBUSY: Errno = 16;
const ENODEV: Errno = 19;
const EINVAL: Errno = 22;
const ENOLCK: Errno = 37;

const GET_VERS: u32 = 0x8004_1bee;
const ASSIGN_CTXT: u32 = 0xc01c_1be1;
const CTXT_INFO: u32 = 0x4028_1be2;
const USER_INFO: u32 = 0x4078_1be3;
const CREDIT_UPD: u32 = 0x1be6;
const RECV_CTRL: u32 = 0x4004_1be8;
const POLL_TYPE: u32 = 0x4004_1be9;
const ACK_EVENT: u32 = 0x4008_1bea;
const SET_PKEY: u32 = 0x4002_1beb;
const CTXT_RESET: u32 = 0x1bec;

const VERSION: u32 = 6 << 16 | 3;
const MAGIC: u64 = 0xdabb_ad00;

/// How a caller asks for a mapping.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Whether it is to be readable.
    pub read: bool,
    /// Whether it is to be writable.
    pub write: bool,
}

/// A request for a context.
pub struct Assignment {
    /// How many subcontexts it is to have, or 0 if it is not to be shared.
    pub subcontexts: u8,
    /// What all who share it have in common: that count, an id and a UUID.
    pub name: [u8; 20],
}

impl Assignment {
    /// Answers an ioctl on a node that has no context, unless it asks for one.
    pub fn read(request: u32, argument: &mut [u8]) -> Result<Option<Self>, Errno> {
        match request {
            _ if argument.len() != Card::argument_size(request) => Err(EFAULT),
            GET_VERS => {
                argument.copy_from_slice(&VERSION.to_le_bytes());
                Ok(None)
            }
            ASSIGN_CTXT if argument[2..4] != [6, 0] => Err(ENODEV),
            ASSIGN_CTXT if argument[8] <= 8 && argument[9] == 0 => Ok(Some(Self {
                subcontexts: argument[8],
                name: core::array::from_fn(|at| argument[8 + at]),
            })),
            _ => Err(EINVAL),
        }
    }
}

impl Card {
    /// The bytes that the argument of an ioctl points to.
    pub fn argument_size(request: u32) -> usize {
        (request >> 16 & 0x3fff) as usize
    }

    /// Gives out the first free subcontext.
    pub fn join(&mut self) -> Result<u8, Errno> {
        let free = self.in_use.trailing_ones() as u8;
        if free >= self.subcontexts {
            return Err(EBUSY);
        }
        self.in_use |= 1 << free;
        self.statistics.joins += 1;
        Ok(free)
    }

    /// The node of a subcontext is closed.
    pub fn leave(&mut self, subcontext: u8) {
        self.in_use &= !(1 << subcontext);
        self.change_events(subcontext, |_| 0);
    }

    /// Whether any node still has it.
    pub fn is_in_use(&self) -> bool {
        self.in_use != 0
    }

    /// Answers an ioctl on the node of a subcontext.
    pub fn ioctl(
        &mut self,
        subcontext: u8,
        request: u32,
        argument: &mut [u8],
    ) -> Result<(), Errno> {
        if !self.is_assigned {
            return Assignment::read(request, argument)?.map_or(Ok(()), |it| self.assign(&it));
        }
        if argument.len() != Self::argument_size(request) {
            return Err(EFAULT);
        }
        let scalar = argument
            .iter()
            .take(8)
            .rev()
            .fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        match request {
            GET_VERS => argument.copy_from_slice(&VERSION.to_le_bytes()),
            CTXT_INFO => self.describe_context(subcontext, argument),
            USER_INFO => self.describe_mappings(subcontext, argument),
            SET_PKEY => match scalar as u16 {
                0x7fff | 0xffff => return Err(EINVAL),
                key if self.port.has_partition(key) => self.keys.partition = Some(key),
                _ => return Err(ENOENT),
            },
            CREDIT_UPD if self.stop.is_some() => {}
            CREDIT_UPD => {
                if let Err(violation) = self.sender.return_credits(&self.memory, BY_FORCE) {
                    self.punish(violation);
                }
            }
            RECV_CTRL if subcontext > 0 => {}
            RECV_CTRL if scalar == 0 => self.receiver = None,
            RECV_CTRL => self.start_receiving(),
            POLL_TYPE => self.wakes_for_any = scalar == 0,
            ACK_EVENT => self.change_events(subcontext, |events| events & !scalar),
            CTXT_RESET => return self.reset(),
            _ => return Err(EINVAL),
        }
        Ok(())
    }

    /// Checks a request to map `len` bytes at `offset`, and returns where in our memory they lie.
    pub fn locate(
        &self,
        subcontext: u8,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<usize, Errno> {
        let area = Area::ALL
            .into_iter()
            .find(|area| self.token(subcontext, *area) == offset);
        let area = area.filter(|_| self.is_assigned).ok_or(EINVAL)?;
        match area {
            Area::Tail if !self.port.config.tail => Err(EINVAL),
            Area::PioBody | Area::PioStart if access.read => Err(EPERM),
            Area::PioBody
            | Area::PioStart
            | Area::Registers
            | Area::SharedPage
            | Area::SharedHeaders
            | Area::SharedEager => self.memory.offset(area, len).ok_or(EINVAL),
            _ if access.write => Err(EPERM),
            _ => self.memory.offset(area, len).ok_or(EINVAL),
        }
    }

    /// Whether `poll` on the device would report it readable.
    pub fn is_readable(&self) -> bool {
        self.wakes_for_any && Receiver::has_entries(&self.memory)
    }

    fn token(&self, subcontext: u8, area: Area) -> u64 {
        let context = u64::from(self.context.unwrap_or(0));
        MAGIC << 32 | (area as u64) << 24 | context << 16 | u64::from(subcontext) << 12
    }

    /// Gives the context to its first node, as subcontext 0.
    pub fn assign(&mut self, request: &Assignment) -> Result<(), Errno> {
        self.context.ok_or(EBUSY)?;
        (self.is_assigned, self.subcontexts, self.in_use) = (true, request.subcontexts, 1);
        self.sender.reset(&self.memory);
        self.memory.set(Area::Status, 0, 0x21);
        self.set_link(true);
        self.start_receiving();
        Ok(())
    }

    fn start_receiving(&mut self) {
        self.receiver
            .get_or_insert_with(|| Receiver::start(&self.memory));
    }

    fn reset(&mut self) -> Result<(), Errno> {
        match self.stop {
            None | Some(Stop::Frozen { until: Some(_) }) => return Err(ENOLCK),
            _ if self.port.config.unforgiving && self.statistics.violations > 0 => {
                return Err(ENODEV);
            }
            Some(Stop::Frozen { until: None }) => self.start_receiving(),
            Some(Stop::Halted) => {}
        }
        self.stop = None;
        self.sender.reset(&self.memory);
        self.sender.publish(&self.memory, BY_FORCE);
        Ok(())
    }

    fn describe_context(&self, subcontext: u8, reply: &mut [u8]) {
        let config = &self.port.config;
        let usual = [1, 3, 4, 14, 15, 18]
            .iter()
            .map(|bit| 1 << bit)
            .sum::<u64>();
        let flags = usual | u64::from(config.tail) | u64::from(config.packed) << 7;
        let context = usize::from(self.context.unwrap_or(0));
        reply.fill(0);
        reply[..8].copy_from_slice(&flags.to_le_bytes());
        reply[8..12].copy_from_slice(&(config.buffer as u32).to_le_bytes());
        for (at, value) in [
            (12, config.units as usize),
            (14, self.port.unit.into()),
            (16, context),
            (18, subcontext.into()),
            (20, config.buffers + 512),
            (22, config.credits),
            (26, 0xffff),
            (28, context + 1),
            (30, config.buffers),
            (32, config.entries),
            (34, config.entry),
            (36, 128),
        ] {
            reply[at..at + 2].copy_from_slice(&(value as u16).to_le_bytes());
        }
    }

    fn describe_mappings(&self, subcontext: u8, reply: &mut [u8]) {
        reply.fill(0);
        reply[..4].copy_from_slice(&[0x10, self.port.config.chip, 2, 3]);
        reply[4..8].copy_from_slice(&VERSION.to_le_bytes());
        reply[8..10].copy_from_slice(&self.keys.job.to_le_bytes());
        reply[12] = QUEUE_PAIR;
        let tokens = [
            (16, Area::Credits, CREDIT_OFFSET),
            (24, Area::PioStart, 0),
            (32, Area::PioBody, 0),
            (40, Area::Headers, 0),
            (48, Area::Eager, 0),
            (56, Area::Completions, 0),
            (64, Area::Registers, 0),
            (
                72,
                Area::Events,
                EVENTS_OFFSET + 8 * usize::from(subcontext),
            ),
            (80, Area::Status, 0),
            (88, Area::Tail, 0),
            (96, Area::SharedPage, 0),
            (104, Area::SharedEager, 0),
            (112, Area::SharedHeaders, 0),
        ];
        for (at, area, in_page) in tokens {
            let is_there = match at {
                88 => self.port.config.tail,
                96.. => self.subcontexts > 0,
                _ => true,
            };
            if is_there {
                let token = self.token(subcontext, area) | in_page as u64;
                reply[at..at + 8].copy_from_slice(&token.to_le_bytes());
            }
        }
    }
}
