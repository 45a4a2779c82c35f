//! The `bpf` system call: maps, programs and the link that attaches one. Nothing is pinned, so each
//! lasts only as long as its descriptor.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, io};

use memmap2::{MmapOptions, MmapRaw};
use tagwire_os_posix::errno::{check, own, retry};
use zerocopy::{Immutable, IntoBytes};

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_XSKMAP: u32 = 17;
const F_MMAPABLE: u32 = 1 << 10;
const PROG_TYPE_XDP: u32 = 6;
/// The program reads only headers, so the kernel need not put a long packet in one piece for it.
const F_XDP_HAS_FRAGS: u32 = 1 << 5;
const ATTACH_XDP: u32 = 37;

/// # Safety
/// `arguments` is the start of the `bpf_attr` for `command`, and what it points to is valid.
unsafe fn bpf(command: i32, arguments: &(impl IntoBytes + Immutable)) -> io::Result<i32> {
    let bytes = arguments.as_bytes();
    retry(|| {
        // SAFETY: the caller's promise. None of our commands writes to its arguments.
        check(unsafe { libc::syscall(libc::SYS_bpf, command, bytes.as_ptr(), bytes.len()) as i32 })
    })
}

/// A map of `len` words, each with a word as its key.
fn map(kind: u32, len: u32, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: these arguments hold no pointer, and the descriptor is new.
    unsafe { own(bpf(MAP_CREATE, &[kind, 4, 4, len, flags])?) }
}

/// The AF_XDP socket of each queue.
pub struct SocketMap(pub OwnedFd);

impl SocketMap {
    pub fn new(queues: u32) -> io::Result<Self> {
        map(MAP_TYPE_XSKMAP, queues, 0).map(Self)
    }

    pub fn insert(&self, queue: u32, socket: &impl AsRawFd) -> io::Result<()> {
        #[derive(IntoBytes, Immutable)]
        #[repr(C)]
        struct Update {
            map: [i32; 2],
            key: u64,
            value: u64,
        }
        let socket = socket.as_raw_fd();
        let update = Update {
            map: [self.0.as_raw_fd(), 0],
            key: &raw const queue as u64,
            value: &raw const socket as u64,
        };
        // SAFETY: the key and the value are words that outlive the call.
        unsafe { bpf(MAP_UPDATE_ELEM, &update) }.map(drop)
    }
}

/// A word that the program adds to, and we read without a system call.
pub struct Counter {
    pub map: OwnedFd,
    memory: MmapRaw,
}

impl Counter {
    pub fn new() -> io::Result<Self> {
        let map = map(MAP_TYPE_ARRAY, 1, F_MMAPABLE)?;
        let memory = MmapOptions::new().len(size_of::<u32>()).map_raw(&map)?;
        Ok(Self { map, memory })
    }

    #[inline]
    pub fn get(&self) -> u32 {
        // SAFETY: the word starts a page that we have mapped, and is only changed atomically.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().cast()) }.load(Ordering::Relaxed)
    }
}

/// `bpf_insn`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    pub code: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// Where a program runs. The values are `XDP_FLAGS_SKB_MODE` and `XDP_FLAGS_DRV_MODE`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Generic = 2,
    Driver = 4,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Generic => "generic",
            Self::Driver => "driver",
        })
    }
}

/// An XDP program that the kernel has verified.
pub struct Program(OwnedFd);

impl Program {
    pub fn load(code: &[Instruction]) -> io::Result<Self> {
        #[derive(IntoBytes, Immutable)]
        #[repr(C)]
        struct Load {
            kind: u32,
            len: u32,
            code: u64,
            license: u64,
            log_and_version: [u32; 5],
            flags: u32,
            name: [u8; 16],
        }
        let load = Load {
            kind: PROG_TYPE_XDP,
            len: code.len() as u32,
            code: code.as_ptr() as u64,
            license: c"MIT OR Apache-2.0".as_ptr() as u64,
            log_and_version: [0; 5],
            flags: F_XDP_HAS_FRAGS,
            name: *b"tagwire\0\0\0\0\0\0\0\0\0",
        };
        // SAFETY: the code and the licence outlive the call, and the descriptor is new.
        unsafe { own(bpf(PROG_LOAD, &load)?) }.map(Self)
    }

    /// Runs it on an interface until the result is closed. It never replaces another program.
    pub fn attach(&self, interface: u32, mode: Mode) -> io::Result<OwnedFd> {
        let link = [
            self.0.as_raw_fd() as u32,
            interface,
            ATTACH_XDP,
            mode as u32,
        ];
        // SAFETY: these arguments hold no pointer, and the descriptor is new.
        unsafe { own(bpf(LINK_CREATE, &link)?) }
    }
}
