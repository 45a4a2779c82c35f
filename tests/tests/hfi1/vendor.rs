//! The vendor's libpsm2 on our model. It was written against silicon, so where it works, the
//! model reads the card as the vendor does.

use std::process::Command;
use std::sync::LazyLock;

use crate::preload::{self, Outcome};

/// The messages that `exchange.c` sends each way in a round.
const MESSAGES: u32 = 282;

static PROGRAM: LazyLock<&str> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hfi1/exchange.c");
    let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/psm2-exchange");
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-O2", "-Wall", "-Werror", source, "-lpsm2", "-o", program]);
    assert!(compiler.status().unwrap().success());
    program
});

fn exchange(model: &str, rounds: u32) -> Outcome {
    let mut command = Command::new(*PROGRAM);
    command.arg(rounds.to_string()).envs([
        ("HFI_UNIT", "0"),
        ("PSM2_DEVICES", "self,hfi"),
        // The model has PIO and eager buffers only.
        ("PSM2_SDMA", "0"),
        ("PSM2_TID", "0"),
        ("PSM2_RCVTHREAD", "0"),
        ("PSM2_HFI_LOOPBACK", "1"),
        ("PSM2_DISABLE_CCA", "1"),
        // Resend after 10 ms rather than 160.
        ("PSM2_ERRCHK_TIMEOUT", "10:40:2"),
    ]);
    let outcome = preload::run(&mut command, model);
    let checked = format!("checked {} messages", rounds * MESSAGES);
    assert_eq!(outcome.output.matches(&checked).count(), 2);
    outcome
}

fn assert_both_exceed(outcome: &Outcome, name: &str, least: u64) {
    let counts = outcome.counts(name);
    assert!(
        matches!(counts[..], [a, b] if a > least && b > least),
        "{name}: {counts:?}"
    );
}

fn assert_everything_wrapped(outcome: &Outcome) {
    // The credit counter has 2048 values, and no ring has more than half as many blocks.
    assert_both_exceed(outcome, "blocks", 2 * 2048);
    assert_both_exceed(outcome, "header_laps", 1);
    assert_both_exceed(outcome, "eager_laps", 1);
}

#[test]
#[ignore = "needs libpsm2; run by make cards"]
fn libpsm2_runs_on_a_card_of_the_usual_sizes() {
    // How many acknowledgements it sends depends on timing, so the data alone must go round twice.
    assert_everything_wrapped(&exchange("", 8));
}

#[test]
#[ignore = "needs libpsm2; run by make cards"]
fn libpsm2_runs_on_small_queues_in_each_mode() {
    for model in [
        "tail=1,entry=64,credits=77,entries=96,buffers=8,buffer=16384",
        "packed=0,credits=320,entries=256,buffers=128,buffer=16384",
    ] {
        assert_everything_wrapped(&exchange(model, 1));
    }
}

#[test]
#[ignore = "needs libpsm2; run by make cards"]
fn libpsm2_recovers_from_what_the_model_injects() {
    let outcome = exchange("loss=300,corrupt=300,halt=500,freeze=500,flap=500", 2);
    for name in ["losses", "halts", "freezes", "flaps"] {
        assert!(outcome.counts(name).iter().sum::<u64>() > 0, "no {name}");
    }
}

#[test]
#[ignore = "needs libpsm2; run by make cards"]
fn libpsm2_shares_a_context_between_two_processes() {
    let card = format!("node={},contexts=1", std::process::id() % 12286 + 1);
    // No freezes: one process of libpsm2 rewinds the queue for those while the other may be reading it.
    for shape in ["", "tail=1,loss=300,corrupt=300,halt=300"] {
        let outcome = exchange(&format!("{card},{shape}"), 2);
        assert_eq!(outcome.counts("joins"), [1], "one context served both");
        assert!(outcome.counts("received")[0] > u64::from(4 * MESSAGES));
        assert_eq!(outcome.counts("halts")[0] == 0, shape.is_empty());
    }
}
