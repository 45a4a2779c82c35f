//! The parsers that keep no connection: the framer of tcp rails, greetings and the name service.

use tagwire::names::Service;
use tagwire_core::address::Routes;
use tagwire_core::handshake::{Answer, Greeting, Progress};
use tagwire_core::{Address, Instant, JobKey};
use tagwire_devices::tcp::Deframer;
use tagwire_simulation::random::Choices;
use zerocopy::IntoBytes;

use crate::Reach;
use crate::input::Input;

const KEY: JobKey = JobKey([7; 16]);
const NONCE: u64 = 0x1230;
const LONGEST_PACKET: usize = 64 << 10;

/// The first byte picks the parser.
pub fn run(bytes: &[u8]) -> Reach {
    let input = &mut Input(bytes);
    input.pick(&[rail, greeting, name])(input)
}

fn address(id: u64) -> Address {
    Address::new(id, 0, KEY.secret_of(id), Routes::default())
}

/// Wherever a stream is cut, it holds the packets that it would hold whole.
fn rail(input: &mut Input<'_>) -> Reach {
    let cuts: [u8; 6] = input.array();
    let padding = vec![0; input.pick(&[0, 0, 0, 9, LONGEST_PACKET])];
    let stream = [input.0, &padding].concat();

    let (mut rest, mut expected, mut is_valid) = (&stream[..], Vec::new(), true);
    while let Some((prefix, after)) = rest.split_first_chunk() {
        let len = u32::from_le_bytes(*prefix) as usize;
        is_valid = len <= LONGEST_PACKET;
        let Some((packet, after)) = after.split_at_checked(len).filter(|_| is_valid) else {
            break;
        };
        expected.push(packet);
        rest = after;
    }

    let (mut deframer, mut expected) = (Deframer::new().unwrap(), expected.into_iter());
    let (mut rest, mut outcome, count) = (Input(&stream), Ok(()), expected.len());
    let mut emit = |packet: &[u8]| assert_eq!(Some(packet), expected.next());
    for (turn, cut) in cuts.iter().cycle().enumerate() {
        if rest.is_empty() || outcome.is_err() {
            break;
        }
        let len = usize::from(cut / 2) + 1 + turn / 64 * 1000;
        // SAFETY: the deframer offers the place to be written.
        let mut fill = |place: tagwire_core::memory::Span| unsafe {
            place.store(rest.take(len.min(place.len)))
        };
        outcome = match cut % 2 == 0 && deframer.fill(&mut fill, &mut emit).unwrap() {
            true => Ok(()),
            false => deframer.push(rest.take(len), &mut emit),
        };
    }
    assert_eq!((outcome.is_ok(), expected.next()), (is_valid, None));
    count
}

/// A copy of `genuine` with some bytes changed, cut off or added.
fn altered(genuine: &[u8], input: &mut Input<'_>) -> Vec<u8> {
    let mut bytes = genuine.to_vec();
    for _ in 0..input.index(4) {
        let (at, change) = (input.index(genuine.len()), input.bytes(8));
        (bytes[at..].iter_mut().zip(change)).for_each(|(byte, change)| *byte ^= change);
    }
    if input.index(8) == 7 {
        bytes.truncate(input.index(genuine.len() + 1));
        bytes.extend(input.0);
    }
    bytes
}

/// Only the very greeting that was signed moves a handshake on.
fn greeting(input: &mut Input<'_>) -> Reach {
    let (callee, now) = (address(2), Instant(0));
    let request = Greeting::request(&address(1), &callee, NONCE, 0);
    let Answer::Reply(challenge) = request.answer(&callee, now) else {
        panic!("no challenge");
    };
    let Progress::Send(proof) = request.advance(&callee, &challenge) else {
        panic!("no proof");
    };
    let acceptance = proof.accept(&callee, 0);
    let genuine = input.pick(&[request, challenge, proof, acceptance]);
    let bytes = altered(genuine.as_bytes(), input);
    let Some(heard) = Greeting::parse(&bytes) else {
        return 0;
    };
    let is_proved = matches!(heard.answer(&callee, now), Answer::Proved);
    assert_eq!(is_proved, bytes == proof.as_bytes());
    let progress = request.advance(&callee, &heard);
    let is_accepted = matches!(progress, Progress::Accepted(_));
    assert_eq!(is_accepted, bytes == acceptance.as_bytes());
    let is_challenged = matches!(progress, Progress::Send(_));
    assert_eq!(is_challenged, bytes == challenge.as_bytes());
    1
}

/// Only the very question gets an answer, and only that answer is believed.
fn name(input: &mut Input<'_>) -> Reach {
    let (service, server) = (Service::new(KEY, 42), address(2));
    let question = service.question(NONCE);
    let answer = service.answer(question.as_bytes(), &server).unwrap();
    let bytes = altered(input.pick(&[question, answer]).as_bytes(), input);
    let is_answered = service.answer(&bytes, &server).is_some();
    assert_eq!(is_answered, bytes == question.as_bytes());
    let found = service.read_answer(&bytes, NONCE);
    assert_eq!(found, (bytes == answer.as_bytes()).then_some(Ok(server)));
    usize::from(is_answered || found.is_some())
}
