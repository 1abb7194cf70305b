//! The warnings that come while calls still work, and what must not raise them.

use std::time::Duration;

use hookwatch::model::*;
use serde_json::json;

use crate::{
    agent::{Agent, SECOND},
    cluster::{PODS, healthy, webhook},
};

const HOUR: Duration = Duration::from_hours(1);

/// The webhook's timeout is 10 s.
fn answer_after(agent: &mut Agent, seconds: u32) {
    let call = agent.start_call(&webhook(json!({})));
    agent.wait(seconds * SECOND);
    agent.end_call(call, CallResult::Answered);
    agent.wait(SECOND);
}

fn standing_risks(agent: &Agent) -> usize {
    agent.status()["risks"].as_array().unwrap().len()
}

#[test]
fn slow_answers_warn_once_however_they_come_and_go() {
    let mut agent = Agent::watching(healthy());
    for seconds in [8, 0, 0, 8, 1, 8, 0, 0, 0, 0].repeat(20) {
        answer_after(&mut agent, seconds);
    }
    assert_eq!((&agent.only("risk")["cause"], standing_risks(&agent)), (&json!("latency_near_timeout"), 1));
    (0..400).for_each(|_| answer_after(&mut agent, 0));
    assert_eq!(standing_risks(&agent), 0);
}

#[test]
fn a_rare_slow_answer_and_answers_well_within_the_timeout_do_not_warn() {
    let mut agent = Agent::watching(healthy());
    (0..600).for_each(|number| answer_after(&mut agent, if number % 100 == 0 { 9 } else { 6 }));
    assert_eq!(agent.events("risk").len(), 0);
}

fn answer_with_a_certificate(agent: &mut Agent, issued: WallTime, life: Duration) {
    let call = agent.start_call(&webhook(json!({})));
    agent.send(&call, PODS[0], None);
    agent.show_certificate(
        &call,
        CertificateDates { authority: "CN=ca".into(), not_before: issued, not_after: issued + life },
    );
    agent.end_call(call, CallResult::Answered);
    agent.wait(3 * SECOND);
}

#[test]
fn a_certificate_warns_days_before_unless_a_pooled_connection_may_have_outlived_it() {
    for (age_in_hours, life_in_hours, warnings) in [(8000, 8760, 0), (8660, 8760, 1), (12, 24, 0), (30, 24, 0)] {
        let mut agent = Agent::watching(healthy());
        let issued = agent.time() - HOUR * age_in_hours;
        answer_with_a_certificate(&mut agent, issued, HOUR * life_in_hours);
        assert_eq!(agent.events("risk").len(), warnings, "{age_in_hours} of {life_in_hours}");
        assert_eq!(
            agent.status()["targets"][0]["certificates_expire"]["serving"],
            json!(issued + HOUR * life_in_hours)
        );
    }
}

#[test]
fn a_bundle_warns_only_if_no_later_authority_is_in_it() {
    for (hours_left, warnings) in [(&[48][..], 1), (&[48, 8000], 0)] {
        let (mut cluster, mut agent) = (healthy(), Agent::watching(healthy()));
        let authority = |hours: &u32| CertificateDates {
            authority: "CN=ca".into(),
            not_before: agent.time() - HOUR * 8760,
            not_after: agent.time() + HOUR * *hours,
        };
        cluster.webhooks[0].authorities = hours_left.iter().map(authority).collect();
        agent.see(cluster);
        agent.wait(3 * SECOND);
        assert_eq!(agent.events("risk").len(), warnings);
    }
}
