//! The kernel's uverbs interface, spoken directly. Nothing here is specific to a card: what a
//! card's driver adds to a request or a response is passed through as bytes.

pub mod abi;

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;

use memmap2::{MmapOptions, MmapRaw};
use tagwire_core::memory::Span;
use tagwire_core::{Descriptor, Error, Result, error};
use tagwire_devices::rdma::alarm::Alarm;
use tagwire_devices::rdma::path::{Port, Steer, Transition};
use tagwire_devices::rdma::{Access, Registrar, Registration, Tuning};
use tagwire_os_posix::errno::{OrExplain, retry};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{explain, unblock};
use abi::*;

/// Room for the longest request and the longest response, a driver's part included.
const MAX_MESSAGE: usize = 256;

/// A card's device file, or something that stands in for it.
pub trait Node: Send {
    /// Runs a command.
    ///
    /// # Safety
    /// The kernel may use each address in `command` as that command says.
    unsafe fn submit(&self, command: &[u8]) -> io::Result<()>;

    /// Maps `len` bytes of it.
    fn map(&self, offset: u64, len: usize) -> io::Result<MmapRaw>;
}

/// `/dev/infiniband/uverbsN`.
pub struct File(fs::File);

impl File {
    /// Opens it.
    pub fn open(path: &Path) -> Result<Self> {
        let file = fs::File::options().read(true).write(true).open(path);
        file.map(Self)
            .or_explain(format_args!("open {}", path.display()))
    }
}

impl Node for File {
    unsafe fn submit(&self, command: &[u8]) -> io::Result<()> {
        retry(|| (&self.0).write(command)).map(drop)
    }

    fn map(&self, offset: u64, len: usize) -> io::Result<MmapRaw> {
        MmapOptions::new().offset(offset).len(len).map_raw(&self.0)
    }
}

/// A card's driver's parts of a request and of its response.
pub type DriverData<'a> = (&'a [u8], &'a mut [u8]);

/// Runs a command that does `what`.
///
/// # Safety
/// If there is a `Response`, `request` starts with a place for its address. Other addresses are as
/// for [`Node::submit`].
unsafe fn call<Response: FromBytes>(
    node: &impl Node,
    (command, what): (u32, &str),
    request: impl IntoBytes + Immutable,
    (driver_request, driver_response): DriverData<'_>,
) -> Result<Response> {
    let mut response = [0u64; MAX_MESSAGE / 8];
    let response_len = size_of::<Response>() + driver_response.len();
    let start = size_of::<ib_uverbs_cmd_hdr>();
    let len = start + size_of_val(&request) + driver_request.len();
    let header = ib_uverbs_cmd_hdr {
        command,
        in_words: (len / 4) as u16,
        out_words: (response_len / 4) as u16,
    };
    let mut message = [0; MAX_MESSAGE];
    let mut rest = &mut message[..];
    let fits = [header.as_bytes(), request.as_bytes(), driver_request]
        .iter()
        .all(|part| rest.write_all(part).is_ok());
    let too_long = || error!(Invalid, "the command to {what} is too long");
    if !fits || response_len > MAX_MESSAGE {
        return Err(too_long());
    }
    if response_len > 0 {
        let address = response.as_mut_ptr().expose_provenance() as u64;
        message[start..][..8].copy_from_slice(&address.to_ne_bytes());
    }
    // SAFETY: the response has the room that the header states; the rest is the caller's promise.
    unsafe { node.submit(&message[..len]) }.map_err(|cause| explain(what, cause))?;
    let (response, rest) =
        Response::read_from_prefix(response.as_bytes()).map_err(|_| too_long())?;
    driver_response.copy_from_slice(&rest[..driver_response.len()]);
    Ok(response)
}

/// An open card with a protection domain, and in time completion queues and their pairs.
pub struct Context<N: Node> {
    node: N,
    async_events: fs::File,
    alarm: Alarm,
    channel: fs::File,
    domain: u32,
    /// The handles of the completion queues, oldest first.
    queues: Vec<u32>,
    /// The number and the handle of each pair.
    pairs: Vec<(u32, u32)>,
    port: Port,
    largest_request: usize,
}

impl<N: Node> Context<N> {
    /// Opens `port`. The card's driver describes the context and the domain in `driver`.
    pub fn open(node: N, port: Port, tuning: &Tuning, driver: [&mut [u8]; 2]) -> Result<Self> {
        let [for_context, for_domain] = driver;
        // SAFETY: each request is only a place for its response, and each descriptor is new.
        unsafe {
            let command = (IB_USER_VERBS_CMD_GET_CONTEXT, "open an RDMA card");
            let context: ib_uverbs_get_context_resp = call(
                &node,
                command,
                ib_uverbs_get_context::default(),
                (&[], for_context),
            )?;
            let async_events = fs::File::from_raw_fd(context.async_fd as i32);
            unblock(async_events.as_raw_fd())?;

            let command = (IB_USER_VERBS_CMD_QUERY_DEVICE, "query an RDMA card");
            let limits: ib_uverbs_query_device_resp = call(
                &node,
                command,
                ib_uverbs_query_device::default(),
                Default::default(),
            )?;
            tuning.check_completions(limits.max_cqe)?;

            let command = (IB_USER_VERBS_CMD_QUERY_PORT, "query an RDMA port");
            let request = ib_uverbs_query_port {
                port_num: port.number,
                ..Default::default()
            };
            let state: ib_uverbs_query_port_resp =
                call(&node, command, request, Default::default())?;

            let command = (IB_USER_VERBS_CMD_ALLOC_PD, "allocate a protection domain");
            let domain: ib_uverbs_alloc_pd_resp = call(
                &node,
                command,
                ib_uverbs_alloc_pd::default(),
                (&[], for_domain),
            )?;

            let command = (
                IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL,
                "create a completion channel",
            );
            let channel: ib_uverbs_create_comp_channel_resp = call(
                &node,
                command,
                ib_uverbs_create_comp_channel::default(),
                Default::default(),
            )?;
            let channel = fs::File::from_raw_fd(channel.fd as i32);
            unblock(channel.as_raw_fd())?;

            let reads = [limits.max_qp_rd_atom, limits.max_qp_init_rd_atom];
            Ok(Self {
                node,
                async_events,
                alarm: Alarm::default(),
                channel,
                domain: domain.pd_handle,
                queues: Vec::new(),
                pairs: Vec::new(),
                port: port.with_attributes(state.lid, state.active_mtu, state.flags, reads),
                largest_request: state.max_msg_sz as usize,
            })
        }
    }

    /// The device file.
    pub fn node(&self) -> &N {
        &self.node
    }

    /// Makes a completion queue, which later pairs use.
    ///
    /// # Safety
    /// The memory that `driver` names stays valid for as long as the context.
    pub unsafe fn create_queue(&mut self, entries: u32, driver: DriverData<'_>) -> Result<()> {
        self.queues.try_reserve(1)?;
        let request = ib_uverbs_create_cq {
            user_handle: self.queues.len() as u64,
            cqe: entries,
            comp_channel: self.channel.as_raw_fd(),
            ..Default::default()
        };
        let command = (IB_USER_VERBS_CMD_CREATE_CQ, "create a completion queue");
        // SAFETY: the caller's promise.
        let queue: ib_uverbs_create_cq_resp =
            unsafe { call(&self.node, command, request, driver)? };
        self.queues.push(queue.cq_handle);
        Ok(())
    }

    /// Makes a reliable-connected pair that is ready to take receives, and returns its number.
    ///
    /// # Safety
    /// The memory that `driver` names stays valid until `destroy_pair`.
    pub unsafe fn create_pair(&mut self, depth: u32, driver: DriverData<'_>) -> Result<u32> {
        let &queue = self
            .queues
            .last()
            .ok_or_else(|| error!(Invalid, "a pair needs a completion queue"))?;
        let request = ib_uverbs_create_qp {
            pd_handle: self.domain,
            send_cq_handle: queue,
            recv_cq_handle: queue,
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            qp_type: IB_UVERBS_QPT_RC,
            ..Default::default()
        };
        self.pairs.try_reserve(1)?;
        let command = (IB_USER_VERBS_CMD_CREATE_QP, "create a queue pair");
        // SAFETY: the caller's promise.
        let pair: ib_uverbs_create_qp_resp = unsafe { call(&self.node, command, request, driver)? };
        self.pairs.push((pair.qpn, pair.qp_handle));
        let ready = self.modify_pair(pair.qpn, &Transition::init(&self.port));
        ready
            .map(|()| pair.qpn)
            .inspect_err(|_| self.destroy_pair(pair.qpn))
    }

    /// Destroys the pair with this number.
    pub fn destroy_pair(&mut self, pair: u32) {
        if let Some(at) = self.pairs.iter().position(|it| it.0 == pair) {
            let request = ib_uverbs_destroy_qp {
                qp_handle: self.pairs.swap_remove(at).1,
                ..Default::default()
            };
            self.destroy::<ib_uverbs_destroy_qp_resp>(
                (IB_USER_VERBS_CMD_DESTROY_QP, "destroy a queue pair"),
                request,
            );
        }
    }

    fn destroy<Response: FromBytes>(
        &self,
        command: (u32, &str),
        request: impl IntoBytes + Immutable,
    ) {
        // SAFETY: such a request holds only a handle, after a place for any response.
        let result = unsafe { call::<Response>(&self.node, command, request, Default::default()) };
        if let Err(error) = result {
            tagwire_core::warn!("{error}");
        }
    }

    /// What the completion queues' events make readable.
    pub fn descriptor(&self) -> Descriptor {
        self.channel.as_raw_fd()
    }

    /// Takes an event of a completion queue, if there is one.
    pub fn take_event(&mut self) -> bool {
        self.next_event().is_some()
    }

    /// The same, and returns how many queues were made before that one.
    pub fn next_event(&mut self) -> Option<usize> {
        let mut event = ib_uverbs_comp_event_desc::default();
        let len = retry(|| self.channel.read(event.as_mut_bytes())).ok()?;
        // Despite its name, this is the `user_handle` that the queue was made with.
        (len > 0).then_some(event.cq_handle as usize)
    }

    /// Why the card has stopped working, if the kernel has said so.
    pub fn failure(&mut self) -> Option<Error> {
        self.alarm.check(std::iter::from_fn(|| {
            let mut event = ib_uverbs_async_event_desc::default();
            let read = self.async_events.read_exact(event.as_mut_bytes());
            read.ok().map(|()| event.event_type)
        }))
    }
}

/// The kernel frees what is left when the file is closed, which a mapping of it can put off.
impl<N: Node> Drop for Context<N> {
    fn drop(&mut self) {
        while let Some(&(pair, _)) = self.pairs.last() {
            self.destroy_pair(pair);
        }
        for &cq_handle in &self.queues {
            let command = (IB_USER_VERBS_CMD_DESTROY_CQ, "destroy a completion queue");
            let request = ib_uverbs_destroy_cq {
                cq_handle,
                ..Default::default()
            };
            self.destroy::<ib_uverbs_destroy_cq_resp>(command, request);
        }
    }
}

impl<N: Node> Registrar for Context<N> {
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        let start = span.start.expose_provenance() as u64;
        let request = ib_uverbs_reg_mr {
            response: 0,
            start,
            length: span.len as u64,
            hca_va: start,
            pd_handle: self.domain,
            access_flags: access.bits(),
        };
        let command = (IB_USER_VERBS_CMD_REG_MR, "register memory");
        // SAFETY: the caller's promise.
        let region: ib_uverbs_reg_mr_resp =
            unsafe { call(&self.node, command, request, Default::default())? };
        Ok(Registration {
            handle: region.mr_handle.into(),
            local_key: region.lkey,
            remote_key: region.rkey,
        })
    }

    fn deregister(&mut self, registration: Registration) {
        let mr_handle = registration.handle as u32;
        self.destroy::<()>(
            (IB_USER_VERBS_CMD_DEREG_MR, "deregister memory"),
            ib_uverbs_dereg_mr { mr_handle },
        );
    }

    fn largest_request(&self) -> usize {
        self.largest_request.max(1)
    }
}

impl<N: Node> Steer for Context<N> {
    fn port(&self) -> Port {
        self.port
    }

    fn modify_pair(&mut self, pair: u32, change: &Transition) -> Result<()> {
        let found = self.pairs.iter().find(|it| it.0 == pair);
        let &(_, qp_handle) =
            found.ok_or_else(|| error!(Invalid, "there is no queue pair {pair:#x}"))?;
        let request = ib_uverbs_modify_qp {
            dest: ib_uverbs_qp_dest {
                dgid: change.dgid,
                dlid: change.dlid,
                sgid_index: change.sgid_index,
                hop_limit: Transition::HOP_LIMIT,
                traffic_class: change.traffic_class,
                sl: change.service_level,
                is_global: change.is_global.into(),
                port_num: change.port,
                ..Default::default()
            },
            qp_handle,
            attr_mask: change.mask.bits(),
            rq_psn: change.rq_psn,
            sq_psn: change.sq_psn,
            dest_qp_num: change.dest_qpn,
            qp_access_flags: change.access,
            pkey_index: change.pkey_index,
            qp_state: change.state,
            path_mtu: change.path_mtu,
            max_rd_atomic: change.reads,
            max_dest_rd_atomic: change.reads,
            min_rnr_timer: Transition::NOT_READY_PAUSE,
            port_num: change.port,
            timeout: change.timeout,
            retry_cnt: Transition::RETRIES,
            rnr_retry: Transition::NOT_READY_RETRIES,
            ..Default::default()
        };
        let command = (IB_USER_VERBS_CMD_MODIFY_QP, "connect a queue pair");
        // SAFETY: the request holds no address, and has no response.
        unsafe { call(&self.node, command, request, Default::default()) }
    }
}
