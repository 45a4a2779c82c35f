//! A virtio-net card, polled, with buffers that are allocated once.

use alloc::sync::Arc;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::time::Duration;

use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetAddress};
use tagwire_core::{Platform, Result, error};
use virtio_drivers::device::net::VirtIONetRaw;
use virtio_drivers::transport::{DeviceType, Transport};
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};

use super::socket::Card;

/// The length of each queue.
const DEPTH: usize = 64;
/// The card's header in front of each frame, at its longest.
const HEADER: usize = 12;
/// The driver takes no shorter buffer.
const LEAST_MTU: usize = 1500;
const ALL_FREE: u64 = u64::MAX >> (64 - DEPTH);
/// How long the card may take over its last frames.
const LINGER: Duration = Duration::from_secs(1);

/// See the module.
pub struct NetCard<H: Hal, T: Transport> {
    // First, so that the card is reset before its buffers are freed.
    driver: VirtIONetRaw<H, T, DEPTH>,
    incoming: Buffers<H>,
    outgoing: Buffers<H>,
    /// The buffer of each token that the driver has out.
    receiving: [Option<u8>; DEPTH],
    /// Likewise, with the length that was sent.
    sending: [Option<(u8, u16)>; DEPTH],
    /// A bit for each outgoing buffer that is free.
    free: u64,
    platform: Arc<dyn Platform>,
}

impl<H: Hal, T: Transport> NetCard<H, T> {
    pub(super) fn new(transport: T, mtu: usize, platform: Arc<dyn Platform>) -> Result<Self> {
        if transport.device_type() != DeviceType::Network {
            return Err(error!(Invalid, "the virtio device is not a network card"));
        }
        let size = (HEADER + ETHERNET_HEADER_LEN + mtu.max(LEAST_MTU)).next_multiple_of(64);
        let (incoming, outgoing) = (Buffers::new(size)?, Buffers::new(size)?);
        let mut driver = VirtIONetRaw::new(transport).map_err(|cause| match cause {
            virtio_drivers::Error::DmaError => error!(OutOfMemory, "no memory for virtio queues"),
            _ => error!(System, "cannot start the virtio-net card: {cause}"),
        })?;
        driver.disable_interrupts();
        let mut card = Self {
            driver,
            incoming,
            outgoing,
            receiving: [None; DEPTH],
            sending: [None; DEPTH],
            free: ALL_FREE,
            platform,
        };
        (0..DEPTH as u8).for_each(|buffer| card.offer(buffer));
        Ok(card)
    }

    /// Gives the card a buffer to receive into. Its queue has a place for each.
    fn offer(&mut self, buffer: u8) {
        // SAFETY: we have the buffer, and leave it alone until `receive_complete`.
        let token = unsafe { self.driver.receive_begin(self.incoming.get(buffer)) };
        if let Some(place) = (token.ok()).and_then(|it| self.receiving.get_mut(usize::from(it))) {
            *place = Some(buffer);
        }
    }

    /// Frees the buffer of a frame that has left.
    fn reclaim(&mut self) -> Option<()> {
        let token = self.driver.poll_transmit()?;
        let (buffer, len) = self.sending.get_mut(usize::from(token))?.take()?;
        // SAFETY: these are the bytes that were sent with the token.
        let done = unsafe {
            let sent = &self.outgoing.get(buffer)[..len.into()];
            self.driver.transmit_complete(token, sent)
        };
        done.ok().map(|_| self.free |= 1 << buffer)
    }
}

/// The reset would discard the last acknowledgements and goodbyes, and no kernel stays behind to
/// tell the peers that we have gone.
impl<H: Hal, T: Transport> Drop for NetCard<H, T> {
    fn drop(&mut self) {
        let deadline = self.platform.now() + LINGER;
        while self.free != ALL_FREE && self.platform.now() < deadline {
            if self.reclaim().is_none() {
                self.platform.yield_now();
            }
        }
    }
}

impl<H: Hal, T: Transport + Send> Card for NetCard<H, T> {
    const DEPTH: usize = DEPTH;

    fn mac(&self) -> EthernetAddress {
        EthernetAddress(self.driver.mac_address())
    }

    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        while self.reclaim().is_some() {}
        if self.free == 0 {
            return false;
        }
        let buffer = self.free.trailing_zeros() as u8;
        // SAFETY: the buffer is free.
        let bytes = unsafe { self.outgoing.get(buffer) };
        let header = self.driver.fill_buffer_header(bytes).unwrap_or(HEADER);
        let Some(bytes) = bytes.get_mut(..header + len) else {
            return true;
        };
        fill(&mut bytes[header..]);
        // SAFETY: we leave the bytes alone until `transmit_complete`.
        let Ok(token) = (unsafe { self.driver.transmit_begin(bytes) }) else {
            return false;
        };
        self.sending[usize::from(token)] = Some((buffer, bytes.len() as u16));
        self.free &= !(1 << buffer);
        true
    }

    fn receive<R>(&mut self, take: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let token = self.driver.poll_receive()?;
        let buffer = self.receiving.get_mut(usize::from(token))?.take()?;
        // SAFETY: it is the buffer that was offered with the token, and the card has returned it.
        let (lengths, bytes) = unsafe {
            let bytes = self.incoming.get(buffer);
            (self.driver.receive_complete(token, bytes), bytes)
        };
        let frame = lengths.map(|(header, len)| bytes.get(header..header + len));
        let taken = take(frame.ok().flatten().unwrap_or_default());
        self.offer(buffer);
        Some(taken)
    }

    fn has_frames(&self) -> bool {
        self.driver.poll_receive().is_some()
    }
}

/// [`DEPTH`] buffers that a card can reach.
struct Buffers<H: Hal> {
    start: NonNull<u8>,
    physical: PhysAddr,
    size: usize,
    hal: PhantomData<fn() -> H>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl<H: Hal> Send for Buffers<H> {}

impl<H: Hal> Buffers<H> {
    fn pages(size: usize) -> usize {
        (DEPTH * size).div_ceil(PAGE_SIZE)
    }

    fn new(size: usize) -> Result<Self> {
        match H::dma_alloc(Self::pages(size), BufferDirection::Both) {
            (0, _) => Err(error!(OutOfMemory, "no memory for virtio-net buffers")),
            (physical, start) => Ok(Self {
                start,
                physical,
                size,
                hal: PhantomData,
            }),
        }
    }

    /// # Safety
    /// The card is not using the buffer.
    unsafe fn get(&mut self, buffer: u8) -> &mut [u8] {
        // SAFETY: the buffer lies in the allocation, and the caller's promise.
        unsafe {
            let start = self.start.add(usize::from(buffer) % DEPTH * self.size);
            core::slice::from_raw_parts_mut(start.as_ptr(), self.size)
        }
    }
}

impl<H: Hal> Drop for Buffers<H> {
    fn drop(&mut self) {
        // SAFETY: these are the values that `dma_alloc` took and gave.
        unsafe { H::dma_dealloc(self.physical, self.start, Self::pages(self.size)) };
    }
}
