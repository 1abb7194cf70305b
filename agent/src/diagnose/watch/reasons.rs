//! The engine's review of the targets that fail. It goes by the verdicts of `status`, so that events, incidents and
//! `status` all give the same reason.

use std::{collections::BTreeSet, time::Duration};

use super::{Engine, Output};
use crate::{diagnose::root_causes::ChangeKind, model::*};

const EVERY: Duration = Duration::from_millis(500);
/// A review takes longer the more targets fail, so each so many add that pause once more.
const TARGETS_FOR_EACH_PAUSE: usize = 25;
/// The dossiers that come within this time share one review.
const SOON: Duration = Duration::from_millis(50);

impl Engine {
    pub(super) fn dossier_read(&mut self, target: &str, dossier: Dossier) {
        self.known.inquiries.take(target, dossier);
        if self.accounting.open_incident_count() < TARGETS_FOR_EACH_PAUSE {
            self.next_review = self.next_review.min(self.known.now + SOON);
        }
    }

    /// `None` while nothing fails.
    pub(super) fn review_deadline(&self) -> Option<Moment> {
        let has_work = self.accounting.open_incident_count() > 0
            || self.risks.break_any_calls()
            || !self.known.inquiries.is_empty();
        (has_work && !self.known.scope.directory.targets.is_empty()).then_some(self.next_review)
    }

    pub(super) fn review_reasons(&mut self) {
        let (now, time) = (self.known.now, self.known.time);
        let Status { targets: rows, incidents, .. } = self.status(now);
        let mut failing = BTreeSet::new();
        for row in rows.iter().filter(|row| row.netns.is_none()) {
            let incident =
                incidents.iter().find(|it| it.end.is_none() && it.netns.is_none() && it.target == row.target);
            if incident.is_some() || row.state == State::Broken {
                failing.insert(row.target.as_str());
                let began = incident.map_or(time - RISK_GRACE, |incident| incident.start);
                row.verdict.iter().for_each(|verdict| self.review(verdict, began));
            }
        }
        self.known.inquiries.retain(|target| failing.contains(target));
        self.next_review = now + EVERY * (1 + failing.len() / TARGETS_FOR_EACH_PAUSE) as u32;
    }

    fn review(&mut self, verdict: &Finding, began: WallTime) {
        let (now, time) = (self.known.now, self.known.time);
        let Some(adviser) = self.known.adviser(verdict.subject.process.as_ref()) else { return };
        let Some(target) =
            adviser.target(verdict).and_then(|it| self.known.scope.directory.of_server(&it.server)).cloned()
        else {
            return;
        };
        let request = adviser.dossier_request(verdict, self.known.master());
        let due = request.filter(|request| self.known.inquiries.is_due(&target, request.concern, began, now));
        self.outputs.extend(due.map(|request| Output::ReadDossier(request.into())));

        let changes = self.known.cluster_changes.recent(&target.server, now, time);
        let deeds = changes.into_iter().filter(|change| change.kind != ChangeKind::Endpoints);
        let deeds = deeds.map(|change| TimelineEntry { time: change.time, cause: None, summary: change.what });
        self.accounting.note_reason(&target, verdict, deeds.collect(), &self.known);
        if verdict.root_cause.as_ref().is_some_and(|found| self.known.inquiries.is_news(&target.name, found, now)) {
            self.emit([Event::RootCause(verdict.about_the_target(&target.name))]);
        }
    }
}
