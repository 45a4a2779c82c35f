use tagwire_core::ErrorKind;
use tagwire_core::address::{Routes, Secret};

use super::*;

fn address(id: u64) -> Address {
    Address::new(id, !id as u32, Secret([id as u8; 10]), Routes::default())
}

#[test]
fn an_entry_costs_only_its_address() {
    assert_eq!(size_of::<slot::Slot>(), Address::LEN);
}

#[test]
fn removal_frees_the_index_and_moves_no_other() {
    let mut vector = AddressVector::new();
    for id in 0..5 {
        assert_eq!(vector.insert(&address(id)), Ok(id as usize));
    }
    assert_eq!(vector.remove(3), Ok(address(3)));
    assert_eq!(vector.remove(1), Ok(address(1)));
    for absent in [1, 5, usize::MAX] {
        assert_eq!(vector.get(absent), None);
        assert_eq!(
            vector.remove(absent).unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
    assert_eq!(vector.get(4), Some(address(4)));
    assert_eq!(
        [7, 8, 9].map(|id| vector.insert(&address(id)).unwrap()),
        [1, 3, 5]
    );
}

#[test]
fn finding_follows_every_change() {
    let mut vector = AddressVector::new();
    let twice = address(7);
    assert_eq!(vector.find(&twice), Ok(None));
    for entry in [address(1), twice, twice] {
        vector.insert(&entry).unwrap();
    }
    for index in [1, 2] {
        assert_eq!(vector.find(&twice), Ok(Some(index)));
        vector.remove(index).unwrap();
    }
    assert_eq!(vector.find(&twice), Ok(None));
}

mod shared {
    use std::io::{BufRead, BufReader, Read};
    use std::process::{Command, Stdio};

    use super::*;

    fn unique(name: &str) -> String {
        format!("{name}-{}", std::process::id())
    }

    #[test]
    fn a_reader_sees_changes_and_makes_none() {
        let name = unique("reader");
        assert!(AddressVector::shared_read_only(&name).is_err());
        let mut writer = AddressVector::shared(&name, 1).unwrap();
        let mut reader = AddressVector::shared_read_only(&name).unwrap();
        assert_eq!(reader.find(&address(4)), Ok(None));
        writer.insert(&address(4)).unwrap();
        assert_eq!(reader.find(&address(4)), Ok(Some(0)));
        assert_eq!(
            writer.insert(&address(5)).unwrap_err().kind(),
            ErrorKind::Exhausted
        );
        assert_eq!(reader.remove(0).unwrap_err().kind(), ErrorKind::Denied);
        drop(writer);
        assert_eq!(reader.get(0), Some(address(4)));
    }

    #[test]
    fn racing_writers_get_one_vector_and_distinct_indices() {
        let name = &unique("race");
        let write = |first: u64| {
            let mut vector = AddressVector::shared(name, 4000).unwrap();
            let ids = first..first + 1000;
            let placed: Vec<_> = ids
                .map(|id| (vector.insert(&address(id)).unwrap(), id))
                .collect();
            (vector, placed)
        };
        let results = std::thread::scope(|scope| {
            [0, 1000, 2000, 3000]
                .map(|first| scope.spawn(move || write(first)))
                .map(|writer| writer.join().unwrap())
        });
        for (vector, placed) in &results {
            assert_eq!(vector.iter().count(), 4000);
            assert!(
                placed
                    .iter()
                    .all(|&(index, id)| vector.get(index) == Some(address(id)))
            );
        }
    }

    #[test]
    fn the_name_dies_with_a_killed_creator() {
        const ROLE: &str = "VECTOR_TO_CREATE";
        if let Ok(name) = std::env::var(ROLE) {
            let mut vector = AddressVector::shared(&name, 8).unwrap();
            vector.insert(&address(9)).unwrap();
            println!("\ncreated");
            let _ = std::io::stdin().read(&mut [0]);
            return;
        }
        let name = unique("killed");
        let mut creator = Command::new(std::env::current_exe().unwrap())
            .args(["the_name_dies_with_a_killed_creator", "--nocapture"])
            .env(ROLE, &name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(creator.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "created"));
        let reader = AddressVector::shared_read_only(&name).unwrap();
        creator.kill().unwrap();
        creator.wait().unwrap();

        assert_eq!(reader.get(0), Some(address(9)));
        assert!(AddressVector::shared_read_only(&name).is_err());
        assert_eq!(AddressVector::shared(&name, 8).unwrap().get(0), None);
    }
}
