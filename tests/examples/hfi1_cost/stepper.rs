//! Runs code an instruction at a time under the CPU's trap flag, with the send rings protected so
//! that each store to one faults first.

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, mem, ptr};

use tagwire_core::pio::BLOCK;

const PAGE: usize = 4096;
const TRAP_FLAG: u64 = 1 << 8;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// What a piece of code did.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    pub instructions: usize,
    pub system_calls: usize,
    pub stores: usize,
    pub blocks: usize,
}

static INSTRUCTIONS: AtomicUsize = AtomicUsize::new(0);
static SYSTEM_CALLS: AtomicUsize = AtomicUsize::new(0);
static STORES: AtomicUsize = AtomicUsize::new(0);
static BLOCKS: AtomicUsize = AtomicUsize::new(0);
static LAST_BLOCK: AtomicUsize = AtomicUsize::new(0);
/// The page that is open for one store, or 0.
static OPEN_PAGE: AtomicUsize = AtomicUsize::new(0);

/// Runs `code`. The few instructions that clear the flag again are counted too.
pub fn count<T>(code: impl FnOnce() -> T) -> (T, Cost) {
    let rings = rings();
    let protect_rings = |access| rings.iter().for_each(|&(at, len)| protect(at, len, access));
    handle(libc::SIGTRAP, on_step);
    handle(libc::SIGSEGV, on_store);
    protect_rings(libc::PROT_NONE);
    // SAFETY: this changes one flag, and its traps are handled.
    unsafe { asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    let result = code();
    // SAFETY: as above.
    unsafe { asm!("pushfq", "xor qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    protect_rings(libc::PROT_WRITE);
    LAST_BLOCK.store(0, Relaxed);
    let cost = Cost {
        instructions: INSTRUCTIONS.swap(0, Relaxed),
        system_calls: SYSTEM_CALLS.swap(0, Relaxed),
        stores: STORES.swap(0, Relaxed),
        blocks: BLOCKS.swap(0, Relaxed),
    };
    (result, cost)
}

/// The start and length of the driver's send rings, which are the only write-only mappings.
fn rings() -> Vec<(usize, usize)> {
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps.lines().filter_map(|line| line.split_once(" -w-s "));
    let ends = ranges.filter_map(|(range, _)| range.split_once('-'));
    ends.map(|(start, end)| (hex(start), hex(end) - hex(start)))
        .collect()
}

fn protect(start: usize, len: usize, access: c_int) {
    // SAFETY: no reference covers a ring, and `on_store` lets each store through.
    let failed = unsafe { libc::mprotect(start as *mut c_void, len, access) };
    assert_eq!(failed, 0, "cannot protect {start:#x}");
}

type Handler = extern "C" fn(c_int, &libc::siginfo_t, &libc::ucontext_t);

fn handle(signal: c_int, handler: Handler) {
    // SAFETY: zeros are an empty action, and the handler has the form that the flag states.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(signal, &action, ptr::null_mut()), 0);
    }
}

extern "C" fn on_step(_: c_int, _: &libc::siginfo_t, context: &libc::ucontext_t) {
    let next = context.uc_mcontext.gregs[libc::REG_RIP as usize] as *const u8;
    // SAFETY: code is readable, and an instruction that starts so has a second byte.
    let is_call = unsafe { *next == SYSCALL[0] && *next.add(1) == SYSCALL[1] };
    INSTRUCTIONS.fetch_add(1, Relaxed);
    SYSTEM_CALLS.fetch_add(is_call.into(), Relaxed);
    match OPEN_PAGE.swap(0, Relaxed) {
        0 => {}
        page => protect(page, PAGE, libc::PROT_NONE),
    }
}

extern "C" fn on_store(_: c_int, fault: &libc::siginfo_t, _: &libc::ucontext_t) {
    // SAFETY: a fault has an address.
    let address = unsafe { fault.si_addr() } as usize;
    let (block, page) = (address / BLOCK, address / PAGE * PAGE);
    STORES.fetch_add(1, Relaxed);
    BLOCKS.fetch_add((LAST_BLOCK.swap(block, Relaxed) != block).into(), Relaxed);
    OPEN_PAGE.store(page, Relaxed);
    protect(page, PAGE, libc::PROT_WRITE);
}
