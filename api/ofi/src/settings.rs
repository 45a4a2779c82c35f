//! The settings, as libfabric lists them.

use std::env;

use tagwire::{Options, catalog};

use crate::libfabric;

/// Lists each `TAGWIRE_X` in `fi_info -e`, as `FI_TAGWIRE_X`.
pub fn define() {
    for setting in catalog::settings() {
        let default = match setting.default {
            "" => "none",
            default => default,
        };
        let (name, help, kind) = (setting.name, setting.help, setting.kind);
        let help = format!("{help} It takes {kind} (default: {default}). The same as {name}.");
        libfabric::define_setting(name.trim_start_matches("TAGWIRE_"), &help);
    }
}

/// The options of every endpoint. `FI_TAGWIRE_X` overrides `TAGWIRE_X`.
pub fn options() -> Options {
    let settings = catalog::settings().into_iter();
    settings.fold(Options::new(), |options, setting| {
        match env::var_os(format!("FI_{}", setting.name)) {
            Some(value) => options.set(setting.name, value.display()),
            None => options,
        }
    })
}
