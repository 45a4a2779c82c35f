//! Lists the host's network interfaces.

#[cfg(target_os = "linux")]
mod reach;

use std::ffi::CStr;
use std::net::IpAddr;

use tagwire_core::Result;
use tagwire_core::settings::Settings;
use tagwire_devices::ip::{Interface, Network};

use crate::errno::{OrExplain, check, retry};

/// The addresses of this host that `settings` choose.
pub fn network(settings: &Settings) -> Result<Network> {
    let interfaces = interfaces()?;
    #[cfg(target_os = "linux")]
    if interfaces
        .iter()
        .filter(|it| !it.address.is_loopback())
        .count()
        > 1
    {
        let survey = reach::Survey::take();
        return Network::choose_by_reach(settings, interfaces, |it| survey.reach(&it.name));
    }
    Network::choose(settings, interfaces)
}

/// Every IP address of every interface that is up.
pub fn interfaces() -> Result<Vec<Interface>> {
    let mut first = std::ptr::null_mut();
    // SAFETY: `first` is a valid place for the head of the list.
    retry(|| check(unsafe { libc::getifaddrs(&mut first) }))
        .or_explain("list the network interfaces")?;
    // SAFETY: the entries, and all that they point to, are valid until the list is freed.
    unsafe {
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter_map(|entry| describe(entry)).collect();
        libc::freeifaddrs(first);
        Ok(found)
    }
}

/// # Safety
/// `entry` comes from `getifaddrs`.
unsafe fn describe(entry: &libc::ifaddrs) -> Option<Interface> {
    // The flags have 32 bits on Linux, and 64 on illumos.
    let has = |flag: libc::c_int| i128::from(entry.ifa_flags) & i128::from(flag) != 0;
    // SAFETY: the name is a C string; the address and mask are null or of the address's family.
    let (name, address, mask) = unsafe {
        let family = entry.ifa_addr.as_ref()?.sa_family.into();
        let (address, mask) = (ip(entry.ifa_addr, family)?, ip(entry.ifa_netmask, family)?);
        (CStr::from_ptr(entry.ifa_name), address, mask)
    };
    let prefix = match mask {
        IpAddr::V4(mask) => mask.to_bits().leading_ones(),
        IpAddr::V6(mask) => mask.to_bits().leading_ones(),
    };
    has(libc::IFF_UP).then(|| Interface {
        name: name.to_string_lossy().into_owned(),
        address,
        prefix: prefix as u8,
        running: has(libc::IFF_RUNNING),
    })
}

/// # Safety
/// `raw` is null, or points to a socket address of `family`.
unsafe fn ip(raw: *const libc::sockaddr, family: libc::c_int) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match family {
            _ if raw.is_null() => None,
            libc::AF_INET => {
                let raw = raw.cast::<libc::sockaddr_in>().read_unaligned();
                Some(raw.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                let raw = raw.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(raw.sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn loopback_is_listed_with_its_subnet() {
        let all = super::interfaces().unwrap();
        let wanted = std::net::Ipv4Addr::LOCALHOST;
        let loopback = all.iter().find(|found| found.address == wanted).unwrap();
        assert!(loopback.name.starts_with("lo") && loopback.prefix == 8);
    }
}
