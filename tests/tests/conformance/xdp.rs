//! The xdp device, on the network that `tests/xdp/switch` makes.

use std::sync::Mutex;

use tagwire::settings::Settings;
use tagwire::{Options, Result, catalog};

use crate::rig::{Parts, Rig};

/// An interface serves one endpoint, so each takes the first that is free.
fn on_a_free_interface(device: &str, settings: &Settings) -> Result<Parts> {
    static CHOOSING: Mutex<()> = Mutex::new(());
    let _alone = CHOOSING.lock();
    let mut settings = settings.clone();
    let mut reasons = Vec::new();
    for number in 1..=8 {
        settings.set("TAGWIRE_INTERFACES", &format!("cable{number}"));
        match catalog::device(device).unwrap().probe(&settings) {
            Ok(()) => {
                let chosen = catalog::settings().into_iter();
                let chosen = chosen.filter_map(|it| Some((it.name, settings.chosen(it)?)));
                let set = |options: Options, (name, value)| options.set(name, value);
                return chosen.fold(Options::new().ignore_env(), set).open_devices();
            }
            Err(error) => reasons.push(error),
        }
    }
    panic!("no interface is usable: {reasons:?}");
}

fn in_mode(mode: &str) -> Rig {
    let rig = Rig::new("xdp").set("TAGWIRE_XDP_MODE", mode);
    rig.opened_by(on_a_free_interface)
}

device!(#[ignore = "needs root; run by make xdp"] generic: in_mode("generic"));
device!(#[ignore = "needs root; run by make xdp"] driver: in_mode("driver"));
// The cables have four queues, so some flows now arrive on one that is not held.
device!(#[ignore = "needs root; run by make xdp"] some_queues: in_mode("driver")
    .set("TAGWIRE_XDP_QUEUES", "2")
    .set("TAGWIRE_XDP_BUSY_POLL", "off"));
