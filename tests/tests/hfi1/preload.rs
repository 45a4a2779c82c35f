//! Running a program with the model in place of a card.

use std::path::Path;
use std::process::Command;

/// What a program printed, and what each context that it closed had seen.
pub struct Outcome {
    pub output: String,
    contexts: Vec<String>,
}

impl Outcome {
    /// One of the model's `Statistics`, for each context.
    pub fn counts(&self, name: &str) -> Vec<u64> {
        let count = |report: &String| {
            let (_, rest) = report.split_once(&format!(" {name}: ")).unwrap();
            rest.split(',').next().unwrap().parse().unwrap()
        };
        self.contexts.iter().map(count).collect()
    }
}

/// Runs `command`, which keeps its own deadline and must succeed and break no rule of the card.
pub fn run(command: &mut Command, model: &str) -> Outcome {
    let this = std::env::current_exe().unwrap();
    let library = this
        .ancestors()
        .nth(2)
        .unwrap()
        .join("libtagwire_hfi1_preload.so");
    assert!(library.exists(), "run cargo build -p tagwire-hfi1-preload");
    let finished = command
        .current_dir(Path::new(env!("CARGO_TARGET_TMPDIR")))
        .env("LD_PRELOAD", library)
        .env("TAGWIRE_HFI1_MODEL", format!("unforgiving=1,{model}"))
        .env("HFI1_PRELOAD_REPORT", "1")
        .output()
        .unwrap();
    let output = String::from_utf8_lossy(&[finished.stdout, finished.stderr].concat()).into_owned();
    println!("{output}");
    assert!(finished.status.success(), "{}", finished.status);
    let reports = output
        .lines()
        .filter(|line| line.starts_with("hfi1 model:"));
    let outcome = Outcome {
        contexts: reports.map(String::from).collect(),
        output,
    };
    assert!(outcome.counts("violations").iter().all(|count| *count == 0));
    outcome
}
