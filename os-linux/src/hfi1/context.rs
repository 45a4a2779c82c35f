//! The ioctls and mappings that open a context, and those that recover it.

use std::io;
use std::mem::offset_of;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagwire_core::header_queue::{Geometry, HeaderQueue, Memory};
use tagwire_core::memory::try_box;
use tagwire_core::mmio::{Dma, ReadOnly, Register};
use tagwire_core::pio::{BLOCK, Ring};
use tagwire_core::{Result, error};
use tagwire_devices::hfi1::packet::{Identity, Path};
use tagwire_devices::hfi1::{Context, Events, Kernel, Options, Parts, Sharing};
use tagwire_os_posix::errno::{OrExplain, explain};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::*;
use super::discovery::Sysfs;
use super::mapping::map;
use super::sharing::Mutex;
use super::{Machine, Node, Unit};

/// How long to wait for a frozen card to give out a context.
const THAW: Duration = Duration::from_secs(5);
/// The major revision of the chip that we drive.
const FIRST_CHIP: u32 = 7;
/// The registers that we use lie in this many bytes.
const REGISTERS: usize = 32;
/// The kernel lets only those share a context who name it alike. The number is that of the layout of
/// what they keep in common, and their partition key follows.
const SHARERS_NAME: [u8; 16] = *b"tagwire ctxt 1  ";

/// Opens a context of `unit`, and returns it with the descriptor that lives as long as it does.
pub(super) fn open(
    machine: &Arc<dyn Machine>,
    unit: &Unit,
    options: &Options,
    sharers: u8,
) -> Result<(Context, RawFd)> {
    let sysfs = Sysfs {
        machine: &**machine,
        unit: unit.number,
    };
    let member = sysfs.check_partition(options.partition_key);
    let path = member.and_then(|()| sysfs.path(options.level));
    // A default that this fabric lacks is no bad setting, and must not stop the other devices.
    let path = path.map_err(|error| match options.is_default_path {
        true => error!(Unsupported, "{error}"),
        false => error,
    })?;
    let node = machine.open(unit.number);
    let driver = Driver {
        node: node.or_explain(format_args!("open /dev/hfi1_{}", unit.number))?,
        machine: machine.clone(),
        unit: unit.number,
        level: options.level,
    };
    driver.check_version()?;
    driver.assign(unit, sharers, options.partition_key)?;
    let info = driver.call(HFI1_IOCTL_CTXT_INFO, ContextInfo::default());
    let info = info.or_explain("read the sizes of an hfi1 context")?;
    let base = driver.call(HFI1_IOCTL_USER_INFO, BaseInfo::default());
    let base = base.or_explain("read the mappings of an hfi1 context")?;

    // Later chips have the same files and ioctls, and other packets and queues.
    if base.hw_version >> 8 & 0xff != FIRST_CHIP {
        return Err(error!(
            Unsupported,
            "unit {} is not of the first Omni-Path generation (hardware version {:#x}); use the \
             verbs device",
            unit.number,
            base.hw_version
        ));
    }

    let node = &*driver.node;
    let (ring, queue) = (
        map_ring(node, &info, &base, path.mtu)?,
        map_queue(node, &info, &base)?,
    );
    let events = map_word(node, "events", base.events_bufbase)?;
    let status = map::<Dma, _>(node, "status", base.status_bufbase, size_of::<StatusPage>())?;
    driver.join(options.partition_key)?;
    let wakes = driver.call(HFI1_IOCTL_POLL_TYPE, HFI1_POLL_TYPE_ANYRCV);
    wakes.or_explain("ask an hfi1 context for interrupts")?;

    let sharing = (sharers > 1).then(|| map_sharing(node, &info, &base, sharers));
    let (sharing, descriptor) = (sharing.transpose()?, node.descriptor());
    let context = Context::new(Parts {
        identity: Identity {
            unit: unit.number,
            subnet: unit.subnet,
            context: info.ctxt as u8,
            queue_pair: base.bthqp as u8,
            job_key: base.jkey,
            partition_key: options.partition_key,
        },
        path,
        ring,
        queue,
        packs_eager: info.runtime_flags & HFI1_CAP_MULTI_PKT_EGR != 0,
        events,
        card_status: status.register(offset_of!(StatusPage, dev))?,
        port_status: status.register(offset_of!(StatusPage, port))?,
        kernel: Box::new(driver),
    })?;
    log::debug!(
        "hfi1 unit {} gave context {}.{}: {path:?}",
        unit.number,
        info.ctxt,
        info.subctxt
    );
    Ok((
        sharing.into_iter().try_fold(context, Context::share)?,
        descriptor,
    ))
}

fn map_word(node: &dyn Node, what: &str, token: u64) -> Result<Register<u64, ReadOnly>> {
    map::<Dma, _>(node, what, token, size_of::<u64>())?.register(0)
}

fn map_ring(node: &dyn Node, info: &ContextInfo, base: &BaseInfo, mtu: usize) -> Result<Ring> {
    let blocks = usize::from(info.credits);
    let credit = map_word(node, "credits", base.sc_credits_addr)?;
    let first = map(node, "send ring", base.pio_bufbase_sop, blocks * BLOCK)?;
    let body = map(node, "send ring", base.pio_bufbase, blocks * BLOCK)?;
    Ring::new(first, body, credit, blocks, mtu)
}

fn map_queue(node: &dyn Node, info: &ContextInfo, base: &BaseInfo) -> Result<HeaderQueue> {
    let geometry = Geometry {
        entries: info.rcvhdrq_cnt.into(),
        entry_size: info.rcvhdrq_entsize.into(),
        buffers: info.egrtids.into(),
        buffer_size: info.rcvegr_size as usize,
    };
    let headers = geometry.entries * geometry.entry_size;
    let eager = geometry.buffers * geometry.buffer_size;
    let has_tail = info.runtime_flags & HFI1_CAP_DMA_RTAIL != 0;
    let tail = has_tail.then(|| map_word(node, "tail", base.rcvhdrtail_base));
    let memory = Memory {
        headers: map(node, "header queue", base.rcvhdr_bufbase, headers)?,
        eager: map(node, "eager buffers", base.rcvegr_bufbase, eager)?,
        registers: map(node, "registers", base.user_regbase, REGISTERS)?,
        tail: tail.transpose()?,
    };
    HeaderQueue::new(geometry, memory)
}

/// The kernel sizes these areas for PSM2's use of them, but they are plain memory.
fn map_sharing(
    node: &dyn Node,
    info: &ContextInfo,
    base: &BaseInfo,
    sharers: u8,
) -> Result<Sharing> {
    // SAFETY: this has no requirement.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let for_each = |count: u16, size: usize| {
        (usize::from(count) * size).next_multiple_of(page) * usize::from(sharers)
    };
    let headers = for_each(info.rcvhdrq_cnt, info.rcvhdrq_entsize.into());
    let eager = for_each(info.egrtids, info.rcvegr_size as usize);
    let lock = map(node, "shared page", base.subctxt_uregbase, page)?;
    let first_event = base
        .events_bufbase
        .wrapping_sub(8 * u64::from(info.subctxt));
    Ok(Sharing {
        subcontext: info.subctxt as u8,
        sharers,
        lock: try_box(Mutex::new(lock, info.subctxt == 0)?)?,
        board: map(node, "shared headers", base.subctxt_rcvhdrbuf, headers)?,
        inboxes: map(node, "shared buffers", base.subctxt_rcvegrbuf, eager)?,
        events: map(node, "events", first_event, 8 * usize::from(sharers))?,
    })
}

/// The kernel's driver, as one context sees it. Dropping it frees the context.
struct Driver {
    node: Box<dyn Node>,
    machine: Arc<dyn Machine>,
    unit: u32,
    level: u8,
}

impl Driver {
    /// Every argument goes by pointer, and comes back as the kernel left it.
    fn call<T: FromBytes + IntoBytes>(&self, request: u32, mut argument: T) -> io::Result<T> {
        // SAFETY: each caller in this file passes the type that `abi` builds the request from.
        unsafe { self.node.ioctl(request, argument.as_mut_bytes()) }.map(|()| argument)
    }

    fn check_version(&self) -> Result<()> {
        let version = self.call(HFI1_IOCTL_GET_VERS, 0u32);
        match version.or_explain("read the version of the hfi1 module")? >> HFI1_SWMAJOR_SHIFT {
            HFI1_USER_SWMAJOR => Ok(()),
            major => Err(error!(
                Unsupported,
                "the hfi1 module has interface version {major}, and {HFI1_USER_SWMAJOR} is needed"
            )),
        }
    }

    /// The kernel joins us to the context of a group, or gives the group one. We take the first
    /// group that has room.
    fn assign(&self, unit: &Unit, sharers: u8, partition: u16) -> Result<()> {
        let (deadline, mut group, mut uuid) = (Instant::now() + THAW, 0, SHARERS_NAME);
        uuid[14..].copy_from_slice(&partition.to_le_bytes());
        loop {
            let request = UserInfo {
                userversion: HFI1_USER_SWMAJOR << HFI1_SWMAJOR_SHIFT | HFI1_USER_SWMINOR,
                pad: 0,
                subctxt_cnt: if sharers > 1 { sharers.into() } else { 0 },
                subctxt_id: group as u16,
                uuid,
            };
            let Err(cause) = self.call(HFI1_IOCTL_ASSIGN_CTXT, request) else {
                return Ok(());
            };
            match cause.raw_os_error() {
                Some(libc::EIO) if Instant::now() < deadline => std::thread::sleep(THAW / 500),
                Some(libc::EBUSY) if sharers > 1 && group + 1 < unit.contexts => group += 1,
                Some(libc::EBUSY) => {
                    return Unit {
                        free_contexts: 0,
                        ..*unit
                    }
                    .check();
                }
                _ => return Err(explain("get an hfi1 context", cause)),
            }
        }
    }

    /// Until this is done the context may send nothing.
    fn join(&self, key: u16) -> Result<()> {
        match self.call(HFI1_IOCTL_SET_PKEY, key) {
            // The module was told not to check keys.
            Err(cause) if cause.raw_os_error() == Some(libc::EPERM) => Ok(()),
            other => other
                .map(drop)
                .or_explain(format_args!("join partition {key:#06x}")),
        }
    }
}

impl Kernel for Driver {
    fn reset(&mut self) -> Result<bool> {
        match self.call(HFI1_IOCTL_CTXT_RESET, ()) {
            Err(cause) if cause.raw_os_error() == Some(libc::ENOLCK) => Ok(false),
            other => other.map(|()| true).or_explain("reset an hfi1 context"),
        }
    }

    fn restart_receiving(&mut self) -> Result<()> {
        let turn = |on: i32| self.call(HFI1_IOCTL_RECV_CTRL, on).map(drop);
        turn(0)
            .and_then(|()| turn(1))
            .or_explain("restart an hfi1 receive queue")
    }

    fn acknowledge(&mut self, events: Events) -> Result<()> {
        let done = self.call(HFI1_IOCTL_ACK_EVENT, events.bits());
        done.map(drop).or_explain("acknowledge an hfi1 event")
    }

    fn path(&mut self) -> Result<Path> {
        let (machine, unit) = (&*self.machine, self.unit);
        Sysfs { machine, unit }.path(self.level)
    }

    fn arm(&mut self) -> bool {
        !self.node.poll()
    }
}
