//! State that an image with no OS can do without, and then takes neither room nor code.

use crate::memory::HAS_ROOM_FOR_CODE;

/// Whether traffic is counted.
pub(crate) const IS_COUNTING: bool = HAS_ROOM_FOR_CODE || cfg!(feature = "stats");

/// What only counting needs.
pub(crate) type IfCounting<T> = Spare<T, { IS_COUNTING as usize }>;
/// What only a host has.
pub(crate) type IfHosted<T> = Spare<T, { HAS_ROOM_FOR_CODE as usize }>;

/// A `T` if `N` is 1, and nothing if it is 0.
pub(crate) struct Spare<T, const N: usize>([T; N]);

impl<T: Default, const N: usize> Default for Spare<T, N> {
    #[inline(always)]
    fn default() -> Self {
        Self(core::array::from_fn(|_| T::default()))
    }
}

impl<T, const N: usize> Spare<T, N> {
    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        self.0.first()
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.0.first_mut()
    }

    #[inline(always)]
    pub fn update(&mut self, change: impl FnOnce(&mut T)) {
        if let Some(value) = self.get_mut() {
            change(value);
        }
    }
}
