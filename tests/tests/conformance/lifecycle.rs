//! Admission, closing and checkpoints.

use std::sync::mpsc;
use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Filter, JobKey, Request};
use tagwire_core::address::Secret;

use crate::rig::{A_WHILE, Rig, Side, pattern};

const LENS: [usize; 4] = [8, 300_000, 3000, 0];
const PATIENCE: Duration = Duration::from_secs(100);

fn send_all(side: &mut Side, first_tag: u64) -> Vec<Request<Vec<u8>>> {
    let peer = side.peer;
    (first_tag..)
        .zip(LENS)
        .map(|(tag, len)| side.isend(peer, tag, pattern(len, tag)).unwrap())
        .collect()
}

fn receive_all(endpoint: &mut Endpoint, first_tag: u64) {
    for (tag, len) in (first_tag..).zip(LENS) {
        let mut bytes = vec![0u8; len];
        assert_eq!(
            endpoint
                .recv(None, Filter::any_tag(), &mut bytes[..])
                .unwrap()
                .tag,
            tag.into()
        );
        assert!(bytes == pattern(len, tag));
    }
}

pub fn close_delivers_what_was_sent(rig: &Rig) {
    rig.strangers(
        |mut a| {
            drop(send_all(&mut a, 0));
            a.endpoint.close_within(PATIENCE).unwrap();
        },
        |mut b| {
            let peer = b.peer;
            receive_all(&mut b, 0);
            let kind = b.recv(peer, 9, &mut ()).unwrap_err().kind();
            // A lossy device may lose the goodbye.
            assert!(
                matches!(kind, ErrorKind::Closed | ErrorKind::PeerLost),
                "{kind:?}"
            );
            assert_eq!(b.send(peer, 9, &()).unwrap_err().kind(), kind);
        },
    );
}

pub fn a_closed_peer_fails_only_its_own(rig: &Rig) {
    let mut bystander = rig.open();
    let address = bystander.address();
    let listener = std::thread::spawn(move || bystander.recv(None, 1, &mut 0u8).map(|_| bystander));
    rig.strangers(
        move |mut a| {
            let (peer, other) = (a.peer, a.add_peer(&address).unwrap());
            a.connect(peer).unwrap();
            let directed = a.irecv(peer, 1, vec![0u8]).unwrap();
            let undirected = a.irecv(None, 1, vec![0u8]).unwrap();
            let unmatched = a
                .start(tagwire::Op::send(peer, 2, pattern(300_000, 1)).synchronous())
                .unwrap();
            a.meet();
            for request in [directed, unmatched] {
                let failed = a.wait(request).unwrap_err();
                assert!(
                    matches!(failed.error.kind(), ErrorKind::Closed | ErrorKind::PeerLost),
                    "{failed}"
                );
            }
            a.send(other, 1, &1u8).unwrap();
            assert!(!a.test(&undirected));
            while !listener.is_finished() {
                a.progress_for_a_while();
            }
            listener.join().unwrap().unwrap().abort();
            a.endpoint.abort();
        },
        |mut b| {
            b.wait_until(None, |b| b.probe(None, 2).unwrap().is_some())
                .unwrap();
            b.meet();
            b.endpoint.abort();
        },
    );
}

pub fn only_key_or_address_admits(rig: &Rig) {
    let open = |key| {
        let mut rig = rig.clone();
        rig.options = rig.options.job_key(JobKey([key; 16]));
        rig.open()
    };
    let mut server = open(1);
    let whole = server.address();
    let public = whole.with_secret(Secret::NONE);
    let clients = [(open(2), public), (open(1), public), (open(2), whole)];
    let attempts = std::thread::spawn(move || {
        clients.map(|(mut client, address)| {
            let server = client.add_peer(&address).unwrap();
            let outcome = client.connect(server);
            client.abort();
            outcome
        })
    });
    while !attempts.is_finished() {
        server.wait_until(Some(A_WHILE), |_| false).unwrap_err();
    }
    server.abort();
    let [stranger, colleague, guest] = attempts.join().unwrap();
    assert_eq!((colleague, guest), (Ok(()), Ok(())));
    let error = stranger.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Refused && error.to_string().contains("job key"),
        "{error:?}"
    );
}

pub fn a_pause_holds_and_resumes(rig: &Rig) {
    rig.pair(
        |a| {
            let before = send_all(a, 0);
            a.pause(PATIENCE).unwrap();
            let held = send_all(a, 4);
            a.meet();
            assert!(!a.test_for(&held[0], A_WHILE) && a.probe(None, 0).unwrap().is_none());
            a.meet();
            a.resume();
            receive_all(a, 0);
            before
                .into_iter()
                .chain(held)
                .for_each(|request| drop(a.wait(request).unwrap()));
        },
        |b| {
            b.meet();
            let held = send_all(b, 0);
            b.meet();
            assert!(!b.is_done(&held[1]));
            receive_all(b, 0);
            receive_all(b, 4);
            held.into_iter()
                .for_each(|request| drop(b.wait(request).unwrap()));
        },
    );
}

pub fn a_restart_keeps_everything(rig: &Rig) {
    let [(to_a, at_a), (to_b, at_b)] = [(); 2].map(|()| mpsc::channel());
    let restart_twice = |tell: mpsc::Sender<_>, hear: mpsc::Receiver<_>, alone: bool| {
        let rig = rig.clone();
        move |side: &mut Side| {
            for restarts in [true, alone] {
                let peer = side.peer;
                let posted = side.irecv(peer, 100, vec![0u8; 200_000]).unwrap();
                let mut sends = send_all(side, 0);
                side.wait_until(None, |side| side.probe(peer, 3).unwrap().is_some())
                    .unwrap();
                side.meet();
                if restarts {
                    side.pause(PATIENCE).unwrap();
                }
                side.meet();
                sends.push(side.isend(peer, 100, pattern(200_000, 100)).unwrap());
                if restarts {
                    side.restart(|| Err(ErrorKind::System.into())).unwrap_err();
                    assert_eq!(side.devices().count(), 0);
                    side.restart(|| rig.open_devices()).unwrap();
                }
                tell.send(side.address()).unwrap();
                side.meet();
                assert_eq!(side.add_peer(&hear.recv().unwrap()), Ok(peer));
                side.resume();
                receive_all(side, 0);
                assert!(side.wait(posted).unwrap().1 == pattern(200_000, 100));
                sends
                    .into_iter()
                    .for_each(|request| drop(side.wait(request).unwrap()));
                side.meet();
            }
        }
    };
    rig.pair(
        restart_twice(to_b, at_a, true),
        restart_twice(to_a, at_b, false),
    );
}
