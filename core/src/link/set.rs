//! A set of links that can be walked without looking at the others.

use alloc::vec::Vec;

use crate::Result;
use crate::device::Link;

/// Some of a device's links, in the order in which they joined.
#[derive(Default)]
pub struct LinkSet {
    members: Vec<Link>,
    is_member: Vec<bool>,
}

impl LinkSet {
    /// Makes room for every link up to `highest`.
    pub fn reserve(&mut self, highest: Link) -> Result<()> {
        let bound = self.is_member.len().max(highest as usize + 1);
        self.members.try_reserve(bound - self.members.len())?;
        self.is_member.try_reserve(bound - self.is_member.len())?;
        self.is_member.resize(bound, false);
        Ok(())
    }

    /// Adds `link`, unless it is a member or no room was made for it.
    #[inline]
    pub fn insert(&mut self, link: Link) {
        if let Some(is_member @ false) = self.is_member.get_mut(link as usize) {
            *is_member = true;
            self.members.push(link);
        }
    }

    /// Takes `link` out, if it is a member.
    pub fn remove(&mut self, link: Link) {
        if self.is_member.get(link as usize) == Some(&true) {
            self.retain(|member| member != link);
        }
    }

    /// Takes the newest member out.
    #[inline]
    pub fn pop(&mut self) -> Option<Link> {
        let link = self.members.pop()?;
        self.is_member[link as usize] = false;
        Some(link)
    }

    /// Takes out the members for which `keep` returns false.
    pub fn retain(&mut self, mut keep: impl FnMut(Link) -> bool) {
        self.members.retain(|link| {
            let kept = keep(*link);
            self.is_member[*link as usize] = kept;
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
