//! Storing whole blocks with the widest instructions that the CPU has. Fewer stores fill a
//! write-combining buffer sooner, and leave an interrupt less time to flush it half full.

use super::BLOCK;

/// Stores blocks, in rising order and each byte once.
///
/// # Safety
/// The pointer is aligned to 8 bytes, and writable for all the blocks.
pub(super) type Store = unsafe fn(*mut u8, &[[u8; BLOCK]]);

pub(super) fn widest() -> Store {
    available().next().unwrap_or(by_words)
}

/// The ways that this CPU has, widest first.
fn available() -> impl Iterator<Item = Store> {
    cpu::wide().into_iter().flatten().chain([by_words as Store])
}

unsafe fn by_words(to: *mut u8, blocks: &[[u8; BLOCK]]) {
    for (index, word) in blocks.as_flattened().as_chunks().0.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { (to.cast::<u64>().add(index)).write_volatile(u64::from_ne_bytes(*word)) };
    }
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2", not(miri)))]
mod cpu {
    use core::arch::asm;
    use core::arch::x86_64::*;

    use super::{BLOCK, Store};

    /// The store is written out, since the compiler may split a volatile one.
    macro_rules! store_by {
        ($name:ident, $feature:literal, $vector:ty, $class:ident, $instruction:literal) => {
            #[target_feature(enable = $feature)]
            unsafe fn $name(mut to: *mut u8, blocks: &[[u8; BLOCK]]) {
                for part in blocks.iter().flat_map(|it| it.chunks_exact(size_of::<$vector>())) {
                    // SAFETY: the caller's promise, and `part` is one vector.
                    unsafe {
                        asm!(
                            concat!($instruction, " [{}], {}"),
                            in(reg) to,
                            in($class) part.as_ptr().cast::<$vector>().read_unaligned(),
                            options(nostack, preserves_flags),
                        );
                        to = to.add(part.len());
                    }
                }
            }
        };
    }

    store_by!(by_64, "avx512f", __m512i, zmm_reg, "vmovdqu64");
    store_by!(by_32, "avx", __m256i, ymm_reg, "vmovdqu");
    store_by!(by_16, "sse2", __m128i, xmm_reg, "movdqu");

    pub fn wide() -> [Option<Store>; 3] {
        const XSAVE_AND_AVX: u32 = 0b11 << 27;
        const AVX512F: u32 = 1 << 16;
        // The OS must save the registers too: these are its bits for them.
        const YMM: u64 = 0x06;
        const ZMM: u64 = 0xe6;
        let has_avx = __cpuid(1).ecx & XSAVE_AND_AVX == XSAVE_AND_AVX;
        // SAFETY: the CPU has the instruction, and the OS has turned it on.
        let saved = if has_avx { unsafe { _xgetbv(0) } } else { 0 };
        let has_zmm = saved & ZMM == ZMM && __cpuid_count(7, 0).ebx & AVX512F != 0;
        [
            has_zmm.then_some(by_64),
            (saved & YMM == YMM).then_some(by_32),
            Some(by_16),
        ]
    }
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2", not(miri))))]
mod cpu {
    pub fn wide() -> [Option<super::Store>; 0] {
        []
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_width_stores_the_same_bytes() {
        let blocks = [0, 1, 2].map(|block| core::array::from_fn(|at| (block * BLOCK + at) as u8));
        for store in available() {
            let mut words = [u64::MAX; 26];
            // SAFETY: there is room after the first word.
            unsafe { store(words.as_mut_ptr().add(1).cast(), &blocks) };
            assert_eq!(
                zerocopy::IntoBytes::as_bytes(&words[1..25]),
                blocks.as_flattened()
            );
            assert_eq!([words[0], words[25]], [u64::MAX; 2]);
        }
    }
}
