//! The rules that a limiter's layers have, whether or not a request meets them.

use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use crate::{controls::RuleList, telemetry::Throttle};

/// A rules file, as its limiter knows it.
pub(crate) trait ListedFile: Send + Sync {
    /// Whether it has a rule of this name at present.
    fn has_rule(&self, name: &str) -> bool;
}

#[derive(Default)]
pub(super) struct Listing {
    in_code: RwLock<Vec<Weak<RuleList>>>,
    files: RwLock<Vec<Weak<dyn ListedFile>>>,
    warnings: Throttle,
}

impl Listing {
    pub(super) fn add(&self, rules: Weak<RuleList>) {
        let mut lists = self.in_code.write();
        lists.retain(|list| list.strong_count() > 0);
        lists.push(rules);
    }

    #[cfg(feature = "rule-file")]
    pub(super) fn add_file(&self, file: Weak<dyn ListedFile>) {
        let mut files = self.files.write();
        files.retain(|file| file.strong_count() > 0);
        files.push(file);
    }

    /// Whether code may name this rule for a request that has not met it. With a rules file it may
    /// name any, since an edit of the file must not break a handler.
    pub(super) fn allows(&self, name: &str) -> bool {
        let files = self.files.read();
        if files.iter().filter_map(Weak::upgrade).any(|file| file.has_rule(name)) {
            return true;
        }
        let has_rule = |list: Arc<RuleList>| list().iter().any(|it| it.rule.name() == name);
        let is_listed = || self.in_code.read().iter().filter_map(Weak::upgrade).any(has_rule);
        // A file that has been dropped still counts, since a request can outlive its layer.
        if files.is_empty() {
            return is_listed();
        }
        if self.warnings.is_due() && !is_listed() {
            tracing::warn!(
                rule = name,
                "a handler meters or settles a rule that no layer has, so nothing is counted"
            );
        }
        true
    }
}
