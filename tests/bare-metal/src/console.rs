//! Output on the serial port, and the end of the run.

use core::arch::asm;
use core::fmt::{self, Write};

const SERIAL_PORT: u16 = 0x3f8;
const EXIT_PORT: u16 = 0xf4;

fn write_port(port: u16, byte: u8) {
    // SAFETY: neither of our ports touches memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") byte, options(nomem, nostack)) };
}

struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| write_port(SERIAL_PORT, byte));
        Ok(())
    }
}

pub fn say(line: fmt::Arguments<'_>) {
    let _ = writeln!(Serial, "{line}");
}

/// QEMU exits with 33 for a success. A triple fault would give 0.
pub fn exit(success: bool) -> ! {
    loop {
        write_port(EXIT_PORT, if success { 16 } else { 1 });
    }
}

#[panic_handler]
fn panic(panic: &core::panic::PanicInfo<'_>) -> ! {
    say(format_args!("{panic}"));
    exit(false)
}
