use alloc::string::ToString;
use core::time::Duration;

use super::*;
use crate::JobKey;
use crate::address::Routes;

const NOW: Instant = Instant(0);
const STAGGER: Duration = Duration::from_millis(50);

fn address(id: u64) -> Address {
    Address::new(id, 0, JobKey([1; 16]).secret_of(id), Routes::default())
}

fn race() -> Race<&'static str> {
    let caller = Caller::new(&address(1), &address(2), 99, 0);
    Race::new(caller, ["near", "far"].into_iter(), STAGGER, NOW).unwrap()
}

fn reply(callee: &mut Callee, id: u64, greeting: &Greeting) -> Greeting {
    match callee.hear(&address(id), greeting, NOW).unwrap() {
        Verdict::Challenge(reply) | Verdict::Refuse(reply) => reply,
        Verdict::Proved => greeting.accept(&address(id), 0),
    }
}

#[test]
fn only_the_route_that_was_challenged_first_gets_the_proof() {
    let (mut race, mut callee) = (race(), Callee::default());
    let challenges = [0, 1].map(|number| reply(&mut callee, 2, &race.request(number)));
    assert!(matches!(race.hear(0, &challenges[1]), Heard::Ignored));
    let Heard::Prove(proof) = race.hear(1, &challenges[1]) else {
        panic!("no proof");
    };
    assert!(matches!(race.hear(0, &challenges[0]), Heard::Ignored));
    let acceptance = reply(&mut callee, 2, &proof);
    assert!(matches!(race.hear(1, &acceptance), Heard::Accepted));
    // A recorded proof does not open another connection.
    assert!(Callee::default().hear(&address(2), &proof, NOW).is_err());
}

#[test]
fn a_failure_ends_the_head_start_and_the_last_one_lists_every_route() {
    let mut race = race();
    assert!(race.start_due(0, NOW) && !race.start_due(1, NOW));
    let refusal = reply(&mut Callee::default(), 3, &race.request(0));
    let Heard::WrongRoute(error) = race.hear(0, &refusal) else {
        panic!("the wrong endpoint was not noticed");
    };
    race.fail(0, error, Retry::Never, NOW);
    let (mut now, down) = (NOW, Error::new(ErrorKind::Unreachable, "down"));
    while !race.is_lost() {
        now = race.next_start();
        assert!(race.start_due(1, now));
        race.fail(1, down.clone(), Retry::DuringOutage, now);
    }
    assert_eq!((now - NOW).as_millis(), 2047);
    let expected = "tried near (another endpoint answers there), far (down)";
    assert_eq!(race.to_string(), expected);
}
