//! Runs each target on its files in `seeds/`, which include all that fuzzing has found, and on
//! seeded random input.

use std::fs;
use std::path::Path;

use tagwire_simulation::random::{Choices, Random, for_seeds};

use crate::Reach;

fn exercise(name: &str, run: fn(&[u8]) -> Reach, count: u64) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds");
    let files = fs::read_dir(folder.join(name)).into_iter().flatten();
    let replay = |file: fs::DirEntry| {
        println!("{}", file.path().display());
        run(&fs::read(file.path()).unwrap())
    };
    let reach = std::cell::Cell::new(files.map(Result::unwrap).map(replay).sum::<Reach>());
    for_seeds(count, |seed| {
        let mut random = Random::new(seed);
        let bytes: Vec<_> = (0..random.index(600))
            .map(|_| random.word() as u8)
            .collect();
        reach.set(reach.get() + run(&bytes));
    });
    assert!(reach.get() > 0, "no input got anywhere");
}

macro_rules! tests {
    ($($module:ident: $count:literal),*) => {$(
        #[test]
        fn $module() {
            exercise(stringify!($module), crate::$module::run, $count);
        }
    )*};
}

tests!(text: 100, packets: 500, cards: 500, ethernet: 2000, shm_ring: 100, frames: 2000, datagrams: 100, operations: 20);
