//! `tagwire info`, and through it how the environment is read.

use tagwire::catalog;

use crate::harness::*;

#[test]
fn every_device_and_setting_is_listed() {
    let mut info = tagwire("info");
    let out = info.env("TAGWIRE_SPIN_TIME", "7us").finish().success();
    let row = |name: &str| {
        let mut rows = out
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|words| words.first() == Some(&name));
        row.unwrap_or_else(|| panic!("no {name} in {out}"))
    };
    for device in catalog::devices() {
        assert!(row(device.name).contains(&"usable"));
    }
    for setting in catalog::settings() {
        assert!(row(setting.name).len() >= 3);
    }
    assert_eq!(row("shm")[1], "usable");
    assert_eq!(row("TAGWIRE_SPIN_TIME")[1..], ["7us", "environment"]);
}

#[test]
fn a_device_that_is_not_usable_says_why() {
    let objects = json_lines(&tagwire("info --json").finish().success());
    let devices: Vec<_> = objects.iter().filter(|o| o["device"].is_string()).collect();
    assert_eq!(devices.len(), catalog::devices().count());
    for device in devices {
        assert_eq!(device["usable"] == false, device["reason"].is_string());
    }
}

#[test]
fn the_job_key_is_never_printed() {
    let key = "00112233445566778899aabbccddeeff";
    for (arguments, key, status) in [
        ("info", key, 0),
        ("info --json", key, 0),
        ("info", &key[1..], 1),
    ] {
        let outcome = tagwire(arguments).env("TAGWIRE_JOB_KEY", key).finish();
        assert_eq!(outcome.status, Some(status));
        let said = outcome.out + &outcome.err;
        assert!(said.contains("TAGWIRE_JOB_KEY") && !said.contains("aabbcc"));
    }
}

#[test]
fn a_misspelt_name_warns_and_a_bad_value_fails() {
    let outcome = tagwire("info").env("TAGWIRE_DEVICE", "shm").finish();
    assert!(outcome.err.contains("did you mean TAGWIRE_DEVICES?"));
    outcome.success();
    let outcome = tagwire("info").env("TAGWIRE_EAGER_LIMIT", "-4").finish();
    outcome.fails_with(
        1,
        "TAGWIRE_EAGER_LIMIT=\"-4\" is not valid: it takes 0 to 1G bytes",
    );
}
