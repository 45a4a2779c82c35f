//! Real processes that are killed, stopped, starved and misconfigured.
//!
//! `make abuse` also runs the ignored tests, which are long or need more than Rust.
#![cfg(target_os = "linux")]

/// Makes a test for shm, tcp and udp out of a function that takes the device's name.
macro_rules! on_every_device {
    ($($(#[$attribute:meta])* $test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            $(#[$attribute])*
            fn shm() {
                super::$test("shm");
            }

            #[test]
            $(#[$attribute])*
            fn tcp() {
                super::$test("tcp");
            }

            #[test]
            $(#[$attribute])*
            fn udp() {
                super::$test("udp");
            }
        }
    )*};
}

/// Likewise for the card drivers, on their models.
macro_rules! on_the_models {
    ($($test:ident),* $(,)?) => {
        on_the_models!(@each hfi1_model "hfi1-model" $($test)*);
        on_the_models!(@each hermon_model "hermon-model" $($test)*);
    };
    (@each $module:ident $device:literal $($test:ident)*) => {
        mod $module {$(
            #[test]
            #[ignore = "long"]
            fn $test() {
                super::$test($device);
            }
        )*}
    };
}

mod clients;
mod connections;
mod deaths;
mod denials;
mod first_sends;
mod floods;
mod forks;
mod guest;
mod limits;
mod memcheck;
mod mismatches;
mod namespaces;
mod requests;
mod scale;
mod settings;
mod signals;
mod small_messages;
mod transit;
mod waiting;

use tagwire_tests::pattern;
use tagwire_tests::ranks::{crowd, heap, process, rank, system};

#[global_allocator]
static ALLOCATOR: heap::Counting = heap::Counting;

/// A fraction that successive seeds spread evenly from 0 to 1.
fn scattered(seed: u64) -> f64 {
    seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) as f64 / u64::MAX as f64
}
