//! Counts what an 8-byte send costs on hfi1, from the public API down to the card's memory.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stepper;

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn main() -> Result<(), &'static str> {
    Err("the counting needs Linux on x86-64")
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn main() {
    use tagwire::{Endpoint, Peer};
    use tagwire_tests::threads::{connected, in_time, loopback};

    type Side = (Endpoint, Peer);
    const ROUNDS: usize = 50;
    /// Today's count and a tenth, since the kernel's clock and the CPU's stores differ.
    const MOST_INSTRUCTIONS: usize = 800;

    fn pass((from, receiver): &mut Side, (to, sender): &mut Side) -> stepper::Cost {
        let request = to.irecv(*sender, 7, vec![0u64]).unwrap();
        let (sent, cost) = stepper::count(|| from.send(*receiver, 7, &42u64));
        sent.unwrap();
        assert_eq!(to.wait(request).unwrap().1, [42]);
        cost
    }

    in_time(|| {
        let options = loopback("hfi1-model").set("TAGWIRE_HFI1_MODEL", "unforgiving=1");
        let [mut a, mut b] = connected(&options);
        let rally = |_| [pass(&mut a, &mut b), pass(&mut b, &mut a)];
        let mut costs: Vec<_> = (0..ROUNDS).flat_map(rally).collect();
        costs.sort();
        let cost = costs[ROUNDS];
        println!("One 8-byte send on hfi1 (the median of {}):", costs.len());
        println!("  instructions    {}", cost.instructions);
        println!("  system calls    {}", cost.system_calls);
        println!("  MMIO stores     {}", cost.stores);
        println!("  64-byte blocks  {}", cost.blocks);
        assert_eq!((cost.system_calls, cost.blocks), (0, 1));
        assert!(cost.instructions <= MOST_INSTRUCTIONS, "a send has grown");
        a.0.abort();
        b.0.abort();
    });
}
