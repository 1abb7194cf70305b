//! The one connection that `trace` follows: its case, and then what each step of its way shows.

use std::net::SocketAddr;

use strum::VariantArray;

use super::{
    causes::{self, Case, Observer, Probing, Verdict, configuration, endpoints},
    context::{Context, Output},
    look_ups::Purpose,
    memory::{Directory, Target},
};
use crate::model::{
    Dial, DialOutcome, Hop, Layer, Reach, SCHEMA, ServiceRouting, StepResult, Subject, Symptom, Trace, TraceRequest,
    TraceStage, TraceStep, TraceTarget, Trust,
};

pub fn start(request: TraceRequest, context: &mut Context) {
    let TraceRequest { netns, apiserver, cluster, names, target, timeout } = request;
    let profile = apiserver.as_ref().map(|process| process.profile.clone()).unwrap_or_default();
    let (address, named, trust) = match target {
        TraceTarget::Address(address) => {
            let named = Directory::new(&cluster, names).find(address).cloned();
            let webhook =
                cluster.webhooks.iter().find(|it| named.as_ref().is_some_and(|named| named.server == it.server));
            (Some(address), named, webhook.map_or(Trust::Anyone, |webhook| webhook.trust.clone()))
        }
        TraceTarget::Named(server, trust) => {
            let listed = Directory::new(&cluster, names).of_server(&server).cloned();
            let named = listed.unwrap_or_else(|| Target::new(&server, &[], &cluster, names).into());
            let address = named.dialled(&profile).into_iter().chain(named.addresses()).next();
            (address, Some(named), trust)
        }
    };
    let Some(address) = address else {
        let Some(target) = named else { return };
        let verdict = configuration::service_missing(&target).or_else(|| endpoints::no_endpoints(&target));
        let verdict = verdict.unwrap_or_else(|| configuration::name_unresolved(&target.server.host()));
        let finding = verdict.about(target.subject());
        let step = TraceStep {
            step: TraceStage::Address,
            result: StepResult::Failed,
            details: vec![finding.cause.to_string()],
        };
        let trace =
            Trace { schema: SCHEMA, target: target.name.to_string(), steps: vec![step], findings: vec![finding] };
        return context.outputs.push_back(Output::Traced(trace));
    };
    let is_cluster_ip = named.as_ref().is_some_and(|named| named.cluster_ips.contains(&address))
        || profile.service_ranges.iter().chain(&cluster.ranges).any(|range| range.contains(&address.ip()));
    let server_name = named.as_ref().map_or(address.ip().to_string(), |named| named.server.host());
    let case = Case {
        dial: Some(Dial { address, server_name, trust, through: None, timeout }),
        routing: is_cluster_ip.then_some(ServiceRouting::Unknown),
        target: named,
        node: context.memory.scope.node.clone(),
        observer: Observer::OwnDial { endpoints_answer: false },
        probing: Probing::Always,
        ..Case::new(netns, Symptom::Untried, address)
    };
    context.look_up(Purpose::Trace, vec![case]);
}

pub fn looked_up(case: &Case, context: &mut Context) {
    let verdict = match case.dial.as_ref().zip(case.facts.dialled.as_ref()) {
        Some((_, DialOutcome::Failed { .. })) | None => Some(causes::judge(case)),
        Some((dial, outcome)) => causes::fault_in_handshake(dial, outcome),
    };
    let failing = verdict.as_ref().map(|verdict| failing_stage(case, verdict));
    let step = |&step: &TraceStage| {
        let details = details(case, step);
        let result = match failing {
            Some(failing) if step == failing => StepResult::Failed,
            Some(failing) if step > failing => StepResult::Skipped,
            _ if details.is_empty() => StepResult::Skipped,
            _ => StepResult::Passed,
        };
        TraceStep { step, result, details }
    };
    let subject: Subject = case.subject();
    context.outputs.push_back(Output::Traced(Trace {
        schema: SCHEMA,
        target: subject.names.target.clone().unwrap_or(case.asked.to_string()),
        steps: TraceStage::VARIANTS.iter().map(step).collect(),
        findings: Vec::from_iter(verdict.map(|verdict| verdict.about(subject))),
    }));
}

fn failing_stage(case: &Case, verdict: &Verdict) -> TraceStage {
    let is_outer = case.dropped.as_ref().is_some_and(|dropped| dropped.layer == Layer::Outer);
    let only_the_node_answers = case.facts.probe.as_ref().is_some_and(|probe| probe.reach == Some(Reach::Node));
    match causes::definition(verdict.cause).hop {
        Some(Hop::Apiserver | Hop::Address) => TraceStage::Address,
        Some(Hop::Route) => TraceStage::Route,
        Some(Hop::Translation) => TraceStage::Translation,
        Some(Hop::Firewall) if is_outer => TraceStage::Tunnel,
        Some(Hop::Firewall) => TraceStage::Rules,
        Some(Hop::Network) if case.tunnel().is_some() && only_the_node_answers => TraceStage::Tunnel,
        Some(Hop::Network | Hop::Backend) | None => TraceStage::Hops,
        Some(Hop::Tls | Hop::Answer) => TraceStage::Tls,
    }
}

fn details(case: &Case, stage: TraceStage) -> Vec<String> {
    let (probe, far_end) = (case.facts.probe.as_deref(), case.far_end());
    match stage {
        TraceStage::Address => vec![format!("{} to {}", source(case), case.asked)],
        TraceStage::Route => {
            let first = case.facts.route.hop().map(|hop| format!("{} by {hop}", case.peer.ip()));
            let second = case.facts.backend_route.as_ref().and_then(|route| route.hop());
            let mark =
                case.facts.mark.filter(|mark| *mark != 0).map_or(String::new(), |mark| format!(", marked {mark:#x}"));
            first.into_iter().chain(second.map(|hop| format!("{} by {hop}{mark}", far_end.ip()))).collect()
        }
        TraceStage::Translation => {
            let pod =
                case.endpoint().and_then(|it| Some(format!(", pod {} on {}", it.pod.as_ref()?, it.node.as_ref()?)));
            let backend =
                case.backend().map(|backend| format!("{} to {backend}{}", case.asked, pod.unwrap_or_default()));
            let masquerade = case.entry().filter(|entry| Some(entry.source.ip()) != case.source.map(|it| it.ip()));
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
            let outer = case
                .facts
                .outer_route
                .as_ref()
                .and_then(|route| route.hop())
                .map(|hop| format!("outer packets by {hop}"));
            case.way_out()
                .zip(case.tunnel())
                .map(|(hop, tunnel)| format!("{}: {tunnel}", hop.link.name))
                .into_iter()
                .chain(outer)
                .collect()
        }
        TraceStage::Hops => probe.map_or(Vec::new(), |probe| {
            let routers = probe.routers.iter().map(|router| format!("{router} answers"));
            routers.chain(probe.reach.iter().flat_map(|reach| reached(*reach, case, far_end))).collect()
        }),
        TraceStage::Tls => match (&case.dial, &case.facts.dialled) {
            (Some(dial), Some(DialOutcome::Passed { took, .. })) => {
                let certificate = match dial.trust {
                    Trust::Anyone => "was not checked".into(),
                    _ => format!("is valid for {}", dial.server_name),
                };
                vec![format!("TCP and TLS in {} ms; the certificate {certificate}", took.as_millis())]
            }
            _ => Vec::new(),
        },
    }
}

fn source(case: &Case) -> String {
    let own = case.source.map(|source| source.ip()).filter(|ip| !ip.is_unspecified());
    own.or_else(|| case.facts.route.hop()?.source).map_or("no source".into(), |ip| ip.to_string())
}

fn reached(reach: Reach, case: &Case, backend: SocketAddr) -> Vec<String> {
    let node = |how: &str| case.far_node_address().map(|node| format!("the node {node} {how}"));
    let (node, backend) = match reach {
        Reach::Port if case.symptom == Symptom::SynReset => (None, format!("{backend} answers with a reset")),
        Reach::Port => (None, format!("{backend} answers")),
        Reach::Pod => (None, format!("{} answers on another port, and not on {}", backend.ip(), backend.port())),
        Reach::Node => (node("answers"), format!("{} is silent", backend.ip())),
        Reach::NotTheNode | Reach::NotThePod => (node("is silent"), format!("{} is silent", backend.ip())),
    };
    node.into_iter().chain([backend]).collect()
}
