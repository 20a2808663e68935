//! Which addresses a customer's URL may lead to. This is a pure function; [`super::enforce`]
//! applies it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::report::ConfigError;

/// The networks that IANA lists as not globally reachable, and multicast.
const INTERNAL_V4: [Ipv4Net; 16] = [
    v4([0, 0, 0, 0], 8),        // "This network". Linux takes 0.0.0.0 for loopback.
    v4([10, 0, 0, 0], 8),       // Private
    v4([100, 64, 0, 0], 10),    // Shared, as behind a carrier's NAT
    v4([127, 0, 0, 0], 8),      // Loopback
    v4([168, 63, 129, 16], 32), // Public, but inside Azure it is the platform's own service
    v4([169, 254, 0, 0], 16),   // Link-local, with most clouds' metadata services
    v4([172, 16, 0, 0], 12),    // Private
    v4([192, 0, 0, 0], 24),     // Protocol assignments
    v4([192, 0, 2, 0], 24),     // Documentation
    v4([192, 88, 99, 0], 24),   // 6to4 relays
    v4([192, 168, 0, 0], 16),   // Private
    v4([198, 18, 0, 0], 15),    // Benchmarking
    v4([198, 51, 100, 0], 24),  // Documentation
    v4([203, 0, 113, 0], 24),   // Documentation
    v4([224, 0, 0, 0], 4),      // Multicast
    v4([240, 0, 0, 0], 4),      // Reserved, and broadcast
];

/// Every public IPv6 address is in here. So a range that is defined later is refused.
const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);

const INTERNAL_V6: [Ipv6Net; 4] = [
    v6(0x2001, 0, 23),     // Protocol assignments, with Teredo tunnels
    v6(0x2001, 0xdb8, 32), // Documentation
    v6(0x2002, 0, 16),     // 6to4 tunnels
    v6(0x3fff, 0, 20),     // Documentation
];

/// On a network without IPv4, an address in here leads to the IPv4 address in its last 32 bits.
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

/// The addresses that a [webhook client](crate::ResilienceBuilder::webhook_client) may connect to.
/// By default, only public ones.
///
/// It refuses loopback, private, link-local, shared, multicast, reserved and tunnel addresses. An
/// IPv6 address that stands for an IPv4 one, mapped or by NAT64, is judged as that one.
///
/// ```
/// use reqwest_resilience::webhooks::AddressGuard;
///
/// let guard = AddressGuard::new().allow("10.20.0.0/16")?;
/// assert!(guard.permits("10.20.3.4".parse()?));
/// assert!(!guard.permits("10.30.3.4".parse()?));
/// assert!(!guard.permits("::ffff:169.254.169.254".parse()?));
/// # Ok::<(), reqwest_resilience::BoxError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct AddressGuard {
    allowed: Vec<IpNet>,
    denied: Vec<IpNet>,
}

impl AddressGuard {
    /// A guard that permits only public addresses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also permits a network, such as `10.20.0.0/16`, or one address.
    ///
    /// # Errors
    ///
    /// If the text is neither a network nor an address.
    pub fn allow(mut self, network: impl AsRef<str>) -> Result<Self, ConfigError> {
        self.allowed.push(parse("address_guard.allow", network.as_ref())?);
        Ok(self)
    }

    /// Also refuses a network or one address, even if it is [allowed](Self::allow).
    ///
    /// Name your own public addresses here. In a cloud, your internal IPv6 addresses are usually
    /// public ones.
    ///
    /// # Errors
    ///
    /// If the text is neither a network nor an address.
    pub fn deny(mut self, network: impl AsRef<str>) -> Result<Self, ConfigError> {
        self.denied.push(parse("address_guard.deny", network.as_ref())?);
        Ok(self)
    }

    /// Whether a connection to `address` is allowed.
    pub fn permits(&self, address: IpAddr) -> bool {
        let target = match address {
            IpAddr::V6(v6) if NAT64.contains(&v6) => {
                Ipv4Addr::from_bits(v6.to_bits() as u32).into()
            }
            _ => address.to_canonical(),
        };
        let is_denied =
            self.denied.iter().any(|net| net.contains(&target) || net.contains(&address));
        !is_denied && (is_public(target) || self.allowed.iter().any(|net| net.contains(&target)))
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !INTERNAL_V4.iter().any(|net| net.contains(&address)),
        IpAddr::V6(address) => {
            GLOBAL_UNICAST.contains(&address)
                && !INTERNAL_V6.iter().any(|net| net.contains(&address))
        }
    }
}

fn parse(setting: &'static str, text: &str) -> Result<IpNet, ConfigError> {
    let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
    let rule = "must be an address, or a network such as 10.20.0.0/16";
    network.map_err(|_| ConfigError::new(setting, text, rule))
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn permitted<'a>(guard: &AddressGuard, addresses: &'a str) -> Vec<&'a str> {
        addresses.split_whitespace().filter(|text| guard.permits(text.parse().unwrap())).collect()
    }

    #[test]
    fn both_ends_of_each_internal_range_are_refused() {
        let internal = "
            0.0.0.0 0.255.255.255  10.0.0.0 10.255.255.255  100.64.0.0 100.127.255.255
            127.0.0.0 127.255.255.255  168.63.129.16  169.254.0.0 169.254.255.255
            172.16.0.0 172.31.255.255  192.0.0.0 192.0.0.255  192.0.2.0 192.0.2.255
            192.88.99.0 192.88.99.255  192.168.0.0 192.168.255.255  198.18.0.0 198.19.255.255
            198.51.100.0 198.51.100.255  203.0.113.0 203.0.113.255  224.0.0.0 255.255.255.255
            :: ::1 ::8.8.8.8 ::ffff:0:8.8.8.8 64:ff9b:1::808:808 100:: 1fff:ffff:: 4000:: 5f00::1
            2001:: 2001:1ff:ffff::  2001:db8:: 2001:db8:ffff::  2002:: 2002:ffff::  3fff:: 3fff:fff::
            fc00:: fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        assert_eq!(permitted(&AddressGuard::new(), internal), [""; 0]);
    }

    #[test]
    fn their_neighbours_are_permitted() {
        let public = "
            1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0
            168.63.129.15 168.63.129.17 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0
            191.255.255.255 192.0.1.0 192.0.3.0 192.88.98.255 192.88.100.0 192.167.255.255
            192.169.0.0 198.17.255.255 198.20.0.0 198.51.99.255 198.51.101.0 203.0.112.255
            203.0.114.0 223.255.255.255
            2000:: 2001:200:: 2001:db7:ffff:: 2001:db9:: 2003:: 3ffe:ffff:: 3fff:1000::";
        let all = Vec::from_iter(public.split_whitespace());
        assert_eq!(permitted(&AddressGuard::new(), public), all);
    }

    #[test]
    fn an_ipv4_address_is_judged_the_same_in_each_of_its_forms() {
        let guard = AddressGuard::new().allow("10.0.0.0/9").unwrap().deny("8.0.0.0/7").unwrap();
        let (mut random, mut refused) = (StdRng::seed_from_u64(1), 0);
        for _ in 0..20_000 {
            let address = Ipv4Addr::from_bits(random.random());
            let translated = format!("64:ff9b::{address}").parse().unwrap();
            let permits = guard.permits(address.into());
            assert_eq!(guard.permits(address.to_ipv6_mapped().into()), permits, "{address}");
            assert_eq!(guard.permits(translated), permits, "{address}");
            refused += u32::from(!permits);
        }
        assert!((2000..4000).contains(&refused), "{refused}");
    }

    #[test]
    fn a_denial_wins_over_an_allowance_in_either_order() {
        let addresses = "10.1.0.1 10.1.2.3 10.2.0.1 2600::1 2601::1";
        for guard in [
            AddressGuard::new().allow(" 10.1.0.0/16\n").unwrap().deny("10.1.2.3"),
            AddressGuard::new().deny("10.1.2.3").unwrap().allow("10.1.9.9/16"),
        ] {
            let guard = guard.unwrap().deny("2600::/16").unwrap();
            assert_eq!(permitted(&guard, addresses), ["10.1.0.1", "2601::1"]);
        }
    }

    #[test]
    fn allowing_all_of_ipv6_opens_no_ipv4_address() {
        let guard = AddressGuard::new().allow("::/0").unwrap();
        assert_eq!(permitted(&guard, "::1 ::ffff:127.0.0.1 64:ff9b::10.0.0.1"), ["::1"]);
    }

    #[test]
    fn a_bad_network_is_named() {
        for text in ["", "localhost", "10.0.0.0/33", "10.0.0/8"] {
            let error = AddressGuard::new().allow(text).unwrap_err().to_string();
            assert!(error.contains(&format!("`address_guard.allow`: {text:?}")), "{error}");
        }
    }
}
