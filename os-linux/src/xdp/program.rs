//! The XDP program, which is assembled here for one endpoint's addresses and port.
//!
//! | A frame that | Goes to |
//! |---|---|
//! | is no whole UDP datagram for one of our addresses and our port | the kernel |
//! | is too long for a frame of ours | the socket |
//! | lacks the mark, where that is required | the socket |
//! | has a checksum that is still to be filled in | the socket |
//! | arrives on a queue that we do not hold | the socket |
//! | is none of these | that queue's ring |
//!
//! An unfinished checksum is the sum of the pseudo-header alone. It comes from a sender on the same
//! machine, as over veth. Such a datagram may also be a run of several that nobody has cut apart,
//! and only the kernel knows where they end.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use tagwire_devices::ethernet::MARK;
use tagwire_devices::xdp::LONGEST_FRAME;

use super::bpf::{Counter, Instruction, SocketMap};
use super::routing::Octets;

const XDP_PASS: i32 = 2;
const XDP_REDIRECT: i32 = 4;
const REDIRECT_MAP: i32 = 51;
/// The fields of `xdp_md`.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const RX_QUEUE: i16 = 16;

/// Registers. A call takes its arguments from the first up, and keeps only those from the sixth.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const FIELD: u8 = 4;
const SUM: u8 = 5;
const FRAME: u8 = 6;
const FRAME_END: u8 = 7;
const QUEUE: u8 = 8;

/// Operations. Arithmetic has 64 bits; an equality has 32, so that any word can be its constant.
const LOAD_BYTE: u8 = 0x71;
const LOAD_HALF: u8 = 0x69;
const LOAD_WORD: u8 = 0x61;
const LOAD_WIDE: u8 = 0x18;
const ATOMIC_ADD_WORD: u8 = 0xc3;
const MOVE: u8 = 0xb7;
const ADD: u8 = 0x07;
const AND: u8 = 0x57;
const MODULO: u8 = 0x97;
const FROM_BIG_ENDIAN: u8 = 0xdc;
const JUMP: u8 = 0x05;
const IF_EQUAL: u8 = 0x16;
const IF_UNEQUAL: u8 = 0x56;
const IF_ABOVE: u8 = 0x25;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
/// Makes an operation take a register in place of its constant.
const BY_REGISTER: u8 = 0x08;
/// What `LOAD_WIDE` makes of a map's descriptor: the map, or the address of its first value.
const THE_MAP: u8 = 1;
const ITS_VALUE: u8 = 2;

const ETHERTYPE: i16 = 12;
const UDP: u8 = 17;

/// Where things lie in a frame of one IP version, which has no options or extension headers.
struct Layout {
    is_v4: bool,
    ethertype: u16,
    protocol: i16,
    /// The identification, or the end of the flow label.
    mark: i16,
    /// The destination address follows it, and then the UDP header.
    source: i16,
    address_len: i16,
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        is_v4: true,
        ethertype: 0x0800,
        protocol: 23,
        mark: 18,
        source: 26,
        address_len: 4,
    },
    Layout {
        is_v4: false,
        ethertype: 0x86dd,
        protocol: 20,
        mark: 16,
        source: 22,
        address_len: 16,
    },
];

/// Which packets are ours.
pub struct Filter<'a> {
    /// At least one.
    pub addresses: &'a [IpAddr],
    pub port: u16,
    /// Whether to take only what a peer sent from its own rings. Where long packets must go to the
    /// socket, the short ones among them would otherwise overtake them.
    pub only_marked: bool,
}

impl Filter<'_> {
    pub fn assemble(&self, sockets: &SocketMap, passed: &Counter) -> Vec<Instruction> {
        let mut code = Code::default();
        let (mut to_ring, mut to_socket) = (Label::default(), Label::default());
        code.push(LOAD_WORD, [FRAME, CONTEXT], DATA, 0);
        code.push(LOAD_WORD, [FRAME_END, CONTEXT], DATA_END, 0);
        code.push(LOAD_WORD, [QUEUE, CONTEXT], RX_QUEUE, 0);
        for layout in &LAYOUTS {
            if self.addresses.iter().any(|it| it.is_ipv4() == layout.is_v4) {
                let not_ours = self.match_ours(&mut code, layout);
                self.match_fit(&mut code, layout, &mut to_socket);
                code.jump(JUMP, [0, 0], 0, &mut to_ring);
                code.place(not_ours);
            }
        }
        code.exit_with(XDP_PASS);

        code.place(to_ring);
        code.load_map(1, THE_MAP, &sockets.0);
        code.push(MOVE | BY_REGISTER, [2, QUEUE], 0, 0);
        code.push(MOVE, [3, 0], 0, XDP_PASS);
        code.push(CALL, [0, 0], 0, REDIRECT_MAP);
        code.jump(IF_UNEQUAL, [RESULT, 0], XDP_REDIRECT, &mut to_socket);
        code.push(EXIT, [0, 0], 0, 0);

        code.place(to_socket);
        code.load_map(1, ITS_VALUE, &passed.map);
        code.push(MOVE, [2, 0], 0, 1);
        code.push(ATOMIC_ADD_WORD, [1, 2], 0, 0);
        code.exit_with(XDP_PASS);
        code.0
    }

    /// Goes on if the frame is a datagram for us, and else jumps to the result.
    fn match_ours(&self, code: &mut Code, layout: &Layout) -> Label {
        let (mut other, mut ours, udp) = (Label::default(), Label::default(), layout.udp());
        code.push(MOVE | BY_REGISTER, [FIELD, FRAME], 0, 0);
        code.push(ADD, [FIELD, 0], 0, (udp + 8).into());
        code.jump(IF_ABOVE | BY_REGISTER, [FIELD, FRAME_END], 0, &mut other);
        code.require(ETHERTYPE, &layout.ethertype.to_be_bytes(), &mut other);
        code.require(layout.protocol, &[UDP], &mut other);
        if layout.is_v4 {
            // A header of five words, with no offset and no more fragments to come.
            code.require(14, &[0x45], &mut other);
            code.push(LOAD_HALF, [FIELD, FRAME], 20, 0);
            code.push(AND, [FIELD, 0], 0, 0x3fff_u16.to_be().into());
            code.jump(IF_UNEQUAL, [FIELD, 0], 0, &mut other);
        }
        code.require(udp + 2, &self.port.to_be_bytes(), &mut other);
        for address in (self.addresses.iter()).filter(|it| it.is_ipv4() == layout.is_v4) {
            let (mut next, octets) = (Label::default(), Octets::of(*address));
            code.require(udp - layout.address_len, octets.bytes(), &mut next);
            code.jump(JUMP, [0, 0], 0, &mut ours);
            code.place(next);
        }
        code.jump(JUMP, [0, 0], 0, &mut other);
        code.place(ours);
        other
    }

    /// Goes on if a datagram for us is fit for a ring.
    fn match_fit(&self, code: &mut Code, layout: &Layout, unfit: &mut Label) {
        let (length, checksum) = (layout.udp() + 4, layout.udp() + 6);
        if self.only_marked {
            code.require(layout.mark, &MARK.to_be_bytes(), unfit);
        }
        code.push(LOAD_HALF, [FIELD, FRAME], length, 0);
        code.push(FROM_BIG_ENDIAN, [FIELD, 0], 0, 16);
        let longest = LONGEST_FRAME as i32 - i32::from(layout.udp());
        code.jump(IF_ABOVE, [FIELD, 0], longest, unfit);

        // A ones' complement sum is a plain one modulo 0xffff, in either byte order.
        code.push(MOVE, [SUM, 0], 0, u16::from(UDP).to_be().into());
        for offset in (layout.source..layout.udp()).step_by(2).chain([length]) {
            code.push(LOAD_HALF, [FIELD, FRAME], offset, 0);
            code.push(ADD | BY_REGISTER, [SUM, FIELD], 0, 0);
        }
        code.push(LOAD_HALF, [FIELD, FRAME], checksum, 0);
        code.push(MODULO, [SUM, 0], 0, 0xffff);
        code.push(MODULO, [FIELD, 0], 0, 0xffff);
        code.jump(IF_EQUAL | BY_REGISTER, [SUM, FIELD], 0, unfit);
    }
}

impl Layout {
    fn udp(&self) -> i16 {
        self.source + 2 * self.address_len
    }
}

/// The jumps to a place that is still to come.
#[derive(Default)]
struct Label(Vec<usize>);

#[derive(Default)]
struct Code(Vec<Instruction>);

impl Code {
    fn push(&mut self, code: u8, [target, source]: [u8; 2], offset: i16, immediate: i32) {
        let registers = match cfg!(target_endian = "little") {
            true => source << 4 | target,
            false => target << 4 | source,
        };
        self.0.push(Instruction {
            code,
            registers,
            offset,
            immediate,
        });
    }

    fn jump(&mut self, code: u8, registers: [u8; 2], immediate: i32, to: &mut Label) {
        to.0.push(self.0.len());
        self.push(code, registers, 0, immediate);
    }

    fn place(&mut self, label: Label) {
        for jump in label.0 {
            self.0[jump].offset = (self.0.len() - jump - 1) as i16;
        }
    }

    /// Jumps unless the frame has `bytes` at `offset`. Two at a time are aligned on every CPU.
    fn require(&mut self, offset: i16, bytes: &[u8], otherwise: &mut Label) {
        for (piece, offset) in bytes.chunks(2).zip((offset..).step_by(2)) {
            let (load, value) = match *piece {
                [a, b] => (LOAD_HALF, u16::from_ne_bytes([a, b])),
                _ => (LOAD_BYTE, piece[0].into()),
            };
            self.push(load, [FIELD, FRAME], offset, 0);
            self.jump(IF_UNEQUAL, [FIELD, 0], value.into(), otherwise);
        }
    }

    fn load_map(&mut self, target: u8, what: u8, map: &OwnedFd) {
        self.push(LOAD_WIDE, [target, what], 0, map.as_raw_fd());
        self.push(0, [0, 0], 0, 0);
    }

    fn exit_with(&mut self, verdict: i32) {
        self.push(MOVE, [RESULT, 0], 0, verdict);
        self.push(EXIT, [0, 0], 0, 0);
    }
}
