//! The risks that stand at present. Each is announced once, when it appears.

use std::time::Duration;

use super::{directory::Directory, risks, scope::Scope};
use crate::model::{Cause, Cluster, Details, Event, EventKind, Moment, Names};

/// An install creates its objects one after another, and a restart empties a Service briefly.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Debug)]
struct Risk {
    details: Details,
    /// When to announce it, until it has been.
    due: Option<Moment>,
}

#[derive(Debug, Default)]
pub struct Standing(Vec<Risk>);

/// Risks that mean that calls fail now.
pub fn breaks_calls(cause: Cause) -> bool {
    matches!(cause, Cause::ServiceMissing | Cause::NoEndpoints | Cause::DnsFailed)
}

impl Standing {
    pub fn reassess(&mut self, scope: &Scope, now: Moment) {
        let mut found = risks::in_cluster(&scope.cluster, &scope.directory);
        let nothing = (Cluster::default(), Directory::default());
        for process in scope.processes() {
            let (cluster, directory) =
                if scope.is_named(process) { (&scope.cluster, &scope.directory) } else { (&nothing.0, &nothing.1) };
            let own = risks::in_apiserver(&process.profile, cluster, directory);
            found.extend(own.into_iter().map(|risk| Details {
                pid: Some(process.pid),
                process: Some(process.name.clone()),
                ..risk
            }));
        }
        let risks = found.into_iter().map(|mut details| {
            details.stale = scope.names == Names::Stale && !details.webhooks.is_empty();
            let same = |known: &&Risk| {
                (known.details.cause, known.details.pid, &known.details.summary)
                    == (details.cause, details.pid, &details.summary)
            };
            let first_due = if breaks_calls(details.cause()) { now + GRACE } else { now };
            Risk { due: self.0.iter().find(same).map_or(Some(first_due), |known| known.due), details }
        });
        self.0 = risks.collect();
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.0.iter().filter_map(|risk| risk.due).min()
    }

    pub fn announce(&mut self, now: Moment) -> Vec<Event> {
        let due = self.0.iter_mut().filter_map(|risk| risk.due.take_if(|due| *due <= now).map(|_| &risk.details));
        due.map(|details| details.clone().into_event(EventKind::Risk)).collect()
    }

    pub fn announced(&self) -> impl Iterator<Item = &Details> {
        self.0.iter().filter(|risk| risk.due.is_none()).map(|risk| &risk.details)
    }
}
