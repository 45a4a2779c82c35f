//! What two sides tell each other about their queue pairs, and how a pair is pointed at its peer.

use core::time::Duration;

use bitflags::bitflags;
use tagwire_core::settings::Settings;
use tagwire_core::{Result, error};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Access;
use super::settings::{ACK_TIMEOUT, PKEY, SERVICE_LEVEL, TRAFFIC_CLASS};

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// An InfiniBand subnet.
    InfiniBand = 1,
    /// Ethernet.
    Roce,
    /// The wire between card models.
    Model,
}

/// A port of ours.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// What it is plugged into.
    pub fabric: Fabric,
    /// Its number on the card, from 1.
    pub number: u8,
    /// Its address within an InfiniBand subnet.
    pub lid: u16,
    /// Its global address.
    pub gid: [u8; 16],
    /// Where that is in its table.
    pub gid_index: u8,
    /// Where our partition key is in its table.
    pub pkey_index: u16,
    /// Whether packets need a global header even within the subnet.
    pub always_global: bool,
    /// Its packet size: 1 for 256 bytes, up to 5 for 4096.
    pub mtu: u8,
    /// How many RDMA reads a pair can have under way, in each direction.
    pub reads: u8,
}

impl Port {
    /// In a port's flags: every packet needs a global header.
    pub const GLOBAL_REQUIRED: u8 = 1;
    /// More reads than this under way gain nothing, and cost the card memory.
    const ENOUGH_READS: u32 = 16;

    /// Adds what only an open card tells. `reads` are its limits as responder and as requester.
    pub fn with_attributes(self, lid: u16, mtu: u8, flags: u8, reads: [u32; 2]) -> Self {
        Self {
            lid,
            mtu,
            always_global: self.fabric == Fabric::Roce || flags & Self::GLOBAL_REQUIRED != 0,
            reads: reads[0].min(reads[1]).min(Self::ENOUGH_READS) as u8,
            ..self
        }
    }
}

/// One end of a connection, as the other end hears of it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct End {
    gid: [u8; 16],
    pair: U32,
    first_sequence: U32,
    lid: U16,
    fabric: u8,
    always_global: u8,
    mtu: u8,
    reads: u8,
}

const SEQUENCE_MASK: u32 = 0xff_ffff;
/// The bit of a partition key that tells full members from limited ones, which only talk to those.
pub const FULL_MEMBER: u16 = 0x8000;

impl End {
    /// The end that queue pair `pair` of `port` makes. `random` picks its first packet number, so
    /// that packets of an earlier connection do not fit.
    pub fn new(port: &Port, pair: u32, random: u64) -> Self {
        Self {
            gid: port.gid,
            pair: pair.into(),
            first_sequence: (random as u32 & SEQUENCE_MASK).into(),
            lid: port.lid.into(),
            fabric: port.fabric as u8,
            always_global: port.always_global.into(),
            mtu: port.mtu,
            reads: port.reads,
        }
    }

    /// The number of its queue pair.
    pub fn pair(&self) -> u32 {
        self.pair.get() & SEQUENCE_MASK
    }

    /// Adds its partition key, in two bytes that the first release ignores.
    pub(super) fn in_partition(mut self, key: u16) -> Self {
        let [high, low] = key
            .to_be_bytes()
            .map(|byte| U32::new(u32::from(byte) << 24));
        self.pair |= high;
        self.first_sequence |= low;
        self
    }

    /// Its partition key, unless it is of the first release.
    pub(super) fn partition(&self) -> Option<u16> {
        let bytes = [self.pair, self.first_sequence].map(|word| word.to_bytes()[0]);
        Some(u16::from_be_bytes(bytes)).filter(|key| *key != 0)
    }

    /// Fails if no packet could pass between the two.
    pub(super) fn check(&self, remote: &Self) -> Result<()> {
        if remote.fabric != self.fabric {
            return Err(error!(
                Unreachable,
                "the peer's port is on another kind of fabric than ours"
            ));
        }
        let Some((ours, theirs)) = self.partition().zip(remote.partition()) else {
            return Ok(());
        };
        if (ours ^ theirs) & !FULL_MEMBER != 0 || (ours | theirs) & FULL_MEMBER == 0 {
            return Err(error!(
                Unreachable,
                "our partition key {ours:#06x} and the peer's {theirs:#06x} cannot talk; set {}",
                PKEY.name
            ));
        }
        Ok(())
    }
}

bitflags! {
    /// Which fields of a [`Transition`] count. The values are Linux's.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Mask: u32 {
        /// The new state.
        const STATE = 1;
        /// What the peer may do.
        const ACCESS_FLAGS = 1 << 3;
        /// The partition.
        const PKEY_INDEX = 1 << 4;
        /// Our port.
        const PORT = 1 << 5;
        /// The peer's port, and the way there.
        const AV = 1 << 7;
        /// The packet size.
        const PATH_MTU = 1 << 8;
        /// The wait for an acknowledgement.
        const TIMEOUT = 1 << 9;
        /// The retries after that.
        const RETRY_CNT = 1 << 10;
        /// The retries for a receiver that is not ready.
        const RNR_RETRY = 1 << 11;
        /// The first packet number to expect.
        const RQ_PSN = 1 << 12;
        /// The reads that we may have under way.
        const MAX_QP_RD_ATOMIC = 1 << 13;
        /// The pause that we ask for when not ready.
        const MIN_RNR_TIMER = 1 << 15;
        /// The first packet number to send.
        const SQ_PSN = 1 << 16;
        /// The reads that the peer may have under way.
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        /// The peer's queue pair.
        const DEST_QPN = 1 << 20;
    }
}

/// A change of a queue pair's state, which libibverbs and the kernel each want in their own form.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "each is named after its attribute in verbs")]
pub struct Transition {
    pub mask: Mask,
    pub state: u8,
    pub access: u32,
    pub pkey_index: u16,
    pub port: u8,
    pub path_mtu: u8,
    pub dest_qpn: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub reads: u8,
    pub timeout: u8,
    pub dgid: [u8; 16],
    pub dlid: u16,
    pub sgid_index: u8,
    pub is_global: bool,
    pub traffic_class: u8,
    pub service_level: u8,
}

impl Transition {
    /// The state in which a pair takes receive buffers.
    pub const INIT: u8 = 1;
    /// The state in which it takes packets.
    pub const READY_TO_RECEIVE: u8 = 2;
    /// The state in which it works.
    pub const READY_TO_SEND: u8 = 3;

    /// How often a packet is sent again.
    pub const RETRIES: u8 = 7;
    /// The same for a receiver that is not ready, where 7 means for ever.
    pub const NOT_READY_RETRIES: u8 = 7;
    /// The code for a pause of 0.64 ms between those.
    pub const NOT_READY_PAUSE: u8 = 12;
    /// How many routers a packet may cross.
    pub const HOP_LIMIT: u8 = 64;

    /// What follows the creation of a pair.
    pub fn init(port: &Port) -> Self {
        Self {
            mask: Mask::STATE | Mask::ACCESS_FLAGS | Mask::PKEY_INDEX | Mask::PORT,
            state: Self::INIT,
            access: (Access::REMOTE_READ | Access::REMOTE_WRITE).bits(),
            pkey_index: port.pkey_index,
            port: port.number,
            ..Self::default()
        }
    }
}

/// An adapter that lets us point its queue pairs at their peers.
pub trait Steer {
    /// The port that it uses.
    fn port(&self) -> Port;

    /// Changes the state of the pair with this number.
    fn modify_pair(&mut self, pair: u32, transition: &Transition) -> Result<()>;
}

/// The choices that all paths of an endpoint share.
#[derive(Clone, Copy, Debug)]
pub struct Paths {
    service_level: u8,
    /// `None` leaves it to the port.
    traffic_class: Option<u8>,
    timeout: u8,
}

impl Paths {
    /// Reads them.
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            service_level: settings.number(&SERVICE_LEVEL)? as u8,
            traffic_class: (settings.chosen(&TRAFFIC_CLASS))
                .map(|_| settings.number(&TRAFFIC_CLASS).map(|class| class as u8))
                .transpose()?,
            timeout: timeout_code(settings.time(&ACK_TIMEOUT)?),
        })
    }

    /// Takes this traffic class, unless the settings choose one.
    pub(super) fn prefer_traffic_class(&mut self, class: u8) {
        self.traffic_class.get_or_insert(class);
    }

    /// Takes our end from [`Transition::INIT`] to working with the `remote` one.
    pub fn join(&self, adapter: &mut impl Steer, local: &End, remote: &End) -> Result<()> {
        let port = adapter.port();
        local.check(remote)?;
        let other_subnet = remote.gid[..8] != local.gid[..8];
        let path = Transition {
            port: port.number,
            path_mtu: local.mtu.min(remote.mtu).max(1),
            dest_qpn: remote.pair(),
            rq_psn: remote.first_sequence.get() & SEQUENCE_MASK,
            sq_psn: local.first_sequence.get() & SEQUENCE_MASK,
            reads: local.reads.min(remote.reads),
            timeout: self.timeout,
            dgid: remote.gid,
            dlid: remote.lid.get(),
            sgid_index: port.gid_index,
            is_global: port.always_global || remote.always_global != 0 || other_subnet,
            traffic_class: self.traffic_class.unwrap_or(0),
            service_level: self.service_level,
            ..Transition::default()
        };
        let destination = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN;
        let receiving = Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
        let retrying = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
        let sending = Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC;
        for (state, mask) in [
            (Transition::READY_TO_RECEIVE, destination | receiving),
            (Transition::READY_TO_SEND, retrying | sending),
        ] {
            let mask = mask | Mask::STATE;
            adapter.modify_pair(
                local.pair(),
                &Transition {
                    state,
                    mask,
                    ..path
                },
            )?;
        }
        Ok(())
    }
}

/// The least `n` for which 4.096 µs times 2^n is at least `time`. A code of 0 would mean for ever.
fn timeout_code(time: Duration) -> u8 {
    (1..31).find(|n| 4096 << n >= time.as_nanos()).unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_round_up_to_a_code() {
        let codes =
            [1, 67_000, 1_000_000, u64::MAX].map(|us| timeout_code(Duration::from_micros(us)));
        assert_eq!(codes, [1, 14, 18, 31]);
    }
}
