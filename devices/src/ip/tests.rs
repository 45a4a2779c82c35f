use std::string::{String, ToString};
use std::vec::Vec;

use tagwire_core::address::{RouteKind, Routes, Secret};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Result};

use super::*;

const HOST_A: &str = "lo 127.0.0.1/8, lo ::1/128, docker0 172.17.0.1/16, ib0 192.168.7.1/24, \
                      eth0 fe80::1/64, eth0 fd00::1/64, eth0 10.0.0.1/24";
const HOST_B: &str = "docker0 172.17.0.1/16, eth0 192.168.7.2/24, eth1 10.0.0.2/24";

fn network(host: &str, interfaces: &str, rails: &str) -> Result<Network> {
    let parse = |text: &str| {
        let fields: Vec<_> = text.trim().split([' ', '/']).collect();
        Interface {
            name: fields[0].into(),
            address: fields[1].parse().unwrap(),
            prefix: fields[2].parse().unwrap(),
            running: true,
        }
    };
    let mut settings = Settings::default();
    settings
        .set(INTERFACES.name, interfaces)
        .set(RAILS.name, rails);
    Network::choose(&settings, host.split(',').map(parse).collect())
}

fn words<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let words: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    words.join(" ")
}

fn address_of(network: &Network) -> Address {
    let mut routes = Routes::default();
    network.advertise(&mut routes, RouteKind::TCP, 7);
    network.advertise(&mut routes, RouteKind::UDP, 8);
    Address::new(1, 2, Secret::NONE, routes)
}

fn remotes(routes: RouteList) -> String {
    words(routes.iter().map(|route| route.remote))
}

#[test]
fn interfaces_are_chosen_by_name_address_or_subnet() {
    for (setting, chosen, bound) in [
        ("", "10.0.0.1 192.168.7.1 fd00::1 172.17.0.1", "::"),
        ("lo", "127.0.0.1", "127.0.0.1"),
        ("[::1]", "::1", "::1"),
        ("IB*, eth9", "192.168.7.1", "192.168.7.1"),
        ("192.168.0.0/16 10.0.0.1", "192.168.7.1 10.0.0.1", "0.0.0.0"),
    ] {
        let network = network(HOST_A, setting, "").unwrap();
        assert_eq!(words(network.addresses()), chosen);
        assert_eq!(words(network.bind_addresses()), bound);
    }
    let alone = network("lo ::1/128, lo 127.0.0.1/8", "", "auto").unwrap();
    assert_eq!(words(alone.bind_addresses()), "127.0.0.1");
}

#[test]
fn a_bad_choice_names_the_setting_and_what_there_is() {
    let message = |interfaces, rails| network(HOST_B, interfaces, rails).unwrap_err().to_string();
    assert!(message("eht0", "").contains("TAGWIRE_INTERFACES=\"eht0\" matches no"));
    assert!(message("eht0", "").contains("eth0 192.168.7.2/24"));
    assert!(message("10.0.0.0/33", "").contains("is not valid"));
    assert!(message("eth0", "eth0,eth1").contains("TAGWIRE_RAILS names eth1"));
}

#[test]
fn both_ports_fit_and_the_dead_end_is_tried_last() {
    let a = network(HOST_A, "", "").unwrap();
    let b = network(HOST_B, "docker0,eth*", "").unwrap();
    let to_b = a.routes_to(1, &address_of(&b), RouteKind::TCP).unwrap();
    assert_eq!(remotes(to_b), "10.0.0.2:7 192.168.7.2:7 172.17.0.1:7");
    let to_a = b.routes_to(1, &address_of(&a), RouteKind::UDP).unwrap();
    assert_eq!(remotes(to_a), "10.0.0.1:8 192.168.7.1:8");
}

#[test]
fn links_that_end_on_the_host_do_not_crowd_the_card_out() {
    let interface = |name: &str, address: [u8; 4]| Interface {
        name: name.into(),
        address: address.into(),
        prefix: 24,
        running: true,
    };
    let mut all: Vec<_> = (1..9).map(|n| interface("local", [10, n, 0, 1])).collect();
    all.extend([
        interface("tun", [11, 0, 0, 1]),
        interface("card", [192, 168, 0, 1]),
    ]);
    let reach = |it: &Interface| match &*it.name {
        "local" => Reach::DeadEnd,
        "tun" => Reach::Virtual,
        _ => Reach::Outward,
    };
    let mut settings = Settings::default();
    settings.set(RAILS.name, "auto");
    let network = Network::choose_by_reach(&settings, all, reach).unwrap();
    assert_eq!(
        words(network.addresses().take(3)),
        "192.168.0.1 11.0.0.1 10.1.0.1"
    );
    assert_eq!(network.rail_count(), 2);
}

#[test]
fn nothing_leaves_a_host_that_is_kept_to_loopback() {
    let b = address_of(&network(HOST_B, "eth0", "").unwrap());
    let error = network(HOST_A, "lo", "")
        .unwrap()
        .routes_to(1, &b, RouteKind::TCP);
    assert!(
        error
            .unwrap_err()
            .to_string()
            .contains("TAGWIRE_INTERFACES")
    );
}

#[test]
fn rails_agree_on_their_order_whatever_the_interfaces_are_called() {
    let [a, b] = [HOST_A, HOST_B].map(|host| network(host, "", "auto").unwrap());
    let rails = |from: &Network, to| remotes(from.rails_to(&address_of(to), RouteKind::TCP));
    assert_eq!(rails(&a, &b), "10.0.0.2:7 192.168.7.2:7");
    assert_eq!(rails(&b, &a), "10.0.0.1:7 192.168.7.1:7");
    let listed = network(HOST_A, "", "ib0,eth0").unwrap();
    assert_eq!(rails(&listed, &b), "192.168.7.2:7 10.0.0.2:7");
    let looped = network(HOST_A, "lo", "127.0.0.1,127.0.0.2").unwrap();
    assert_eq!(rails(&looped, &looped), "127.0.0.1:7 127.0.0.2:7");
    assert_eq!(words(looped.bind_addresses()), "127.0.0.1 127.0.0.2");
}

#[test]
fn the_first_free_port_is_taken() {
    let ports = |text| Ports::from_settings(Settings::default().set(PORTS.name, text));
    let listed = ports("5000 - 5001, 6000").unwrap();
    assert_eq!(
        listed.bind(|port| Ok((port > 5001).then_some(port))),
        Ok(6000)
    );
    let message = listed.bind(|_| Ok(None::<()>)).unwrap_err().to_string();
    assert_eq!(
        message,
        "every port of TAGWIRE_PORTS=5000-5001,6000 is in use"
    );
    for bad in ["-1", "9-8", "65536", "0-5", "http", ","] {
        assert!(ports(bad).is_err(), "{bad}");
    }
}
