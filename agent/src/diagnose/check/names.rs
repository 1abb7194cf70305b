//! What each name server said of the API's names.

use std::time::Duration;

use super::Results;
use crate::{
    diagnose::causes::configuration::{name_server_failed, name_unresolved},
    model::{NameAnswer, NameTest, Severity, Step, Subject},
};

/// A fifth of what a leader has for a whole lease renewal.
const SLOW: Duration = Duration::from_secs(1);

pub fn check(NameTest { name, if_absent, answers }: &NameTest) -> Results {
    let Some(answers) = answers else { return Results::skipped(name, Step::Dns, "--no-dial") };
    if answers.iter().all(|(_, answer)| *answer == NameAnswer::NoSuchName) {
        return Results::fault(name, Step::Dns, *if_absent, name_unresolved(name).about(Subject::default()));
    }
    let of_one_server = |(server, answer): &(std::net::SocketAddr, NameAnswer)| {
        let (severity, outcome) = match answer {
            NameAnswer::Found(took) if *took < SLOW => {
                return Results::passed(name, Step::Dns, format!("{} in {} ms", server.ip(), took.as_millis()));
            }
            NameAnswer::Found(took) => (Severity::Error, format!("took {} ms", took.as_millis())),
            NameAnswer::NoSuchName => (Severity::Warning, "does not know it".into()),
            NameAnswer::Failed(how) => (Severity::Error, how.clone()),
        };
        Results::fault(name, Step::Dns, severity, name_server_failed(name, *server, &outcome).about(Subject::default()))
    };
    answers.iter().map(of_one_server).sum()
}
