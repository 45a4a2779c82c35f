//! What sysfs says of each unit and its one port.

use tagwire_core::settings::parse_number;
use tagwire_core::{Result, error};
use tagwire_devices::hfi1::packet::Path;
use tagwire_os_posix::errno::OrExplain;

use super::Machine;

const PARTITION_KEYS: usize = 16;
/// The lane of the fabric's manager, to which unconfigured service levels also lead.
const MANAGEMENT_LANE: u8 = 15;

/// An Omni-Path card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    /// The N of `/dev/hfi1_N`.
    pub number: u32,
    /// Whether its port has a link.
    pub link_is_up: bool,
    /// Its port's LID, or 0 until the fabric's manager assigns one.
    pub lid: u16,
    /// The subnet prefix of its port's GID.
    pub subnet: u64,
    /// How many user contexts it has.
    pub contexts: u32,
    /// How many of them are free.
    pub free_contexts: u32,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
}

impl Unit {
    /// Says what keeps it from serving, if anything does.
    pub(super) fn check(&self) -> Result<()> {
        let Self {
            number, contexts, ..
        } = self;
        if !self.link_is_up {
            Err(error!(
                Unreachable,
                "the link of unit {number} is down: check its cable"
            ))
        } else if self.lid == 0 {
            Err(error!(
                Unreachable,
                "unit {number} has no LID: start the fabric's manager"
            ))
        } else if self.free_contexts == 0 {
            Err(error!(
                Exhausted,
                "all {contexts} contexts of unit {number} are in use: set TAGWIRE_HFI1_SHARING, \
                 run fewer processes, or raise the hfi1 module's num_user_contexts"
            ))
        } else {
            Ok(())
        }
    }
}

/// Every unit. They are numbered without gaps.
pub(super) fn units(machine: &dyn Machine) -> Vec<Unit> {
    let all = (0..).map(|unit| Sysfs { machine, unit });
    all.map_while(|sysfs| sysfs.describe()).collect()
}

/// The directory of one unit.
pub(super) struct Sysfs<'a> {
    pub(super) machine: &'a dyn Machine,
    pub(super) unit: u32,
}

impl Sysfs<'_> {
    /// What cannot be read counts as down, so that one odd unit does not hide the others.
    fn describe(&self) -> Option<Unit> {
        let contexts = self.number("nctxts").ok()?;
        let state = self.text("ports/1/phys_state").unwrap_or_default();
        let subnet = subnet_prefix(&self.text("ports/1/gids/0").unwrap_or_default());
        Some(Unit {
            number: self.unit,
            link_is_up: state.starts_with("5: LinkUp") && subnet.is_some(),
            lid: self.number("ports/1/lid").unwrap_or(0),
            subnet: subnet.unwrap_or(0),
            contexts,
            free_contexts: self.number("nfreectxts").unwrap_or(0),
            numa_node: self.number("device/numa_node").ok(),
        })
    }

    /// Follows a service level through the port's tables.
    pub(super) fn path(&self, level: u8) -> Result<Path> {
        let channel: u8 = self.number(&format!("ports/1/sl2sc/{level}"))?;
        let lane: u8 = self.number(&format!("ports/1/sc2vl/{channel}"))?;
        let mtu = match lane {
            MANAGEMENT_LANE.. => 0,
            _ => self.number(&format!("ports/1/vl2mtu/{lane}"))?,
        };
        if mtu == 0 {
            let unit = self.unit;
            return Err(error!(
                Invalid,
                "TAGWIRE_HFI1_SL={level} leads to no data lane on unit {unit}: use a service level \
                 that the fabric's manager has configured"
            ));
        }
        let lid = self.number("ports/1/lid")?;
        Ok(Path {
            lid,
            level,
            channel,
            lane,
            mtu,
        })
    }

    pub(super) fn check_partition(&self, key: u16) -> Result<()> {
        let mut offered = Vec::new();
        for index in 0..PARTITION_KEYS {
            match self.number::<u16>(&format!("ports/1/pkeys/{index}"))? {
                listed if listed == key => return Ok(()),
                listed if matches!(listed & 0x7fff, 0 | 0x7fff) => {}
                listed => offered.push(format!("{listed:#06x}")),
            }
        }
        let (unit, offered) = (self.unit, offered.join(", "));
        Err(error!(
            Invalid,
            "TAGWIRE_HFI1_PKEY={key:#06x} is not among the partition keys of unit {unit}: \
             [{offered}]"
        ))
    }

    fn text(&self, path: &str) -> Result<String> {
        let unit = self.unit;
        let text = self.machine.attribute(unit, path);
        text.or_explain(format_args!("read {path} of hfi1 unit {unit} in sysfs"))
    }

    fn number<T: TryFrom<u64>>(&self, path: &str) -> Result<T> {
        let (unit, text) = (self.unit, self.text(path)?);
        let number = parse_number(&text).and_then(|number| number.try_into().ok());
        number.ok_or_else(|| error!(Protocol, "{path} of hfi1 unit {unit} holds {text:?}"))
    }
}

/// The first four of a GID's eight groups.
fn subnet_prefix(gid: &str) -> Option<u64> {
    let groups = gid
        .trim()
        .split(':')
        .map(|group| u16::from_str_radix(group, 16).ok());
    let groups: [u16; 8] = groups.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some(
        groups[..4]
            .iter()
            .fold(0, |prefix, group| prefix << 16 | u64::from(*group)),
    )
}
