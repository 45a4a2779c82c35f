//! What the InfiniBand nexus knows of a card and its ports, from `ibnex_devctl.h`.

use std::ffi::CStr;

use tagwire_core::rings::Generation;
use tagwire_core::{Result, error};
use zerocopy::FromZeros;

use super::file::{File, Request};
use crate::{Calls, Partition};

const PATH: &str = "/devices/ib:devctl";
const VERSION: u32 = 1;
const MAX_PATH: usize = 1024;
const PORT_ACTIVE: u32 = 4;

#[repr(C)]
struct QueryVersion(u32);

#[derive(FromZeros)]
#[repr(C)]
struct QueryCard<'a> {
    guid: u64,
    path: Option<&'a mut [u8; MAX_PATH]>,
    path_capacity: u32,
    guids: [u64; 2],
    ports: u32,
    driver: [u8; 16],
    instance: i32,
    /// Null if the path did not fit.
    filled_path: usize,
    path_len: u32,
    identity_and_limits: [u32; 9],
    most_completions: u32,
    rest: [u32; 39],
}

#[derive(FromZeros)]
#[repr(C)]
struct QueryPort<'a> {
    card: u64,
    port: u32,
    gids: Option<&'a mut [u64; 2]>,
    gid_capacity: u32,
    keys: usize,
    key_capacity: [u32; 2],
    lids_and_counters: [u16; 6],
    state: u32,
    widths_and_speeds: [u32; 3],
    filled_gids: usize,
    gid_count: u32,
    filled_keys: usize,
    counts_and_capabilities: [u32; 3],
    largest_message: u32,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<QueryCard>() == 272 && size_of::<QueryPort>() == 120);

// SAFETY: the size is the kernel's.
unsafe impl Request for QueryVersion {
    const NUMBER: u32 = 0x1_0001;
    const PURPOSE: &'static str = "ask the InfiniBand nexus for its version";
}

// SAFETY: the size is the kernel's, and `card` gives the true capacity.
unsafe impl Request for QueryCard<'_> {
    const NUMBER: u32 = 0x1_0003;
    const PURPOSE: &'static str = "ask the InfiniBand nexus about the card";
}

// SAFETY: the size is the kernel's, and `port` gives the true capacities.
unsafe impl Request for QueryPort<'_> {
    const NUMBER: u32 = 0x1_0004;
    const PURPOSE: &'static str = "ask the InfiniBand nexus about the port";
}

pub struct CardFacts {
    /// The path of its device.
    pub node: String,
    pub generation: Generation,
    pub most_completions: u32,
}

pub struct PortFacts {
    pub prefix: u64,
    pub guid: u64,
    pub largest_message: u32,
}

pub struct Nexus<C: Calls>(File<C>);

fn text(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}

impl<C: Calls> Nexus<C> {
    pub fn open(calls: &C) -> Result<Self> {
        let file = File::open(calls, PATH, false)?;
        match file.control(QueryVersion(0))?.0 {
            VERSION => Ok(Self(file)),
            other => Err(error!(
                Unsupported,
                "the InfiniBand nexus has version {other}, not {VERSION}"
            )),
        }
    }

    pub fn card(&self, guid: u64) -> Result<CardFacts> {
        let mut path = [0; MAX_PATH];
        let QueryCard {
            driver,
            filled_path,
            most_completions,
            ..
        } = self.0.control(QueryCard {
            guid,
            path: Some(&mut path),
            path_capacity: MAX_PATH as u32,
            ..FromZeros::new_zeroed()
        })?;
        let generation = match text(&driver).unwrap_or("?") {
            "tavor" => Generation::Tavor,
            "arbel" => Generation::Arbel,
            "hermon" => Generation::Hermon,
            other => {
                return Err(error!(
                    Unsupported,
                    "its driver is {other}, not tavor, arbel or hermon"
                ));
            }
        };
        let path = text(&path).filter(|_| filled_path != 0);
        let path = path.ok_or_else(|| error!(System, "the path of its card is too long"))?;
        Ok(CardFacts {
            node: format!("/devices{path}:devctl"),
            generation,
            most_completions,
        })
    }

    pub fn port(&self, partition: Partition) -> Result<PortFacts> {
        let mut gid = [0; 2];
        let QueryPort {
            state,
            largest_message,
            ..
        } = self.0.control(QueryPort {
            card: partition.card,
            port: partition.port,
            gids: Some(&mut gid),
            gid_capacity: 1,
            ..FromZeros::new_zeroed()
        })?;
        if state != PORT_ACTIVE {
            return Err(error!(
                Unreachable,
                "its port is not active; check the cable and the subnet manager"
            ));
        }
        let [prefix, guid] = gid;
        if guid == 0 || largest_message == 0 {
            return Err(error!(Protocol, "its port has no GID, or takes no message"));
        }
        Ok(PortFacts {
            prefix,
            guid,
            largest_message,
        })
    }
}
