//! Measurements and checks of memory. An image of your own can do without this file.

use alloc::vec::Vec;

use tagwire::{Endpoint, ErrorKind, Heap, Result};

use crate::console::say;

unsafe extern "C" {
    static stack_bottom: u8;
    static stack_top: u8;
}

/// What `boot.s` fills the stack with.
const PAINT: u8 = 0xa5;

pub fn report() {
    let (bottom, top) = (&raw const stack_bottom, &raw const stack_top);
    let size = top.addr() - bottom.addr();
    // SAFETY: these are the bytes of the stack.
    let is_painted = |at: &usize| unsafe { bottom.wrapping_add(*at).read_volatile() } == PAINT;
    let stack = size - (0..size).take_while(is_painted).count();
    assert!(stack < size, "the stack has overflowed");
    let heap = Heap::usage();
    assert_eq!(heap.used, 0, "the endpoint has left bytes in the heap");
    say(format_args!("heap: {} bytes of {}", heap.peak, heap.size));
    say(format_args!("stack: {stack} bytes of {size}"));
}

/// Fills the heap, and sees operations fail for that reason and work again afterwards.
pub fn run_out_of_memory(endpoint: &mut Endpoint) -> Result<()> {
    let me = endpoint.add_peer(&endpoint.address())?;
    let mut ballast = Vec::<Vec<u8>>::with_capacity(256);
    for len in (0..20).rev().map(|power| 1 << power) {
        let block = || {
            let mut block = Vec::new();
            block.try_reserve_exact(len).ok().map(|()| block)
        };
        ballast.extend(core::iter::from_fn(block));
    }
    let refusal = endpoint.send(me, 0, &7u8).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    endpoint.progress();
    drop(ballast);

    let mut byte = 0u8;
    endpoint.send(me, 0, &8u8)?;
    endpoint.recv(me, 0, &mut byte)?;
    assert_eq!(byte, 8);
    say(format_args!("survived: {refusal}"));
    Ok(())
}
