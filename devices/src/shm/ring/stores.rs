//! Whether long chunks are written through the cache or past it.
//!
//! Between cores that share a cache, ordinary stores are much the faster. Between dies or sockets,
//! each line must first be won back from the reader, and going through memory is up to twice as
//! fast. A virtual machine hides which case holds, and threads move, so the writer keeps trying both.

use tagwire_core::memory::copy;

use tagwire_core::memory::copy_short;

use super::{COMPACT, LINE};

/// Shorter copies do not repay the fence that follows streaming stores.
pub const LEAST_STREAMED: usize = 1536;
/// The last two of this many long copies are a trial, one for each way.
const CYCLE: u8 = 128;
/// How many trials in a row change the choice.
const CONVINCING: u8 = 3;

#[derive(Default)]
pub struct Stores {
    streaming: bool,
    /// How many of the last trials spoke against the choice.
    dissent: u8,
    turn: u8,
    /// Ticks per KiB in the first half of the trial.
    cached_cost: u64,
}

impl Stores {
    /// Copies `from`. A release store that follows publishes it.
    ///
    /// # Safety
    /// `to` is writable for as many bytes.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn copy(&mut self, from: &[u8], to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            if !COMPACT && from.len() <= LINE {
                copy_short(from, to);
            } else if cpu::STREAMS && from.len() >= LEAST_STREAMED {
                self.copy_long(from, to);
            } else {
                copy(from.as_ptr(), to, from.len());
            }
        }
    }

    /// Whether the next few long copies go through the cache, and are no trial. Only then may their
    /// cache lines be fetched in advance, which would spoil a streaming store or a measurement.
    pub fn will_cache(&self) -> bool {
        !self.streaming && self.turn < CYCLE - 5
    }

    /// Whether it pays to fetch more than a few dozen cache lines in advance. It does on a Skylake
    /// Xeon, but makes a 4 KiB reply a quarter slower on an EPYC.
    pub fn may_fetch_many() -> bool {
        !cpu::is_amd()
    }

    unsafe fn copy_long(&mut self, from: &[u8], to: *mut u8) {
        self.turn = (self.turn + 1) % CYCLE;
        // SAFETY: the caller's promise.
        let write = |streaming| unsafe {
            match streaming {
                true => cpu::stream(from, to),
                false => copy(from.as_ptr(), to, from.len()),
            }
        };
        let cost = |streaming| {
            let start = cpu::ticks();
            write(streaming);
            (cpu::ticks().wrapping_sub(start) << 10) / from.len() as u64
        };
        match CYCLE - self.turn {
            2 => self.cached_cost = cost(false),
            // Streaming must win clearly, as it takes memory bandwidth from others.
            1 => self.hear(self.cached_cost / 6 > cost(true) / 5),
            _ => write(self.streaming),
        }
    }

    fn hear(&mut self, streaming_won: bool) {
        self.dissent = if streaming_won == self.streaming {
            0
        } else {
            self.dissent + 1
        };
        if self.dissent == CONVINCING {
            (self.streaming, self.dissent) = (streaming_won, 0);
        } else if self.dissent > 0 {
            self.turn = CYCLE - 8;
        }
    }
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod cpu {
    use core::arch::x86_64::{
        __cpuid, _mm_lfence, _mm_loadu_si128, _mm_mfence, _mm_sfence, _mm_stream_si128, _rdtsc,
    };
    use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::super::LINE;

    pub const STREAMS: bool = true;

    /// The answer is kept, since a hypervisor traps the question.
    pub fn is_amd() -> bool {
        static VENDOR: AtomicU32 = AtomicU32::new(0);
        if VENDOR.load(Relaxed) == 0 {
            VENDOR.store(__cpuid(0).ebx, Relaxed);
        }
        VENDOR.load(Relaxed).to_le_bytes() == *b"Auth"
    }

    /// The time stamp counter, once all earlier stores are done.
    pub fn ticks() -> u64 {
        // SAFETY: SSE2 is there, and these touch no memory.
        unsafe {
            _mm_mfence();
            _mm_lfence();
            _rdtsc()
        }
    }

    /// # Safety
    /// `to` is writable for as many bytes as `from` has.
    pub unsafe fn stream(from: &[u8], to: *mut u8) {
        let (head, rest) = from.split_at(to.align_offset(LINE).min(from.len()));
        let (lines, tail) = rest.as_chunks::<LINE>();
        // SAFETY: the caller's promise. Whole lines are aligned, and are fenced before any reader.
        unsafe {
            to.copy_from_nonoverlapping(head.as_ptr(), head.len());
            (to.add(from.len() - tail.len())).copy_from_nonoverlapping(tail.as_ptr(), tail.len());
            for (at, line) in lines.iter().enumerate() {
                let place = to.add(head.len() + at * LINE);
                for part in [0, 16, 32, 48] {
                    let value = _mm_loadu_si128(line.as_ptr().add(part).cast());
                    _mm_stream_si128(place.add(part).cast(), value);
                }
            }
            _mm_sfence();
        }
    }
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
mod cpu {
    pub const STREAMS: bool = false;

    pub fn is_amd() -> bool {
        false
    }

    pub fn ticks() -> u64 {
        0
    }

    pub unsafe fn stream(from: &[u8], to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::vec;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn each_way_copies_exactly_its_bytes_at_any_alignment() {
        let source: Vec<u8> = (0..4000u32).map(|at| (at % 251 + 1) as u8).collect();
        for (streaming, turn) in [(false, 0), (true, 0), (true, CYCLE - 3), (false, CYCLE - 2)] {
            for (offset, len) in (0..130).map(|offset| (offset, LEAST_STREAMED + 7 * offset)) {
                let mut target = vec![0; 4000];
                let mut stores = Stores {
                    streaming,
                    turn,
                    ..Stores::default()
                };
                // SAFETY: the target is longer than any offset and length here.
                unsafe { stores.copy(&source[3..][..len], target[offset..].as_mut_ptr()) };
                let expected = [
                    &vec![0; offset],
                    &source[3..][..len],
                    &vec![0; 4000 - offset - len],
                ];
                assert!(target == expected.concat());
            }
        }
    }

    #[test]
    fn only_trials_in_a_row_change_the_choice() {
        let mut stores = Stores::default();
        let choices = [true, true, false, true, true, true, false].map(|streaming_won| {
            stores.hear(streaming_won);
            stores.streaming
        });
        assert_eq!(choices, [false, false, false, false, false, true, true]);
    }
}
