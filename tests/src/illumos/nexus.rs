//! The requests that only ask: those of the InfiniBand nexus, and `SIOCGLIFADDR`.

use std::io;
use std::net::IpAddr;

use tagwire_devices::mellanox::model::LARGEST_REQUEST;
use zerocopy::IntoBytes;

use super::{Argument, CARD_PATH, Machine, PREFIX, errno};

pub const MOST_COMPLETIONS: u32 = 0xffff;

impl Machine {
    pub(super) fn card_guid(&self) -> u64 {
        self.port_guid & !0xf
    }

    pub(super) fn nexus(&self, request: u32, mut argument: Argument) -> io::Result<()> {
        if request != 0x1_0001 && argument.get::<u64>(0) != self.card_guid() {
            return Err(errno(libc::ENXIO));
        }
        match request {
            0x1_0001 => argument.set(0, 1u32),
            0x1_0003 => {
                argument.expect_len(272);
                let path = format!("{CARD_PATH}\0");
                assert!(argument.get::<u32>(16) as usize >= path.len());
                argument.copy_out(8, path.as_bytes());
                argument.0[24..].fill(0x5a);
                let driver = format!("{}\0", self.driver);
                argument.0[44..][..driver.len()].copy_from_slice(driver.as_bytes());
                argument.set(64, argument.get::<u64>(8));
                argument.set(112, MOST_COMPLETIONS);
            }
            0x1_0004 => {
                argument.expect_len(120);
                let port = argument.get::<u32>(8);
                if !(1..=2).contains(&port) {
                    return Err(errno(libc::ENOENT));
                }
                assert_eq!([24, 40].map(|at| argument.get::<u32>(at)), [1, 0]);
                argument.copy_out(16, [PREFIX, self.card_guid() + u64::from(port)].as_bytes());
                argument.0[48..].fill(0x5a);
                argument.set(60, if port == 1 { 4u32 } else { 1 });
                argument.set(116, LARGEST_REQUEST as u32);
            }
            _ => panic!("the nexus has no request {request:#x}"),
        }
        Ok(())
    }

    pub(super) fn address(
        &self,
        ipv6: bool,
        request: u32,
        mut argument: Argument,
    ) -> io::Result<()> {
        assert_eq!(request, 0xc078_6971);
        argument.expect_len(376);
        let name = argument.0[..32].split(|byte| *byte == 0).next().unwrap();
        let is_link = self.partitions.iter().any(|it| it.0.as_bytes() == name);
        match self
            .addresses
            .iter()
            .find(|it| is_link && it.is_ipv6() == ipv6)
        {
            Some(IpAddr::V4(address)) => argument.set(44, address.octets()),
            Some(IpAddr::V6(address)) => argument.set(48, address.octets()),
            None => return Err(errno(libc::ENXIO)),
        }
        Ok(())
    }
}
