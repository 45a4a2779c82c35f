//! The tcp device on Linux, which tells what its send buffers hold.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;
use tagwire_core::device::Device;
use tagwire_core::settings::Settings;
use tagwire_core::{Platform, Result};
use tagwire_devices::tcp::Activity;
use tagwire_os_posix::errno::check;
use tagwire_os_posix::tcp::{self, Kernel};

use crate::sockopt::{option, set_option};
use crate::{Epoll, Linux};

/// Opens the tcp device: see [`tagwire_devices::tcp::open`].
pub fn open(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Vec<Box<dyn Device>>> {
    tcp::open::<Linux>(settings, platform)
}

impl Kernel for Linux {
    type Readiness = Epoll;

    // No network lies between the ends, so pacing such as BBR's only costs time. Any user may
    // choose Reno.
    fn tune_within_host(socket: &Socket) {
        _ = socket.set_tcp_congestion(b"reno");
    }

    // Without this, `bind` takes a port that no other connection can share.
    fn before_bind(socket: &Socket) {
        _ = set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
    }

    fn room(socket: &Socket) -> usize {
        // SAFETY: any bytes are valid words.
        let memory = unsafe { option::<[u32; 8]>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO) };
        // qemu-user passes on only the first word, which leaves nothing queued as far as we know.
        let word = |index: i32| {
            memory
                .as_ref()
                .map_or(0, |words| words[index as usize] as usize)
        };
        match word(libc::SK_MEMINFO_WMEM_QUEUED) {
            0 => usize::MAX,
            queued => word(libc::SK_MEMINFO_SNDBUF).saturating_sub(queued),
        }
    }

    fn delivered(socket: &Socket, _within_host: bool) -> Option<bool> {
        Some(Self::unacknowledged(socket)? == 0)
    }

    // Sent is not delivered even within a host: a full receive buffer drops packets there too.
    fn unacknowledged(socket: &Socket) -> Option<usize> {
        let mut queued: libc::c_int = 0;
        // SAFETY: the request stores one int.
        check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut queued) }).ok()?;
        queued.try_into().ok()
    }

    fn activity(socket: &Socket) -> Activity {
        /// The kernel's `tcp_info` up to `tcpi_segs_in`. The C libraries' versions end earlier.
        #[repr(C)]
        struct Info {
            _state: [u8; 3],
            probes: u8,
            _counters: [u32; 34],
            segs_in: u32,
        }
        // SAFETY: the structure holds only integers.
        let info = unsafe { option::<Info>(socket, libc::IPPROTO_TCP, libc::TCP_INFO) };
        info.ok().map_or_else(Activity::default, |info| Activity {
            packets_in: info.segs_in,
            // A kernel before 4.2 counts no packets, and so cannot show that a host lives.
            is_probing: info.probes > 0 && info.segs_in > 0,
        })
    }

    // TCP_USER_TIMEOUT would also end a connection whose peer merely leaves its window shut.
    fn unanswered_for(socket: &Socket) -> Option<Duration> {
        // SAFETY: the structure holds only integers.
        let info =
            unsafe { option::<libc::tcp_info>(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }.ok()?;
        // One probe or repeat may be on its way after a long pause; an answer resets both counts.
        let resent =
            info.tcpi_retransmits >= 2 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
        (resent || info.tcpi_probes >= 3)
            .then(|| Duration::from_millis(info.tcpi_last_ack_recv.into()))
    }
}
