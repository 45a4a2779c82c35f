//! Storing whole blocks with the widest instructions that the CPU has. Fewer stores fill a
//! write-combining buffer sooner, and leave an interrupt less time to flush it half full.

use super::BLOCK;

/// Stores blocks, in rising order and each byte once.
///
/// # Safety
/// The pointer is aligned to 8 bytes, and writable for all the blocks.
#[derive(Clone, Copy)]
pub(super) struct Store {
    pub one: unsafe fn(*mut u8, &[u8; BLOCK]),
    pub many: unsafe fn(*mut u8, &[[u8; BLOCK]]),
}

/// The [`Store`] that stores each `$word` by `$store`, with these attributes on its functions.
macro_rules! store_by {
    ($(#[$attribute:meta])* $word:ty, |$to:ident, $value:ident| $store:expr) => {{
        $(#[$attribute])*
        #[inline]
        unsafe fn one(to: *mut u8, block: &[u8; BLOCK]) {
            for index in 0..BLOCK / size_of::<$word>() {
                // SAFETY: the caller's promise, and the word lies within the block.
                unsafe {
                    let $to = to.cast::<$word>().add(index);
                    let $value = block.as_ptr().cast::<$word>().add(index).read_unaligned();
                    $store;
                }
            }
        }

        $(#[$attribute])*
        unsafe fn many(to: *mut u8, blocks: &[[u8; BLOCK]]) {
            for (index, block) in blocks.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { one(to.add(index * BLOCK), block) };
            }
        }

        Store { one, many }
    }};
}

const BY_WORDS: Store = store_by!(u64, |to, word| to.write_volatile(word));

pub(super) fn widest() -> Store {
    available().next().unwrap_or(BY_WORDS)
}

/// The ways that this CPU has, widest first.
fn available() -> impl Iterator<Item = Store> {
    cpu::wide().into_iter().flatten().chain([BY_WORDS])
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2", not(miri)))]
mod cpu {
    use core::arch::asm;
    use core::arch::x86_64::*;

    use super::{BLOCK, Store};

    /// The store is written out, since the compiler may split a volatile one.
    macro_rules! by_vectors {
        ($feature:literal, $vector:ty, $class:ident, $instruction:literal) => {
            store_by!(
                #[target_feature(enable = $feature)]
                $vector,
                |to, vector| asm!(
                    concat!($instruction, " [{}], {}"),
                    in(reg) to,
                    in($class) vector,
                    options(nostack, preserves_flags),
                )
            )
        };
    }

    const BY_64: Store = by_vectors!("avx512f", __m512i, zmm_reg, "vmovdqu64");
    const BY_32: Store = by_vectors!("avx", __m256i, ymm_reg, "vmovdqu");
    const BY_16: Store = by_vectors!("sse2", __m128i, xmm_reg, "movdqu");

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
            has_zmm.then_some(BY_64),
            (saved & YMM == YMM).then_some(BY_32),
            Some(BY_16),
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
            unsafe {
                (store.one)(words.as_mut_ptr().add(1).cast(), &blocks[0]);
                (store.many)(words.as_mut_ptr().add(9).cast(), &blocks[1..]);
            }
            assert_eq!(
                zerocopy::IntoBytes::as_bytes(&words[1..25]),
                blocks.as_flattened()
            );
            assert_eq!([words[0], words[25]], [u64::MAX; 2]);
        }
    }
}
