//! What each name server said of the API's names.

use std::time::Duration;

use crate::{
    diagnose::causes::configuration::{name_server_failed, name_unresolved},
    model::{Checklist, NameAnswer, NameTest, Severity, Step, StepResult, Subject},
};

/// A fifth of what a leader has for a whole lease renewal.
const SLOW: Duration = Duration::from_secs(1);

pub fn check(NameTest { name, if_absent, answers }: &NameTest, list: &mut Checklist) {
    let Some(answers) = answers else { return list.note(name, Step::Dns, StepResult::Skipped, "--no-dial") };
    if answers.iter().all(|(_, answer)| *answer == NameAnswer::NoSuchName) {
        return list.find(name, Step::Dns, *if_absent, name_unresolved(name).about(Subject::default()));
    }
    for (server, answer) in answers {
        let (severity, outcome) = match answer {
            NameAnswer::Found(took) if *took < SLOW => {
                list.note(name, Step::Dns, StepResult::Passed, format!("{} in {} ms", server.ip(), took.as_millis()));
                continue;
            }
            NameAnswer::Found(took) => (Severity::Error, format!("took {} ms", took.as_millis())),
            NameAnswer::NoSuchName => (Severity::Warning, "does not know it".into()),
            NameAnswer::Failed(how) => (Severity::Error, how.clone()),
        };
        list.find(name, Step::Dns, severity, name_server_failed(name, *server, &outcome).about(Subject::default()));
    }
}
