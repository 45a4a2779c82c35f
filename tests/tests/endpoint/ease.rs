//! What users write first: vectors, text, numbers, counts in elements and serde values.

use std::io;

use tagwire::{
    Claim, Decoded, Endpoint, ErrorKind, Job, Op, Peer, Pending, Ranks, Request, SharedEndpoint,
    encode,
};
use tagwire_tests::threads::loopback;

fn alone() -> (Endpoint, Peer) {
    let mut endpoint = loopback("self").open().unwrap();
    let me = endpoint.add_peer(&endpoint.address()).unwrap();
    (endpoint, me)
}

#[test]
fn a_job_sends_to_a_rank_number() -> io::Result<()> {
    let mut job = Job::with_options(&loopback("self"))?;
    let (values, rank, mut got) = (vec![1.5f64, 2.5], job.rank(), [0f64; 2]);
    job.send_slice(0, &rank, &values)?;
    job.recv_from(0, &rank, &mut got)?;
    assert_eq!(got, *values);
    job.send(job.peer(0), 1, &7u8)?;
    assert_eq!(job.recv(job.peer(0), &1u32, &mut 0u8)?.len, 1);
    let error = job.send(1, 1, &0u8).unwrap_err();
    assert!(error.to_string().starts_with("a job of 1 has no rank 1"));
    assert!(format!("{job:?}").contains("rank: 0, size: 1"));

    let (_endpoint, ranks): (_, Ranks) = job.into_parts();
    std::thread::scope(|threads| threads.spawn(|| ranks.barrier()).join().unwrap())?;
    assert_eq!(ranks.peers(), [ranks.peer(0)]);
    Ok(())
}

#[test]
fn lengths_count_in_elements() {
    let (mut endpoint, me) = alone();
    let mut room = vec![9.0f64; 4];
    endpoint.send(me, 1, &[1.0f64; 2]).unwrap();
    let (status, values) = endpoint.recv_slice(me, 1, &mut room).unwrap();
    assert_eq!((&*values, status.count::<f64>()), (&[1.0; 2][..], Ok(2)));

    let expected = "the message has 12 bytes, which is no whole number of f64 (8 bytes each)";
    (0..2).for_each(|_| endpoint.send(me, 2, &[1f32; 3]).unwrap());
    let errors = [
        endpoint.recv_slice(None, 2, &mut room).unwrap_err(),
        endpoint.recv_whole::<Vec<f64>>(None, 2).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.to_string(), expected);
        assert_eq!((error.peer(), error.tag()), (Some(me), Some(2.into())));
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::InvalidInput);
    }
}

#[test]
fn text_numbers_bytes_and_values_are_messages() {
    let (mut endpoint, me) = alone();
    let text = String::from("text");
    endpoint.send_str(me, 1, &text).unwrap();
    assert_eq!(endpoint.recv_whole::<String>(me, 1).unwrap().1, text);

    // These wait for their receives, while their requests move.
    let requests = [5u64, 6].map(|it| endpoint.start(Op::send(me, 2, it).synchronous()).unwrap());
    for (request, number) in Vec::from(requests).into_iter().zip([5u64, 6]) {
        assert_eq!(endpoint.recv_whole::<Vec<u64>>(me, 2).unwrap().1, [number]);
        assert_eq!(endpoint.wait(request).unwrap().1, number);
    }

    let bytes = bytes::Bytes::from(vec![3; 1 << 20]);
    let _request = endpoint.isend(me, 3, bytes.slice(1..)).unwrap();
    assert!(endpoint.recv_whole::<bytes::Bytes>(me, 3).unwrap().1 == bytes[1..]);

    (0..2).for_each(|_| {
        endpoint
            .send_slice(me, 4, &encode(&(1u8, 2u8)).unwrap())
            .unwrap()
    });
    assert_eq!(
        endpoint.recv_whole::<Decoded<(u8, u8)>>(me, 4).unwrap().1.0,
        (1, 2)
    );
    let error = endpoint.recv_whole::<Decoded<u8>>(me, 4).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert_eq!(
        error.to_string(),
        "the message is no u8: 1 bytes are left over"
    );
}

#[test]
fn a_scope_receives_what_has_no_known_length() {
    let (mut endpoint, me) = alone();
    let long = vec![7u32; 1 << 20];
    let received = endpoint.scope(|scope| {
        scope.send(me, 1, &long[..])?;
        scope.send(me, 2, &long[..])?;
        let claim = scope.claim(me, 1)?;
        let mut first = vec![0u32; claim.status().count::<u32>()?];
        scope.run(Op::recv_claimed(claim, &mut first[..]))?;
        Ok([first, scope.recv_whole(me, 2)?.1])
    });
    assert!(received.unwrap().iter().all(|it| *it == long));
}

#[test]
fn a_struct_of_handles_derives_debug() {
    #[derive(Debug)]
    #[expect(dead_code)]
    struct App(Claim, Request<u8>, Pending<u8>, SharedEndpoint, Endpoint);

    let ((mut endpoint, me), (other, _)) = (alone(), alone());
    let request = endpoint.isend(me, 1, 0u8).unwrap();
    let claim = endpoint.claim(me, 1).unwrap();
    let shared = SharedEndpoint::new(other).unwrap();
    let app = App(claim, request, shared.send(me, 1, 0u8), shared, endpoint);
    let text = format!("{app:?}");
    for name in [
        "Claim",
        "Request",
        "Pending",
        "SharedEndpoint",
        ", Endpoint",
    ] {
        assert!(text.contains(name), "{text}");
    }
}

#[test]
fn a_struct_derives_the_traits_of_a_buffer_through_tagwire() {
    use tagwire::zerocopy::{FromBytes, Immutable, IntoBytes};
    #[derive(Debug, Default, PartialEq, FromBytes, Immutable, IntoBytes)]
    #[zerocopy(crate = "tagwire::zerocopy")]
    #[repr(C)]
    struct Point(f64, f64);

    let ((mut endpoint, me), mut point) = (alone(), Point::default());
    endpoint.send(me, 1, &Point(1.0, 2.0)).unwrap();
    endpoint.recv(me, 1, &mut point).unwrap();
    assert_eq!(point, Point(1.0, 2.0));
}
