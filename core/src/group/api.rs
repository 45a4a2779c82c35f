//! Every collective call, in its blocking and its async form.

use alloc::vec::Vec;
use core::fmt;
use core::ops::Deref;

use super::channel::Port;
use super::members::Group;
use super::parts::Parts;
use super::reduction::{Plain, Reduction};
use super::staged::{AsyncEndpoint, Staged};
use super::{blocking, membership, moves, reductions};
use crate::device::Device;
use crate::{Endpoint, Result};

/// The blocking calls of a [`Group`], to which it derefs.
///
/// All members make the same calls in the same order, with the same root and operation. Lengths and
/// counts are in elements. A call that ends in `_v` takes a count for each member, whose parts lie
/// end to end in the order of rank. One that ends in `_vec` needs no counts, and allocates its
/// result. The others move as much for each member.
///
/// A call that fails, for any reason, ends the group: every later one fails, and so does any call of
/// another member that needs this one. Buffers that it would have written then hold anything.
/// [`survivors`](Self::survivors) makes a new group.
pub struct Collectives<'a, F: Device> {
    group: &'a mut Group,
    endpoint: &'a mut Endpoint<F>,
}

/// The calls of [`Collectives`], as futures. Members may differ in which form they use.
///
/// A call starts when it is first polled. Dropping it before that does nothing, and dropping it
/// after that and before its end counts as a failure, which ends the group.
pub struct AsyncCollectives<'a, E> {
    group: &'a mut Group,
    port: Staged<E>,
}

impl<F: Device> Endpoint<F> {
    /// The collective calls of a group that was made with this endpoint.
    #[inline]
    pub fn group<'a>(&'a mut self, group: &'a mut Group) -> Collectives<'a, F> {
        Collectives {
            group,
            endpoint: self,
        }
    }
}

impl<F: Device> Collectives<'_, F> {
    /// The endpoint, for ordinary sends and receives between collectives.
    pub fn endpoint(&mut self) -> &mut Endpoint<F> {
        self.endpoint
    }
}

impl<'a, E: AsyncEndpoint> AsyncCollectives<'a, E> {
    /// The collective calls of a group that was made with this endpoint.
    pub fn new(endpoint: E, group: &'a mut Group) -> Self {
        Self {
            group,
            port: Staged::new(endpoint),
        }
    }
}

macro_rules! calls {
    ($($module:ident {$(
        $(#[$doc:meta])*
        fn $name:ident $(<$element:ident>)? ($($argument:ident: $type:ty),*) -> $value:ty;
    )*})*) => {
        impl<F: Device> Collectives<'_, F> {$($(
            $(#[$doc])*
            pub fn $name $(<$element: Plain>)? (&mut self, $($argument: $type),*) -> Result<$value> {
                self.group.check_against(self.endpoint)?;
                blocking::run($module::$name((self.group, self.endpoint), $($argument),*))
            }
        )*)*}

        impl<E: AsyncEndpoint> AsyncCollectives<'_, E> {$($(
            $(#[$doc])*
            pub async fn $name $(<$element: Plain>)? (
                &mut self,
                $($argument: $type),*
            ) -> Result<$value> {
                self.port.with(|endpoint| self.group.check_against(endpoint))?;
                $module::$name((self.group, &mut self.port), $($argument),*).await
            }
        )*)*}
    };
}

calls! {
    reductions {
        /// Waits until every member has called it.
        fn barrier() -> ();

        /// Combines the members' values, element by element, and gives each the result in their
        /// place. It has the same bits on every member, and in every run with the same ranks on the
        /// same hosts.
        fn all_reduce<T>(values: &mut [T], operation: impl Reduction<T>) -> ();

        /// [`all_reduce`](Self::all_reduce), with the result in a buffer of its own.
        fn all_reduce_into<T>(from: &[T], into: &mut [T], operation: impl Reduction<T>) -> ();

        /// [`all_reduce`](Self::all_reduce) for a single value.
        fn all_reduce_one<T>(value: T, operation: impl Reduction<T>) -> T;

        /// Combines the members' values in place of the root's. The others' stay as they are.
        fn reduce<T>(root: usize, values: &mut [T], operation: impl Reduction<T>) -> ();

        /// [`reduce`](Self::reduce), with the result in `into`, which counts only on the root.
        fn reduce_into<T>(root: usize, from: &[T], into: &mut [T], operation: impl Reduction<T>) -> ();

        /// Replaces each member's values by the combination of those of ranks 0 to its own.
        fn scan<T>(values: &mut [T], operation: impl Reduction<T>) -> ();

        /// [`scan`](Self::scan), with the result in a buffer of its own.
        fn scan_into<T>(from: &[T], into: &mut [T], operation: impl Reduction<T>) -> ();

        /// Like [`scan`](Self::scan), and leaves out the member's own values. Rank 0 gets `identity`.
        fn exclusive_scan<T>(values: &mut [T], identity: T, operation: impl Reduction<T>) -> ();

        /// Combines the members' values, and gives each its equal share of the result.
        fn reduce_scatter<T>(from: &[T], into: &mut [T], operation: impl Reduction<T>) -> ();

        /// [`reduce_scatter`](Self::reduce_scatter), with shares of these counts.
        fn reduce_scatter_v<T>(
            from: &[T], counts: &[usize], into: &mut [T], operation: impl Reduction<T>
        ) -> ();
    }

    moves {
        /// Gives every member the root's values.
        fn broadcast<T>(root: usize, values: &mut [T]) -> ();

        /// [`broadcast`](Self::broadcast), where only the root knows the length.
        fn broadcast_vec<T>(root: usize, values: &mut Vec<T>) -> ();

        /// Gives the root every member's part. `into` counts only on the root.
        fn gather<T>(root: usize, own: &[T], into: &mut [T]) -> ();

        /// [`gather`](Self::gather), for parts of these counts, which only the root needs.
        fn gather_v<T>(root: usize, own: &[T], into: &mut [T], counts: &[usize]) -> ();

        /// [`gather`](Self::gather), for parts of any length. All but the root get no parts.
        fn gather_vec<T>(root: usize, own: &[T]) -> Parts<T>;

        /// Gives every member every member's part.
        fn all_gather<T>(own: &[T], into: &mut [T]) -> ();

        /// [`all_gather`](Self::all_gather), for parts of these counts.
        fn all_gather_v<T>(own: &[T], into: &mut [T], counts: &[usize]) -> ();

        /// [`all_gather_v`](Self::all_gather_v), where the member's own part is in its place already.
        fn all_gather_in_place<T>(values: &mut [T], counts: &[usize]) -> ();

        /// [`all_gather`](Self::all_gather), for parts of any length.
        fn all_gather_vec<T>(own: &[T]) -> Parts<T>;

        /// Gives each member its part of `from`, which counts only on the root.
        fn scatter<T>(root: usize, from: &[T], own: &mut [T]) -> ();

        /// [`scatter`](Self::scatter), for parts of these counts, which only the root needs.
        fn scatter_v<T>(root: usize, from: &[T], counts: &[usize], own: &mut [T]) -> ();

        /// [`scatter`](Self::scatter), for parts of any length, which only the root needs.
        fn scatter_vec<T>(root: usize, parts: &[impl AsRef<[T]> + Sync]) -> Vec<T>;

        /// Sends each member its equal share of `from`, and puts what each sends us in `into`.
        fn all_to_all<T>(from: &[T], into: &mut [T]) -> ();

        /// [`all_to_all`](Self::all_to_all), for parts of these counts.
        fn all_to_all_v<T>(
            from: &[T], from_counts: &[usize], into: &mut [T], into_counts: &[usize]
        ) -> ();

        /// [`all_to_all`](Self::all_to_all), for parts of any length. An empty one costs no message.
        fn all_to_all_vec<T>(parts: &[impl AsRef<[T]> + Sync]) -> Parts<T>;
    }

    membership {
        /// The group of the members that give the same `colour`, ranked by `key` and then as here.
        fn split(colour: usize, key: usize) -> Group;

        /// The group of the members on this host, in the same order. It waits for no one.
        fn split_by_host() -> Group;

        /// Ends this group, and waits until every member has called this too, died or closed.
        /// Those that called it get the same new group, ranked in the same order.
        ///
        /// One that dies meanwhile may be in it. Its first call then fails, and it has survivors
        /// of its own.
        fn survivors() -> Group;
    }
}

impl<F: Device> Deref for Collectives<'_, F> {
    type Target = Group;

    fn deref(&self) -> &Group {
        self.group
    }
}

impl<E> Deref for AsyncCollectives<'_, E> {
    type Target = Group;

    fn deref(&self) -> &Group {
        self.group
    }
}

impl<F: Device> fmt::Debug for Collectives<'_, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Collectives").field(self.group).finish()
    }
}

impl<E> fmt::Debug for AsyncCollectives<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncCollectives").field(self.group).finish()
    }
}
