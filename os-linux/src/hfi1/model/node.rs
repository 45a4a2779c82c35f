//! A device node of the model.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, OnceLock};

use tagwire_devices::hfi1::model::{Access, Assignment, Mishap, Port, Statistics};
use tagwire_os_posix::platform::System;

use super::guest::{Door, Guest};
use super::silicon::Host;
use crate::Linux;
use crate::hfi1::Node;

/// An open node of the model. Dropping it gives up its context.
pub struct ModelNode {
    port: Arc<Port>,
    /// An event counter, readable once a packet has arrived for a sleeper. Only a host's is rung.
    bell: Arc<File>,
    role: OnceLock<Role>,
}

enum Role {
    Host(Host),
    Guest(Guest),
}

impl ModelNode {
    pub(super) fn open(port: Arc<Port>) -> io::Result<Self> {
        Ok(Self {
            port,
            bell: Arc::new(Linux::waker()?.0.into()),
            role: OnceLock::new(),
        })
    }

    fn host(&self) -> Option<&Host> {
        match self.role.get()? {
            Role::Host(host) => Some(host),
            Role::Guest(_) => None,
        }
    }

    /// Whether it was the first to have its context. Only that node can tell of the card, or upset it.
    pub fn is_first(&self) -> bool {
        self.host().is_some()
    }

    /// What its context has seen, once it has dealt with what is waiting.
    pub fn statistics(&self) -> Statistics {
        let of_host = |host: &Host| host.silicon.step().card.statistics();
        self.host().map(of_host).unwrap_or_default()
    }

    /// Makes something go wrong now.
    pub fn inject(&self, mishap: Mishap) {
        if let Some(Host { silicon, .. }) = self.host() {
            silicon.lock().card.inject(silicon.now(), mishap);
        }
    }

    fn assign(&self, request: &Assignment) -> io::Result<Role> {
        let host = |door| Host::start(&self.port, request, door, &self.bell).map(Role::Host);
        if request.subcontexts == 0 {
            return host(None);
        }
        let name = Door::name(&self.port, request)?;
        // Both miss only while a host comes or goes.
        loop {
            if let Some(guest) = Guest::knock(&name)? {
                return Ok(Role::Guest(guest));
            }
            if let Some(door) = Door::open(&name)? {
                return host(Some(door));
            }
            std::thread::yield_now();
        }
    }
}

// SAFETY: the model answers as the driver does, and `locate` keeps mappings within its memory.
unsafe impl Node for Arc<ModelNode> {
    unsafe fn ioctl(&self, request: u32, argument: &mut [u8]) -> io::Result<()> {
        let answer = match self.role.get() {
            Some(Role::Guest(guest)) => return guest.ioctl(request, argument),
            Some(Role::Host(host)) => host.silicon.step().card.ioctl(0, request, argument),
            None => match Assignment::read(request, argument) {
                Ok(Some(request)) => return self.assign(&request).map(|it| _ = self.role.set(it)),
                other => other.map(drop),
            },
        };
        answer.map_err(io::Error::from_raw_os_error)
    }

    fn backing(&self, offset: u64, len: usize, protection: i32) -> io::Result<(RawFd, i64)> {
        let access = Access {
            read: protection & libc::PROT_READ != 0,
            write: protection & libc::PROT_WRITE != 0,
        };
        let (memory, place) = match self.role.get() {
            Some(Role::Guest(guest)) => (&guest.memory, guest.locate(offset, len, access)?),
            Some(Role::Host(Host { silicon, .. })) => {
                let place = silicon.lock().card.locate(0, offset, len, access);
                (
                    &silicon.memory,
                    place.map_err(io::Error::from_raw_os_error)?,
                )
            }
            None => return Err(io::Error::from_raw_os_error(libc::EINVAL)),
        };
        Ok((memory.as_raw_fd(), place as i64))
    }

    fn poll(&self) -> bool {
        let Some(host) = self.host() else {
            return false;
        };
        let mut state = host.silicon.step();
        if state.card.is_readable() {
            return true;
        }
        if std::mem::take(&mut state.has_rung) {
            // It was rung, so this cannot fail.
            let _ = (&*self.bell).read(&mut [0; 8]);
        }
        state.has_sleeper = true;
        false
    }

    fn descriptor(&self) -> RawFd {
        self.bell.as_raw_fd()
    }
}
