//! The card drivers: on their models, and on whatever card this machine has.

use tagwire::Options;

use crate::rig::Rig;

/// Unlike the others, this rig obeys the environment, which may have to name a port or a key.
fn fitted(device: &'static str) -> Rig {
    let mut rig = Rig::new(device);
    rig.options = Options::new().devices(device);
    rig.set("TAGWIRE_INTERFACES", "lo")
}

fn hfi1_shaped(shape: &str) -> Rig {
    Rig::new("hfi1-model").set("TAGWIRE_HFI1_MODEL", &format!("unforgiving=1,{shape}"))
}

/// Only silence tells of a peer whose goodbye was lost.
fn hfi1_with_faults() -> Rig {
    let faults = "loss=100,corrupt=100,halt=200,freeze=300,flap=400,remap=1";
    let shape = "tail=1,entry=64,credits=333,entries=96,buffers=16,buffer=16384";
    hfi1_shaped(&format!("{faults},{shape}")).set("TAGWIRE_SILENCE_TIMEOUT", "15s")
}

/// Endpoints of tests that run at once share contexts too.
fn hfi1_shared() -> Rig {
    let rig = hfi1_shaped("loss=300,halt=500,freeze=700,flap=900");
    rig.set("TAGWIRE_HFI1_SHARING", "3")
        .set("TAGWIRE_SILENCE_TIMEOUT", "15s")
}

/// The fewest and shortest buffers, so that links are always short of credit.
fn cramped(device: &'static str) -> Rig {
    let rig = Rig::new(device).set("TAGWIRE_RDMA_SLOTS", "8");
    rig.set("TAGWIRE_RDMA_SLOT_SIZE", "4160")
}

macro_rules! devices {
    ($why:literal; $($name:ident: $rig:expr;)+) => {
        $(device!(#[ignore = $why] $name: $rig);)+
    };
}

devices! {
    "slow; run by make cards";
    hfi1_model: hfi1_shaped("");
    hfi1_model_with_faults: hfi1_with_faults();
    hfi1_model_on_shared_contexts: hfi1_shared();
    hfi1_model_on_two_rails: hfi1_shaped("units=2,fabrics=2").set("TAGWIRE_HFI1_RAILS", "all");
    mellanox_hermon_model: Rig::new("hermon-model");
    mellanox_hermon_model_with_short_completions: Rig::new("hermon-model").set("TAGWIRE_HERMON_MODEL_CQE", "32");
    mellanox_hermon_model_cramped: cramped("hermon-model").set("TAGWIRE_MELLANOX_BLUEFLAME", "off");
    mellanox_arbel_model: Rig::new("arbel-model");
    mellanox_tavor_model: Rig::new("tavor-model");
}

devices! {
    "needs the card; run by make check-card";
    hfi1: fitted("hfi1");
    verbs: fitted("verbs");
    mellanox: fitted("mellanox");
}
