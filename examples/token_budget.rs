//! A gateway to a language model. Each API key has requests and tokens a minute, a month's budget
//! in money, and streams at once. All share the provider's rate, of which batch work leaves half.
//!
//! With no `UPSTREAM_URL`, it calls a pretend provider, which the query tells how to behave.
//!
//! ```sh
//! cargo run --example token_budget
//! curl -s -o /dev/null -D - -X POST -H 'x-api-key: alice' 'http://127.0.0.1:3000/chat?tokens={500,150000,1}'
//! curl -i -X POST -H 'x-api-key: bob' -H 'x-priority: batch' 'http://127.0.0.1:3000/chat?retry_after=30'
//! ```

#[path = "support/settings.rs"]
mod settings;
#[path = "support/upstream.rs"]
mod upstream;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{
    Extension, Router,
    body::Body,
    extract::State,
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::TryStreamExt;
use http::{HeaderMap, StatusCode, header::RETRY_AFTER, request::Parts};
use tower_redis_rate_limit::{
    Check, Decision, Error, Key, Quota, RateLimiter, RedisRateLimitLayer, Rejection, Rule,
    key::{Global, Header, KeyExtractor},
};

const API_KEY: &str = "x-api-key";
/// What a request is charged before its real cost is known.
const ESTIMATE: u64 = 4_000;
/// Money is counted in millionths of a dollar.
const PRICE_OF_A_TOKEN: u64 = 10;
const MONTHLY_BUDGET: u32 = 50_000_000;
const MAX_PAUSE: Duration = Duration::from_secs(600);

struct Gateway {
    limiter: RateLimiter,
    client: reqwest::Client,
    upstream_url: String,
    /// These two have one name, and so one counter.
    interactive: Rule,
    batch: Rule,
}

async fn chat(
    State(gateway): State<Arc<Gateway>>,
    Extension(decision): Extension<Decision>,
    request: Parts,
) -> Result<Response, Rejection> {
    // From here on, a client who leaves pays for what it has been sent, and no more.
    let tokens = gateway.limiter.meter(&decision, "tokens")?;
    let money = gateway.limiter.meter(&decision, "budget")?;
    tokens.set(0);
    money.set(0);

    let caller = Header::new(API_KEY)?.extract(&request)?;
    let turn = gateway.wait_for_turn(&caller, &request.headers).await?;
    if !turn.is_allowed() {
        return Ok(turn.into_response());
    }
    money.on_threshold(80, move |spent| {
        tracing::warn!(%caller, dollars = spent / 1_000_000, "80% of the month's budget is spent");
    });

    let url = format!("{}?{}", gateway.upstream_url, request.uri.query().unwrap_or_default());
    let answer = match gateway.client.post(url).send().await {
        Ok(answer) if answer.status().is_success() => answer,
        Ok(answer) if answer.status() == StatusCode::TOO_MANY_REQUESTS => {
            return Ok(gateway.pause_everyone(retry_after(answer.headers())).await);
        }
        _ => return Err(Rejection::new(StatusCode::BAD_GATEWAY, "the provider failed")),
    };

    // The stream owns the meters, so they settle when it ends or is dropped.
    let metered = answer.bytes_stream().inspect_ok(move |chunk| {
        let count = chunk.iter().filter(|byte| **byte == b'\n').count() as u64;
        tokens.add(count);
        money.add(count * PRICE_OF_A_TOKEN);
    });
    Ok(Body::from_stream(metered).into_response())
}

impl Gateway {
    /// Callers take turns, so that one's backlog does not hold up the others.
    async fn wait_for_turn(&self, caller: &Key, headers: &HeaderMap) -> Result<Decision, Error> {
        let is_batch = headers
            .get("x-priority")
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"batch"));
        let (rule, max_wait) = if is_batch { (&self.batch, 30) } else { (&self.interactive, 2) };
        let check = Check::new(rule, Global).with_tenant(caller);
        self.limiter.acquire_all([check], Duration::from_secs(max_wait)).await
    }

    async fn pause_everyone(&self, pause: Duration) -> Response {
        if let Err(error) = self.limiter.block(&self.interactive, Global, pause).await {
            tracing::warn!(%error, "other instances will hear of the pause late");
        }
        (
            StatusCode::SERVICE_UNAVAILABLE,
            [(RETRY_AFTER, pause.as_millis().div_ceil(1_000).to_string())],
        )
            .into_response()
    }
}

/// `Retry-After` is a number of seconds or a date.
fn retry_after(headers: &HeaderMap) -> Duration {
    let text =
        headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()).unwrap_or_default().trim();
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    let pause = text.parse().ok().map(Duration::from_secs).or_else(until_date);
    pause.unwrap_or(Duration::from_secs(1)).min(MAX_PAUSE)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let limiter = settings::connect(RateLimiter::builder()).await?;

    // A bucket carries a debt until it is paid off. A fixed window would forget it as it turns.
    let tokens = Rule::new("tokens", "100,000/minute token-bucket".parse()?);
    let budget = Rule::new("budget", Quota::per_month(MONTHLY_BUDGET));
    let requests = Rule::new("requests", Quota::per_minute(60));
    let streams = Rule::new("streams", Quota::concurrent(4));
    let api_key = Header::new(API_KEY)?;
    let layer = RedisRateLimitLayer::new(&limiter, tokens, api_key.clone())
        .cost(|_| ESTIMATE)
        .and(budget, api_key.clone())?
        .cost(|_| ESTIMATE * PRICE_OF_A_TOKEN)
        .and([requests, streams], api_key)?;

    let provider = |burst: u64| {
        let quota = "50/second token-bucket".parse::<Quota>()?.with_burst(burst)?;
        Rule::new("provider", quota).for_capacity().blockable()
    };
    let gateway = Gateway {
        limiter: limiter.clone(),
        client: reqwest::Client::new(),
        upstream_url: match settings::text("UPSTREAM_URL", "") {
            url if url.is_empty() => upstream::start().await?,
            url => url,
        },
        interactive: provider(50)?,
        batch: provider(25)?,
    };

    let app = Router::new().route("/chat", post(chat)).layer(layer);
    settings::serve(app.with_state(Arc::new(gateway)), &limiter).await
}
