//! No header panics, and nothing left of a proxy's entry changes the key.

#![no_main]

use std::net::{IpAddr, SocketAddr};

use tower_redis_rate_limit::{
    Key,
    http::{HeaderValue, Request},
    key::{ForwardedIp, KeyExtractor, TrustedProxies},
};

fn key(header: &str, proxies: TrustedProxies, value: &[u8]) -> Option<Key> {
    let request = Request::builder().extension(SocketAddr::from(([10, 0, 0, 1], 80)));
    let request = request.header(header, HeaderValue::from_bytes(value).ok()?).body(()).unwrap();
    Some(ForwardedIp::new(header, proxies).unwrap().extract(&request.into_parts().0).unwrap())
}

libfuzzer_sys::fuzz_target!(|written: &[u8]| {
    let client = Key::from(IpAddr::from([203, 0, 113, 9]));
    for (header, appended) in [
        ("x-forwarded-for", ", 203.0.113.9, 10.0.0.2"),
        ("forwarded", r#", for=203.0.113.9;host="a,\"b", For="10.0.0.2:80""#),
        ("x-real-ip", ",203.0.113.9"),
    ] {
        key(header, TrustedProxies::hops(u8::MAX), written);
        for proxies in [TrustedProxies::hops(2), "10.0.0.0/8".parse().unwrap()] {
            let found = key(header, proxies, &[written, appended.as_bytes()].concat());
            assert!(found.is_none_or(|found| found == client));
        }
    }
});
