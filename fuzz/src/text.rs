//! What people and launchers write: business cards, job keys, PMI lines, `ibhosts` and settings.

use tagwire::pmi::Line;
use tagwire_core::settings::{SILENCE_TIMEOUT, Settings, parse_bytes, parse_number};
use tagwire_core::{Address, JobKey};
use tagwire_devices::ip::Ports;
use tagwire_devices::mellanox::ibhosts;

use crate::Reach;

/// Gives the same bytes to every parser.
pub fn run(bytes: &[u8]) -> Reach {
    let text = String::from_utf8_lossy(bytes);
    let addresses = [text.parse(), Address::from_bytes(bytes)];
    let addresses = addresses.iter().flatten().inspect(check_address).count();
    check_setting(&text);
    addresses + usize::from(text.parse::<JobKey>().is_ok()) + pmi_lines(bytes) + hosts(bytes)
}

fn check_address(&address: &&Address) {
    let card = address.to_string();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/:.".contains(c);
    assert!(card.chars().all(is_plain), "{card}");
    assert_eq!(card.parse().as_ref(), Ok(address));
    assert_eq!(card.to_uppercase().parse().as_ref(), Ok(address));
    assert!(card[..card.len() - 1].parse::<Address>().is_err());
    assert_eq!(Address::from_bytes(&address.to_bytes()), Ok(*address));
}

fn pmi_lines(mut bytes: &[u8]) -> Reach {
    let mut count = 0;
    while let Ok(Some(line)) = Line::read(&mut bytes) {
        let command = line.command();
        assert!(!command.is_empty() && !command.contains([' ', '\n']));
        assert!(line.require::<i32>("rc").is_err() || line.get("rc").is_some());
        count += 1;
    }
    count
}

fn hosts(file: &[u8]) -> Reach {
    let mut count = 0;
    for entry in ibhosts::parse(file).flatten() {
        let line = format!("{} {:x} {:#x}", entry.name, entry.prefix, entry.port_guid);
        assert!(ibhosts::parse(line.as_bytes()).eq([Ok(entry)]));
        if let Some((host, _)) = entry.name.rsplit_once("-ib")
            && let Some(port) = entry.port_of(host)
        {
            assert_eq!(entry.name, format!("{host}-ib{port}"));
        }
        count += 1;
    }
    count
}

fn check_setting(text: &str) {
    assert!(parse_number(text).is_none_or(|number| parse_bytes(text) == Some(number)));
    let mut settings = Settings::default();
    settings.set(SILENCE_TIMEOUT.name, text);
    if let Err(error) = settings.time(&SILENCE_TIMEOUT) {
        assert!(error.to_string().contains(SILENCE_TIMEOUT.name));
    }
    if let Ok(ports) = Ports::from_settings(settings.set("TAGWIRE_PORTS", text)) {
        assert!(ports.listed().take(8).all(|port| port != 0));
    }
}
