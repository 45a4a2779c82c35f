//! From the variables and options of PSM2 to our settings. A `TAGWIRE_` variable comes first, then
//! `PSM2_`, then `PSM_`, then what the program passed, then the site file.

use std::fmt::Display;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tagwire::raw::MAX_INJECT;
use tagwire::settings::{Kind, Setting, Settings};
use tagwire::{Options, Origin, catalog};

use crate::abi::*;
use crate::epaddr::Way;
use crate::error::{Failure, Outcome, tell};
use crate::units::cards;

/// The values that the real library reports. Each stands for our own default.
pub(crate) const DEFAULTS: OpenOptions = OpenOptions {
    timeout: 30_000_000_000,
    unit: -1,
    affinity: PSM2_EP_OPEN_AFFINITY_SET,
    shm_mbytes: 0,
    sendbufs_num: 1024,
    network_pkey: 0x8001,
    port: 0,
    outsl: 0,
    service_id: 0x1000_1175_0000_0000,
    path_res_type: PSM2_PATH_RES_NONE,
    senddesc_num: 4096,
    imm_size: 128,
};

/// `PSM2_CORE_OPT_DEBUG`. Its lowest bit asks only for errors.
pub(crate) static TRACE_MASK: AtomicU32 = AtomicU32::new(1);

/// One of PSM2's send buffers holds a packet of this size.
const SEND_BUFFER: u64 = 8 << 10;
/// What one poll counts as: PSM2's default of 250 polls is then our default time.
const POLL_NANOSECONDS: u64 = 120;
const COUNT: Kind = Kind::Number(0, u32::MAX as u64);
const SIZE: Kind = Kind::Bytes(0, u32::MAX as u64);

/// What an endpoint is opened with.
pub(crate) struct Choices {
    pub options: Options,
    pub receive_thread: bool,
    pub service_level: u8,
    pub timeouts: Timeouts,
    /// The network devices that must open.
    pub required: Vec<&'static str>,
    /// For shared memory and for the network.
    pub eager_limits: [Option<u64>; 2],
    /// Which of its CPUs to pin the calling thread to, if the program insists.
    pub cpu_turn: Option<usize>,
    /// How long to wait for a card that is absent, down or full.
    pub open_timeout: Duration,
    /// The variables that are set, and have nothing to choose here.
    pub without_effect: Vec<&'static str>,
}

/// Each overrides what the program asks for. Zero means no limit.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub connect: Option<Duration>,
    pub close: Option<Duration>,
}

/// The names of a variable, newest first.
macro_rules! psm2 {
    ($name:literal) => {
        &[concat!("PSM2_", $name), concat!("PSM_", $name)]
    };
}

const WITHOUT_EFFECT: [Names; 6] = [
    psm2!("MAX_CONTEXTS_PER_JOB"),
    psm2!("NUM_SEND_DESCRIPTORS"),
    psm2!("MQ_RECVREQS_MAX"),
    psm2!("MQ_SENDREQS_MAX"),
    psm2!("MEMORY"),
    psm2!("IB_SERVICE_ID"),
];

type Names = &'static [&'static str];
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Translator<'a> {
    environment: Environment<'a>,
    options: Options,
}

pub(crate) fn choose(asked: &OpenOptions, environment: Environment) -> Outcome<Choices> {
    if asked.timeout < -1 {
        return Err(reject("opts.timeout", asked.timeout, "-1 or more"));
    }
    let mut translator = Translator {
        environment,
        options: Options::new(),
    };
    let required = translator.devices()?;
    translator.card(asked)?;
    translator.buffers(asked)?;
    translator.paths(asked)?;
    translator.request_pools()?;
    translator.kernel_assist()?;
    if let Some(polls) = translator.number(psm2!("YIELD_SPIN_COUNT"), COUNT)? {
        let microseconds = polls * POLL_NANOSECONDS / 1000;
        translator.set("TAGWIRE_SPIN_TIME", format_args!("{microseconds}us"));
    }
    let mask = translator.number(psm2!("TRACEMASK"), COUNT)?;
    if mask.unwrap_or(TRACE_MASK.load(Relaxed).into()) > 1 {
        translator.set("TAGWIRE_LOG", "debug");
    }
    Ok(Choices {
        receive_thread: translator.switch(psm2!("RCVTHREAD"))?.unwrap_or(true),
        service_level: translator.service_level(asked)?,
        timeouts: translator.timeouts()?,
        required,
        eager_limits: [
            translator.number(psm2!("MQ_RNDV_SHM_THRESH"), SIZE)?,
            translator.number(psm2!("MQ_RNDV_HFI_THRESH"), SIZE)?,
        ],
        cpu_turn: translator.cpu_turn(asked)?,
        open_timeout: match asked.timeout {
            chosen @ 1.. if chosen != DEFAULTS.timeout => Duration::from_nanos(chosen as u64),
            _ => Duration::ZERO,
        },
        without_effect: (WITHOUT_EFFECT.iter())
            .filter_map(|names| Some(translator.text(names)?.0))
            .collect(),
        options: translator.options,
    })
}

fn reject(name: &str, value: impl Display, takes: impl Display) -> Box<Failure> {
    let message = format!("{name}={value} is not valid: it takes {takes}");
    Failure::news(PSM2_PARAM_ERR, message)
}

/// An option of the program's, unless it leaves the choice to us.
fn option(name: &str, value: i32, unset: &[i32], most: u64) -> Outcome<Option<u64>> {
    match u64::try_from(value) {
        _ if unset.contains(&value) => Ok(None),
        Ok(value) if value <= most => Ok(Some(value)),
        _ => Err(reject(name, value, Kind::Number(0, most))),
    }
}

fn ours(name: &str) -> Option<&'static Setting> {
    (catalog::settings().into_iter()).find(|setting| setting.name == name)
}

impl Translator<'_> {
    fn text(&self, names: Names) -> Option<(&'static str, String)> {
        let value = |name: &&'static str| Some((*name, (self.environment)(name)?.trim().into()));
        (names.iter().filter_map(value)).find(|(_, text): &(_, String)| !text.is_empty())
    }

    /// Reads a variable as our settings are read.
    fn read<T>(
        &self,
        names: Names,
        kind: Kind,
        parse: fn(&Settings, &Setting) -> tagwire::Result<T>,
    ) -> Outcome<Option<T>> {
        let value = self.text(names).map(|(name, text)| {
            let (default, help) = ("", "");
            let setting = Setting {
                name,
                kind,
                default,
                help,
            };
            parse(Settings::default().set(name, &text), &setting)
        });
        Ok(value.transpose()?)
    }

    fn number(&self, names: Names, kind: Kind) -> Outcome<Option<u64>> {
        self.read(names, kind, Settings::number)
    }

    /// PSM2 takes any number but 0 as "on".
    fn switch(&self, names: Names) -> Outcome<Option<bool>> {
        match self.number(names, COUNT) {
            Ok(number) => Ok(number.map(|number| number != 0)),
            Err(_) => self.read(names, Kind::Switch, Settings::switch),
        }
    }

    /// Chooses a setting, unless the user has, or this system lacks its device.
    fn set(&mut self, name: &str, value: impl Display) {
        let chosen = (self.environment)(name).is_some_and(|text| !text.trim().is_empty());
        if !chosen && ours(name).is_some() {
            self.options = std::mem::take(&mut self.options).set(name, value);
        }
    }

    /// A mistake in the file is reported when the endpoint opens.
    fn site_chooses(&self, name: &str) -> bool {
        let origins = self.options.origins().unwrap_or_default();
        matches!(origins.get(name), Some(Origin::File(_)))
    }

    /// Returns the network devices that PSM2's list asks for. A stand-in for a card is not one.
    fn devices(&mut self) -> Outcome<Vec<&'static str>> {
        let (name, list) = match self.text(psm2!("DEVICES")) {
            Some(given) => given,
            None if self.site_chooses("TAGWIRE_DEVICES") => return Ok(Vec::new()),
            None => ("", "self,shm,hfi".into()),
        };
        let takes = "self, shm (shmem, amsh), hfi (ipath, ips) and the devices of `tagwire info`";
        let items = list.split(|c: char| !c.is_alphanumeric() && c != '-');
        let (mut devices, mut required) = (Vec::new(), Vec::new());
        for item in items.filter(|item| !item.is_empty()) {
            let device = match &*item.to_lowercase() {
                "shmem" | "amsh" => "shm",
                "hfi" | "ipath" | "ips" if cards().is_empty() => {
                    devices.push("tcp");
                    continue;
                }
                "hfi" | "ipath" | "ips" => "hfi1",
                item => (catalog::device(item).ok_or_else(|| reject(name, &list, takes))?).name,
            };
            devices.push(device);
            if Way::of(device) == Way::Network && !required.contains(&device) {
                required.push(device);
            }
        }
        if devices.is_empty() {
            return Err(reject(name, list, takes));
        }
        self.set("TAGWIRE_DEVICES", devices.join(","));
        required.retain(|_| self.text(&["TAGWIRE_DEVICES"]).is_none());
        Ok(required)
    }

    fn card(&mut self, asked: &OpenOptions) -> Outcome<()> {
        let unit = match self.text(&["HFI_UNIT"]) {
            Some((_, any)) if any == "-1" => None,
            Some(_) => self.number(&["HFI_UNIT"], COUNT)?,
            None => option("opts.unit", asked.unit, &[-1], u32::MAX.into())?,
        };
        let port = self.number(&["HFI_PORT"], Kind::Number(0, 1))?;
        let port = port.or(option("opts.port", asked.port, &[-1, 0], 1)?);
        // Programs for the first PSM pass 0x7fff, which is now a management key.
        let unset = [PSM2_EP_OPEN_PKEY_DEFAULT, DEFAULTS.network_pkey, 0x7fff];
        let key = self.number(psm2!("PKEY"), Kind::Number(0, 0xffff))?;
        let key = key.or(Some(asked.network_pkey).filter(|key| !unset.contains(key)));
        let sharers = match self.switch(psm2!("SHAREDCONTEXTS"))? {
            Some(false) => Some(1),
            _ => self.number(psm2!("RANKS_PER_CONTEXT"), Kind::Number(1, 8))?,
        };
        for (name, value) in [
            ("TAGWIRE_HFI1_SHARING", sharers),
            ("TAGWIRE_HFI1_UNIT", unit),
            ("TAGWIRE_HFI1_PORT", port),
            ("TAGWIRE_HFI1_PKEY", key),
        ] {
            value.inspect(|value| self.set(name, value));
        }
        if self.switch(psm2!("MULTIRAIL"))? == Some(true) {
            let map = self.text(psm2!("MULTIRAIL_MAP")).map(|(_, map)| map);
            self.set("TAGWIRE_HFI1_RAILS", map.as_deref().unwrap_or("all"));
        }
        Ok(())
    }

    fn service_level(&mut self, asked: &OpenOptions) -> Outcome<u8> {
        let level = self.number(&["TAGWIRE_HFI1_SL", "HFI_SL"], Kind::Number(0, 31))?;
        let level = level.or(option("opts.outsl", asked.outsl, &[-1, 0], 31)?);
        level.inspect(|level| self.set("TAGWIRE_HFI1_SL", level));
        Ok(level.unwrap_or(0) as u8)
    }

    fn buffers(&mut self, asked: &OpenOptions) -> Outcome<()> {
        let count = |names, name, value, default| -> Outcome<Option<u64>> {
            let asked = option(name, value, &[-1, 0, default], u32::MAX.into())?;
            Ok(self.number(names, COUNT)?.or(asked))
        };
        let buffers = count(
            psm2!("NUM_SEND_BUFFERS"),
            "opts.sendbufs_num",
            asked.sendbufs_num,
            DEFAULTS.sendbufs_num,
        )?;
        // Only memory limits our pending sends, so this has nothing to choose.
        count(
            psm2!("NUM_SEND_DESCRIPTORS"),
            "opts.senddesc_num",
            asked.senddesc_num,
            DEFAULTS.senddesc_num,
        )?;
        let immediate = count(
            psm2!("SEND_IMMEDIATE_SIZE"),
            "opts.imm_size",
            asked.imm_size,
            DEFAULTS.imm_size,
        )?;
        if let Some(buffers) = buffers {
            let bytes = (buffers * SEND_BUFFER).clamp(32 << 10, 64 << 30);
            self.set("TAGWIRE_DATAGRAM_BUFFERS", bytes);
        }
        if let Some(bytes) = immediate {
            self.set("TAGWIRE_INLINE_LIMIT", bytes.min(MAX_INJECT as u64));
        }
        Ok(())
    }

    fn paths(&self, asked: &OpenOptions) -> Outcome<()> {
        static WARNING: Once = Once::new();
        // It only chooses among path records.
        self.number(psm2!("IB_SERVICE_ID"), Kind::Number(0, u64::MAX))?;
        let queries = match (self.text(psm2!("PATH_REC")), asked.path_res_type) {
            (Some((name, text)), _) => match &*text.to_lowercase() {
                "none" => false,
                "opp" | "umad" => true,
                _ => return Err(reject(name, text, "none, opp or umad")),
            },
            (None, how) => matches!(how, PSM2_PATH_RES_OPP | PSM2_PATH_RES_UMAD),
        };
        if queries {
            WARNING.call_once(|| tell("warning: path records are not queried; paths are static"));
        }
        Ok(())
    }

    /// One of `choices`, in any letter case.
    fn word(&self, names: Names, choices: &[&'static str]) -> Outcome<Option<&'static str>> {
        let Some((name, text)) = self.text(names) else {
            return Ok(None);
        };
        match choices.iter().find(|word| word.eq_ignore_ascii_case(&text)) {
            Some(word) => Ok(Some(word)),
            None => Err(reject(name, text, format!("one of {}", choices.join(", ")))),
        }
    }

    /// Sites raise these to have more requests, and only memory limits ours.
    fn request_pools(&self) -> Outcome<()> {
        self.number(psm2!("MQ_RECVREQS_MAX"), COUNT)?;
        self.number(psm2!("MQ_SENDREQS_MAX"), COUNT)?;
        let modes = ["min", "minimal", "normal", "large", "big"];
        self.word(psm2!("MEMORY"), &modes).map(drop)
    }

    fn kernel_assist(&mut self) -> Outcome<()> {
        let modes = ["cma-get", "cma-put", "none", "off"];
        if let Some("none" | "off") = self.word(psm2!("KASSIST_MODE"), &modes)? {
            self.set("TAGWIRE_SHM_SINGLE_COPY", "off");
        }
        Ok(())
    }

    fn timeouts(&self) -> Outcome<Timeouts> {
        let close = &[
            "TAGWIRE_CLOSE_TIMEOUT",
            "PSM2_CLOSE_TIMEOUT",
            "PSM_CLOSE_TIMEOUT",
        ];
        let any_time = Kind::Time(Duration::ZERO, Duration::from_secs(u32::MAX.into()));
        Ok(Timeouts {
            connect: self.read(psm2!("CONNECT_TIMEOUT"), any_time, Settings::time)?,
            close: self.read(close, any_time, Settings::time)?,
        })
    }

    fn cpu_turn(&self, asked: &OpenOptions) -> Outcome<Option<usize>> {
        let force = PSM2_EP_OPEN_AFFINITY_FORCE as u64;
        let insists = option("opts.affinity", asked.affinity, &[-1], force)? == Some(force);
        if !insists || (self.environment)("HFI_NO_CPUAFFINITY").is_some() {
            return Ok(None);
        }
        let rank = self.number(&["MPI_LOCALRANKID"], COUNT)?;
        Ok(Some(rank.unwrap_or(std::process::id().into()) as usize))
    }
}

#[cfg(test)]
mod tests;
