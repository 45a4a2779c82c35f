//! Finding our cards on a PCI bus whose firmware has given them their addresses.

use core::ptr::NonNull;

use tagwire_core::{Result, error};
use virtio_drivers::transport::DeviceType;
use virtio_drivers::transport::pci::bus::{
    BarInfo, Cam, Command, ConfigurationAccess, DeviceFunction, DeviceFunctionInfo, MmioCam,
    PciRoot,
};
use virtio_drivers::transport::pci::{PciTransport, VIRTIO_VENDOR_ID, virtio_device_type};

use crate::Dma;
use crate::machine::started;

const IVSHMEM_DEVICE_ID: u16 = 0x1110;
const IVSHMEM_MEMORY_BAR: u8 = 2;

pub fn map(address: u64, len: usize) -> Result<NonNull<u8>> {
    NonNull::new((started()?.map)(address, len))
        .ok_or_else(|| error!(System, "the machine cannot map {len} bytes at {address:#x}"))
}

/// Bus 0 of a PCI root.
pub struct Pci<A: ConfigurationAccess = MmioCam<'static>> {
    root: PciRoot<A>,
    /// The last network card that was handed out.
    taken: Option<DeviceFunction>,
}

impl Pci {
    /// The root whose configuration space is mapped to memory at this physical address.
    ///
    /// # Safety
    /// It is there, and the rest is as for [`new`](Self::new).
    pub unsafe fn ecam(address: u64) -> Result<Self> {
        let space = map(address, Cam::Ecam.size() as usize)?;
        if !space.cast::<u32>().is_aligned() {
            return Err(error!(Invalid, "{address:#x} is not an ECAM address"));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::new(MmioCam::new(space.as_ptr(), Cam::Ecam)) })
    }
}

impl<A: ConfigurationAccess> Pci<A> {
    /// The root that `access` reaches.
    ///
    /// # Safety
    /// Nothing else uses the ivshmem and virtio-net cards that this hands out.
    pub unsafe fn new(access: A) -> Self {
        Self {
            root: PciRoot::new(access),
            taken: None,
        }
    }

    /// The memory of the first ivshmem card.
    pub(crate) fn ivshmem(&mut self) -> Result<Option<(NonNull<u8>, usize)>> {
        let is_ivshmem = |(_, card): &(_, DeviceFunctionInfo)| {
            (card.vendor_id, card.device_id) == (VIRTIO_VENDOR_ID, IVSHMEM_DEVICE_ID)
        };
        let Some((card, _)) = self.root.enumerate_bus(0).find(is_ivshmem) else {
            return Ok(None);
        };
        self.enable(card, Command::MEMORY_SPACE);
        let bar = self.root.bar_info(card, IVSHMEM_MEMORY_BAR);
        let memory = bar.ok().flatten().and_then(|bar| map_bar(&bar));
        let unplaced = || error!(System, "the firmware gave the ivshmem card no address");
        memory.ok_or_else(unplaced)?.map(Some)
    }

    /// The next virtio-net card.
    pub(crate) fn virtio_net(&mut self) -> Result<Option<PciTransport>> {
        let is_next = |(card, kind): &(DeviceFunction, _)| {
            Some(*card) > self.taken && virtio_device_type(kind) == Some(DeviceType::Network)
        };
        let Some((card, _)) = self.root.enumerate_bus(0).find(is_next) else {
            return Ok(None);
        };
        self.taken = Some(card);
        self.enable(card, Command::MEMORY_SPACE | Command::BUS_MASTER);
        let bars = self.root.bars(card).unwrap_or_default();
        (bars.iter().flatten().filter_map(map_bar)).try_for_each(|mapped| mapped.map(drop))?;
        let transport = PciTransport::new::<Dma, A>(&mut self.root, card);
        (transport.map(Some))
            .map_err(|cause| error!(System, "cannot use the virtio-net card: {cause}"))
    }

    fn enable(&mut self, card: DeviceFunction, wanted: Command) {
        let (_, command) = self.root.get_status_command(card);
        // We poll, and the image has no handler for these cards.
        (self.root).set_command(card, command | wanted | Command::INTERRUPT_DISABLE);
    }
}

/// `None` unless it is memory and has an address.
fn map_bar(bar: &BarInfo) -> Option<Result<(NonNull<u8>, usize)>> {
    let (address, len) = bar.memory_address_size().filter(|bar| bar.0 != 0)?;
    let len = usize::try_from(len).unwrap_or(usize::MAX);
    Some(map(address, len).map(|start| (start, len)))
}
