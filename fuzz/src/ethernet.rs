//! The Ethernet frames that `xdp` and `virtio` read.

use std::net::{IpAddr, SocketAddr};

use tagwire_core::datagram::Packet;
use tagwire_devices::ethernet::{Datagram, EthernetAddress, IpPacket, Link, Way};
use tagwire_simulation::random::Choices;

use crate::Reach;
use crate::input::Input;

/// The first byte chooses between any bytes, and a good frame with changes.
pub fn run(bytes: &[u8]) -> Reach {
    let input = &mut Input(bytes);
    if input.below(4) == 0 {
        return read(input.0).iter().count();
    }
    let mut frame = good_frame(input);
    for _ in 0..input.below(4) {
        let place = input.index(frame.len());
        frame[place] = input.number() as u8;
    }
    if input.below(2) == 0 {
        frame.resize(input.index(2 * frame.len()), 0);
    }
    read(&frame).iter().count()
}

/// A datagram lies behind its headers, and comes from where a reply can go.
fn read(frame: &[u8]) -> Option<Datagram<'_>> {
    let datagram = IpPacket::read(frame)?.datagram()?;
    let headers = if datagram.from.is_ipv4() { 42 } else { 62 };
    let (room, payload) = (
        frame[headers..].as_ptr_range(),
        datagram.payload.as_ptr_range(),
    );
    assert!(room.start <= payload.start && payload.end <= room.end);
    let from = datagram.from.ip().to_canonical();
    assert!(!from.is_loopback() && !from.is_multicast() && !from.is_unspecified());
    Some(datagram)
}

/// A frame as we make them, which must read as it was written.
fn good_frame(input: &mut Input<'_>) -> Vec<u8> {
    let is_v4 = input.below(2) == 0;
    let [from, to] = [(); 2].map(|()| {
        let [a, b, port] = input.array();
        let address = match is_v4 {
            true => IpAddr::from([10, 0, a, b]),
            false => IpAddr::from([0xfd00, 0, 0, 0, 0, 0, a.into(), b.into()]),
        };
        SocketAddr::new(address, 1 + u16::from(port))
    });
    let link = Link {
        from: EthernetAddress(input.array()),
        to: EthernetAddress(input.array()),
    };
    let (way, payload) = (
        Way::new(link, from.ip(), to.ip()).unwrap(),
        input.bytes(200),
    );
    let (head, body) = payload.split_at(payload.len() / 3);
    let packet = Packet { head, body };
    let mut frame = vec![0xcc; way.frame_len(packet)];
    way.write(&mut frame, [from.port(), to.port()], packet);
    assert_eq!(read(&frame), Some(Datagram { from, to, payload }));
    frame
}
