//! Three things must agree: the `caBundle`, the Secret, and what the pods serve. The one that differs gives the fix.

use serde_json::json;

use super::{
    case::{Case, ChangeKind},
    client_config,
    explanation::{Explanation, by, change, state},
    issuers::{self, Issuer},
};
use crate::model::*;

pub fn explain(case: &Case) -> Option<Explanation> {
    let problem = case.diagnosis.evidence.iter().find_map(|evidence| match evidence {
        Evidence::CertificateProblem { problem } => Some(*problem),
        _ => None,
    })?;
    match problem {
        CertificateProblem::NoBundle => bundle_missing(case),
        CertificateProblem::WrongAuthority => {
            secret_is_good(case).or_else(|| bundle_is_old(case)).or_else(|| bundle_is_newer_than_the_pods(case))
        }
        CertificateProblem::Expired => {
            secret_is_good(case).or_else(|| renewed_since_the_pods_began(case)).or_else(|| not_renewed(case))
        }
        CertificateProblem::WrongName => secret_is_good(case).or_else(|| lacks_the_name(case)),
        CertificateProblem::Other => secret_is_good(case),
    }
}

/// The mounted Secret that holds a server's certificate.
fn secret<'a>(case: &Case<'a>) -> Option<&'a MountedSecret> {
    let host = case.target.server.host();
    let with_certificates =
        case.dossier.secrets.items().iter().filter_map(|secret| Some((secret, secret.certificate.as_ref()?)));
    with_certificates
        .min_by_key(|(secret, own)| (!own.names.contains(&host), &secret.metadata.name))
        .map(|(secret, _)| secret)
}

fn certificate<'a>(case: &Case<'a>) -> Option<&'a CertificateObject> {
    let host = case.target.server.host();
    case.dossier.certificates.items().iter().min_by_key(|it| (!it.spec.dns_names.contains(&host), it.name()))
}

/// When the last of the failing pods' containers was started.
fn pods_began(case: &Case) -> Option<WallTime> {
    let began = |pod: &PodObject| {
        pod.status.containers().filter_map(ContainerStatus::running_since).max().or(pod.status.start_time)
    };
    case.suspect_pods().into_iter().filter_map(began).max()
}

fn restart(case: &Case) -> Fix {
    fix!["Have the pods load the new one: ", case.restart()]
}

/// With the time of the change, and who made it if that is known.
fn bundle_change(case: &Case) -> Option<(WallTime, String)> {
    let configurations = case.dossier.configurations.items().iter().map(|object| &object.metadata);
    let authors =
        configurations.filter_map(|it| it.last_to_set("caBundle").filter(|author| author.time > it.creation_timestamp));
    let author = authors.max_by_key(|author| author.time);
    let seen = case.seen(|kind| matches!(kind, ChangeKind::Bundle { .. })).map(|change| change.time);
    Some((seen.or(author.and_then(|author| author.time))?, by(author)))
}

/// The apiserver would accept what is in the Secret, so the pods serve something else.
fn secret_is_good(case: &Case) -> Option<Explanation> {
    let failing = case.failing_webhooks();
    let secret = secret(case)
        .filter(|it| !failing.is_empty() && failing.iter().all(|own| it.accepted_by.contains(&own.trust)))?;
    let (name, author) = (&secret.metadata.name, secret.metadata.last_to_set("data"));
    let time = author.and_then(|author| author.time).or(secret.metadata.creation_timestamp);
    // Pods that are newer than the Secret have had their chance to load it.
    if pods_began(case) > time {
        let summary = format!(
            "The Secret {name} has a good certificate, and the pods serve another one although they were started after it"
        );
        let fix = "Point the webhook at the files of that Secret. It may be making a certificate of its own, for want of a flag";
        return Some(Explanation::new(RootRule::StaleCertificate, Certainty::Possible, summary).fixed_by(fix));
    }
    let summary = format!(
        "The Secret {name} got a new certificate{}{}, and the pods still serve the old one",
        by(author),
        case.at(time)
    );
    let fact = change(format!("Secret {name}"), format!("its certificate was replaced{}", by(author)), time);
    Some(Explanation::stated(RootRule::StaleCertificate, summary).citing([fact]).fixed_by(restart(case)))
}

/// For those who may read no Secret.
fn bundle_is_newer_than_the_pods(case: &Case) -> Option<Explanation> {
    let (time, author) =
        bundle_change(case).filter(|(time, _)| Some(*time) >= pods_began(case) && secret(case).is_none())?;
    let summary = format!(
        "The caBundle was changed{author}{}, and the pods still serve the certificate that they had before",
        case.at(Some(time))
    );
    let fix = fix![restart(case), ". If their Secret was not renewed with it, the caBundle is what is wrong"];
    let explanation =
        Explanation::new(RootRule::StaleCertificate, case.timing(Some(time)).unwrap_or(Certainty::Possible), summary);
    Some(
        explanation
            .citing([change("Its configuration", format!("the caBundle was changed{author}"), Some(time))])
            .fixed_by(fix),
    )
}

fn injector_is_down(case: &Case) -> Option<Issuer> {
    let mut annotations = case.dossier.configurations.items().iter().flat_map(|it| it.metadata.annotations.keys());
    annotations
        .any(|key| key.starts_with("cert-manager.io/inject-"))
        .then(|| issuers::cert_manager_is_down(case, "cainjector"))?
}

fn set_bundle(case: &Case, trust: &Trust) -> Option<Fix> {
    let Trust::Bundle(bundle) = trust else { return None };
    client_config::patches(&case.failing_webhooks(), &json!({"caBundle": bundle}))
}

fn bundle_is_old(case: &Case) -> Option<Explanation> {
    if let Some(down) = injector_is_down(case) {
        let summary = format!("The caBundle is not kept up to date, since {}", down.told);
        return Some(
            Explanation::new(RootRule::WrongBundle, Certainty::Correlated, summary)
                .citing(down.facts)
                .fixed_by(down.fix),
        );
    }
    let secret = secret(case)?;
    let is_served = |evidence: &Evidence| matches!(evidence, Evidence::Certificate(served) if Some(served) == secret.certificate.as_ref());
    let name = &secret.metadata.name;
    let changed = bundle_change(case)
        .map(|(time, author)| change("Its configuration", format!("the caBundle was changed{author}"), Some(time)));
    let patch = set_bundle(case, secret.authority.as_ref()?)?;
    let mut fix = fix!["Put that CA in the caBundle: ", patch];
    if !case.diagnosis.evidence.iter().any(is_served) {
        fix = fix![fix, ". ", restart(case)];
    }
    let explanation = Explanation::stated(
        RootRule::WrongBundle,
        format!("The caBundle lacks the CA of the certificate in the Secret {name}"),
    );
    let issuer = secret
        .certificate
        .as_ref()
        .map(|own| state(format!("Secret {name}"), format!("its certificate is signed by {}", own.issuer)));
    Some(explanation.citing(issuer).citing(changed).fixed_by(fix))
}

fn bundle_missing(case: &Case) -> Option<Explanation> {
    let seen = case.seen(|kind| matches!(kind, ChangeKind::Bundle { .. }));
    // A write that only removes a field leaves no trace, but the same write has mostly set others.
    let owners = case.dossier.configurations.items().iter().flat_map(|object| &object.metadata.managed_fields);
    let is_of_that_time = |owner: &&FieldOwner| {
        owner.time.zip(seen).is_some_and(|(time, seen)| time.unix_seconds().abs_diff(seen.time.unix_seconds()) <= 1)
    };
    let author = by(owners.filter(is_of_that_time).max_by_key(|owner| (owner.time, &owner.manager)));
    let what = seen.map_or("The caBundle is empty".into(), |seen| {
        format!("The caBundle was dropped{author}{}", case.at(Some(seen.time)))
    });
    let dropped =
        seen.map(|seen| change("Its configuration", format!("the caBundle was dropped{author}"), Some(seen.time)));
    if let Some(down) = injector_is_down(case) {
        let explanation =
            Explanation::stated(RootRule::WrongBundle, format!("{what}, and is not filled in, since {}", down.told));
        return Some(explanation.citing(down.facts).citing(dropped).fixed_by(down.fix));
    }
    let of_the_secret = secret(case).and_then(|secret| {
        Some(fix![
            format!("Fill in the CA of the Secret {}: ", secret.metadata.name),
            set_bundle(case, secret.authority.as_ref()?)?
        ])
    });
    let as_before = || match &seen?.kind {
        ChangeKind::Bundle { before } => Some(fix!["Put back the one that it had: ", set_bundle(case, before)?]),
        _ => None,
    };
    let fix = of_the_secret.or_else(as_before);
    let not_issued = issuers::injected_from_nothing(case)
        .or_else(|| certificate(case).and_then(|certificate| issuers::what_holds_up(case, certificate)));
    Some(match not_issued.filter(|_| fix.is_none()) {
        Some(issuer) => Explanation::stated(RootRule::CertificateNotIssued, format!("{what}. {}", issuer.told))
            .citing(issuer.facts)
            .fixed_by(issuer.fix),
        None => Explanation { fix, ..Explanation::stated(RootRule::WrongBundle, what).citing(dropped) },
    })
}

fn renewed_since_the_pods_began(case: &Case) -> Option<Explanation> {
    let certificate = certificate(case)
        .filter(|it| it.status.holds("Ready").is_some() && it.status.not_after > Some(case.background.now))?;
    let renewed =
        certificate.status.not_before.filter(|time| secret(case).is_none() && Some(*time) > pods_began(case))?;
    let summary = format!(
        "The Certificate {} was renewed{}, and the pods still serve the old one",
        certificate.name(),
        case.at(Some(renewed))
    );
    let fact = change(format!("Certificate {}", certificate.name()), "renewed", Some(renewed));
    Some(Explanation::stated(RootRule::StaleCertificate, summary).citing([fact]).fixed_by(restart(case)))
}

fn not_renewed(case: &Case) -> Option<Explanation> {
    let issuer = match certificate(case) {
        Some(certificate) => issuers::what_holds_up(case, certificate)?,
        None => issuers::of_expired(case, secret(case))?,
    };
    let summary = format!("Its certificate was not renewed. {}", issuer.told);
    Some(Explanation::stated(RootRule::CertificateNotIssued, summary).citing(issuer.facts).fixed_by(issuer.fix))
}

fn lacks_the_name(case: &Case) -> Option<Explanation> {
    let host = case.target.server.host();
    let certificate = certificate(case).filter(|certificate| !certificate.spec.dns_names.contains(&host))?;
    let (name, names) = (certificate.name(), &certificate.spec.dns_names);
    let patch = json!({"spec": {"dnsNames": Vec::from_iter(names.iter().chain([&host]))}});
    let add = case.kubectl("patch certificate").arg(name).args("--type=merge -p").arg(patch);
    let explanation = Explanation::stated(
        RootRule::CertificateNotIssued,
        format!("The Certificate {name} does not ask for the name {host}"),
    );
    let fact = state(format!("Certificate {name}"), format!("its dnsNames are {}", listed(names)));
    Some(explanation.citing([fact]).fixed_by(fix![
        "Add that name: ",
        add,
        ". Once it is issued, have the pods load it: ",
        case.restart()
    ]))
}
