//! The files that we stand in for, and the descriptors that are open on them.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tagwire_core::settings::Settings;
use tagwire_devices::hfi1::model::MODEL;
use tagwire_os_linux::hfi1::model::{Model, ModelNode};
use tagwire_os_linux::hfi1::{Machine, Node};

/// The model of each process. A child must not share the LID of the parent that it was forked from.
static MACHINES: Mutex<BTreeMap<u32, Arc<Model>>> = Mutex::new(BTreeMap::new());
static NODES: Mutex<BTreeMap<RawFd, Arc<ModelNode>>> = Mutex::new(BTreeMap::new());
/// Lets calls on other descriptors pass without the lock, which a forked child may find taken.
static IS_NODE: [AtomicBool; 1 << 16] = [const { AtomicBool::new(false) }; 1 << 16];

fn machine() -> Arc<Model> {
    let make = || {
        let description = std::env::var(MODEL.name).unwrap_or_default();
        Arc::new(Model::new(Settings::default().set(MODEL.name, &description)).unwrap())
    };
    let mut machines = MACHINES.lock().unwrap();
    machines
        .entry(std::process::id())
        .or_insert_with(make)
        .clone()
}

pub(crate) enum File<'a> {
    Node(u32),
    /// A path under a unit's directory in sysfs.
    Sysfs(u32, &'a str),
}

impl<'a> File<'a> {
    pub(crate) fn named(path: &'a CStr) -> Option<Self> {
        let path = path.to_str().ok()?;
        if let Some(unit) = path.strip_prefix("/dev/hfi1_") {
            return unit.parse().ok().map(Self::Node);
        }
        let path = path.strip_prefix("/sys/class/infiniband/hfi1_")?;
        let (unit, path) = path.split_once('/').unwrap_or((path, ""));
        Some(Self::Sysfs(unit.parse().ok()?, path))
    }

    /// A path of which `stat` says much the same.
    pub(crate) fn look_alike(&self) -> &'static CStr {
        let exists = |unit, path| machine().attribute(unit, path).is_ok();
        match *self {
            Self::Sysfs(unit, "") if exists(unit, "nctxts") => c"/",
            Self::Sysfs(unit, path) if exists(unit, path) => c"/dev/null",
            Self::Node(unit) if exists(unit, "nctxts") => c"/dev/null",
            _ => c"",
        }
    }

    pub(crate) fn open(&self) -> io::Result<RawFd> {
        match *self {
            Self::Sysfs(unit, path) => {
                let text = machine().attribute(unit, path)?;
                let (reader, mut writer) = io::pipe()?;
                writer.write_all(text.as_bytes())?;
                Ok(reader.into_raw_fd())
            }
            Self::Node(unit) => {
                let node = machine().node(unit)?;
                // SAFETY: the node keeps its descriptor open.
                let copy =
                    unsafe { BorrowedFd::borrow_raw(node.descriptor()) }.try_clone_to_owned();
                let descriptor = copy?.into_raw_fd();
                NODES.lock().unwrap().insert(descriptor, node);
                IS_NODE[descriptor as usize].store(true, Ordering::Release);
                Ok(descriptor)
            }
        }
    }
}

pub(crate) fn node(descriptor: RawFd) -> Option<Arc<ModelNode>> {
    let is_node = IS_NODE.get(descriptor as usize)?.load(Ordering::Acquire);
    is_node.then(|| NODES.lock().unwrap().get(&descriptor).cloned())?
}

/// If `descriptor` is a node's, frees its context and reports what that saw.
pub(crate) fn forget(descriptor: RawFd) {
    if let Some(node) = node(descriptor) {
        IS_NODE[descriptor as usize].store(false, Ordering::Release);
        NODES.lock().unwrap().remove(&descriptor);
        if node.is_first() && std::env::var_os("HFI1_PRELOAD_REPORT").is_some() {
            // One write, so that the lines of two processes do not mix.
            let line = format!("hfi1 model: {:?}\n", node.statistics());
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}
