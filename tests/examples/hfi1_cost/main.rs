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
    const MOST_INSTRUCTIONS: usize = 400;
    /// The sends of a burst, whose count includes the poll that does their bookkeeping.
    const BURST: usize = 64;

    fn pass((from, receiver): &mut Side, (to, sender): &mut Side) -> stepper::Cost {
        let request = to.irecv(*sender, 7, vec![0u64]).unwrap();
        let (sent, cost) = stepper::count(|| from.send(*receiver, 7, &42u64));
        sent.unwrap();
        assert_eq!(to.wait(request).unwrap().1, [42]);
        cost
    }

    fn burst((from, receiver): &mut Side, (to, sender): &mut Side) -> usize {
        let ((), cost) = stepper::count(|| {
            (0..BURST).for_each(|_| from.send(*receiver, 7, &42u64).unwrap());
            from.progress();
        });
        for _ in 0..BURST {
            let mut value = 0u64;
            to.recv(*sender, 7, &mut value).unwrap();
            assert_eq!(value, 42);
        }
        // The answer acknowledges them.
        to.send(*sender, 8, &[0u8]).unwrap();
        from.recv(*receiver, 8, &mut [0u8]).unwrap();
        cost.instructions / BURST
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
        let mut bursts: Vec<_> = (0..9).map(|_| burst(&mut a, &mut b)).collect();
        bursts.sort();
        println!("Each of {BURST} in a row, with the poll after them:");
        println!("  instructions    {}", bursts[bursts.len() / 2]);
        a.0.abort();
        b.0.abort();
        assert_eq!((cost.system_calls, cost.blocks), (0, 1));
        assert!(cost.instructions <= MOST_INSTRUCTIONS, "a send has grown");
    });
}
