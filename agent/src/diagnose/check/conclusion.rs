//! From the results of all checks to the findings that are shown.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Apiserver, planned,
    results::{Fault, Results},
};
use crate::{
    diagnose::{advice::Adviser, root_causes::Background, targets::Directory},
    model::{
        Cause, Checklist, ChecklistRow, Concern, Diagnosis, Dossier, DossierRequest, Evidence, Ignored, Places, Plan,
        Profile, RatedFinding, SCHEMA, Severity, Step, StepResult, Via, Webhook,
    },
};

/// Each error as it looks in the light of all the other results.
pub fn refine(mut results: Results, adviser: &Adviser) -> Results {
    let refine = |fault: Fault| match fault.severity {
        Severity::Warning => fault,
        Severity::Error => {
            let diagnosis = without_those_that_accept(fault.diagnosis, &results, adviser);
            let backends = working_siblings(&diagnosis, &results, adviser);
            let others = (!backends.is_empty()).then_some(Evidence::OthersAnswer { backends });
            Fault { diagnosis: adviser.fit_to_pod(diagnosis.with(others)), ..fault }
        }
    };
    // A warning that calls go to a proxy may have come true.
    let is_outdone = |Fault { severity, diagnosis }: &&Fault| {
        let is_its_error = |other: &Fault| {
            let topic = |it: &Diagnosis| (it.cause, it.subject.names.target.clone());
            other.severity == Severity::Error && topic(&other.diagnosis) == topic(diagnosis)
        };
        (*severity, diagnosis.cause) == (Severity::Warning, Cause::ProxyIntercepts)
            && results.faults.iter().any(is_its_error)
    };
    results.faults = results.faults.iter().filter(|fault| !is_outdone(fault)).cloned().map(refine).collect();
    results
}

/// Reads a dossier for each target that has an error. `master` is this host's name and its apiserver, if it has one.
pub async fn with_root_causes(
    mut results: Results,
    adviser: &Adviser<'_>,
    master: Option<(&str, &Profile)>,
    plan: &Plan,
    apiserver: &impl Apiserver,
) -> Results {
    let (master, profile) = master.unzip();
    let mut requests = BTreeMap::<_, DossierRequest>::new();
    for fault in results.faults.iter().filter(|fault| fault.severity == Severity::Error) {
        let Some(request) = adviser.dossier_request(&fault.diagnosis, master) else { continue };
        let known = requests.entry(request.target.clone()).or_insert(request.clone());
        if known.concern != request.concern {
            known.concern = Concern::Anything;
        }
    }
    let (dossiers, unread) = (
        BTreeMap::from_iter(planned::dossiers(plan, requests.into_values().collect(), apiserver).await),
        Dossier::default(),
    );
    for fault in results.faults.iter_mut().filter(|fault| fault.severity == Severity::Error) {
        let dossier = adviser.target(&fault.diagnosis).and_then(|target| dossiers.get(&target.name)).unwrap_or(&unread);
        let background =
            Background { dossier, now: adviser.time, began: None, changes: Vec::new(), apiserver: profile, master };
        fault.diagnosis = adviser.with_root_cause(fault.diagnosis.clone(), &background);
    }
    results
}

/// The webhooks of one server may have different bundles, of which only some are wrong.
fn without_those_that_accept(diagnosis: Diagnosis, results: &Results, adviser: &Adviser) -> Diagnosis {
    let Some(address) = diagnosis.subject.ends.dst.filter(|_| diagnosis.cause == Cause::CertificateInvalid) else {
        return diagnosis;
    };
    let accepts = |webhook: &&Webhook| results.accepted.contains(&(webhook.trust.clone(), address));
    let spared = Vec::from_iter(adviser.cluster.webhooks.iter().filter(accepts).map(|webhook| &webhook.id));
    diagnosis.narrowed_to(|name| !spared.contains(&name))
}

fn working_siblings(diagnosis: &Diagnosis, results: &Results, adviser: &Adviser) -> Vec<std::net::SocketAddr> {
    let Some((target, failing)) = adviser.target(diagnosis).zip(diagnosis.far_end()) else { return Vec::new() };
    let siblings = target.preferred().filter(|other| *other != failing && target.endpoint(failing).is_some());
    siblings.filter(|other| results.works(*other)).collect()
}

pub fn checklist(
    Results { mut rows, faults, .. }: Results,
    via: Via,
    ignored: &[Ignored],
    places: &Places,
    adviser: &Adviser,
) -> Checklist {
    let untested = count_untested(adviser.directory, &rows);
    let (mut findings, mut gone) = (Vec::new(), Vec::new());
    for Fault { severity, diagnosis } in faults {
        match ignored.iter().try_fold(diagnosis.clone(), |left, ignored| ignored.leaves(left)) {
            Some(left) => {
                let place = places.of(&left.subject).cloned();
                let finding = if severity == Severity::Error { adviser.finding(left) } else { adviser.warning(left) };
                findings.push(RatedFinding { severity, finding, place });
            }
            None => gone.push(diagnosis),
        }
    }
    findings.sort_by_key(|rated| rated.severity);
    // Their rows go with the findings.
    rows.retain(|row| {
        let is_its_row = |diagnosis: &Diagnosis| {
            row.cause == Some(diagnosis.cause)
                && diagnosis.subject.names.target.as_ref().is_none_or(|it| *it == row.subject)
        };
        !gone.iter().any(is_its_row) || findings.iter().any(|kept| is_its_row(&kept.finding))
    });
    Checklist { schema: SCHEMA, via, findings, checks: rows, untested, ignored: gone.len() }
}

/// The webhooks that no row shows to work or to fail.
fn count_untested(directory: &Directory, rows: &[ChecklistRow]) -> usize {
    let is_a_test = |row: &&ChecklistRow| {
        (row.result == StepResult::Failed && row.check != Step::Drain)
            || (row.result != StepResult::Skipped && row.check.reaches_the_webhook())
    };
    let tested = BTreeSet::from_iter(rows.iter().filter(is_a_test).map(|row| row.subject.as_str()));
    let others = directory.targets.iter().filter(|target| !tested.contains(&*target.name));
    others.flat_map(|target| &target.webhooks).filter(|webhook| !tested.contains(webhook.name.as_str())).count()
}
