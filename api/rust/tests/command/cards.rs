//! What the command says of cards and their models.

use std::path::Path;

use crate::harness::*;

#[test]
fn the_figures_of_a_model_are_labelled() {
    for model in ["hfi1-model", "hermon-model", "arbel-model", "tavor-model"] {
        let bench = format!("bench latency --device {model} --seconds 0");
        let table = tagwire(&bench).finish().success();
        assert!(table.contains(&format!("{model} (model)")), "{table}");
        assert!(table.contains("not the figures of a card"), "{table}");
        let objects = json_lines(&tagwire(&bench).arg("--json").finish().success());
        assert!(objects[0]["device"] == model && objects[0]["model"] == true);
    }
}

#[test]
fn info_says_when_there_is_no_card() {
    let out = tagwire("info").finish().success();
    for (device, sign_of_card, absence) in [
        ("hfi1 ", "infiniband/hfi1_0", "no Omni-Path card"),
        ("verbs ", "infiniband_verbs/uverbs0", "no RDMA card"),
        ("mellanox ", "infiniband_verbs/uverbs0", "no RDMA card"),
    ] {
        let row = out.lines().find(|row| row.starts_with(device)).unwrap();
        let has_card = Path::new("/sys/class").join(sign_of_card).exists();
        let says_none = row.contains("not usable") && row.contains(absence);
        assert_eq!(says_none, !has_card, "{row}");
    }
}

#[test]
fn the_next_device_serves_when_a_card_cannot() {
    let outcome = tagwire("bench latency --seconds 0 --json")
        .env("TAGWIRE_DEVICES", "hfi1-model,shm")
        .env("TAGWIRE_HFI1_MODEL", "contexts=0")
        .finish();
    assert!(outcome.err.contains("num_user_contexts"), "{outcome:?}");
    assert_eq!(json_lines(&outcome.success())[0]["device"], "shm");
}

#[test]
fn a_model_of_no_real_card_is_refused() {
    for (model, name, value) in [
        ("hermon-model", "TAGWIRE_HERMON_MODEL_CQE", "48"),
        ("hfi1-model", "TAGWIRE_HFI1_MODEL", "entry=48"),
    ] {
        let mut bench = tagwire(&format!("bench --device {model}"));
        let complaint = format!("{name}={value:?} is not valid");
        bench.env(name, value).finish().fails_with(1, &complaint);
    }
}
