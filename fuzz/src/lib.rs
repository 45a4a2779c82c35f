//! The fuzz targets. Each module has a `run` that takes any bytes and panics on a fault.
//!
//! They build on stable Rust too, where the tests run them on seeded input and each program in
//! `targets/` replays the files that it is given.

pub mod cards;
pub mod datagrams;
pub mod ethernet;
pub mod frames;
mod input;
pub mod operations;
pub mod packets;
pub mod shm_ring;
#[cfg(test)]
mod tests;
pub mod text;

/// Makes a program of the target in this module.
#[macro_export]
macro_rules! target {
    ($module:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
            $crate::$module::run(bytes);
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for file in std::env::args_os().skip(1) {
                $crate::$module::run(&std::fs::read(file)?);
            }
            Ok(())
        }
    };
}

/// How many things a run got past the first checks: lines parsed, operations ended, and the like.
/// The tests use it to notice a target that no longer reaches its subject.
pub type Reach = usize;
