//! The devices of one endpoint.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::Device;
use crate::memory::try_push;
use crate::{Platform, Result, error};

/// The endpoint keeps a bit for each device.
const MOST: usize = 32;

/// Devices in the order in which a route to a peer is sought. The primary one, of type `F`, is
/// compiled into the send and receive paths; the others cost an indirect call.
pub struct Devices<F> {
    pub(crate) primary: Option<F>,
    /// `None` marks the place of the primary device.
    order: Vec<Option<Box<dyn Device>>>,
    /// A bit for each place whose device may touch the buffers of operations.
    trusted: u32,
    /// The platform that the trusted devices were opened on.
    opener: Option<Arc<dyn Platform>>,
}

impl<F> Default for Devices<F> {
    fn default() -> Self {
        Self {
            primary: None,
            order: Vec::new(),
            trusted: 0,
            opener: None,
        }
    }
}

impl<F: Device> Devices<F> {
    /// Appends the primary device. As with [`push`](Self::push), it gets only the stream.
    pub fn push_primary(&mut self, device: F) -> Result<()> {
        if self.primary.is_some() {
            return Err(error!(Invalid, "there is a primary device already"));
        }
        self.append(None)?;
        self.primary = Some(device);
        Ok(())
    }

    /// Appends another device. All bytes go through its stream: it is not asked to expose, transfer
    /// or allocate, and cannot receive in place.
    pub fn push(&mut self, device: Box<dyn Device>) -> Result<()> {
        self.append(Some(device))
    }

    /// Appends a device that may also touch the buffers of operations.
    ///
    /// # Safety
    /// The device keeps these parts of the contract of [`Device`]:
    /// - `expose`, `transfer`: only the given range is touched, and only until `conceal`,
    ///   `transferred` or `disconnect`.
    /// - `reach`: the same holds for an access. Regions are touched only as their rights allow, and
    ///   only while they hold what lets a card do so.
    /// - `allocate`, and what it gives to `Sink::mapped`: the memory is as
    ///   [`SharedMemory::span`](crate::memory::SharedMemory::span) says.
    /// - `Sink::fill`, `Sink::receive_in_place`: it initialises as many bytes as it returns, and
    ///   writes nothing else.
    #[allow(unsafe_code)]
    pub unsafe fn push_trusted(&mut self, device: Box<dyn Device>) -> Result<()> {
        self.push(device).map(|()| self.trust_last())
    }

    /// Appends a primary device that may also touch the buffers of operations.
    ///
    /// # Safety
    /// As for [`push_trusted`](Self::push_trusted).
    #[allow(unsafe_code)]
    pub unsafe fn push_primary_trusted(&mut self, device: F) -> Result<()> {
        self.push_primary(device).map(|()| self.trust_last())
    }

    /// Lets a forked child leave the trusted devices, which are its parent's, as they are.
    ///
    /// # Safety
    /// `platform` says that it [is inherited](Platform::is_inherited) only in a forked child of the
    /// process that opened every trusted device.
    #[allow(unsafe_code)]
    pub unsafe fn set_opener(&mut self, platform: Arc<dyn Platform>) {
        self.opener = Some(platform);
    }

    /// Whether they are the parent's. Trusted devices that are left alone may go on touching
    /// buffers, so the word of just any `platform` is not enough for them.
    pub(crate) fn are_inherited(&self, platform: &dyn Platform) -> bool {
        match &self.opener {
            Some(opener) => opener.is_inherited(),
            None => self.trusted == 0 && platform.is_inherited(),
        }
    }

    fn trust_last(&mut self) {
        self.trusted |= 1 << (self.order.len() - 1);
    }

    /// Their names, in order.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        let primary = self.primary.as_ref().map(Device::name);
        self.order
            .iter()
            .filter_map(move |other| other.as_deref().map(Device::name).or(primary))
    }

    pub(crate) fn primary_place(&self) -> Option<u8> {
        self.order
            .iter()
            .position(Option::is_none)
            .map(|place| place as u8)
    }

    fn append(&mut self, device: Option<Box<dyn Device>>) -> Result<()> {
        if self.order.len() == MOST {
            return Err(error!(Invalid, "an endpoint has at most {MOST} devices"));
        }
        try_push(&mut self.order, device)
    }
}

/// [`Devices`] without its type, so that code off the hot path is compiled once.
pub(crate) trait DeviceList {
    fn count(&self) -> u8;
    fn is_trusted(&self, place: u8) -> bool;
    fn at(&mut self, place: u8) -> &mut dyn Device;
}

impl<F: Device> DeviceList for Devices<F> {
    fn count(&self) -> u8 {
        self.order.len() as u8
    }

    fn is_trusted(&self, place: u8) -> bool {
        self.trusted >> place & 1 != 0
    }

    fn at(&mut self, place: u8) -> &mut dyn Device {
        match &mut self.order[usize::from(place)] {
            Some(device) => device.as_mut(),
            None => self
                .primary
                .as_mut()
                .expect("a place is empty only for the primary device"),
        }
    }
}
