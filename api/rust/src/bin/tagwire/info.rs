//! `tagwire info`: what this build offers on this host.

use std::collections::BTreeMap;
use std::process::ExitCode;

use serde_json::json;
use tagwire::catalog::{self, DeviceInfo};
use tagwire::settings::{Setting, Settings};
use tagwire::{Options, Origin, Result};

use crate::output::{print, table};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,

    /// Print what each setting does and accepts, as Markdown
    #[arg(long, conflicts_with = "json")]
    reference: bool,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let text = match arguments {
        Arguments {
            reference: true, ..
        } => reference(),
        Arguments { json: true, .. } => Survey::take()?.json(),
        _ => Survey::take()?.tables(),
    };
    print(&text).map(|()| ExitCode::SUCCESS)
}

struct Survey {
    devices: Vec<(&'static DeviceInfo, Result<()>)>,
    settings: Settings,
    origins: BTreeMap<String, Origin>,
}

impl Survey {
    fn take() -> Result<Self> {
        let config = Options::new().config()?;
        let mut settings = config.settings;
        let probe = |device: &'static DeviceInfo| (device, device.probe(&settings));
        let devices = catalog::devices().map(probe).collect();
        if config.job_key.is_some() {
            settings.set("TAGWIRE_JOB_KEY", "(hidden)");
        }
        let origins = Options::new().origins()?;
        Ok(Self {
            devices,
            settings,
            origins,
        })
    }

    fn origin_of(&self, setting: &Setting) -> &str {
        match self.origins.get(setting.name) {
            Some(Origin::File(place)) => place,
            Some(_) => "environment",
            None => "default",
        }
    }

    fn tables(&self) -> String {
        let device = |(device, probe): &(&DeviceInfo, Result<()>)| {
            let state = match probe {
                Ok(()) if device.model => "usable (model)",
                Ok(()) => "usable",
                Err(_) => "not usable",
            };
            let detail = probe.as_ref().map(|()| device.summary.to_owned());
            let detail = detail.unwrap_or_else(ToString::to_string);
            [device.name.into(), state.into(), detail]
        };
        let setting = |setting: &Setting| {
            let value = Some(self.settings.text(setting)).filter(|text| !text.is_empty());
            let cells = [
                setting.name,
                value.unwrap_or("(unset)"),
                self.origin_of(setting),
            ];
            cells.map(String::from)
        };
        let devices: Vec<_> = self.devices.iter().map(device).collect();
        let settings: Vec<_> = catalog::settings().into_iter().map(setting).collect();
        format!(
            "{}\n{}\n`tagwire info --reference` explains each setting.\n",
            table(["device", "state", "detail"], &[], &devices),
            table(["setting", "value", "from"], &[], &settings)
        )
    }

    fn json(&self) -> String {
        let devices = self.devices.iter().map(|(device, probe)| {
            json!({
                "device": device.name,
                "summary": device.summary,
                "model": device.model,
                "usable": probe.is_ok(),
                "reason": probe.as_ref().err().map(ToString::to_string),
            })
        });
        let settings = catalog::settings().into_iter().map(|setting| {
            json!({
                "setting": setting.name,
                "value": self.settings.text(setting),
                "from": self.origin_of(setting),
                "default": setting.default,
                "accepts": setting.kind.to_string(),
                "help": setting.help,
            })
        });
        let objects = devices.chain(settings);
        objects.map(|object| format!("{object}\n")).collect()
    }
}

const PREAMBLE: &str = "# Settings

<!-- Generated from the definitions in the source by `make settings`. -->

Each setting is an environment variable. A Rust program may also choose it with `Options::set`,
which wins over the environment. Below both lies the [site file](install.md#the-site-file).
`tagwire info` shows the values in force, and where each came from.

An empty value means the default. `K`, `M` and `G` are powers of 1024, and a bare time is in
seconds. A bad value is an error that says what is accepted; an unknown `TAGWIRE_*` name is a
warning on stderr.
";

/// The settings in groups, by the devices that read them.
fn reference() -> String {
    let mut groups: Vec<(String, String)> = Vec::new();
    for setting in catalog::settings() {
        let (title, row) = (readers(setting), reference_row(setting));
        match groups.iter_mut().find(|(known, _)| *known == title) {
            Some((_, rows)) => rows.push_str(&row),
            None => groups.push((title, row)),
        }
    }
    let heads = "| Setting | Default | Accepts | Effect |\n|---|---|---|---|";
    let section = |(title, rows)| format!("\n## {title}\n\n{heads}\n{rows}");
    PREAMBLE.to_owned() + &groups.into_iter().map(section).collect::<String>()
}

fn readers(setting: &Setting) -> String {
    let reads = |device: &&DeviceInfo| {
        let mut own = device.settings.iter().copied().flatten();
        own.any(|own| own.name == setting.name)
    };
    let names: Vec<_> = catalog::devices().filter(reads).map(|d| d.name).collect();
    match names[..] {
        [] => "Every endpoint".into(),
        [name] => format!("Device {name}"),
        _ => format!("Devices {}", names.join(", ")),
    }
}

fn reference_row(setting: &Setting) -> String {
    let default = match setting.default {
        "" => "unset".into(),
        value => format!("`{value}`"),
    };
    let name = format!("`{}`", setting.name);
    let cells = [name, default, setting.kind.to_string(), setting.help.into()];
    format!(
        "| {} |\n",
        cells.map(|cell| cell.replace('|', "\\|")).join(" | ")
    )
}
