//! Every collective, checked against what one process would compute. The same text makes the
//! blocking check and the async one.

use tagwire_core::device::Device;
use tagwire_core::reduction::Sum;
use tagwire_core::{AsyncCollectives, AsyncEndpoint, Collectives, Result};

/// What all members agree on.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// For the calls that have one.
    pub root: usize,
    /// The elements of a broadcast or a reduction.
    pub len: usize,
    /// The elements of each part, or for parts that vary, the most.
    pub part: usize,
    /// Whether every member may have a link to every other.
    pub is_dense: bool,
}

/// A triangular matrix. Its size is no power of two, and its product does not commute.
type Matrix = [u32; 3];

fn multiply([a, b, c]: Matrix, [d, e, f]: Matrix) -> Matrix {
    let corner = a.wrapping_mul(e).wrapping_add(b.wrapping_mul(f));
    [a.wrapping_mul(d), corner, c.wrapping_mul(f)]
}

fn word(from: usize, to: usize, index: usize) -> u64 {
    let place = (from as u64) << 44 | (to as u64) << 28 | index as u64;
    let mixed = (place + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

fn words(from: usize, to: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| word(from, to, index)).collect()
}

/// Odd diagonals keep a long product from becoming zero.
fn matrix(rank: usize, index: usize) -> Matrix {
    let word = word(rank, 0, index);
    [
        word as u32 | 1,
        (word >> 16) as u32,
        (word >> 32) as u32 | 1,
    ]
}

/// The products over the first `ranks` ranks.
fn products(ranks: usize, len: usize) -> Vec<Matrix> {
    let product = |index| {
        (0..ranks).fold([1, 0, 1], |so_far, rank| {
            multiply(so_far, matrix(rank, index))
        })
    };
    (0..len).map(product).collect()
}

fn sums(ranks: usize, len: usize) -> Vec<u64> {
    let sum = |index| (0..ranks).fold(0u64, |sum, rank| sum.wrapping_add(word(rank, 0, index)));
    (0..len).map(sum).collect()
}

impl Case {
    /// The length of a part that varies. Some are empty, and most are unless the case is dense.
    fn count(&self, from: usize, to: usize) -> usize {
        let is_used = self.is_dense || from.abs_diff(to) <= 2 || from.min(to) == 0;
        usize::from(is_used) * self.part * ((2 * from + to + 1) % 3) / 2
    }
}

macro_rules! checks {
    ($world:ident, $case:ident $(, $await:tt)?) => {{
        let (me, size, Case { root, len, part, .. }) = ($world.rank(), $world.size(), $case);
        let is_root = me == root;
        macro_rules! same {
            ($got:expr, $model:expr, $call:literal) => {
                assert!($got == $model, "{} on rank {me} of {size}, in {:?}", $call, $case)
            };
        }
        let each = |part_of: &dyn Fn(usize) -> Vec<u64>| (0..size).map(part_of).collect::<Vec<_>>();
        $world.barrier()$(.$await)??;

        let mut values = words(me, 0, len);
        $world.broadcast(root, &mut values)$(.$await)??;
        same!(values, words(root, 0, len), "broadcast");
        let mut values = words(me, 1, if is_root { len } else { me % 3 });
        $world.broadcast_vec(root, &mut values)$(.$await)??;
        same!(values, words(root, 1, len), "broadcast_vec");

        let (own, all_sums) = (words(me, 0, len), sums(size, len));
        let matrices: Vec<_> = (0..len).map(|index| matrix(me, index)).collect();
        let (all_products, blank) = (products(size, len), vec![[0; 3]; len]);
        let mut values = own.clone();
        $world.all_reduce(&mut values, Sum)$(.$await)??;
        same!(values, all_sums, "all_reduce");
        let mut into = blank.clone();
        $world.all_reduce_into(&matrices, &mut into, multiply)$(.$await)??;
        same!(into, all_products, "all_reduce_into");
        let one = $world.all_reduce_one(matrix(me, 0), multiply)$(.$await)??;
        same!(one, products(size, 1)[0], "all_reduce_one");
        let mut values = matrices.clone();
        $world.reduce(root, &mut values, multiply)$(.$await)??;
        same!(&values, if is_root { &all_products } else { &matrices }, "reduce");
        let mut into = vec![0; if is_root { len } else { 0 }];
        $world.reduce_into(root, &own, &mut into, Sum)$(.$await)??;
        same!(into, all_sums[..into.len()], "reduce_into");

        let mut values = own.clone();
        $world.scan(&mut values, Sum)$(.$await)??;
        same!(values, sums(me + 1, len), "scan");
        let mut into = blank.clone();
        $world.scan_into(&matrices, &mut into, multiply)$(.$await)??;
        same!(into, products(me + 1, len), "scan_into");
        let mut values = matrices.clone();
        $world.exclusive_scan(&mut values, [1, 0, 1], multiply)$(.$await)??;
        same!(values, products(me, len), "exclusive_scan");

        let counts: Vec<_> = (0..size).map(|rank| $case.count(rank, 0)).collect();
        let (start, total) = (counts[..me].iter().sum::<usize>(), counts.iter().sum());
        let product = |index| (0..size).map(|rank| matrix(rank, index)).reduce(multiply).unwrap();
        let from: Vec<_> = (0..size * part).map(|index| matrix(me, index)).collect();
        let mut into = vec![[0; 3]; part];
        $world.reduce_scatter(&from, &mut into, multiply)$(.$await)??;
        same!(into, Vec::from_iter((me * part..).take(part).map(product)), "reduce_scatter");
        let mut into = vec![[0; 3]; counts[me]];
        $world.reduce_scatter_v(&from[..total], &counts, &mut into, multiply)$(.$await)??;
        same!(into, Vec::from_iter((start..).take(counts[me]).map(product)), "reduce_scatter_v");

        let even = each(&|rank| words(rank, 2, part));
        let varied = each(&|rank| words(rank, 3, counts[rank]));
        let (all_even, all_varied) = (even.concat(), varied.concat());
        let at_root = |len: usize| if is_root { len } else { 0 };
        let (root_counts, root_parts) = (&counts[..at_root(size)], &varied[..at_root(size)]);
        let mut into = vec![0; at_root(size * part)];
        $world.gather(root, &even[me], &mut into)$(.$await)??;
        same!(into, all_even[..into.len()], "gather");
        let mut into = vec![0; at_root(total)];
        $world.gather_v(root, &varied[me], &mut into, root_counts)$(.$await)??;
        same!(into, all_varied[..into.len()], "gather_v");
        let parts = $world.gather_vec(root, &varied[me])$(.$await)??;
        same!(Vec::from_iter(parts.iter()), root_parts, "gather_vec");

        let mut into = vec![0; size * part];
        $world.all_gather(&even[me], &mut into)$(.$await)??;
        same!(into, all_even, "all_gather");
        let mut into = vec![0; total];
        $world.all_gather_v(&varied[me], &mut into, &counts)$(.$await)??;
        same!(into, all_varied, "all_gather_v");
        into.fill(0);
        into[start..][..counts[me]].copy_from_slice(&varied[me]);
        $world.all_gather_in_place(&mut into, &counts)$(.$await)??;
        same!(into, all_varied, "all_gather_in_place");
        let parts = $world.all_gather_vec(&varied[me])$(.$await)??;
        same!(Vec::from_iter(parts.iter()), varied, "all_gather_vec");

        let mut own = vec![0; part];
        $world.scatter(root, &all_even[..at_root(size * part)], &mut own)$(.$await)??;
        same!(own, even[me], "scatter");
        let mut own = vec![0; counts[me]];
        $world.scatter_v(root, &all_varied[..at_root(total)], root_counts, &mut own)$(.$await)??;
        same!(own, varied[me], "scatter_v");
        same!($world.scatter_vec(root, root_parts)$(.$await)??, varied[me], "scatter_vec");

        let (from, mut into) = (each(&|to| words(me, to, part)).concat(), vec![0; size * part]);
        $world.all_to_all(&from, &mut into)$(.$await)??;
        same!(into, each(&|from| words(from, me, part)).concat(), "all_to_all");
        let sent = each(&|to| words(me, to, $case.count(me, to)));
        let due = each(&|from| words(from, me, $case.count(from, me)));
        let parts = $world.all_to_all_vec(&sent)$(.$await)??;
        same!(Vec::from_iter(parts.iter()), due, "all_to_all_vec");
        if $case.is_dense {
            let [sent_counts, due_counts] = [&sent, &due].map(|it| Vec::from_iter(it.iter().map(Vec::len)));
            let (from, mut into) = (sent.concat(), vec![0; parts.as_slice().len()]);
            $world.all_to_all_v(&from, &sent_counts, &mut into, &due_counts)$(.$await)??;
            same!(into, due.concat(), "all_to_all_v");
        }
        Ok(())
    }};
}

/// Panics on a wrong result.
pub fn check_blocking<F: Device>(world: &mut Collectives<'_, F>, case: Case) -> Result<()> {
    checks!(world, case)
}

/// Panics on a wrong result.
pub async fn check_async<E: AsyncEndpoint>(
    world: &mut AsyncCollectives<'_, E>,
    case: Case,
) -> Result<()> {
    checks!(world, case, await)
}
