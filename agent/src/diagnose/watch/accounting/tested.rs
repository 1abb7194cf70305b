//! Targets that are tested with no call of anyone's, and what the latest test has found.

use std::sync::Arc;

use super::{Accounting, Label};
use crate::{
    diagnose::{targets::Target, watch::known::Known},
    model::{Diagnosis, Event, FailureKind, Recovery, TimelineEntry},
};

#[derive(Debug)]
pub enum TestResult {
    Up,
    Down(Arc<Diagnosis>),
}

fn label_of(target: &Target, known: &Known) -> Label {
    Label { name: target.name.clone(), netns: known.scope.first_netns() }
}

impl Accounting {
    /// For each test that a target fails. Only the first, and one with a new cause, gives an event.
    pub fn target_down(&mut self, target: &Target, diagnosis: Diagnosis, known: &Known) -> Vec<Event> {
        let label = label_of(target, known);
        let diagnosis = Diagnosis { timing: None, ..diagnosis };
        let before = self.tested.insert(label.clone(), TestResult::Down(diagnosis.clone().into()));
        if matches!(before, Some(TestResult::Down(earlier)) if earlier.cause == diagnosis.cause) {
            return Vec::new();
        }
        let opened = self.incidents.add(&label, &diagnosis, (FailureKind::Down, 1), known.now, known);
        [Event::TargetDown(known.finding(diagnosis))].into_iter().chain(opened).collect()
    }

    /// For each test that a target passes.
    pub fn target_up(&mut self, target: &Target, known: &Known) -> Option<Event> {
        let before = self.tested.insert(label_of(target, known), TestResult::Up);
        if before.is_none() {
            // Its incident may come from an earlier run.
            self.incidents.found_up(&label_of(target, known), known);
        }
        self.end_of_down(target, before?, "works again", known)
    }

    /// For a target that is no longer found to fail, and that nothing shows to work.
    pub fn target_untested(&mut self, target: &Target, known: &Known) -> Option<Event> {
        let before = self.tested.remove(&label_of(target, known));
        self.end_of_down(target, before?, "is no longer found to fail, though nothing shows yet that it works", known)
    }

    pub fn note_reason(&mut self, target: &Target, verdict: &Diagnosis, changes: Vec<TimelineEntry>, known: &Known) {
        self.incidents.note_reason(&label_of(target, known), verdict, changes, known);
    }

    pub fn doubt_start_of_incident(&mut self, target: &Target, known: &Known) {
        self.incidents.doubt_start(&label_of(target, known), &known.scope);
    }

    fn end_of_down(&mut self, target: &Target, before: TestResult, now_true: &str, known: &Known) -> Option<Event> {
        let TestResult::Down(diagnosis) = before else { return None };
        self.incidents.found_up(&label_of(target, known), known);
        let mut subject = target.subject();
        subject.names.impact = None;
        let summary = format!("{} {now_true}", target.name);
        Some(Event::TargetUp(Recovery { cause: diagnosis.cause, timing: None, subject, summary }))
    }

    /// For when no test can be made. A target that was down stays so.
    pub fn forget_passed_tests(&mut self) {
        self.tested.retain(|_, result| matches!(result, TestResult::Down(_)));
    }

    /// The fault that made a target's calls fail has been tested for, and is gone.
    pub fn fault_has_passed(&mut self, target: &Target, known: &Known) {
        let label = label_of(target, known);
        self.webhooks.retire(|key, _| key.server.as_deref() == Some(&label.name));
        self.incidents.found_up(&label, known);
        self.incidents.answered(label.netns, || label.name, known.now, &known.scope);
    }
}
