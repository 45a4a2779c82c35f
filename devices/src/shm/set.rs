//! A set of links that can be walked without looking at the others.

use alloc::vec::Vec;

use tagwire_core::Result;
use tagwire_core::device::Link;

#[derive(Default)]
pub struct LinkSet {
    members: Vec<Link>,
    present: Vec<bool>,
}

impl LinkSet {
    /// Makes room for `link`, so that inserting it never allocates.
    pub fn reserve(&mut self, link: Link) -> Result<()> {
        let bound = self.present.len().max(link as usize + 1);
        self.members.try_reserve(bound - self.members.len())?;
        self.present.try_reserve(bound - self.present.len())?;
        self.present.resize(bound, false);
        Ok(())
    }

    pub fn insert(&mut self, link: Link) {
        if let Some(present @ false) = self.present.get_mut(link as usize) {
            *present = true;
            self.members.push(link);
        }
    }

    pub fn remove(&mut self, link: Link) {
        if self.present.get(link as usize) == Some(&true) {
            self.retain(|member| member != link);
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Link) -> bool) {
        self.members.retain(|link| {
            let kept = keep(*link);
            self.present[*link as usize] = kept;
            kept
        });
    }

    /// Moves the first `count` members to the end.
    #[inline]
    pub fn rotate(&mut self, count: usize) {
        if count < self.members.len() {
            self.members.rotate_left(count);
        }
    }
}

impl core::ops::Deref for LinkSet {
    type Target = [Link];

    #[inline(always)]
    fn deref(&self) -> &[Link] {
        &self.members
    }
}
