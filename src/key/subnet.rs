use std::net::IpAddr;

use http::request::Parts;

use super::{ForwardedIp, KeyExtractor, peer};
use crate::{
    model::{Error, Key, KeyShape, unmapped},
    rejection::Rejection,
};

/// Keys by the client's network, for one who has many addresses. That is its /24 or, in IPv6, its /48.
///
/// ```
/// use tower_redis_rate_limit::key::{ForwardedIp, Subnet};
///
/// let client = ForwardedIp::new("x-forwarded-for", "10.0.0.0/8".parse()?)?;
/// let key = Subnet::new().with_prefixes(16, 32)?.behind(client);
/// assert_eq!(key.key_of("203.0.113.9".parse()?).to_string(), "net:203.0.0.0/16");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Subnet {
    ipv4_prefix: u8,
    ipv6_prefix: u8,
    client: Option<ForwardedIp>,
}

impl Subnet {
    /// Keys by the network of the address that [`PeerIp`](super::PeerIp) finds.
    pub const fn new() -> Self {
        Self { ipv4_prefix: 24, ipv6_prefix: 48, client: None }
    }

    /// Sets how many bits of an IPv4 address name its network, and how many of an IPv6 address.
    ///
    /// # Errors
    ///
    /// If they are not from 1 to 32, and from 1 to 128.
    pub fn with_prefixes(self, ipv4: u8, ipv6: u8) -> Result<Self, Error> {
        if !(1..=32).contains(&ipv4) || !(1..=128).contains(&ipv6) {
            return Err(Error::invalid(format_args!(
                "a subnet has 1 to 32 bits in IPv4 and 1 to 128 in IPv6, not {ipv4} and {ipv6}"
            )));
        }
        Ok(Self { ipv4_prefix: ipv4, ipv6_prefix: ipv6, ..self })
    }

    /// Takes the address that `client` finds, in place of the peer's.
    #[must_use]
    pub fn behind(self, client: ForwardedIp) -> Self {
        Self { client: Some(client), ..self }
    }

    /// The key of a request from `address`, to peek at or reset.
    pub fn key_of(&self, address: IpAddr) -> Key {
        let address = unmapped(address);
        Key::network(address, if address.is_ipv4() { self.ipv4_prefix } else { self.ipv6_prefix })
    }
}

impl Default for Subnet {
    fn default() -> Self {
        Self::new()
    }
}

impl KeyExtractor for Subnet {
    fn extract(&self, request: &Parts) -> Result<Key, Rejection> {
        let address = match &self.client {
            Some(client) => client.address(request)?,
            None => peer::address(request).ok_or_else(peer::missing)?,
        };
        Ok(self.key_of(address))
    }

    fn key_shape(&self) -> KeyShape {
        KeyShape::new(format!("subnet:{},{}", self.ipv4_prefix, self.ipv6_prefix))
    }
}
