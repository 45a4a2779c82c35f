//! The objects of libibverbs that live as long as a device.

use core::ffi::CStr;
use core::ptr::{self, NonNull};

use tagwire_core::{Result, error};

use super::Library;
use super::abi::*;

/// An object of the library, with the function that ends it.
pub(super) struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> i32,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl<T> Send for Handle<T> {}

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
                "libibverbs has no driver for {name}; install its providers (ibverbs-providers)"
            )),
        };
        (calls.ibv_free_device_list)(list);
        context
    }
}

/// An open card. The fields are dropped in their order, each before what it depends on.
pub(super) struct Context {
    pub queue: Handle<ibv_cq>,
    pub channel: Handle<ibv_comp_channel>,
    pub domain: Handle<ibv_pd>,
    pub card: Handle<ibv_context>,
}

impl Context {
    pub fn new(library: &Library, card: Handle<ibv_context>, entries: u32) -> Result<Self> {
        let calls = &library.functions;
        // SAFETY: each call gets live objects, and each handle the function that ends its kind.
        unsafe {
            (library.unblock)((*card.get()).async_fd)?;

            let domain = (calls.ibv_alloc_pd)(card.get());
            let what = "allocate a protection domain";
            let domain = Handle::new(library, what, domain, calls.ibv_dealloc_pd)?;

            let channel = (calls.ibv_create_comp_channel)(card.get());
            let what = "create a completion channel";
            let channel = Handle::new(library, what, channel, calls.ibv_destroy_comp_channel)?;
            (library.unblock)((*channel.get()).fd)?;

            let queue = (calls.ibv_create_cq)(
                card.get(),
                entries as i32,
                ptr::null_mut(),
                channel.get(),
                0,
            );
            let queue = Handle::new(
                library,
                "create a completion queue",
                queue,
                calls.ibv_destroy_cq,
            )?;
            Ok(Self {
                queue,
                channel,
                domain,
                card,
            })
        }
    }
}
