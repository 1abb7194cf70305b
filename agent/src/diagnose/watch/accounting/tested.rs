//! Targets that are tested with no call of anyone's, and what the latest test has found.

use std::sync::Arc;

use super::{Accounting, Label};
use crate::diagnose::{targets::Target, watch::known::Known};
use crate::model::{Event, FailureKind, Finding, Recovery};

#[derive(Debug)]
pub enum TestResult {
    Up,
    Down(Arc<Finding>),
}

fn label_of(target: &Target, known: &Known) -> Label {
    Label { name: target.name.clone(), netns: known.scope.first_netns() }
}

impl Accounting {
    /// For each test that a target fails. Only the first, and one with a new cause, gives an event.
    pub fn target_down(&mut self, target: &Target, mut finding: Finding, known: &Known) -> Vec<Event> {
        let label = label_of(target, known);
        finding.timing = None;
        let before = self.tested.insert(label.clone(), TestResult::Down(finding.clone().into()));
        if matches!(before, Some(TestResult::Down(earlier)) if earlier.cause == finding.cause) {
            return Vec::new();
        }
        let opened = self.incidents.add(&label, &finding, FailureKind::Down, known.now, known);
        [Event::TargetDown(finding)].into_iter().chain(opened).collect()
    }

    /// For each test that a target passes.
    pub fn target_up(&mut self, target: &Target, known: &Known) -> Option<Event> {
        let label = label_of(target, known);
        let before = self.tested.insert(label.clone(), TestResult::Up);
        if !matches!(before, Some(TestResult::Up)) {
            self.incidents.found_up(&label, known);
        }
        let Some(TestResult::Down(finding)) = before else { return None };
        let mut subject = target.subject();
        subject.names.impact = None;
        let summary = format!("{} works again", target.name);
        Some(Event::TargetUp(Recovery { cause: finding.cause, timing: None, subject, summary }))
    }
}
