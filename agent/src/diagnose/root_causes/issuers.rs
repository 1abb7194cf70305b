//! Who issues a webhook's certificate, and how each is made to do so again.

use serde_json::json;

use super::{
    case::Case,
    explanation::{of_condition, of_event, quotation, state},
    pod_trouble::{Trouble, TroubleKind},
};
use crate::model::*;

const OPENSHIFT_SECRET: &str = "service.beta.openshift.io/serving-cert-secret-name";
const OPENSHIFT_ERROR: &str = "service.beta.openshift.io/serving-cert-generation-error";

pub struct Issuer {
    /// A sentence that names it, and says what is wrong with it.
    pub told: String,
    pub facts: Vec<Fact>,
    pub fix: Fix,
}

impl Issuer {
    fn new(told: impl Into<String>, fix: impl Into<Fix>) -> Self {
        Self { told: told.into(), facts: Vec::new(), fix: fix.into() }
    }
}

/// `part` is `cert-manager` or `cainjector`. `None` unless that is known to have no pod that runs.
pub fn cert_manager_is_down(case: &Case, part: &str) -> Option<Issuer> {
    let own = Vec::from_iter(
        case.dossier.issuers.items().iter().filter(|it| it.metadata.mark("app.kubernetes.io/name") == Some(part)),
    );
    let workload = own
        .iter()
        .min_by_key(|it| it.reference())
        .filter(|_| own.iter().all(|it| it.status.available_replicas == 0))?;
    let kubectl = |start| Command::kubectl_in(&workload.metadata.namespace, start).arg(workload.reference());
    let (how, fix) = match workload.spec.replicas {
        Some(0) => ("is scaled to zero", fix!["Start it: ", kubectl("scale").arg("--replicas=1")]),
        _ => ("has no pod that is ready", fix!["Get it running: ", kubectl("describe")]),
    };
    let facts = vec![state(workload.title(), how)];
    Some(Issuer { facts, ..Issuer::new(format!("cert-manager's {} {how}", workload.title()), fix) })
}

/// `None` while the Certificate is ready and cert-manager runs.
pub fn what_holds_up(case: &Case, certificate: &CertificateObject) -> Option<Issuer> {
    if let Some(down) = cert_manager_is_down(case, "cert-manager") {
        return Some(down);
    }
    let (name, condition) = (certificate.name(), certificate.status.lacks("Ready")?);
    let warning = case.latest_event(|event| {
        event.r#type == "Warning" && event.is_about("Certificate", &certificate.metadata) && case.is_current(event)
    });
    let title = format!("Certificate {name}");
    let failed = certificate.status.lacks("Issuing").and_then(|issuing| of_condition(&title, issuing));
    let facts = [warning.and_then(of_event), failed, of_condition(&title, condition)].into_iter().flatten().collect();
    let ObjectReference { kind, name: issuer, .. } = &certificate.spec.issuer_ref;
    let kind = if kind.is_empty() { "Issuer" } else { kind };
    let fix = fix![
        format!("See why its {kind} does not sign: "),
        case.kubectl("describe").arg(kind.to_lowercase()).arg(issuer)
    ];
    Some(Issuer { facts, ..Issuer::new(format!("The Certificate {name} is not ready"), fix) })
}

/// The Certificate whose CA the cainjector is told to copy, if that does not exist.
pub fn injected_from_nothing(case: &Case) -> Option<Issuer> {
    let certificates = Some(&case.dossier.certificates).filter(|certificates| certificates.is_whole())?;
    let is_missing = |name: &&str| certificates.items().iter().all(|certificate| certificate.name() != *name);
    let name = OutsideText::from(case.dossier.injected_from(case.namespace()).find(is_missing)?).quoted();
    Some(Issuer::new(
        format!("cert-manager is to fill it in from the Certificate {name}, which does not exist"),
        "Create that Certificate, or put the issuing authority in the caBundle yourself",
    ))
}

/// A Job whose command line names the Secret, and whose pod fails.
fn failing_job(case: &Case, secret: &str) -> Option<Issuer> {
    let names_it = |word: &OutsideText| word.unmasked().rsplit('=').next() == Some(secret);
    let mut pods = Vec::from_iter(case.dossier.job_pods.items());
    pods.retain(|pod| pod.spec.all_containers().flat_map(ContainerSpec::command_line).any(names_it));
    pods.sort_by_key(|pod| (pod.metadata.creation_timestamp, pod.name()));
    let pod = pods.last().filter(|pod| pod.status.phase != "Succeeded")?;
    let trouble = Trouble::of(pod, case).filter(|trouble| trouble.kind < TroubleKind::NotStarted)?;
    let details = trouble.container.and_then(ContainerStatus::last_exit).or(trouble.waiting());
    let said = details.and_then(|it| quotation(format!("Status of pod {}", pod.name()), &it.message, it.finished_at));
    let told = format!("The Job {}, which makes it, fails", pod.metadata.mark("job-name")?);
    let fix = fix!["Get that Job to run. Its pod: ", case.kubectl("describe pod").arg(pod.name())];
    Some(Issuer { facts: Vec::from_iter(said), ..Issuer::new(told, fix) })
}

fn is_by_olm(case: &Case) -> bool {
    case.webhooks().any(Webhook::is_renewed_late)
}

/// For a Secret or a ConfigMap that does not exist.
pub fn of_missing(case: &Case, kind: MountKind, name: &str) -> Issuer {
    let certificates = case.dossier.certificates.items().iter().filter(|_| kind == MountKind::Secret);
    if let Some(certificate) = certificates.filter(|it| it.spec.secret_name == name).min_by_key(|it| it.name()) {
        let issues = format!("cert-manager issues it, for the Certificate {}", certificate.name());
        return match what_holds_up(case, certificate) {
            Some(trouble) => Issuer { told: format!("{issues}. {}", trouble.told), ..trouble },
            None => Issuer::new(
                issues,
                fix![
                    "See why cert-manager has not made it again: ",
                    case.kubectl("describe certificate").arg(certificate.name())
                ],
            ),
        };
    }
    if let Some(service) = case.service().filter(|service| service.metadata.mark(OPENSHIFT_SECRET) == Some(name)) {
        let error = service.metadata.annotations.get(OPENSHIFT_ERROR);
        let facts =
            Vec::from_iter(error.and_then(|error| quotation(format!("Service {}", service.name()), error, None)));
        let fix = fix!["See whether that runs: ", Command::kubectl_in("openshift-service-ca", "get pods")];
        return Issuer { facts, ..Issuer::new("OpenShift's service CA issues it", fix) };
    }
    if let Some(job) = failing_job(case, name) {
        return job;
    }
    let release = case.workloads().into_iter().find_map(|workload| workload.metadata.mark("meta.helm.sh/release-name"));
    match release {
        _ if is_by_olm(case) => Issuer::new(
            format!("It is made by {OLM}"),
            "Have the operator installed again, by deleting its ClusterServiceVersion",
        ),
        Some(release) => Issuer::new(
            format!("Its workload is part of the Helm release {}", OutsideText::from(release).quoted()),
            format!(
                "Upgrade that release with its present values, which makes the {kind} again or runs the Job that does"
            ),
        ),
        None => Issuer::new(
            "Nothing that was read names its issuer",
            fix![
                format!("Create the {kind} again, as its installer did. Then have the pods started at once: "),
                case.restart()
            ],
        ),
    }
}

/// For a certificate that has expired, and that cert-manager does not issue. `None` if its issuer is not known.
pub fn of_expired(case: &Case, secret: Option<&MountedSecret>) -> Option<Issuer> {
    let by_openshift = case.service().and_then(|service| service.metadata.mark(OPENSHIFT_SECRET));
    let name = secret.map(|secret| secret.metadata.name.as_str()).or(by_openshift)?;
    let has = |entry: &str| secret.is_some_and(|secret| secret.entries.contains(entry));
    let (told, step) = if by_openshift.is_some() || is_by_olm(case) {
        (
            format!(
                "{} makes a new one if the Secret is deleted",
                if is_by_olm(case) { "OLM" } else { "OpenShift's service CA" }
            ),
            case.kubectl("delete secret").arg(name),
        )
    } else if has("ca.key") || has("server-cert.pem") {
        // cert-controller and Knative fill a Secret that is there, and never make one.
        let emptied = case.kubectl("patch secret").arg(name).args("--type=merge -p").arg(json!({"data": null}));
        ("The webhook issues its own, into an empty Secret".into(), emptied)
    } else if has("ca") && has("cert") {
        let fix = fix![
            "Delete the Secret, upgrade the Helm release so that its Jobs run, and restart the pods: ",
            case.kubectl("delete secret").arg(name)
        ];
        return Some(Issuer::new("kube-webhook-certgen has issued it", fix));
    } else {
        return None;
    };
    Some(Issuer::new(told, fix!["Have it issued again: ", step, ". Then have the pods load it: ", case.restart()]))
}
