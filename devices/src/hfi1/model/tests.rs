//! A lenient model would prove nothing, so each rule is broken here once.

use alloc::vec::Vec;

use tagwire_core::mmio::Scratch;

use super::send::CREDIT_OFFSET;
use super::*;

const RESET: u32 = 0x1bec;

fn open(config: Config) -> Card {
    let layout = Layout::new(&config, 4096);
    // SAFETY: one thread uses it.
    let memory = unsafe { Scratch::new(layout.size()).unwrap().region() };
    let port = Arc::new(Port::new(config, 0, 1, 0));
    let mut card = Card::new(port, Some(9), 1000, (layout, memory), 0x5eed_5eed_5eed).unwrap();
    assert_eq!(card.ioctl(0, RESET, &mut []), Err(22));
    let mut request = [0; 28];
    request[2] = 6;
    card.ioctl(0, 0xc01c_1be1, &mut request).unwrap();
    card.ioctl(0, 0x4002_1beb, &mut [1, 0x80]).unwrap();
    card
}

fn small() -> Config {
    Config {
        credits: 40,
        entries: 32,
        buffers: 8,
        buffer: 4096,
        mtu: 2048,
        ..Config::default()
    }
}

/// The first block of a good packet from LID 5 to itself.
fn first_block(payload: u16) -> [u8; 64] {
    let mut block = [0; 64];
    block[..2].copy_from_slice(&(16 + payload / 4).to_le_bytes());
    block[8..24].copy_from_slice(&[0, 2, 0, 5, 0, 0, 0, 5, 0xc1, 0, 0x80, 1, 0, 0x80, 0, 9]);
    block[12..14].copy_from_slice(&(15 + payload / 4).to_be_bytes());
    block[31..34].copy_from_slice(&[0x40, 0xe8, 3]);
    block
}

fn sent(card: &mut Card) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    card.transmit(Instant(0), |_, _, packet| {
        packets.push(packet.to_vec());
        true
    });
    packets
}

fn assert_halted_for(card: &mut Card, cause: &str) {
    assert!(sent(card).is_empty());
    let violation = card.statistics().last_violation.unwrap_or("nothing");
    assert!(violation.contains(cause), "{violation} is not {cause}");
    assert_ne!(card.memory.get(Area::Credits, CREDIT_OFFSET) & 1 << 11, 0);
}

#[test]
fn a_packet_leaves_only_when_its_last_word_is_written() {
    let mut card = open(small());
    card.memory.write(Area::PioStart, 0, &first_block(4));
    card.memory.write(Area::PioBody, 64, &[7; 56]);
    assert!(sent(&mut card).is_empty());
    card.memory.write(Area::PioBody, 120, &[0; 8]);
    assert_eq!(sent(&mut card), [[&first_block(4)[8..], &[7; 4]].concat()]);
    assert_eq!(card.ioctl(0, RESET, &mut []), Err(37));
}

#[test]
fn credits_return_at_a_third_of_the_ring_or_on_request() {
    let mut card = open(small());
    let mut send = |index: usize, control| {
        let mut block = first_block(0);
        block[3] = control;
        card.memory.write(Area::PioStart, index * 64, &block);
        assert_eq!(sent(&mut card).len(), 1);
        card.memory.get(Area::Credits, CREDIT_OFFSET) & 0x7ff
    };
    (0..13).for_each(|index| assert_eq!(send(index, 0), 0));
    assert_eq!([send(13, 0), send(14, 0), send(15, 2)], [14, 14, 16]);
}

#[test]
fn each_forbidden_header_halts_the_context_until_a_reset() {
    let mut card = open(small());
    for (at, flip, cause) in [
        (0, 0x1f, "shorter"),
        (1, 0x10, "lane"),
        (2, 0x80, "test"),
        (3, 0x10, "bypass"),
        (3, 0x04, "header CRC"),
        (3, 0x40, "lane"),
        (9, 1, "transport header"),
        (13, 1, "lengths"),
        (15, 1, "source LID"),
        (16, 0x40, "opcode"),
        (19, 3, "partition key"),
        (21, 1, "user context"),
        (32, 1, "job key"),
    ] {
        let mut block = first_block(0);
        block[at] ^= flip;
        card.memory.write(Area::PioStart, 0, &block);
        assert_halted_for(&mut card, cause);
        card.ioctl(0, RESET, &mut []).unwrap();
    }
}

#[test]
fn each_misuse_of_the_ring_halts_the_context() {
    let (start, body) = (Area::PioStart, Area::PioBody);
    type Writes<'a> = &'a [(Area, usize, &'a [u8])];
    let cases: [(Writes<'_>, &str); 5] = [
        (&[(body, 0, &first_block(0))], "starts in the body view"),
        (
            &[(start, 0, &first_block(4)), (start, 1, &[0; 64])],
            "body in the start view",
        ),
        (&[(body, 40, &[0; 8])], "outside the ring"),
        (
            &[(start, 0, &first_block(2560))],
            "more blocks than credits",
        ),
        (
            &[(start, 0, &first_block(2052)), (body, 1, &[0; 2112])],
            "MTU",
        ),
    ];
    for (writes, cause) in cases {
        let mut card = open(Config {
            unforgiving: true,
            ..small()
        });
        for (area, block, bytes) in writes {
            card.memory.write(*area, block * 64, bytes);
        }
        assert_halted_for(&mut card, cause);
        assert_eq!(card.ioctl(0, RESET, &mut []), Err(19));
    }

    let mut card = open(small());
    card.memory.write(start, 0, &first_block(0));
    assert_eq!(sent(&mut card).len(), 1);
    card.memory.write(start, 0, &first_block(0));
    card.ioctl(0, 0x1be6, &mut []).unwrap();
    assert_halted_for(&mut card, "credit is still out");
}

#[test]
fn full_queues_and_foreign_keys_drop_packets() {
    let mut card = open(small());
    let mut packet = [&first_block(2048)[8..], &[1; 2048]].concat();
    (0..40).for_each(|_| card.arrive(&packet));
    let seen = card.statistics();
    assert_eq!(
        (seen.received, seen.header_overflows, seen.eager_overflows),
        (31, 9, 24)
    );

    let mut card = open(small());
    packet[24] ^= 1;
    card.arrive(&packet);
    assert!(!card.is_readable());
}

#[test]
fn a_mapping_needs_the_right_token_length_and_access() {
    let card = open(small());
    let map = |kind: u64, len, read, write| {
        card.locate(
            0,
            0xdabb_ad00_0009_0000 | kind << 24,
            len,
            Access { read, write },
        )
    };
    assert!(map(2, 2560, false, true).is_ok() && map(3, 4096, true, false).is_ok());
    assert_eq!(
        [map(2, 2560, true, true), map(3, 4096, true, true)],
        [Err(1); 2]
    );
    let refused = [
        map(3, 8192, true, false),
        map(9, 4096, true, false),
        map(14, 4096, true, false),
    ];
    assert_eq!(refused, [Err(22); 3]);
}
