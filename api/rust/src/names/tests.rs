use std::net::UdpSocket;
use std::sync::Mutex;

use tagwire_core::ErrorKind;
use tagwire_core::address::{Routes, Secret};
use zerocopy::IntoBytes;

use super::*;

const PATIENCE: Duration = Duration::from_secs(30);
const KEY: JobKey = JobKey([1; 16]);

/// A port that one test has let go of must not be handed to another.
static TURN: Mutex<()> = Mutex::new(());

/// Settings with `count` ports that are free on a loopback address that only these tests use.
fn settings(count: usize) -> Settings {
    let bound: Vec<_> = (0..count)
        .map(|_| UdpSocket::bind((HOST, 0)).unwrap())
        .collect();
    let ports = bound
        .iter()
        .map(|socket| socket.local_addr().unwrap().port().to_string());
    let mut settings = Settings::default();
    settings.set("TAGWIRE_INTERFACES", HOST);
    settings.set(NAME_PORTS.name, &ports.collect::<Vec<_>>().join(","));
    settings
}

const HOST: &str = if cfg!(target_os = "linux") {
    "127.0.0.77"
} else {
    "127.0.0.1"
};

fn endpoint(key: JobKey, id: u64) -> Address {
    Address::new(id, 5, key.secret_of(id), Routes::default())
}

#[test]
fn servers_share_a_host_and_a_client_may_ask_first() {
    let _turn = TURN.lock();
    let settings = settings(3);
    let [ours, theirs] = [KEY, DEFAULT_KEY].map(|key| Names::new(&settings, key).unwrap());
    let mut early = ours.lookup(HOST, 7).unwrap();
    assert_eq!(early.wait(Duration::from_millis(20)), Ok(None));

    let services = [(&theirs, 7, 1), (&ours, 8, 2), (&ours, 7, 3)];
    let _published = services
        .map(|(names, service, id)| names.publish(service, &endpoint(names.key, id)).unwrap());
    assert_eq!(early.wait(PATIENCE), Ok(Some(endpoint(KEY, 3))));
    for (names, service, id) in services {
        assert_eq!(
            names.resolve(HOST, service, PATIENCE),
            Ok(endpoint(names.key, id))
        );
    }
    let full = ours.publish(9, &endpoint(KEY, 4)).unwrap_err();
    assert!(full.to_string().contains("TAGWIRE_NAME_PORTS"), "{full}");
}

#[test]
fn a_service_has_one_server_at_a_time() {
    let _turn = TURN.lock();
    let names = Names::new(&settings(2), KEY).unwrap();
    let first = names.publish(7, &endpoint(KEY, 1)).unwrap();
    let rival = names.publish(7, &endpoint(KEY, 2)).unwrap_err();
    assert!(rival.to_string().contains("already published"), "{rival}");
    drop(first);
    let nothing = names.resolve(HOST, 7, Duration::from_millis(20));
    assert_eq!(nothing.unwrap_err().kind(), ErrorKind::TimedOut);
    let _second = names.publish(7, &endpoint(KEY, 2)).unwrap();
    assert_eq!(names.resolve(HOST, 7, PATIENCE), Ok(endpoint(KEY, 2)));
    let keyless = endpoint(KEY, 3).with_secret(Secret([9; 10]));
    assert!(
        names
            .publish(8, &keyless)
            .unwrap_err()
            .to_string()
            .contains("job key")
    );
}

#[test]
fn an_answer_holds_no_secret_and_fits_one_question() {
    let (service, address) = (Service::new(KEY, 7), endpoint(KEY, 1));
    let answer = service
        .answer(service.question(5).as_bytes(), &address)
        .unwrap();
    let answer = answer.as_bytes();
    assert!(!answer.windows(10).any(|bytes| bytes == address.secret().0));
    assert_eq!(service.read_answer(answer, 5), Some(Ok(address)));
    assert_eq!(service.read_answer(answer, 6), None);
    for at in 0..answer.len() {
        let mut forged = answer.to_vec();
        forged[at] ^= 1;
        assert_eq!(service.read_answer(&forged, 5), None);
    }
    let stranger = Service::new(DEFAULT_KEY, 7).question(5);
    assert!(service.answer(stranger.as_bytes(), &address).is_none());
}

#[test]
fn golden_question_and_answer() {
    let (service, nonce) = (Service::new(KEY, 42), 0x1234_5678_9abc_def0);
    let sample = |magic: &[u8], address: &[u8], signature: u128| {
        let service_and_nonce = b"\x2a\0\0\0\xf0\xde\xbc\x9a\x78\x56\x34\x12";
        [magic, service_and_nonce, address, &signature.to_be_bytes()].concat()
    };
    let question = sample(b"twn?", &[0; 56], 0xaaaeb496f39871c09435486e79a0cbb0);
    assert_eq!(service.question(nonce).as_bytes(), question);
    let address = Address::new(2, 0, Secret::NONE, Routes::default());
    let answer = service.answer(&question, &address).unwrap();
    let signature = 0xedb50d775d32da7882ecc776c94bde4e;
    assert_eq!(
        answer.as_bytes(),
        sample(b"twn!", &address.to_bytes(), signature)
    );
    assert_eq!(service.scatter(), 404_171_774);
}
