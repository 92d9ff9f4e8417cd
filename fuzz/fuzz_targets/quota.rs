//! No text panics, and a quota that parses is written back as the same quota.

#![no_main]

use tower_redis_rate_limit::Quota;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(quota) = text.parse::<Quota>() {
        assert!(quota.count() <= Quota::MAX_COUNT && quota.period() <= Quota::MAX_PERIOD);
        assert_eq!(quota.to_string().parse::<Quota>().unwrap(), quota);
    }
});
