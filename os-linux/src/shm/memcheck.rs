//! Telling valgrind of bytes that another process stored in ours.

use tagwire_core::memory::Span;

/// Memcheck's request to make bytes defined if they are addressable: `MC`, and number 11.
const DEFINE_IF_ADDRESSABLE: usize = 0x4d43_0000 + 11;

/// Does nothing unless the process runs under valgrind's memcheck.
pub fn mark_defined(bytes: Span) {
    let request = [
        DEFINE_IF_ADDRESSABLE,
        bytes.start.addr(),
        bytes.len,
        0,
        0,
        0,
    ];
    // valgrind knows a request by four rotations that add up to none, and an idle instruction.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a CPU changes only its flags. valgrind reads the request, and answers in `rdx`.
    unsafe {
        core::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request.as_ptr(), inout("rdx") 0usize => _, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a CPU changes nothing. valgrind reads the request, and answers in `x3`.
    unsafe {
        core::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") request.as_ptr(), inout("x3") 0usize => _, options(nostack),
        );
    }
    let _ = request;
}
