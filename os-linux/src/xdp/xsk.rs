//! An AF_XDP socket, with its frames and rings mapped.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{null, null_mut};
use std::time::Duration;

use libc::{MSG_DONTWAIT, SOL_SOCKET, SOL_XDP, c_int};
use memmap2::{MmapOptions, MmapRaw};
use socket2::{Domain, Socket, Type};
use tagwire_core::{Result, error};
use tagwire_devices::xdp::{FRAME, Receiver, RingMemory, Transmitter};
use tagwire_os_posix::errno::{OrExplain, check};

use crate::sockopt::{option, set_option};

/// Only short bursts leave by the rings, so few are under way at once.
const TRANSMIT_FRAMES: u32 = 256;
/// The kernel frees the queue of a socket a moment after its close, so a bind waits this long.
const BIND_PAUSE: Duration = Duration::from_millis(5);
const BIND_TRIES: u32 = 200;
const SO_PREFER_BUSY_POLL: c_int = 69;
const SO_BUSY_POLL_BUDGET: c_int = 70;

pub struct Xsk {
    socket: Socket,
    frames: MmapRaw,
    rings: Vec<MmapRaw>,
}

impl Xsk {
    /// One that only receives, into `depth` frames.
    ///
    /// # Safety
    /// The receiver is not used once the socket is dropped.
    pub unsafe fn open(depth: u32) -> Result<(Self, Receiver)> {
        let mut socket = Self::with_frames(depth)?;
        // Linux wants this ring even of a socket that never sends.
        set_option(&socket.socket, SOL_XDP, libc::XDP_UMEM_COMPLETION_RING, 1)
            .or_explain("make an AF_XDP ring")?;
        // SAFETY: the caller's promise.
        unsafe { socket.receiver(depth) }.map(|receiver| (socket, receiver))
    }

    /// One that sends too.
    ///
    /// # Safety
    /// Neither half is used once the socket is dropped.
    pub unsafe fn open_for_both(depth: u32) -> Result<(Self, Receiver, Transmitter)> {
        let mut socket = Self::with_frames(depth + TRANSMIT_FRAMES)?;
        let outgoing = socket.ring(libc::XDP_TX_RING, TRANSMIT_FRAMES)?;
        let completed = socket.ring(libc::XDP_UMEM_COMPLETION_RING, TRANSMIT_FRAMES)?;
        let memory = socket.frames.as_mut_ptr();
        // SAFETY: the rings are new, the frames behind the receiver's are free, and by the caller's
        // promise they all stay mapped.
        let (receiver, transmitter) = unsafe {
            let transmitter = Transmitter::new(memory, depth, outgoing, completed)?;
            (socket.receiver(depth)?, transmitter)
        };
        Ok((socket, receiver, transmitter))
    }

    fn with_frames(count: u32) -> Result<Self> {
        let socket = Socket::new(Domain::from(libc::AF_XDP), Type::from(libc::SOCK_RAW), None);
        let socket = socket.or_explain("open an AF_XDP socket")?;
        let len = count as usize * FRAME;
        let frames = MmapOptions::new().len(len).map_anon().map(MmapRaw::from);
        let frames = frames.or_explain("map the frames of an AF_XDP socket")?;
        let memory = libc::xdp_umem_reg_v1 {
            addr: frames.as_ptr() as u64,
            len: len as u64,
            chunk_size: FRAME as u32,
            headroom: 0,
        };
        match set_option(&socket, SOL_XDP, libc::XDP_UMEM_REG, memory) {
            Err(cause) if cause.raw_os_error() == Some(libc::ENOBUFS) => Err(error!(
                Exhausted,
                "cannot lock {} KiB for AF_XDP; raise the limit (ulimit -l), grant CAP_IPC_LOCK, \
                 or lower TAGWIRE_XDP_FRAMES",
                len >> 10
            )),
            result => result.or_explain("register the frames of an AF_XDP socket"),
        }?;
        Ok(Self {
            socket,
            frames,
            rings: Vec::new(),
        })
    }

    /// # Safety
    /// There are `depth` frames, and the receiver is not used once the socket is dropped.
    unsafe fn receiver(&mut self, depth: u32) -> Result<Receiver> {
        let fill = self.ring(libc::XDP_UMEM_FILL_RING, depth)?;
        let filled = self.ring(libc::XDP_RX_RING, depth)?;
        // SAFETY: the rings are new, and the caller promises the rest.
        Ok(unsafe { Receiver::new(self.frames.as_mut_ptr(), fill, filled) })
    }

    /// Makes and maps the ring that the option `name` stands for.
    fn ring<T>(&mut self, name: c_int, len: u32) -> Result<RingMemory<T>> {
        set_option(&self.socket, SOL_XDP, name, len).or_explain("make an AF_XDP ring")?;
        // SAFETY: the structure holds only integers.
        let all = unsafe { option(&self.socket, SOL_XDP, libc::XDP_MMAP_OFFSETS) };
        let all: libc::xdp_mmap_offsets = all.or_explain("ask for the layout of an AF_XDP ring")?;
        let (offsets, place) = match name {
            libc::XDP_RX_RING => (all.rx, libc::XDP_PGOFF_RX_RING as u64),
            libc::XDP_TX_RING => (all.tx, libc::XDP_PGOFF_TX_RING as u64),
            libc::XDP_UMEM_FILL_RING => (all.fr, libc::XDP_UMEM_PGOFF_FILL_RING),
            _ => (all.cr, libc::XDP_UMEM_PGOFF_COMPLETION_RING),
        };
        let size = offsets.desc as usize + len as usize * size_of::<T>();
        let mapping = MmapOptions::new()
            .offset(place)
            .len(size)
            .populate()
            .map_raw(&self.socket);
        let mapping = mapping.or_explain("map an AF_XDP ring")?;
        let start = mapping.as_mut_ptr();
        let at = |offset: u64| start.wrapping_add(offset as usize);
        tagwire_core::memory::try_push(&mut self.rings, mapping)?;
        Ok(RingMemory {
            producer: at(offsets.producer).cast(),
            consumer: at(offsets.consumer).cast(),
            flags: at(offsets.flags).cast(),
            entries: at(offsets.desc).cast(),
            len,
        })
    }

    /// Unless it `must_copy`, the kernel uses zero-copy if the driver has it.
    pub fn bind(&self, interface: u32, queue: u32, must_copy: bool) -> io::Result<()> {
        let name = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: libc::XDP_USE_NEED_WAKEUP | if must_copy { libc::XDP_COPY } else { 0 },
            sxdp_ifindex: interface,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: 0,
        };
        let (start, len) = ((&raw const name).cast(), size_of_val(&name) as _);
        // SAFETY: `start` points to `len` bytes.
        let bind = || check(unsafe { libc::bind(self.as_raw_fd(), start, len) }).map(drop);
        for _ in 1..BIND_TRIES {
            match bind() {
                Err(cause) if cause.raw_os_error() == Some(libc::EBUSY) => {
                    std::thread::sleep(BIND_PAUSE);
                }
                result => return result,
            }
        }
        bind()
    }

    /// A kernel that is built without busy polling goes on with interrupts.
    pub fn prefer_busy_polling(&self) {
        // Our calls never wait, so any time above zero means one look.
        for (name, value) in [
            (SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL, 1),
            (SO_BUSY_POLL_BUDGET, 64),
        ] {
            _ = set_option(&self.socket, SOL_SOCKET, name, value);
        }
    }

    pub fn is_zero_copy(&self) -> bool {
        // SAFETY: any bytes are a word.
        let flags = unsafe { option::<u32>(&self.socket, SOL_XDP, libc::XDP_OPTIONS) };
        flags.is_ok_and(|flags| flags & libc::XDP_OPTIONS_ZEROCOPY != 0)
    }

    /// Returns false if the interface is down or gone. After any other error the ring shows what is
    /// still to be sent.
    #[inline]
    pub fn wake_transmitter(&self) -> bool {
        // SAFETY: the call is given no memory.
        let sent = unsafe { libc::sendto(self.as_raw_fd(), null(), 0, MSG_DONTWAIT, null(), 0) };
        let code = check(sent).err().and_then(|cause| cause.raw_os_error());
        !matches!(code, Some(libc::ENETDOWN | libc::ENXIO))
    }

    #[inline]
    pub fn wake_receiver(&self) {
        // SAFETY: the call is given no memory.
        unsafe { libc::recv(self.as_raw_fd(), null_mut(), 0, MSG_DONTWAIT) };
    }
}

impl AsRawFd for Xsk {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
