//! `trace`: one connection of this process's own, and what each step of its way shows.

use strum::VariantArray;

use super::{
    advice::Adviser,
    causes::{self, Verdict, configuration},
    lookup::{self, Attempt, Dialler, Kernel, Origin, Path},
    targets::{Directory, Target},
};
use crate::model::{
    CertificateVerdict, Diagnosis, Dial, DialOutcome, Hop, ProbeDepth, Reach, SCHEMA, ServiceRouting, StepResult,
    Symptom, Trace, TraceRequest, TraceStage, TraceStep, TraceTarget, Trust, WebhookKind,
};

pub async fn run(request: TraceRequest, host: &(impl Kernel + Dialler)) -> Trace {
    let directory = Directory::new(&request.cluster, request.names);
    let Followed { target, steps, diagnosis } = follow(request.clone(), &directory, host).await;
    let TraceRequest { cluster, cluster_flags, time, .. } = &request;
    let adviser = Adviser { cluster, directory: &directory, time: *time, cluster_flags };
    let findings = Vec::from_iter(diagnosis.map(|diagnosis| adviser.finding(adviser.fit_to_pod(diagnosis))));
    Trace { schema: SCHEMA, target, steps, findings }
}

struct Followed {
    target: String,
    steps: Vec<TraceStep>,
    diagnosis: Option<Diagnosis>,
}

async fn follow(request: TraceRequest, directory: &Directory, host: &(impl Kernel + Dialler)) -> Followed {
    let TraceRequest { netns, node, apiserver, cluster, names, target, timeout, .. } = request;
    let profile = apiserver.map(|process| process.profile).unwrap_or_default();

    let (address, target, trust) = match target {
        TraceTarget::Address(address) => {
            let target = directory.find(address).cloned();
            let webhook = cluster.webhooks.iter().find(|it| target.as_ref().is_some_and(|own| own.server == it.server));
            (address, target, webhook.map_or(Trust::Anyone, |webhook| webhook.trust.clone()))
        }
        TraceTarget::Named(server, trust) => {
            let listed = directory.of_server(&server).cloned();
            let target = listed.unwrap_or_else(|| Target::new(&server, &[], &cluster, names).into());
            let address = target.dialled(&profile).into_iter().chain(target.addresses()).next();
            let Some(address) = address else { return without_an_address(&target) };
            (address, Some(target), trust)
        }
    };
    let is_cluster_ip = target.as_ref().is_some_and(|target| target.cluster_ips.contains(&address))
        || profile.service_ranges.iter().chain(&cluster.ranges).any(|range| range.contains(&address.ip()));
    let server_name = target.as_ref().map_or(address.ip().to_string(), |target| target.server.host());
    let kind = target.as_ref().map_or(WebhookKind::Validating, |target| target.kind());
    let origin = Origin { netns, uid: None, node: node.into() };
    let path = Path { routing: is_cluster_ip.then_some(ServiceRouting::Unknown), target, ..origin.path_to(address) };

    let mut attempt =
        lookup::dial(path, Dial { address, through_proxy_to: None, server_name, trust, kind, timeout }, host).await;
    // Every step is shown, also those that the verdict does not need.
    if attempt.failure.as_ref().is_none_or(|failure| !failure.symptom.unheard()) {
        lookup::used_path(&mut attempt.path, host).await;
    }
    if attempt.path.routed_hop().is_some() {
        lookup::probe(attempt.failure.as_ref(), &mut attempt.path, ProbeDepth::WholeWay, host).await;
    }
    let followed = describe(&attempt);
    // The way may be open, and the API behind it still unavailable.
    let unavailable = || causes::availability::diagnosis(attempt.path.target.as_ref()?, profile.egress);
    Followed { diagnosis: followed.diagnosis.or_else(unavailable), ..followed }
}

fn without_an_address(target: &Target) -> Followed {
    let verdict = causes::fault_of_the_target(target, &[]);
    let verdict = verdict.unwrap_or_else(|| configuration::name_unresolved(&target.server.host()));
    let details = vec![verdict.cause.to_string()];
    let steps = vec![TraceStep { step: TraceStage::Address, result: StepResult::Failed, details }];
    Followed { target: target.name.to_string(), steps, diagnosis: Some(verdict.about(target.subject())) }
}

fn describe(attempt: &Attempt) -> Followed {
    let verdict = causes::fault_in_attempt(attempt);
    let failing = verdict.as_ref().map(|verdict| failing_stage(&attempt.path, verdict));
    let step = |&step: &TraceStage| {
        let details = details(attempt, step);
        let result = match failing {
            Some(failing) if step == failing => StepResult::Failed,
            Some(failing) if step > failing => StepResult::Skipped,
            _ if details.is_empty() => StepResult::Skipped,
            _ => StepResult::Passed,
        };
        TraceStep { step, result, details }
    };
    let subject = attempt.path.subject();
    Followed {
        target: subject.names.target.clone().unwrap_or(attempt.path.asked.to_string()),
        steps: TraceStage::VARIANTS.iter().map(step).collect(),
        diagnosis: verdict.map(|verdict| verdict.about(subject)),
    }
}

fn failing_stage(path: &Path, verdict: &Verdict) -> TraceStage {
    let only_the_node_answers = path.facts.probe.as_ref().is_some_and(|probe| probe.reach == Some(Reach::Node));
    match causes::definition(verdict.cause).hop {
        Some(Hop::Apiserver | Hop::Address) => TraceStage::Address,
        Some(Hop::Route) => TraceStage::Route,
        Some(Hop::Translation) => TraceStage::Translation,
        Some(Hop::Firewall) if path.dropped_outer_packet() => TraceStage::Tunnel,
        Some(Hop::Firewall) => TraceStage::Rules,
        Some(Hop::Network) if path.tunnel().is_some() && only_the_node_answers => TraceStage::Tunnel,
        Some(Hop::Network | Hop::Backend) | None => TraceStage::Hops,
        Some(Hop::Tls | Hop::Answer) => TraceStage::Tls,
    }
}

fn details(attempt: &Attempt, stage: TraceStage) -> Vec<String> {
    let Attempt { dial, path, outcome, .. } = attempt;
    let (probe, far_end) = (path.facts.probe.as_deref(), path.far_end());
    match stage {
        TraceStage::Address => vec![format!("{} to {}", source(path), path.asked)],
        TraceStage::Route => {
            let first = path.facts.route.hop().map(|hop| format!("{} by {hop}", path.peer.ip()));
            let second = path.facts.backend_route.as_ref().and_then(|route| route.hop());
            let mark =
                path.facts.mark.filter(|mark| *mark != 0).map_or(String::new(), |mark| format!(", marked {mark:#x}"));
            first.into_iter().chain(second.map(|hop| format!("{} by {hop}{mark}", far_end.ip()))).collect()
        }
        TraceStage::Translation => {
            let pod =
                path.endpoint().and_then(|it| Some(format!(", pod {} on {}", it.pod.as_ref()?, it.node.as_ref()?)));
            let backend =
                path.backend().map(|backend| format!("{} to {backend}{}", path.asked, pod.unwrap_or_default()));
            let masquerade = path.entry().filter(|entry| Some(entry.source.ip()) != path.source.map(|it| it.ip()));
            backend.into_iter().chain(masquerade.map(|entry| format!("the source to {}", entry.source.ip()))).collect()
        }
        TraceStage::Rules => probe.map_or(Vec::new(), |probe| {
            let tables = probe.matched.chunk_by(|one, next| (&one.family, &one.table) == (&next.family, &next.table));
            let matched = tables.map(|rules| match rules {
                [only] => format!("matches {only}"),
                _ => format!("matches {} rules of nftables table {} {}", rules.len(), rules[0].family, rules[0].table),
            });
            let dropped = probe.dropped_by.iter().map(|(direction, rule)| format!("dropped {direction} by {rule}"));
            let programs = probe.programs.iter().map(|program| format!("meets {program}"));
            let untraced = probe.untraced.iter().map(|why| format!("nftables was not traced: {why}"));
            let lines = Vec::from_iter(matched.chain(dropped).chain(programs).chain(untraced));
            if lines.is_empty() { vec!["none matches".into()] } else { lines }
        }),
        TraceStage::Tunnel => {
            let outer = path
                .facts
                .outer_route
                .as_ref()
                .and_then(|route| route.hop())
                .map(|hop| format!("outer packets by {hop}"));
            path.routed_hop()
                .zip(path.tunnel())
                .map(|(hop, tunnel)| format!("{}: {tunnel}", hop.link.name))
                .into_iter()
                .chain(outer)
                .collect()
        }
        TraceStage::Hops => probe.map_or(Vec::new(), |probe| {
            let routers = probe.routers.iter().map(|router| format!("{router} answers"));
            routers.chain(probe.reach.iter().flat_map(|reach| reached(*reach, attempt))).collect()
        }),
        TraceStage::Tls => match outcome {
            DialOutcome::Passed { took, certificate, .. } => {
                let certificate = match certificate {
                    CertificateVerdict::Valid(_) => format!("is valid for {}", dial.server_name),
                    CertificateVerdict::Untested(why) => format!("was not tested: {why}"),
                    CertificateVerdict::NotNeeded | CertificateVerdict::Invalid(_) => "was not checked".into(),
                };
                vec![format!("TCP and TLS in {} ms; the certificate {certificate}", took.as_millis())]
            }
            _ => Vec::new(),
        },
    }
}

fn source(path: &Path) -> String {
    let own = path.source.map(|source| source.ip()).filter(|ip| !ip.is_unspecified());
    own.or_else(|| path.facts.route.hop()?.source).map_or("no source".into(), |ip| ip.to_string())
}

fn reached(reach: Reach, Attempt { path, failure, .. }: &Attempt) -> Vec<String> {
    let backend = path.far_end();
    let was_reset = failure.as_ref().is_some_and(|failure| failure.symptom == Symptom::SynReset);
    let node = |how: &str| path.far_node_address().map(|node| format!("the node {node} {how}"));
    let (node, backend) = match reach {
        Reach::Port if was_reset => (None, format!("{backend} answers with a reset")),
        Reach::Port => (None, format!("{backend} answers")),
        Reach::Pod => (None, format!("{} answers on another port, and not on {}", backend.ip(), backend.port())),
        Reach::Node => (node("answers"), format!("{} is silent", backend.ip())),
        Reach::NotTheNode | Reach::NotThePod => (node("is silent"), format!("{} is silent", backend.ip())),
    };
    node.into_iter().chain([backend]).collect()
}
