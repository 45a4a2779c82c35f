//! What an endpoint needs from the system that it runs on.

use core::ops::{Add, Sub};
use core::time::Duration;

use crate::Result;

/// Something that the platform can sleep on: a file descriptor, where there is an OS.
pub type Descriptor = i32;

/// Nanoseconds on a clock that never goes back. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(pub u64);

impl Instant {
    /// Later than any deadline.
    pub const NEVER: Self = Self(u64::MAX);
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        let nanos = u64::try_from(span.as_nanos()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(nanos))
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Time, randomness and sleep for one endpoint. Without an OS, only the first two methods are
/// needed: the endpoint then polls instead of sleeping.
pub trait Platform: Send + Sync {
    /// The time now.
    fn now(&self) -> Instant;

    /// Fills `bytes` with values that no one else can predict.
    fn fill_random(&self, bytes: &mut [u8]) -> Result<()>;

    /// The time on the same clock, up to a few milliseconds late. Every idle poll reads it, so it
    /// should be as cheap as the system allows.
    fn coarse_now(&self) -> Instant {
        self.now()
    }

    /// A number that is equal between endpoints that may share memory, or 0 if unknown.
    fn host(&self) -> u32 {
        0
    }

    /// Lets another thread have this CPU.
    fn yield_now(&self) {
        core::hint::spin_loop();
    }

    /// Names the descriptors that end a [`sleep`](Self::sleep) by becoming readable, in place of
    /// those named before. They stay open until the next call.
    fn watch(&self, _descriptors: &[Descriptor]) -> Result<()> {
        Ok(())
    }

    /// Returns once a watched descriptor is readable, [`wake`](Self::wake) is called or `until`
    /// has come. It may return earlier.
    fn sleep(&self, _until: Instant) {}

    /// Ends the current or else the next [`sleep`](Self::sleep), from any thread.
    fn wake(&self) {}

    /// One descriptor that is readable whenever [`sleep`](Self::sleep) would return early. A sleep
    /// until a time that has passed clears what [`wake`](Self::wake) left on it.
    fn descriptor(&self) -> Result<Descriptor> {
        Err(crate::ErrorKind::Unsupported.into())
    }

    /// Tells the user of something that no caller can hear, such as a loss of data at a close.
    fn report(&self, message: core::fmt::Arguments<'_>) {
        crate::alert!("{message}");
    }

    /// Whether this process is a forked child of the one that opened the endpoint. The links are
    /// then its parent's, so closing or dropping the endpoint leaves them alone.
    fn is_inherited(&self) -> bool {
        false
    }

    /// A random word.
    fn random(&self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill_random(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }
}
