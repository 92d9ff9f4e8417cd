//! Limits in a TOML file that changes without a deploy.
//!
//! ```no_run
//! use tower_redis_rate_limit::{RateLimiter, rule_file::RuleFile};
//!
//! # #[tokio::main] async fn main() -> Result<(), tower_redis_rate_limit::Error> {
//! let limiter = RateLimiter::connect("redis://localhost").await?;
//! let layer = RuleFile::builder().watch("limits.toml")?.layer(&limiter);
//! # Ok(()) }
//! ```
//!
//! The [manual](crate::manual::rules_file) has the format.

mod application;
mod compile;
mod compile_rule;
mod compiled_rule;
mod condition;
mod costs;
mod description;
mod explain;
mod fields;
mod globs;
mod handler;
mod hosts;
mod keys;
mod pattern;
mod reload;
mod request_view;
mod rule_set;
mod samples;
mod syntax;
mod tree;
mod warnings;
mod watch;

use std::{fmt, path::Path, sync::Arc, time::SystemTime};

use arc_swap::ArcSwap;
use http::request::Parts;

pub use self::explain::{Explanation, Match};
use self::{
    application::{Application, Lookup, Plans, RegisteredKey},
    handler::LayersLimiter,
    rule_set::RuleSet,
};
use crate::{
    key::KeyExtractor,
    limiter::{IntoLimiter, ListedFile, RateLimiter},
    middleware::RedisRateLimitLayer,
    model::{Error, Rule},
    telemetry,
};

// What is hidden in this module is for the `rate-limit` command alone, which asks for exactly this
// version of the library.
#[doc(hidden)]
pub use {
    self::description::{Description, Need, RuleDescription},
    crate::middleware::final_cost,
};

/// The rules that are in force. A cheap handle: clones, and the layers made from them, all see a
/// change at once.
#[derive(Clone)]
pub struct RuleFile(Arc<Shared>);

struct Shared {
    application: Application,
    rules: ArcSwap<RuleSet>,
    /// The limiter of the layer that was made last.
    limiter: ArcSwap<LayersLimiter>,
}

impl ListedFile for Shared {
    fn has_rule(&self, name: &str) -> bool {
        self.rules.load().entries.iter().any(|rule| rule.name == name)
    }
}

/// Registers the keys, numbers, plans and billing dates that a [`RuleFile`] may name.
#[derive(Clone, Default)]
#[must_use]
pub struct RuleFileBuilder(Application);

impl RuleFileBuilder {
    /// Lets the file write `key = "<name>"`. Under a built-in name such as `ip`, it replaces that key.
    pub fn key(mut self, name: impl AsRef<str>, extractor: impl KeyExtractor) -> Self {
        let name = name.as_ref().trim().to_lowercase();
        let key = RegisteredKey::new(&name, extractor);
        self.0.keys.insert(name, key.into());
        self
    }

    /// Lets the file write `cost_from = "<name>"`, for a request's cost or estimate, or
    /// `quota_from = "<name>"`, for its caller's count in place of the plan's. Where `number_of` gives
    /// none, the file's own cost or count applies.
    pub fn number(
        mut self,
        name: impl AsRef<str>,
        number_of: impl Fn(&Parts) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.0.numbers.insert(name.as_ref().trim().to_lowercase(), Arc::new(number_of));
        self
    }

    /// Lets the file give a quota for each of `names`. `plan_of` tells a request's plan, usually from
    /// what authentication has put in its extensions. With none, or one that the rule does not list,
    /// the rule's `default_plan` applies. It is logged if a plan is not among `names`, or if no request
    /// has had one.
    pub fn plans(
        mut self,
        names: impl IntoIterator<Item: Into<String>>,
        plan_of: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        self.0.plans = Some(Plans::new(names, Arc::new(plan_of)).into());
        self
    }

    /// Lets the file write `anchor = true`. `anchor_of` tells the caller's billing date; see
    /// [`Check::with_anchor`](crate::Check::with_anchor). With none, the window is the calendar's.
    pub fn anchor(
        mut self,
        anchor_of: impl Fn(&Parts) -> Option<SystemTime> + Send + Sync + 'static,
    ) -> Self {
        self.0.anchor_of = Some(Arc::new(anchor_of));
        self
    }

    /// For a tool that reads the file of some other application. The file may then name any key, number
    /// or plan, and `text_of` gives a request's value for the name of a key or a number.
    #[doc(hidden)]
    pub fn any_name(
        mut self,
        text_of: impl Fn(&str, &Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.0.any_name = Some(Arc::new(text_of));
        self
    }

    /// Loads the file, and follows its changes for as long as the rules are in use.
    ///
    /// A change is in force within two seconds. If it has a mistake, the last good rules stay, and the
    /// mistake is logged.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or has a mistake, with its line and the fix.
    pub fn watch(self, path: impl AsRef<Path>) -> Result<RuleFile, Error> {
        let path = path.as_ref();
        let text = watch::read(path)?;
        let file = self.load(&path.display().to_string(), &text)?;
        watch::spawn(Arc::downgrade(&file.0), path.to_owned(), text)?;
        Ok(file)
    }

    /// Takes the rules from `text`, for configuration that lives elsewhere. Change them with
    /// [`RuleFile::replace`].
    ///
    /// # Errors
    ///
    /// If the text has a mistake, with its line and the fix.
    pub fn parse(self, text: &str) -> Result<RuleFile, Error> {
        self.load("rules", text)
    }

    fn load(self, origin: &str, text: &str) -> Result<RuleFile, Error> {
        let rules = ArcSwap::from_pointee(compile::compile(origin, text, &self.0)?);
        Ok(RuleFile(Arc::new(Shared { application: self.0, rules, limiter: ArcSwap::default() })))
    }
}

impl RuleFile {
    /// A builder with nothing registered.
    pub fn builder() -> RuleFileBuilder {
        RuleFileBuilder::default()
    }

    /// A layer that decides every matching rule together. The layer's own options apply as usual.
    pub fn layer(&self, limiter: impl IntoLimiter) -> RedisRateLimitLayer {
        let chooser = self.0.clone();
        let file = self.clone();
        let limiter: RateLimiter = limiter.into();
        self.0.limiter.store(LayersLimiter::of(&limiter).into());
        limiter.list_file(Arc::<Shared>::downgrade(&self.0));
        RedisRateLimitLayer::with_chooser(
            limiter.clone(),
            Arc::new(move |request| {
                chooser.rules.load().checks(request, &chooser.application, limiter.controls())
            }),
        )
        .listing(Arc::new(move || file.0.rules.load().listed()))
    }

    /// Puts other rules in force, all at once. Each rule whose callers
    /// [do not keep their usage](crate::manual::rules_file#changes-and-mistakes) is logged.
    ///
    /// # Errors
    ///
    /// If the text has a mistake. The rules then stay as they were.
    pub fn replace(&self, text: &str) -> Result<(), Error> {
        self.0.replace("rules", text)
    }

    /// The rules in force, with one for each plan. To check a caller in a handler, use
    /// [`checks`](Self::checks), which picks the rule of its plan.
    pub fn rules(&self) -> Vec<Rule> {
        self.0.rules.load().rules()
    }

    /// What in the rules in force cannot do what it seems to, each with its line and the fix. Up to 100 are
    /// kept. They are for people to read, and are
    /// logged when the rules are loaded, too.
    pub fn warnings(&self) -> Vec<String> {
        self.0.rules.load().warnings.clone()
    }

    /// Which rules `request` would meet, and why. Nothing is counted. For a usage page, use
    /// [`usage`](Self::usage).
    ///
    /// ```
    /// use tower_redis_rate_limit::rule_file::RuleFile;
    ///
    /// let file = RuleFile::builder().parse(r#"
    ///     [[rule]]
    ///     name = "search"
    ///     path = "/v1/search"
    ///     key = "global"
    ///     quota = "10/second"
    /// "#)?;
    /// let (request, ()) = http::Request::get("/V1//search/").body(())?.into_parts();
    /// assert_eq!(file.explain(&request).matches[0].name, "search");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn explain(&self, request: &Parts) -> Explanation {
        explain::explain(&self.0.rules.load(), request, &self.0.application)
    }
}

impl Shared {
    fn replace(&self, origin: &str, text: &str) -> Result<(), Error> {
        let rules = compile::compile(origin, text, &self.application)?;
        reload::keep_handlers_rules(&self.rules.load(), &rules).map_err(|it| it.about(origin))?;
        rules.rules().iter().for_each(telemetry::rule_in_use);
        let rules = Arc::new(rules);
        reload::log_fresh_starts(&self.rules.swap(rules.clone()), &rules);
        Ok(())
    }
}

impl fmt::Debug for RuleFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RuleFile").field(&self.rules()).finish()
    }
}

impl fmt::Debug for RuleFileBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleFileBuilder")
            .field("keys", &self.0.keys.keys())
            .field("numbers", &self.0.numbers.keys())
            .field("plans", &self.0.plan_names())
            .finish_non_exhaustive()
    }
}
