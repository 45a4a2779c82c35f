//! Settings as users get them wrong, and at the ends of their ranges.

use std::time::Duration;

use tagwire::settings::{Kind, Setting};
use tagwire::{ErrorKind, Options, catalog};

use crate::process::{Launch, introduce};
use crate::rank::Rank;

on_every_device!(the_ends_of_each_range_work_with_a_peer_on_defaults);

/// Its range as a user would type it, and the values just outside.
fn range_of(setting: &Setting) -> Option<([String; 2], [String; 2])> {
    let (least, most, unit) = match setting.kind {
        Kind::Number(least, most) | Kind::Bytes(least, most) => (least.into(), most.into(), ""),
        Kind::Time(least, most) => (least.as_micros() as i128, most.as_micros() as i128, "us"),
        Kind::Switch => return Some((["off", "on"].map(Into::into), ["-1", "2"].map(Into::into))),
        Kind::Text(_) => return None,
    };
    let typed = |value| format!("{value}{unit}");
    Some(([least, most].map(typed), [least - 1, most + 1].map(typed)))
}

fn on_loopback() -> Options {
    let options = Options::new().ignore_env().devices("shm,tcp,udp");
    options.set("INTERFACES", "lo")
}

#[test]
fn a_bad_value_is_refused_by_name() {
    let huge = "9".repeat(40);
    let bad = ["-1", "-0.5", "1e9", "NaN", "1,5", "12 parsecs", "٣", &huge];
    let overflowing = ["18446744073709551616", "17179869184G", "5124096h"];
    for setting in catalog::settings() {
        let Some((_, outside)) = range_of(setting) else {
            continue;
        };
        let outside = outside.iter().map(String::as_str);
        for value in outside.chain(bad).chain(overflowing) {
            let error = on_loopback().set(setting.name, value).open().err();
            let error = error.unwrap_or_else(|| panic!("{}={value} was taken", setting.name));
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(
                text.contains(setting.name) && text.contains(value),
                "{text}"
            );
        }
    }
}

#[test]
fn bad_text_is_refused_by_name() {
    for (name, values) in [
        ("DEVICES", &["smh", ",", "shm;tcp", "-1"][..]),
        ("JOB_KEY", &["-1", "0", "secret"]),
        ("LOG", &["loud", "-1"]),
        ("INTERFACES", &["127.0.0.1/33", "127.0.0.1/-1", ","]),
        ("PORTS", &["-1", "0-9", "65536", "9-5", "5000-", "http"]),
    ] {
        for value in values {
            let error = on_loopback().set(name, value).open().err();
            let error = error.unwrap_or_else(|| panic!("{name}={value} was taken"));
            assert!(error.to_string().contains(name), "{error}");
        }
    }
}

#[test]
fn empty_variables_mean_the_defaults() {
    let role = || {
        let settings = Options::new().settings().unwrap();
        assert_eq!(settings.names().next(), None);
    };
    for blank in ["", " \t\r"] {
        let empty = |launch: Launch, setting: &Setting| launch.with(setting.name, blank);
        let launch = catalog::settings().into_iter().fold(Launch::on(""), empty);
        launch.start(role).finish();
    }
}

#[test]
fn a_misspelt_variable_warns_once_and_suggests_the_right_one() {
    let role = || (0..2).for_each(|_| drop(Options::new().open().unwrap()));
    let mut rank = Launch::on("shm").set("EAGRE_LIMIT", "1K").start(role);
    let warning: String = rank.hear();
    assert!(warning.contains("TAGWIRE_EAGRE_LIMIT") && warning.contains("TAGWIRE_EAGER_LIMIT"));
    rank.finish();
}

/// Only a value that allows too little may fail, and then the error names its setting.
fn the_ends_of_each_range_work_with_a_peer_on_defaults(device: &str) {
    let role = || {
        let mut rank = Rank::join();
        let peer = rank.others()[0];
        match rank.converse(peer) {
            Ok(()) => println!("works"),
            Err(error) => println!("{error}"),
        }
        rank.serve();
    };
    let own = catalog::device(device).unwrap().settings.iter().copied();
    for setting in own.chain([tagwire_core::SETTINGS]).flatten() {
        let is_brief = |end: &str| matches!(setting.kind, Kind::Time(least, _) if end == format!("{}us", least.as_micros()) && least > Duration::ZERO);
        for end in range_of(setting).into_iter().flat_map(|range| range.0) {
            if (setting.name, &*end) == ("TAGWIRE_DROP_PERCENT", "100") {
                continue;
            }
            let extreme = Launch::on(device).with(setting.name, &end);
            let mut ranks = [extreme.start(role), Launch::on(device).start(role)];
            introduce(&mut ranks);
            let outcome: String = ranks[0].hear();
            if outcome == "works" && !is_brief(&end) {
                ranks[1].expect("works");
            } else if outcome != "works" {
                println!("{}={end}: {outcome}", setting.name);
                assert!(outcome.contains(setting.name));
            }
        }
    }
}
