//! An image with no operating system that talks to other tagwire endpoints.
//!
//! Its command line holds settings (`TAGWIRE_NAME=VALUE`), `peer=ADDRESS` for each endpoint to
//! call, and `rounds=N` to repeat the exchange. With no peer, it waits for one call. With `sum`,
//! it then joins its peers in an allreduce.

#![no_std]
#![no_main]

extern crate alloc;

mod budgets;
mod console;
mod exchange;
mod pc;
#[cfg(feature = "collectives")]
#[expect(dead_code, reason = "only Linux ranks accept")]
mod sum;

use core::ffi::{CStr, c_char};

use console::say;
use tagwire::{Error, ErrorKind, Options, Pci, Result};

/// Messages go straight to and from it, so it need not be in the heap.
static mut BUFFER: [u8; exchange::LONGEST] = [0; _];

/// # Safety
/// Only `boot.s` calls it.
#[unsafe(no_mangle)]
unsafe extern "C" fn main(command_line: *const c_char) -> ! {
    let buffer = &raw mut BUFFER;
    // SAFETY: this runs once, and QEMU passes a C string.
    let (pci, buffer, line) = unsafe { (pc::start(), &mut *buffer, CStr::from_ptr(command_line)) };
    let line = line.to_str().expect("the command line is not UTF-8");
    let outcome = pci.and_then(|pci| run(pci, line, buffer));
    match &outcome {
        Ok(()) => budgets::report(),
        Err(error) => say(format_args!("error: {error}")),
    }
    console::exit(outcome.is_ok())
}

fn run(mut pci: Pci, line: &str, buffer: &mut [u8]) -> Result<()> {
    let values = |key| line.split(' ').filter_map(move |it| it.strip_prefix(key));
    let rounds = values("rounds=").next().map_or(Ok(1), str::parse);
    let rounds = rounds.map_err(|_| Error::new(ErrorKind::Invalid, "rounds= takes a number"))?;

    let options = Options::new().command_line(line);
    let mut endpoint = match cfg!(feature = "virtio") {
        true => options.pci(&mut pci).open()?,
        false => options.pci_ivshmem(&mut pci).open()?,
    };
    if line.split(' ').any(|word| word == "starve") {
        budgets::run_out_of_memory(&mut endpoint)?;
    }

    for address in values("peer=") {
        let peer = endpoint.add_peer(&address.parse()?)?;
        exchange::call(&mut endpoint, peer, rounds, buffer, say)?;
    }
    #[cfg(feature = "collectives")]
    if line.split(' ').any(|word| word == "sum") {
        let ranks = values("peer=").map(|address| endpoint.add_peer(&address.parse()?));
        let ranks = ranks.collect::<Result<_>>()?;
        let size = sum::invite(&mut endpoint, ranks)?;
        say(format_args!("sums checked among {size}"));
    }
    if values("peer=").next().is_none() {
        say(format_args!("peer={}", endpoint.address()));
        exchange::answer(&mut endpoint, buffer, say)?;
    }
    endpoint.close()
}
