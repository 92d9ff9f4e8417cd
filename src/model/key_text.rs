//! Reads the spelling of a key.

use super::{escape, parse_range};

/// The two sides of `(<a>,<b>)` or `(<partition>><key>)`, and the sign between them.
pub(super) fn split_pair(text: &str) -> Option<(&str, u8, &str)> {
    let inside = text.strip_prefix('(')?.strip_suffix(')')?;
    let mut depth = 0_usize;
    for (index, byte) in inside.bytes().enumerate() {
        match byte {
            b'(' => depth += 1,
            b')' => depth = depth.checked_sub(1)?,
            b',' | b'>' if depth == 0 => {
                return Some((&inside[..index], byte, &inside[index + 1..]));
            }
            _ => {}
        }
    }
    None
}

/// Whether `test` holds for `text`, or for any key that it is made of.
pub(super) fn any_part(text: &str, test: &mut impl FnMut(&str) -> bool) -> bool {
    test(text) || split_pair(text).is_some_and(|(a, _, b)| any_part(a, test) || any_part(b, test))
}

/// Whether a key can have this spelling.
pub(super) fn is_spelling(text: &str) -> bool {
    if let Some((first, _, second)) = split_pair(text) {
        return is_spelling(first) && is_spelling(second);
    }
    if let Some(address) = text.strip_prefix("ip:") {
        return parse_range(address).is_ok_and(|range| match range {
            ipnet::IpNet::V4(range) => range.addr().to_string() == address,
            ipnet::IpNet::V6(range) => range.trunc().to_string() == address,
        });
    }
    if let Some(network) = text.strip_prefix("net:") {
        let is_spelt = |it: ipnet::Ipv4Net| {
            (1..32).contains(&it.prefix_len()) && it.trunc().to_string() == network
        };
        return network.parse().is_ok_and(is_spelt);
    }
    let is_kind = |kind: &str| {
        matches!(kind, "t" | "r")
            || kind.strip_prefix("x.").is_some_and(is_escaped)
            || kind.strip_prefix("x=").is_some_and(is_digest)
    };
    match (text.split_once(':'), text.split_once('#')) {
        (Some((kind, value)), _) => is_kind(kind) && is_escaped(value),
        (_, Some((kind, digest))) => {
            (is_kind(kind) || matches!(kind, "s" | "b" | "h" | "p")) && is_digest(digest)
        }
        _ => text == "all",
    }
}

fn is_escaped(text: &str) -> bool {
    let bytes: Vec<u8> = percent_encoding::percent_decode_str(text).collect();
    escape::for_redis(&bytes).to_string() == text
}

fn is_digest(text: &str) -> bool {
    text.len() == 22 && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
}
