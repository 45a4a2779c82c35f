//! The port: what tagwire needs to know of QEMU's q35 machine.

use core::arch::global_asm;
use core::arch::x86_64::{_rdrand64_step, _rdtsc};
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tagwire::{Heap, Machine, Pci, Result};

global_asm!(include_str!("boot.s"), options(att_syntax));

const PCI_CONFIGURATION: u64 = 0xb000_0000;
const HPET: usize = 0xfed0_0000;
/// How much `boot.s` maps.
const MAPPED: u64 = 512 << 30;

#[global_allocator]
static HEAP: Heap = Heap;
static mut MEMORY: [MaybeUninit<u8>; 1 << 20] = [MaybeUninit::uninit(); _];
/// Nanoseconds for 2^32 cycles.
static PACE: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// It is called once.
pub unsafe fn start() -> Result<Pci> {
    calibrate();
    let memory = &raw mut MEMORY;
    // SAFETY: nothing else uses the memory or the cards, and every address maps to itself.
    unsafe {
        let machine = Machine {
            memory: &mut *memory,
            now: || ((cycles() * u128::from(PACE.load(Relaxed))) >> 32) as u64,
            seed: (u128::from(random()) << 64 | u128::from(random())).to_ne_bytes(),
            to_physical: |place| place as u64,
            map: |address, len| match address.saturating_add(len as u64) {
                ..=MAPPED => address as *mut u8,
                _ => core::ptr::null_mut(),
            },
            relax: core::hint::spin_loop,
        };
        machine.start()?;
        Pci::ecam(PCI_CONFIGURATION)
    }
}

fn cycles() -> u128 {
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe { _rdtsc() }.into()
}

/// Times the cycle counter for 10 ms by the HPET, which is too slow to be the clock itself.
fn calibrate() {
    let [period, enable, count] = [0x04, 0x10, 0xf0].map(|offset| (HPET + offset) as *mut u32);
    // SAFETY: the machine has these registers.
    let read = |register: *mut u32| u128::from(unsafe { register.read_volatile() });
    let nanos = || read(count) * read(period) / 1_000_000;
    // SAFETY: as above.
    unsafe { enable.write_volatile(1) };
    let (start, first) = (nanos(), cycles());
    while nanos() < start + 10_000_000 {}
    let pace = ((nanos() - start) << 32) / (cycles() - first);
    PACE.store(pace as u64, Relaxed);
}

fn random() -> u64 {
    let mut word = 0;
    // SAFETY: `boot` asks for a CPU that has the instruction.
    let drawn = (0..100).any(|_| unsafe { _rdrand64_step(&mut word) } == 1);
    assert!(drawn, "the CPU gives no random numbers");
    word
}
