//! The machine, as C describes it.

use core::ffi::{c_char, c_void};

use spin::Once;
use tagwire_core::{Error, ErrorKind};

use crate::status::{Status, attempt};

/// All that tagwire needs to know of the machine under it.
#[repr(C)]
pub struct Machine {
    /// The library's heap, from which cards get their memory too. 1 MiB serves two ranks.
    pub memory: *mut c_void,
    /// Its length.
    pub memory_len: usize,
    /// Bits that no one can predict, and that differ with each boot and between machines.
    pub seed: [u8; 16],
    /// Nanoseconds on a clock that never goes back.
    pub now: Option<extern "C" fn() -> u64>,
    /// The address at which cards reach a byte of `memory`. Null if it is the byte's own.
    pub to_physical: Option<extern "C" fn(place: *const c_void) -> u64>,
    /// Maps a card's memory for good, or returns null. Null if it is at its physical address.
    pub map: Option<extern "C" fn(address: u64, len: usize) -> *mut c_void>,
    /// Called between the polls of a long wait. It may be null.
    pub relax: Option<extern "C" fn()>,
    /// Reports a bug in the library, and should not return. It may be null.
    pub fatal: Option<extern "C" fn(message: *const c_char)>,
}

struct Started(Machine);

// SAFETY: only its functions are used, and they belong to no thread.
unsafe impl Send for Started {}
// SAFETY: as above.
unsafe impl Sync for Started {}

static STARTED: Once<Started> = Once::new();

fn hook<F>(choose: fn(&Machine) -> Option<F>) -> Option<F> {
    choose(&STARTED.get()?.0)
}

/// Makes this the machine of the image. Call it once, before all else.
///
/// # Safety
/// The machine is as described, and its memory is the library's for good. If a card is used, that
/// memory is contiguous as cards see it too, and coherent with them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_start(machine: Option<&Machine>) -> Status {
    attempt(|| {
        // There is no heap yet for a formatted message.
        let lacking = "the machine needs `memory` and `now`";
        let machine = machine.filter(|it| !it.memory.is_null() && it.now.is_some());
        let machine = machine.ok_or(Error::new(ErrorKind::Invalid, lacking))?;
        // SAFETY: the caller's promise.
        unsafe {
            tagwire_bare::Machine {
                memory: core::slice::from_raw_parts_mut(machine.memory.cast(), machine.memory_len),
                now: || hook(|it| it.now).map_or(0, |now| now()),
                seed: machine.seed,
                to_physical: |at| hook(|it| it.to_physical).map_or(at as u64, |f| f(at.cast())),
                map: |at, len| hook(|it| it.map).map_or(at as _, |map| map(at, len).cast()),
                relax: || hook(|it| it.relax).map_or_else(core::hint::spin_loop, |relax| relax()),
            }
            .start()?;
        }
        STARTED.call_once(|| Started(Machine { ..*machine }));
        Ok(())
    })
}

#[cfg(target_os = "none")]
#[global_allocator]
static HEAP: tagwire_bare::Heap = tagwire_bare::Heap;

#[cfg(target_os = "none")]
#[panic_handler]
fn panic(panic: &core::panic::PanicInfo<'_>) -> ! {
    let mut message = [0; 256];
    // SAFETY: that is the array's length.
    unsafe { crate::status::write_text(message.as_mut_ptr(), message.len(), panic) };
    if let Some(fatal) = hook(|it| it.fatal) {
        fatal(message.as_ptr());
    }
    loop {
        core::hint::spin_loop();
    }
}
