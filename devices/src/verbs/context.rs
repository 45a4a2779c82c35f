//! The objects of libibverbs that live as long as a device.

use alloc::sync::Arc;
use core::ffi::CStr;
use core::ptr::{self, NonNull};

use tagwire_core::memory::try_arc;
use tagwire_core::{Result, error};

use zerocopy::FromZeros;

use super::Library;
use super::abi::*;

/// An object of the library, with the function that ends it.
pub(super) struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> i32,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes over what a call that tried to do `what` has just returned.
    ///
    /// # Safety
    /// `object` is null, or `destroy` may be called on it when the handle is dropped.
    pub unsafe fn new(
        library: &Library,
        what: &str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> i32,
    ) -> Result<Self> {
        let object = NonNull::new(object).ok_or_else(|| (library.explain)(what, None))?;
        Ok(Self { object, destroy })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { (self.destroy)(self.get()) };
    }
}

/// Opens the card called `name`.
pub(super) fn open_card(library: &Library, name: &str) -> Result<Handle<ibv_context>> {
    let (calls, mut count) = (&library.functions, 0);
    // SAFETY: the list has `count` devices, and an open one outlives it.
    unsafe {
        let list = (calls.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Err((library.explain)("list the RDMA cards", None));
        }
        let is_it = |&device: &*mut ibv_device| {
            let found = (calls.ibv_get_device_name)(device);
            !found.is_null() && CStr::from_ptr(found).to_bytes() == name.as_bytes()
        };
        let context = match (0..count as usize).map(|at| *list.add(at)).find(is_it) {
            Some(device) => {
                let context = (calls.ibv_open_device)(device);
                Handle::new(
                    library,
                    "open an RDMA card",
                    context,
                    calls.ibv_close_device,
                )
            }
            None => Err(error!(
                Unsupported,
                "libibverbs does not list {name}: its file in /dev/infiniband is missing, or its \
                 provider (ibverbs-providers) is not installed"
            )),
        };
        (calls.ibv_free_device_list)(list);
        context
    }
}

/// An open card. The fields are dropped in their order, each before what it depends on.
pub(super) struct Context {
    pub channel: Handle<ibv_comp_channel>,
    pub root: Arc<Root>,
}

/// What a registration depends on, which may be ended by another thread than the device's.
pub(super) struct Root {
    pub domain: Handle<ibv_pd>,
    pub card: Handle<ibv_context>,
}

impl Root {
    pub fn new(library: &Library, card: Handle<ibv_context>) -> Result<Arc<Self>> {
        let calls = &library.functions;
        // SAFETY: the card is open, and the handle gets the function that ends a domain.
        let domain = unsafe {
            (library.unblock)((*card.get()).async_fd)?;
            let (what, domain) = (
                "allocate a protection domain",
                (calls.ibv_alloc_pd)(card.get()),
            );
            Handle::new(library, what, domain, calls.ibv_dealloc_pd)?
        };
        try_arc(Self { domain, card })
    }

    /// A shared receive queue for `slots` buffers, which must be dropped before `self`.
    pub fn shared_queue(&self, library: &Library, slots: u32) -> Result<Handle<ibv_srq>> {
        let (calls, mut wanted) = (&library.functions, ibv_srq_init_attr::new_zeroed());
        (wanted.max_wr, wanted.max_sge) = (slots, 1);
        // SAFETY: the domain is live.
        unsafe {
            let queue = (calls.ibv_create_srq)(self.domain.get(), &mut wanted);
            Handle::new(
                library,
                "create a shared receive queue",
                queue,
                calls.ibv_destroy_srq,
            )
        }
    }

    /// Whether one registration can stand for all memory, in RDMA reads and writes.
    pub fn pages_on_demand(&self, library: &Library) -> bool {
        // A library with this function is new enough to have the extended context.
        if library.functions.ibv_reg_mr_iova2.is_none() {
            return false;
        }
        let (card, mut found) = (self.card.get(), ibv_device_attr_ex::new_zeroed());
        // SAFETY: the card is open and extended, and the provider fills no more than it is told.
        let code = unsafe {
            let query = (*card.cast::<verbs_context_end>().sub(1)).query_device_ex;
            query.map(|query| query(card, ptr::null(), &mut found, size_of_val(&found)))
        };
        let both = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
        code == Some(0)
            && found.general_odp_caps & IBV_ODP_SUPPORT_IMPLICIT != 0
            && found.rc_odp_caps & both == both
    }
}

impl Context {
    /// Makes a completion queue, which must be dropped before `self`.
    pub fn completion_queue(&self, library: &Library, size: u32) -> Result<Handle<ibv_cq>> {
        let (calls, card, channel) = (&library.functions, self.root.card.get(), self.channel.get());
        // SAFETY: the card and the channel are live.
        unsafe {
            let queue = (calls.ibv_create_cq)(card, size as i32, ptr::null_mut(), channel, 0);
            Handle::new(
                library,
                "create a completion queue",
                queue,
                calls.ibv_destroy_cq,
            )
        }
    }

    #[inline]
    pub fn card(&self) -> &ibv_context {
        // SAFETY: the card is open, and its table of calls does not change.
        unsafe { &*self.root.card.get() }
    }

    pub fn new(library: &Library, root: Arc<Root>) -> Result<Self> {
        let (calls, card) = (&library.functions, &root.card);
        // SAFETY: each call gets live objects, and each handle the function that ends its kind.
        unsafe {
            let channel = (calls.ibv_create_comp_channel)(card.get());
            let what = "create a completion channel";
            let channel = Handle::new(library, what, channel, calls.ibv_destroy_comp_channel)?;
            (library.unblock)((*channel.get()).fd)?;
            Ok(Self { channel, root })
        }
    }
}
