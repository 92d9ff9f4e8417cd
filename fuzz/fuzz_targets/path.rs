//! No pattern, condition, path, query or cookie panics. What an exemption matches a limit matches too.
//! No change of case or added slash escapes a limit, and no change of case gets a fresh key.
#![no_main]

use tower_redis_rate_limit::{http::Request, rule_file::RuleFile};

libfuzzer_sys::fuzz_target!(|input: (&str, &str, &str)| {
    let (pattern, path, value) = input;
    if pattern.contains(['\'', '\n']) || !path.starts_with('/') || path.contains(['?', '#']) {
        return;
    }
    let rule = |name: &str, lines: &str| {
        format!("[[rule]]\nname = '{name}'\nkey = '{name}'\nquota = '1/s'\n{lines}\n")
    };
    let explain = |text: &str, path: &str| {
        let request = Request::get(path).header("cookie", value).header("host", value);
        Some(RuleFile::builder().parse(text).ok()?.explain(&request.body(()).ok()?.into_parts().0))
    };

    let on_pattern = format!("path = '{pattern}'");
    let limit = rule("route", &on_pattern);
    let is_limited = |path: &str| explain(&limit, path).map(|it| !it.matches.is_empty());
    if explain(&format!("[[exempt]]\n{on_pattern}\n{limit}"), path)
        .is_some_and(|it| it.exempt_by_line.is_some())
    {
        for spelling in [
            path.to_owned(),
            path.to_ascii_uppercase(),
            format!("{path}/"),
            path.replace('/', "//"),
        ] {
            assert_ne!(is_limited(&spelling), Some(false), "{spelling}");
        }
    }

    let keyed = [
        rule("param:a", &on_pattern),
        rule("path", &format!("except = '{pattern}'")),
        rule("query:a", &format!("when = {{ 'query:a' = '{pattern}' }}")),
        rule("cookie:a", "host = '*.a'"),
    ];
    for text in keyed {
        let key = |uri: String| explain(&text, &uri)?.matches.pop()?.key.ok();
        let uri = format!("{path}?{value}");
        if let Some((upper, own)) = key(uri.to_ascii_uppercase()).zip(key(uri)) {
            assert_eq!(upper, own);
        }
    }
});
