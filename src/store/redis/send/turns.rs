//! Keeps a batch from being written ahead of earlier adjustments on the same connection.
//!
//! Redis runs a connection's calls in the order in which they are written. But each batch has a
//! worker of its own, which may be on another thread, or be waiting for the connection to open.

use std::sync::Arc;

use tokio::sync::watch;

use super::job::Job;
use crate::store::redis::connect::connection::Connection;

/// The batches with adjustments that may not be written yet, oldest first. Nothing is ever sent on a
/// batch's channel, which closes when the batch is written or given up.
#[derive(Default)]
pub(super) struct Turns(Vec<(Arc<Connection>, watch::Receiver<()>)>);

/// A batch's place in the order of writing. Dropping it lets the next batch go.
#[derive(Default)]
pub(super) struct Turn {
    after: Option<watch::Receiver<()>>,
    _own: Option<watch::Sender<()>>,
}

impl Turns {
    pub(super) fn next(&mut self, connection: &Arc<Connection>, jobs: &[Job]) -> Turn {
        self.0.retain(|(_, channel)| is_open(channel));
        let earlier = self.0.iter().rfind(|(other, _)| Arc::ptr_eq(other, connection));
        let after = earlier.map(|(_, channel)| channel.clone());
        let own = jobs.iter().any(|job| !job.action.is_decision()).then(|| {
            let (own, channel) = watch::channel(());
            self.0.push((connection.clone(), channel));
            own
        });
        Turn { after, _own: own }
    }
}

impl Turn {
    pub(super) fn has_come(&self) -> bool {
        !self.after.as_ref().is_some_and(is_open)
    }

    pub(super) fn wait(&self) -> impl Future<Output = ()> + use<> {
        let after = self.after.clone();
        async {
            if let Some(mut channel) = after {
                let _closed = channel.changed().await;
            }
        }
    }
}

fn is_open(channel: &watch::Receiver<()>) -> bool {
    channel.has_changed().is_ok()
}
